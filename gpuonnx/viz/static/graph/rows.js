// A layered (Sugiyama) layout of one scope: which row each item goes in, in what order, and where along the row.

const SWEEPS = 6;
// All but the last sweeps also pull each cell towards the middle, or loosely joined parts would drift apart.
const GRAVITY = 0.1;

/** Sets `row` on each item. `item.after` holds the siblings that read it. */
export function assignRows(items) {
  const unmet = new Map(items.map((item) => [item, 0]));
  for (const item of items) for (const next of item.after) unmet.set(next, unmet.get(next) + 1);
  const inputs = new Map(unmet);
  const order = new Set(items.filter((item) => !unmet.get(item)));
  const placed = new Set();
  for (const item of items) item.row = 0;
  // Two scopes may feed each other. Then the earlier one goes first, and the back edge is ignored.
  const breakCycle = () => placed.size === order.size && items.some((item) => !order.has(item) && order.add(item));
  breakCycle();
  for (const item of order) {
    placed.add(item);
    for (const next of item.after) {
      if (order.has(next)) continue;
      next.row = Math.max(next.row, item.row + 1);
      unmet.set(next, unmet.get(next) - 1);
      if (!unmet.get(next)) order.add(next);
    }
    breakCycle();
  }
  // A side branch sinks to just above its first reader, and does not dangle from the top.
  for (const item of [...order].reverse()) {
    const below = [...item.after].filter((next) => next.row > item.row);
    const isBranch = item.isConstant || below.length >= inputs.get(item);
    if (below.length && isBranch) item.row = below.reduce((row, next) => Math.min(row, next.row), Infinity) - 1;
  }
}

/**
 * Orders each row and sets each cell's centre `x`.
 * A cell has a `width`, and `above` and `below`: links as { cell, shift }, which pull it towards cell.x + shift.
 */
export function arrangeRows(rows, gapOf) {
  for (const row of rows)
    pack(
      row,
      row.map(() => 0),
      gapOf,
    );
  for (let sweep = 0; sweep <= 2 * SWEEPS; sweep++) {
    const isDown = sweep % 2 === 0;
    const isLate = sweep >= 2 * SWEEPS - 1;
    for (const row of isDown ? rows : [...rows].reverse()) {
      for (const cell of row) {
        const [ahead, behind] = isDown ? [cell.above, cell.below] : [cell.below, cell.above];
        cell.wanted = (pull(ahead.length ? ahead : behind) ?? cell.x) * (isLate ? 1 : 1 - GRAVITY);
      }
      if (!isLate) row.sort((a, b) => a.wanted - b.wanted);
      pack(
        row,
        row.map((cell) => cell.wanted),
        gapOf,
      );
    }
  }
}

/** Items count for more than passing edges, so that a chain of nodes stays straight. */
function pull(links) {
  const weight = ({ cell }) => (cell.kind ? 8 : 1);
  const total = links.reduce((sum, link) => sum + weight(link), 0);
  return total ? links.reduce((sum, link) => sum + weight(link) * (link.cell.x + link.shift), 0) / total : null;
}

/** The nearest places to `wanted` that keep the order and the gaps: neighbours that collide move as one block. */
function pack(row, wanted, gapOf) {
  const offsets = [];
  const blocks = [];
  row.forEach((cell, at) => {
    const previous = row[at - 1];
    offsets.push(at && offsets[at - 1] + (previous.width + cell.width) / 2 + gapOf(previous, cell));
    const block = { first: at, weight: cell.kind ? 30 : 1, start: wanted[at] - offsets[at] };
    while (blocks.length && blocks.at(-1).start > block.start) {
      const { first, weight, start } = blocks.pop();
      block.start = (start * weight + block.start * block.weight) / (weight + block.weight);
      block.weight += weight;
      block.first = first;
    }
    blocks.push(block);
  });
  blocks.forEach(({ first, start }, next) => {
    for (let at = first; at < (blocks[next + 1]?.first ?? row.length); at++) row[at].x = start + offsets[at];
  });
}
