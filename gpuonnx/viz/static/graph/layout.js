// Gives each item of a visible graph its box, and each edge its points. Open scopes are laid out inside out.
import { arrangeRows, assignRows } from "./rows.js";

export const TITLE_HEIGHT = 22;
const SIZES = { node: [148, 34], scope: [148, 34], port: [148, 32] };
const [ROW_GAP, PADDING] = [20, 14];
// An edge that would pass more rows than this becomes two stubs.
const MAX_ROWS_SPANNED = 14;

/** Items gain `left`, `top`, `width` and `height`; edges gain `points`, or else `isStub`. */
export function layOut({ root, edges, anchors }) {
  const items = descendants(root);
  for (const item of items) Object.assign(item, { after: new Set(), above: [], below: [] });
  for (const edge of [...edges, ...anchors]) {
    [edge.up, edge.down] = ancestry(edge.from, edge.to);
    edge.up.at(-1).after.add(edge.down[0]);
  }
  const scopes = items.filter((item) => item.isOpen);
  for (const scope of scopes) makeRows(scope);
  for (const edge of edges) route(edge);
  for (const scope of scopes.reverse()) measure(scope);
  position(root, 0, 0);
  for (const edge of edges) edge.points = edge.cells && pointsOf(edge);
  return items.slice(1);
}

function descendants(item) {
  return item.isOpen ? [item, ...item.children.flatMap(descendants)] : [item];
}

/** The paths up from `from` and down to `to`, below their lowest common ancestor. */
function ancestry(from, to) {
  const chain = (item) => (item.parent ? [item, ...chain(item.parent)] : []);
  const [up, down] = [chain(from), chain(to)];
  while (up.at(-1) === down.at(-1)) {
    up.pop();
    down.pop();
  }
  return [up, down.reverse()];
}

/** The first and last rows stay free, for the edges that enter and leave the scope. */
function makeRows(scope) {
  assignRows(scope.children);
  const used = [...new Set(scope.children.map((child) => child.row))].sort((a, b) => a - b);
  const numbers = new Map(used.map((row, at) => [row, at + 1]));
  scope.rows = Array.from({ length: used.length + 2 }, () => []);
  scope.dummies = new Map();
  for (const child of scope.children) scope.rows[(child.row = numbers.get(child.row))].push(child);
}

/** An edge gets a dummy cell in each row that it passes. Edges from one item share their dummies. */
function route(edge) {
  const { from, to, up, down } = edge;
  const spans = [
    ...up.slice(0, -1).map((item) => [item.parent, item.row + 1, item.parent.rows.length]),
    [down[0].parent, up.at(-1).row + 1, down[0].row],
    ...down.slice(1).map((item) => [item.parent, 0, item.row]),
  ];
  const passed = spans.reduce((sum, [, first, end]) => sum + end - first, 0) - (spans.length - 1);
  edge.isStub = down[0].row <= up.at(-1).row || passed > MAX_ROWS_SPANNED;
  if (edge.isStub) return;
  edge.cells = [from];
  for (const [scope, first, end] of spans) {
    if (!scope.dummies.has(from)) scope.dummies.set(from, []);
    const dummies = scope.dummies.get(from);
    for (let row = first; row < end; row++) {
      if (!dummies[row]) scope.rows[row].push((dummies[row] = { parent: scope, row, width: 0, above: [], below: [] }));
      edge.cells.push(dummies[row]);
    }
  }
  edge.cells.push(to);
  for (let at = 1; at < edge.cells.length; at++) link(edge.cells[at - 1], edge.cells[at]);
}

/** A dummy in a scope's first or last row is where the edge crosses its border: the link is to the whole scope. */
function link(upper, lower) {
  if ((upper.linked ??= new Set()).has(lower)) return;
  upper.linked.add(lower);
  const isExit = !upper.kind && upper.row === upper.parent.rows.length - 1;
  const isEntry = !lower.kind && lower.row === 0;
  const [top, bottom] = [isExit ? upper.parent : upper, isEntry ? lower.parent : lower];
  (top.parent.links ??= []).push({ top, bottom, exit: isExit && upper, entry: isEntry && lower });
}

function measure(scope) {
  for (const child of scope.children) if (!child.isOpen) [child.width, child.height] = SIZES[child.kind];
  for (const { top, bottom, exit, entry } of scope.links ?? []) {
    const shift = (exit ? exit.x : 0) - (entry ? entry.x : 0);
    bottom.above.push({ cell: top, shift });
    top.below.push({ cell: bottom, shift: -shift });
  }
  arrangeRows(scope.rows, (a, b) => (a.kind && b.kind ? 18 : a.kind || b.kind ? 14 : 8));
  const cells = scope.rows.flat();
  const left = cells.reduce((least, cell) => Math.min(least, cell.x - cell.width / 2), cells[0]?.x ?? 0);
  const right = cells.reduce((most, cell) => Math.max(most, cell.x + cell.width / 2), left);
  for (const cell of cells) cell.x -= (left + right) / 2;
  scope.width = right - left + 2 * PADDING;
  let y = 0;
  scope.rows.forEach((row, at) => {
    const height = at ? row.reduce((most, cell) => Math.max(most, cell.height ?? 0), 0) : TITLE_HEIGHT;
    for (const cell of row) Object.assign(cell, { y, rowHeight: height, height: cell.kind ? cell.height : height });
    scope.height = y;
    y += height + (at && at < scope.rows.length - 2 ? ROW_GAP : PADDING);
  });
}

function position(item, left, top) {
  Object.assign(item, { left, top });
  if (!item.isOpen) return;
  for (const cell of item.rows.flat()) position(cell, left + item.width / 2 + cell.x - cell.width / 2, top + cell.y);
}

/** Edges run straight down through each row, and bend only in the gaps between rows. */
function pointsOf({ cells }) {
  return cells.flatMap((cell, at) => {
    const x = cell.left + cell.width / 2;
    if (at === cells.length - 1) return [[x, cell.top]];
    const outer = !cell.kind && cell.row === cell.parent.rows.length - 1 ? cell.parent : cell;
    return [
      [x, at ? cell.top : cell.top + cell.height],
      [x, outer.top + outer.rowHeight],
    ];
  });
}
