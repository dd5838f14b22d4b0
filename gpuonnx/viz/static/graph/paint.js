// Draws the part of a laid-out graph that is in the viewport.
import { stroke, drawText } from "../core/canvas.js";
import { count } from "../core/format.js";
import { VERDICTS, isCulprit } from "../core/theme.js";
import { TITLE_HEIGHT } from "./layout.js";

const MIN_READABLE_ZOOM = 0.4;
const STUB_SIZE = 15;

/** A chip at each end of the edges that are too long to draw. `stub.others` holds the far ends. */
export function stubsOf(edges) {
  const stubs = new Map();
  for (const { from, to } of edges.filter((edge) => edge.isStub)) {
    for (const [item, other, side] of [
      [to, from, 0],
      [from, to, 1],
    ]) {
      if (!stubs.has(item)) stubs.set(item, []);
      const top = item.top + side * item.height - STUB_SIZE / 2 + (side ? 3 : -3);
      const box = { left: item.left + item.width - 30, top, width: 26, height: STUB_SIZE };
      (stubs.get(item)[side] ??= { kind: "stub", ...box, side, others: [] }).others.push(other);
    }
  }
  return [...stubs.values()].flat();
}

/** `viewport` is the visible rectangle in the graph's units, with its `zoom`. */
export function paintGraph(context, { items, edges, stubs }, viewport, palette, selected) {
  const isVisible = ({ left, top, width, height }) =>
    left < viewport.left + viewport.width &&
    left + width > viewport.left &&
    top < viewport.top + viewport.height &&
    top + height > viewport.top;
  const shown = items.filter(isVisible);
  const isReadable = viewport.zoom >= MIN_READABLE_ZOOM;
  const lineWidth = Math.max(1, 0.6 / viewport.zoom);

  for (const scope of shown.filter((item) => item.isOpen)) {
    context.globalAlpha = 0.06;
    box(context, scope, 8, palette.edge, null);
    context.globalAlpha = 1;
    box(context, scope, 8, null, palette.line, lineWidth);
  }
  for (const { from, to, points } of edges) {
    if (!points || points[0][1] > viewport.top + viewport.height || points.at(-1)[1] < viewport.top) continue;
    const isNear = from === selected || to === selected;
    paintEdge(context, points, isNear ? palette.accent : palette.edge, isNear ? 2 * lineWidth : lineWidth);
  }
  for (const item of shown) {
    if (item.isOpen) isReadable && paintTitle(context, item, palette);
    else paintItem(context, item, palette, isReadable, lineWidth);
  }
  // Zoomed out, a culprit would be too small to see, so it gets a marker of a fixed size.
  for (const { left, top, width, height, isOpen, nodes } of isReadable ? [] : shown) {
    const culprit = !isOpen && nodes.find((node) => isCulprit(node.verdict));
    if (!culprit) continue;
    const [x, y, radius] = [left + width / 2, top + height / 2, 8 / viewport.zoom];
    box(context, padded({ left: x, top: y, width: 0, height: 0 }, radius), radius, palette[culprit.verdict]);
    const style = { colour: palette.page, size: 11 / viewport.zoom, bold: true, align: "center" };
    drawText(context, VERDICTS[culprit.verdict].symbol, x, y, style);
  }
  if (selected) box(context, padded(selected, 3), 8, null, palette.accent, 2.5 * lineWidth);
  for (const stub of isReadable ? stubs.filter(isVisible) : []) {
    box(context, stub, 7, palette.page, palette.edge, 1);
    const style = { colour: palette.text, size: 10, align: "center" };
    drawText(context, `${"↑↓"[stub.side]}${stub.others.length}`, stub.left + stub.width / 2, stub.top + 8, style);
  }
}

function padded({ left, top, width, height }, by) {
  return { left: left - by, top: top - by, width: width + 2 * by, height: height + 2 * by };
}

function box(context, { left, top, width, height }, radius, fill, line, lineWidth) {
  context.beginPath();
  context.roundRect(left, top, width, height, radius);
  if (fill) Object.assign(context, { fillStyle: fill }).fill();
  if (line) Object.assign(context, { strokeStyle: line, lineWidth }).stroke();
}

function paintEdge(context, points, colour, width) {
  const [endX, endY] = points.at(-1);
  stroke(context, colour, width, () => {
    context.moveTo(...points[0]);
    points.slice(1).forEach(([x, y], at) => {
      const [fromX, fromY] = points[at];
      const to = y === endY ? y - 4 : y; // arrive from straight above, under the arrowhead
      context.bezierCurveTo(fromX, (fromY + to) / 2, x, (fromY + to) / 2, x, to);
    });
  });
  context.beginPath();
  context.moveTo(endX, endY);
  context.lineTo(endX - 3.5, endY - 5);
  context.lineTo(endX + 3.5, endY - 5);
  Object.assign(context, { fillStyle: colour }).fill();
}

function paintTitle(context, { left, top, width, label }, palette) {
  const style = { colour: palette.muted, size: 12, bold: true, room: width - 26 };
  drawText(context, "▾", left + 7, top + TITLE_HEIGHT / 2 + 1, style);
  drawText(context, label, left + 19, top + TITLE_HEIGHT / 2 + 1, style);
}

function paintItem(context, item, palette, isReadable, lineWidth) {
  const { left, top, width, height, kind } = item;
  const look = item.look ?? { fill: palette.panel, line: palette.edge, text: palette.text };
  if (!isReadable) return box(context, item, 4, look.solid ?? look.line);
  if (kind === "scope")
    box(context, { left: left + 3, top: top + 3, width, height }, 5, look.fill, look.line, lineWidth);
  context.setLineDash(item.node && !item.node.isData ? [3, 3] : []);
  box(context, item, kind === "port" ? height / 2 : 5, look.fill, look.line, lineWidth);
  context.setLineDash([]);
  const [title, subtitle] = {
    node: () => (item.label.startsWith(item.node.op) ? [item.label, item.node.result] : [item.node.op, item.label]),
    scope: () => [item.label, `▸ ${count(item.nodes.length, "node")}`],
    port: () => [item.label, item.result || item.role],
  }[kind]();
  const [x, room, align] = look.mark ? [left + 24, width - 29, "left"] : [left + width / 2, width - 20, "center"];
  const markStyle = { colour: look.markText, size: 13, bold: true, align: "center" };
  if (look.mark) drawText(context, look.mark, left + 13, top + height / 2, markStyle);
  drawText(context, title, x, top + height / 2 - 6, { colour: look.text, size: 12, bold: true, room, align });
  drawText(context, look.note ?? subtitle, x, top + height / 2 + 8, { colour: look.text, size: 10.5, room, align });
}
