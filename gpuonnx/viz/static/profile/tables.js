// The profile's tables, and the panel about the selected node.
import { dropdown, fill, h, table, tableRow } from "../core/dom.js";
import { count, grouped, sizeText, timeText } from "../core/format.js";

const MAX_ROWS = 500;
const percent = (share) => `${Math.round(100 * share)}%`;
const times = (row) => [row.gpu_ms, row.cpu_ms, row.transfer_ms, row.compile_ms].map(timeText);
const TIMES = ["GPU", "CPU", "copies", "compiling"];
const name = (text) => h("div.name", { title: text }, h("bdi", {}, text));
const prose = (text) => h("div.prose", {}, text);
const totalRow = ({ total }) => [["all", total.nodes, ...times(total)]];

function capped(head, rows, draw, footer) {
  return [
    table(head, [rows.slice(0, MAX_ROWS).map((row) => draw(row)), footer]),
    rows.length > MAX_ROWS && h("p.muted", {}, `The first ${MAX_ROWS} of ${grouped(rows.length)}.`),
  ];
}

/** `node` is the key of the name that a click on a row selects. `footer` gives the cells of further rows. */
const listing = (rowsOf, head, cells, node, footer) => (store) => {
  const rows = rowsOf(store);
  const click = (row) =>
    node ? { onclick: () => store.select(store.find(row[node]) ?? store.node), className: "gx-picks" } : {};
  if (!rows.length) return h("p.muted", {}, "None.");
  const last = footer?.(store.run).map((row) => tableRow(row, { className: "gx-footer" }));
  return capped(head, rows, (row) => tableRow(cells(row), click(row)), last);
};

export const TABLES = {
  Fallbacks: listing(
    (store) => store.run.fallbacks,
    ["op type", "nodes", "copies", "bytes", "copying", "CPU", "reason"],
    (row) => [
      row.op_type,
      row.nodes,
      row.copies ?? timeText(null),
      row.bytes === null ? timeText(null) : sizeText(row.bytes),
      timeText(row.transfer_ms),
      timeText(row.cpu_ms),
      prose(row.reason),
    ],
    "first",
  ),
  "On the CPU": listing(
    (store) => store.nodes.filter((node) => node.placement === "cpu"),
    ["node", "op type", "CPU", "copies", "reason"],
    (node) => [name(node.name), node.op, timeText(node.times[1]), timeText(node.times[2]), prose(node.reason)],
    "name",
  ),
  Partitions: listing(
    (store) => store.run.partitions,
    ["partition", "on", "nodes", "first", "last", ...TIMES],
    (row) => [row.partition, row.placement, row.nodes, name(row.first), name(row.last), ...times(row)],
    "first",
    ({ outside, total }) => [
      ...(outside.nodes ? [["none", "host", outside.nodes, "", "", ...times(outside)]] : []),
      ["all", "", total.nodes, "", "", ...times(total)],
    ],
  ),
  Transfers: listing(
    (store) => store.run.transfers,
    ["tensor", "direction", "bytes", "time", "at", "cause"],
    (row) => [name(row.tensor), row.direction, sizeText(row.bytes), timeText(row.ms), name(row.node), row.cause],
    "node",
  ),
  "Op types": listing(
    (store) => store.run.byOp,
    ["op type", "nodes", ...TIMES],
    (row) => [row.op_type, row.nodes, ...times(row)],
    null,
    totalRow,
  ),
  Scopes: listing(
    (store) => store.run.byScope,
    ["scope", "nodes", ...TIMES],
    (row) => [name(row.scope), row.nodes, ...times(row)],
    null,
    totalRow,
  ),
  Buckets: listing(
    (store) => store.policy.buckets,
    ["size", "requests", "hit rate", "filled"],
    (row) => [sizeText(row.size), grouped(row.requests), percent(row.hit_rate), percent(row.fill)],
  ),
  "What if": listing(
    (store) => store.run.policies,
    ["policy", "peak reserved", "peak live, the floor", "new buffers", "hit rate"],
    (row) => [
      row.policy,
      sizeText(row.peak_reserved),
      sizeText(row.peak_live),
      grouped(row.created),
      percent(row.hit_rate),
    ],
  ),
};

export function policyDropdown(store, policies) {
  const options = policies.map((policy) => [policy, `Memory: ${policy.policy}`]);
  return dropdown("Memory policy", options, store.policy, (policy) => {
    store.policy = policy;
    store.emit("policy");
  });
}

export function factsPanel(store) {
  const panel = h("aside.facts.scrolls");
  const part = (title, head, rows) => rows.length > 0 && [h("h4", {}, title), capped(head, rows, tableRow)];
  store.on("select policy", () => {
    const { node, run, policy } = store;
    if (!node) return fill(panel, h("p.muted", {}, "Select a node."));
    const isOutputs = node === store.nodes.at(-1);
    const copies = run.transfers.filter((row) => row.node === node.name || row.fallback === node.name);
    // At the node's peak: the scratch of one pass may be gone before the next.
    const now = policy.fullest[node.at];
    const alive = run.lifetimes.filter(([, , , , , taken, returned]) => taken <= now && (returned ?? Infinity) > now);
    const others = alive.filter(([, kind]) => kind !== "weight").sort((a, b) => b[2] - a[2]);
    const bytes = (lifetimes) => lifetimes.reduce((sum, lifetime) => sum + lifetime[2], 0);
    const weights = alive.length > others.length && [
      count(alive.length - others.length, "weight"),
      "",
      sizeText(bytes(alive) - bytes(others)),
    ];
    const where =
      node.placement === "host"
        ? "on the host"
        : `on the ${node.placement.toUpperCase()}, in partition ${node.partition}`;
    fill(
      panel,
      h("div.headline", {}, node.name),
      isOutputs
        ? h("p", {}, "After the last node, the outputs are read back from the GPU.")
        : h("p", {}, h("b", {}, node.op), ` ${where}`, node.reason && `: ${node.reason}`),
      node.ranAs && h("p.muted", {}, `onnxruntime runs it as ${node.ranAs}.`),
      !isOutputs && part("Time", TIMES, [node.times.map(timeText)]),
      part(
        "Its compiled partition",
        ["nodes", "call", "outputs"],
        run.partitions
          .filter((row) => row.partition === node.partition && row.output_bytes !== null)
          .map((row) => [row.nodes, timeText(row.call_ms), sizeText(row.output_bytes)]),
      ),
      part(
        "Passes",
        ["kernel", "workgroups", "writes", "GPU"],
        node.passes.map(([op, grid, writes, ms]) => [op, grid, name(writes), timeText(ms)]),
      ),
      part(
        "Scratch",
        ["tensor", "type", "bytes"],
        node.scratch.map(([tensor, type, size]) => [tensor, type, sizeText(size)]),
      ),
      part(
        "Copies",
        ["tensor", "direction", "bytes", "time"],
        copies.map((row) => [name(row.tensor), row.direction, sizeText(row.bytes), timeText(row.ms)]),
      ),
      part(
        `Alive here: ${sizeText(bytes(alive))} in ${count(alive.length, "tensor")}, ${policy.simulated ? "simulated" : "measured"}`,
        ["tensor", "kind", "bytes"],
        [weights, ...others.map(([tensor, kind, size]) => [name(tensor), kind, sizeText(size)])].filter(Boolean),
      ),
    );
  });
  return panel;
}
