// The pictures of a slice: the provider's values, the CPU's, and their difference.
import { stroke, autoCanvas, drawText } from "../core/canvas.js";
import { colourBar, h } from "../core/dom.js";
import { clamp, exactText, numberText } from "../core/format.js";
import { css, gradient, textColourOn, rgb, scale, valueScale } from "../core/scales.js";

export const SPECIAL_COLOURS = { NaN: "#ff3df2", "+Inf": "#e3001b", "-Inf": "#35f0ff", extreme: "#808080" };
const MAX_CELL_SIZE = [110, 44];
const LETTER_WIDTH = 6.5;
const MAX_RINGS = 12;
// A wrong element is coloured as at least this share of the largest difference, so that it stays visible.
const MIN_WRONG_SHARE = 0.05;

function special(value) {
  return Number.isFinite(value) ? null : rgb(SPECIAL_COLOURS[numberText(value)]);
}

/**
 * A layer is one picture: its title, the range of its colour bar, and each cell's colour and text.
 * `limits` holds the whole tensor's range without its extreme values, such as those of an attention mask.
 */
export function layersOf(plane, labels, palette, limits) {
  const [low, high] = plane.range;
  const isExtreme = (value) => value < limits.low || value > limits.high;
  const colourOf = (value) =>
    special(value) ??
    (isExtreme(value)
      ? rgb(SPECIAL_COLOURS.extreme)
      : valueScale(high > low ? (value / 2 - low / 2) / (high / 2 - low / 2) : 0.5));
  const layers = plane.values.map((values, at) => ({
    title: labels[at],
    range: plane.range,
    ramp: valueScale,
    colour: (cell) => colourOf(Number(values[cell])),
    text: (cell, isExact) =>
      isExact || plane.dtypes[at] === "bool" ? exactText(values[cell], plane.dtypes[at]) : numberText(values[cell]),
    isMarked: (cell) => !Number.isFinite(Number(values[cell])),
  }));
  const { difference, wrong } = plane;
  if (!difference) return layers;
  // Where the wrong elements are known, the rest stay blank: rounding must not look like a fault.
  const shown = wrong ? difference.map((value, cell) => (wrong[cell] ? value : 0)) : difference;
  const largest = shown.reduce((most, value) => (Number.isFinite(value) ? Math.max(most, Math.abs(value)) : most), 0);
  const linear = scale(palette.ok, palette.panel, palette.mismatch);
  const ramp = (share) => linear(0.5 + Math.sign(share - 0.5) * Math.sqrt(Math.abs(share - 0.5) / 2)); // small differences show too
  const tint = (cell) => Math.max(Math.abs(shown[cell]) / (largest || 1), wrong?.[cell] ? MIN_WRONG_SHARE : 0);
  return [
    ...layers,
    {
      title: `${labels[0]} − ${labels[1]}${wrong ? ", where wrong" : ""}`,
      range: [-largest, largest],
      ramp,
      colour: (cell) => special(shown[cell]) ?? ramp(0.5 + (Math.sign(shown[cell]) * tint(cell)) / 2),
      text: (cell) => numberText(difference[cell], 3),
      isMarked: (cell) => (wrong ? wrong[cell] : difference[cell] !== 0),
    },
  ];
}

/** `cursor.cell` is shared by the pictures of one slice. `cursor.point` and `cursor.click` take a cell. */
export function heatmap(plane, layer, palette, cursor) {
  const cells = Array.from({ length: plane.width * plane.height }, (_, cell) => cell);
  const colours = cells.map(layer.colour);
  const marked = cells.filter(layer.isMarked);
  const picture = new OffscreenCanvas(plane.width, plane.height);
  const pixels = new ImageData(plane.width, plane.height);
  pixels.data.fill(255);
  for (const cell of cells) for (const channel of [0, 1, 2]) pixels.data[4 * cell + channel] = colours[cell][channel];
  picture.getContext("2d").putImageData(pixels, 0, 0);

  const { canvas, repaint } = autoCanvas("heatmap", layer.title, (context, width, height) => {
    const [wide, tall] = [width / plane.width, height / plane.height];
    const centre = (cell) => [((cell % plane.width) + 0.5) * wide, (Math.floor(cell / plane.width) + 0.5) * tall];
    context.imageSmoothingEnabled = false;
    context.drawImage(picture, 0, 0, width, height);
    const texts = wide >= 14 && tall >= 14 ? cells.map((cell) => layer.text(cell)) : [];
    if (texts.every((text) => (text.length + 1) * LETTER_WIDTH < wide)) {
      texts.forEach((text, cell) =>
        drawText(context, text, ...centre(cell), { colour: textColourOn(colours[cell]), align: "center" }),
      );
    }
    const outline = (colour, trace) => [stroke(context, palette.page, 4, trace), stroke(context, colour, 2, trace)];
    for (const cell of marked.length <= MAX_RINGS && Math.min(wide, tall) < 8 ? marked : []) {
      outline(palette.mismatch, () => context.arc(...centre(cell), 10, 0, 2 * Math.PI));
    }
    if (cursor.cell === null || cells.length === 1) return;
    const [[x, y], across, down] = [centre(cursor.cell), Math.max(wide, 7), Math.max(tall, 7)];
    outline(palette.text, () => context.rect(x - across / 2 - 1, y - down / 2 - 1, across + 2, down + 2));
  });
  canvas.style.maxWidth = `${plane.width * MAX_CELL_SIZE[0]}px`;
  canvas.style.maxHeight = `${plane.height * MAX_CELL_SIZE[1]}px`;

  const along = (offset, size, cellCount) => clamp(Math.floor((offset / size) * cellCount), 0, cellCount - 1);
  const cellAt = ({ offsetX, offsetY }) =>
    along(offsetY, canvas.clientHeight, plane.height) * plane.width + along(offsetX, canvas.clientWidth, plane.width);
  canvas.onpointermove = (event) => cursor.point(cellAt(event));
  canvas.onpointerleave = () => cursor.point(null);
  canvas.onclick = (event) => cursor.click(cellAt(event));

  const value = h("span.value");
  const [low, high] = layer.range;
  const ramp = colourBar(high > low ? gradient(layer.ramp) : css(layer.ramp(0.5)));
  const bar = h("div.row.bar", {}, numberText(low, 3), ramp, numberText(high, 3));
  const element = h("figure", {}, h("figcaption", {}, h("b", {}, layer.title), value), h("div", {}, canvas, bar));
  const update = () => {
    value.textContent = cursor.cell === null ? "" : layer.text(cursor.cell, true);
    repaint();
  };
  return { element, update };
}
