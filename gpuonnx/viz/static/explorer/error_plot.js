// Own and total error along the graph, on a log scale.
import { stroke, autoCanvas, drawText } from "../core/canvas.js";
import { fill, h } from "../core/dom.js";
import { clamp, errorText } from "../core/format.js";
import { VERDICTS, isCulprit } from "../core/theme.js";

const [LEFT, RIGHT, TOP, BOTTOM] = [48, 12, 12, 10];
const FLOOR = -9;

export function errorPlot(store) {
  let [nodes, highest, ceiling, pointed] = [[], 0, 0, null];
  let place = null;
  const { canvas, repaint } = autoCanvas("errors", "Own and total error along the graph", paint);
  const readout = h("span.readout");
  const key = (mark, text, verdict, title) =>
    h("span", { title }, h("b", { "data-verdict": verdict }, mark), ` ${text}`);
  const legend = h(
    "div.row.legend",
    {},
    key("●", "own error", "ok", "Against the CPU on the inputs that the node really received"),
    key("━", "total error", "inherited", "Against a CPU reference run; in a comparison, against run a"),
    key("–", "bound", "unchecked", "The own error at which the node would be blamed"),
    readout,
  );
  const element = h("div.plot", {}, legend, canvas);

  // A culprit without an own error, such as an input that differs, is drawn at its total. A failure goes to the top.
  const ownOf = ({ verdict, own, total }) => {
    if (!isCulprit(verdict) || !Number.isNaN(own)) return own;
    return verdict === "error" || Number.isNaN(total) ? Infinity : total;
  };

  function paint(context, width, height) {
    const { palette } = store;
    const pitch = (width - LEFT - RIGHT) / nodes.length;
    const x = (at) => LEFT + (at + 0.5) * pitch;
    const y = (error) =>
      TOP +
      ((ceiling - clamp(Math.log10(error), FLOOR, error === Infinity ? ceiling : highest)) / (ceiling - FLOOR)) *
        (height - TOP - BOTTOM);
    place = { x, y };
    const line = (x1, y1, x2, y2) => [context.moveTo(x1, y1), context.lineTo(x2, y2)];
    for (let power = FLOOR; power <= highest; power += 3 * Math.ceil((ceiling - FLOOR) / 15)) {
      stroke(context, palette.line, 1, () => line(LEFT, y(10 ** power), width - RIGHT, y(10 ** power)));
      const label = power === FLOOR ? `≤1e${FLOOR}` : power ? `1e${power}` : "1";
      drawText(context, label, LEFT - 6, y(10 ** power), { colour: palette.muted, size: 10, align: "right" });
    }
    if (ceiling > highest) drawText(context, "Inf", LEFT - 6, TOP, { colour: palette.muted, size: 10, align: "right" });
    const cursor = (at, colour) => at >= 0 && stroke(context, colour, 1.5, () => line(x(at), 0, x(at), height));
    cursor(nodes.indexOf(pointed), palette.edge);
    cursor(nodes.indexOf(store.node), palette.accent);
    const half = clamp(pitch * 0.4, 1, 7);
    stroke(context, palette.unchecked, 1.5, () =>
      nodes.forEach(
        ({ own, ratio }, at) => own / ratio > 0 && line(x(at) - half, y(own / ratio), x(at) + half, y(own / ratio)),
      ),
    );
    stroke(context, palette.inherited, pitch < 1 ? 1 : 1.75, () =>
      nodes.forEach(({ total }, at) => {
        if (!Number.isNaN(total)) for (const side of [-0.5, 0.5]) context.lineTo(x(at + side), y(total));
      }),
    );
    context.fillStyle = palette.ok;
    nodes.forEach(({ own }, at) => {
      if (Number.isNaN(own)) return;
      context.beginPath();
      context.arc(x(at), y(own), clamp(pitch / 2, 1.25, 3), 0, 2 * Math.PI);
      context.fill();
    });
    nodes.forEach((node, at) => {
      if (!isCulprit(node.verdict)) return;
      context.fillStyle = palette[node.verdict];
      context.beginPath();
      context.arc(x(at), y(ownOf(node)), 7, 0, 2 * Math.PI);
      context.fill();
      const style = { colour: palette.page, size: 10, bold: true, align: "center" };
      drawText(context, VERDICTS[node.verdict].symbol, x(at), y(ownOf(node)) + 0.5, style);
    });
  }

  /** Where many nodes share a pixel, height decides, and a culprit's larger mark wins. */
  function nearest({ offsetX, offsetY }) {
    const distance = (node, at) => {
      const [across, down] = [Math.abs(place.x(at) - offsetX), Math.abs(place.y(ownOf(node)) - offsetY)];
      if (isCulprit(node.verdict) && Math.hypot(across, down) < 8) return across / 100 - 1;
      return across + Math.min(down || 0, 60) / 15 + (Number.isNaN(down) ? 4 : 0);
    };
    const distances = nodes.map(distance);
    return nodes[distances.reduce((best, value, at) => (value < distances[best] ? at : best), 0)];
  }

  function point(node) {
    pointed = node;
    const errors = node && h("span", {}, `: own ${errorText(node.own)}, total ${errorText(node.total)}`);
    fill(readout, node && h("span.name", {}, h("bdi", {}, node.name)), errors);
    repaint();
  }

  canvas.onpointermove = (event) => point(nearest(event));
  canvas.onpointerleave = () => point(null);
  canvas.onclick = (event) => store.select(nearest(event));
  store.on("load", () => {
    nodes = store.dataNodes;
    element.hidden = !store.run.compared || store.run.twoModels || !nodes.length;
    const errors = nodes.flatMap(({ own, total }) => [own, total]).filter(Number.isFinite);
    highest = clamp(Math.ceil(Math.log10(errors.reduce((a, b) => Math.max(a, b), 0))), 0, 12);
    ceiling = highest + (nodes.some((node) => ownOf(node) === Infinity || node.total === Infinity) ? 2.5 : 0);
  });
  store.on("select theme", repaint);
  return element;
}
