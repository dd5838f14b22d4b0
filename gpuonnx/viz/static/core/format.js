// Formats numbers, and decodes base64.

export const grouped = (number) => number.toLocaleString("en-US");

export const count = (number, noun) => `${grouped(number)} ${noun}${number === 1 ? "" : "s"}`;

export const indexText = (index) => `[${index.join(", ")}]`;

export const clamp = (value, min, max) => Math.max(min, Math.min(value, max));

export function numberText(value, digits = 4) {
  if (typeof value !== "number") return String(value);
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "NaN" : value > 0 ? "+Inf" : "-Inf";
  const size = Math.abs(value);
  if (Number.isInteger(value) && size < 1e10) return String(value);
  const rounded = Number(value.toPrecision(digits));
  return size >= 1e5 || size < 1e-3 ? rounded.toExponential() : String(rounded);
}

/** NaN is an error that was not measured. */
export const errorText = (value) => (Number.isNaN(value) ? "–" : numberText(value, 2));

export const decibels = (error) => -20 * Math.log10(error);

/** A relative error as a signal-to-noise ratio. */
export function sqnrText(error) {
  if (Number.isNaN(error)) return "–";
  return error === 0 ? "exact" : error === Infinity ? "-Inf dB" : `${decibels(error).toFixed(1)} dB`;
}

/** The fewest digits that round-trip this float32; other numbers in full. */
export function exactText(value, dtype) {
  if (dtype === "bool") return String(Boolean(value));
  let digits = dtype === "float32" && Number.isFinite(value) ? 1 : 17;
  while (digits < 9 && Math.fround(Number(value.toPrecision(digits))) !== value) digits++;
  return numberText(value, digits);
}

export function sizeText(bytes) {
  const power = clamp(Math.floor(Math.log2(bytes) / 10), 0, 4);
  return `${Number((bytes / 1024 ** power).toPrecision(4))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** null is a time that the provider cannot measure. */
export const timeText = (ms) => (ms === null ? "unknown" : `${Number(ms.toPrecision(3))} ms`);

export function bytesOf(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return bytes;
}
