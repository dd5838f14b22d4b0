// Continuous colour scales. Each takes a number from 0 to 1, and gives [red, green, blue].
import { clamp } from "./format.js";

const STEPS = 256;

export const rgb = (hex) => [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16));

export const css = (colour) => `rgb(${colour.join(" ")})`;

export const blend = (from, to, share) =>
  from.map((value, channel) => Math.round(value + (to[channel] - value) * share));

export function scale(...stops) {
  const colours = stops.map(rgb);
  const shades = Array.from({ length: STEPS + 1 }, (_, step) => {
    const place = (step / STEPS) * (colours.length - 1);
    const at = Math.min(Math.floor(place), colours.length - 2);
    return blend(colours[at], colours[at + 1], place - at);
  });
  return (share) => shades[Math.round(clamp(share || 0, 0, 1) * STEPS)];
}

// Both are monotonic in lightness, so they are readable without colour vision.
export const valueScale = scale("#440154", "#414487", "#2a788e", "#22a884", "#7ad151", "#fde725");
export const errorScale = scale("#eef3f8", "#fee9a0", "#fdae4b", "#e2531a", "#7f0a18");

export const gradient = (colourOf) =>
  `linear-gradient(to right, ${Array.from({ length: 41 }, (_, at) => css(colourOf(at / 40))).join(", ")})`;

export const textColourOn = ([red, green, blue]) =>
  0.3 * red + 0.59 * green + 0.11 * blue > 140 ? "#111111" : "#ffffff";
