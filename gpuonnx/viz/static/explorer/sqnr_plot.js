// Own and total SQNR by layer, in a comparison of two models.
import { stroke, autoCanvas, drawText } from "../core/canvas.js";
import { fill, h } from "../core/dom.js";
import { clamp, decibels, errorText, sqnrText } from "../core/format.js";
import { VERDICTS, isCulprit } from "../core/theme.js";

const [LEFT, RIGHT, TOP, BOTTOM] = [56, 12, 10, 12];
const [STEP, WORST, BEST, ROUNDING] = [20, -40, 160, 100]; // dB

/** Where some layers lose more than rounding, the scale is theirs, and the others sit at its top. */
function sqnrRange(values) {
  const lossy = values.filter((value) => value < ROUNDING);
  const [least, most] = [Math.min, Math.max].map((pick) => lossy.reduce((a, b) => pick(a, b), 0));
  return [Math.max(STEP * Math.floor(least / STEP), WORST), lossy.length ? STEP * (Math.floor(most / STEP) + 2) : BEST];
}

export function sqnrPlot(store) {
  let [layers, low, high, pointed, place] = [[], 0, BEST, null, null];
  const { canvas, repaint } = autoCanvas("errors", "Own and total SQNR by layer", paint);
  const readout = h("span.readout");
  const key = (mark, text, verdict, title) =>
    h("span", { title }, h("b", { "data-verdict": verdict }, mark), ` ${text}`);
  const legend = h(
    "div.row.legend",
    {},
    key("●", "own SQNR", "ok", "The layer alone, on the reference's inputs. Lower is worse."),
    key("━", "total SQNR", "inherited", "In the candidate's own run. Lower is worse."),
    readout,
  );

  function paint(context, width, height) {
    const { palette } = store;
    const pitch = (width - LEFT - RIGHT) / layers.length;
    const x = (at) => LEFT + (at + 0.5) * pitch;
    const level = (value) => TOP + ((high - clamp(value, low, high)) / (high - low)) * (height - TOP - BOTTOM);
    const y = (error) => level(decibels(error));
    place = { x, y };
    const line = (colour, size, x1, y1, x2, y2) =>
      stroke(context, colour, size, () => [context.moveTo(x1, y1), context.lineTo(x2, y2)]);
    for (let value = high; value >= low; value -= high - low > 100 ? 2 * STEP : STEP) {
      line(palette.line, 1, LEFT, level(value), width - RIGHT, level(value));
      const label = `${value === high ? "≥" : ""}${value} dB`;
      drawText(context, label, LEFT - 6, level(value), { colour: palette.muted, size: 10, align: "right" });
    }
    const cursor = (at, colour) => at >= 0 && line(colour, 1.5, x(at), 0, x(at), height);
    cursor(layers.indexOf(pointed), palette.edge);
    cursor(layers.indexOf(store.node), palette.accent);
    stroke(context, palette.inherited, pitch < 1 ? 1 : 1.75, () =>
      layers.forEach(({ total }, at) => [-0.5, 0.5].forEach((side) => context.lineTo(x(at + side), y(total)))),
    );
    const dot = (layer, at, colour, radius) => {
      context.fillStyle = colour;
      context.beginPath();
      context.arc(x(at), y(layer.own), radius, 0, 2 * Math.PI);
      context.fill();
    };
    layers.forEach((layer, at) => dot(layer, at, palette.ok, clamp(pitch / 2, 1.75, 3)));
    layers.forEach((layer, at) => {
      if (!isCulprit(layer.verdict)) return;
      dot(layer, at, palette[layer.verdict], 6);
      const style = { colour: palette.page, size: 9, bold: true, align: "center" };
      drawText(context, VERDICTS[layer.verdict].symbol, x(at), y(layer.own) + 0.5, style);
    });
  }

  /** Where many layers share a pixel, height decides. */
  function nearest({ offsetX, offsetY }) {
    const distances = layers.map(({ own }, at) => {
      const down = Math.abs(place.y(own) - offsetY);
      return Math.abs(place.x(at) - offsetX) + (down < 60 ? down : 60) / 6;
    });
    return layers[distances.reduce((best, value, at) => (value < distances[best] ? at : best), 0)];
  }

  function point(layer) {
    pointed = layer;
    const figures = layer && `: own ${sqnrText(layer.own)}, total ${sqnrText(layer.total)}`;
    const impact = layer?.impact > 0 ? `, impact ${errorText(layer.impact)}` : "";
    fill(readout, layer && [h("span.name", {}, h("bdi", {}, layer.name)), h("span", {}, figures + impact)]);
    repaint();
  }

  canvas.onpointermove = (event) => point(nearest(event));
  canvas.onpointerleave = () => point(null);
  canvas.onclick = (event) => store.select(nearest(event));
  const element = h("div.plot", { hidden: true });
  store.on("load", () => {
    layers = store.run.twoModels ? store.dataNodes : [];
    element.hidden = !layers.length;
    fill(element, layers.length > 0 && [legend, canvas]);
    [low, high] = sqnrRange(layers.flatMap(({ own, total }) => [own, total]).map(decibels));
  });
  store.on("select theme", repaint);
  return element;
}
