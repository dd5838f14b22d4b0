// The node table. Only the visible rows exist as elements.
import { button, dropdown, fill, h } from "../core/dom.js";
import { count, errorText, sqnrText } from "../core/format.js";
import { matcher } from "../core/search.js";
import { VERDICTS, isCulprit } from "../core/theme.js";
import { badge } from "./header.js";

const ROW_HEIGHT = 22;
const measured = (key) => ({
  width: "72px",
  compared: true,
  key: (node) => (Number.isNaN(node[key]) ? -1 : node[key]),
  cell: (node) => errorText(node[key]),
});
const origin = (key, least) => ({
  width: `minmax(${least}px, 2fr)`,
  rising: true,
  key: (node) => node[key] ?? "",
  isUsed: (node) => node[key],
});
const COLUMNS = [
  { title: "#", width: "52px", key: (node) => node.at, rising: true },
  { title: "node", width: "minmax(120px, 3fr)", key: (node) => node.name, rising: true, isName: true },
  { title: "module", ...origin("module", 110), isName: true },
  { title: "op type", width: "minmax(60px, 1fr)", key: (node) => node.op, rising: true },
  { title: "ran on", width: "58px", key: (node) => node.placement, rising: true },
  {
    title: "verdict",
    width: "108px",
    compared: true,
    key: (node) => VERDICTS[node.verdict].rank,
    cell: (node) => badge(node.verdict),
  },
  { title: "own", ...measured("own") },
  { title: "total", ...measured("total") },
  { title: "÷ bound", ...measured("ratio") },
  { title: "source", ...origin("sourceLine", 360) },
];
const LAYER_COLUMNS = [
  ...COLUMNS.filter(({ title }) => ["#", "node", "op type", "verdict"].includes(title)),
  { title: "own", ...measured("own"), cell: (node) => sqnrText(node.own) },
  { title: "total", ...measured("total"), cell: (node) => sqnrText(node.total) },
  { title: "impact", ...measured("impact") },
];
const SUBSETS = {
  "data nodes": (node) => node.isData,
  culprits: (node) => isCulprit(node.verdict),
  "not checked": (node) => node.isData && node.verdict === "unchecked",
  "on the CPU": (node) => node.placement === "cpu",
  "all nodes": () => true,
};

export function tableView(store) {
  let [rows, columns, subset, sorted, direction] = [[], [], "data nodes", COLUMNS[0], 1];
  const [head, body, total] = [h("div.table-row.table-head"), h("div.table-body"), h("span.muted")];
  const element = h("div.table.view", { role: "table", onscroll: paint }, head, body);
  const filter = h("input", { type: "search", placeholder: "Filter", "aria-label": "Filter", oninput: arrange });
  const subsets = dropdown(
    "Nodes to list",
    Object.keys(SUBSETS).map((name) => [name, name]),
    subset,
    (name) => {
      subset = name;
      arrange();
    },
  );

  function sortBy(column) {
    direction = column === sorted ? -direction : column.rising ? 1 : -1;
    sorted = column;
    arrange();
    element.scrollTop = 0;
  }

  function arrange() {
    const matches = matcher(filter.value, (node) =>
      [node.name, node.module, node.sourceLine, node.op, node.placement, node.verdict, node.reason].join(" "),
    );
    const { key } = sorted;
    rows = store.nodes.filter((node) => SUBSETS[subset](node) && matches(node));
    rows.sort((a, b) => direction * (key(a) > key(b) ? 1 : key(a) < key(b) ? -1 : 0));
    columns = (store.run.twoModels ? LAYER_COLUMNS : COLUMNS).filter(({ compared, isUsed }) =>
      isUsed ? store.nodes.some(isUsed) : store.run.compared || !compared,
    );
    element.style.setProperty("--gx-columns", columns.map((column) => column.width).join(" "));
    const arrow = (column) => (column !== sorted ? "" : direction > 0 ? " ↑" : " ↓");
    fill(
      head,
      columns.map((column) => button(column.title + arrow(column), "Sort", () => sortBy(column))),
    );
    body.style.height = `${rows.length * ROW_HEIGHT}px`;
    total.textContent = count(rows.length, "row");
    paint();
  }

  function row(node, at) {
    const cells = columns.map(({ cell, key, isName }) =>
      isName ? h("span.name", {}, h("bdi", {}, key(node))) : h("span", {}, (cell ?? key)(node)),
    );
    const title = [node.name, node.module, node.sourceLine, node.reason].filter(Boolean).join("\n");
    const properties = { role: "row", "aria-selected": node === store.node, title };
    const line = h("div.table-row", { ...properties, onclick: () => store.select(node) }, cells);
    line.style.top = `${at * ROW_HEIGHT}px`;
    return line;
  }

  function paint() {
    const first = Math.max(0, Math.floor(element.scrollTop / ROW_HEIGHT) - 5);
    const shown = rows.slice(first, first + Math.ceil(element.clientHeight / ROW_HEIGHT) + 10);
    fill(
      body,
      shown.map((node, at) => row(node, first + at)),
    );
  }

  function reveal() {
    const top = rows.indexOf(store.node) * ROW_HEIGHT;
    const { scrollTop, clientHeight } = element;
    const isVisible = top >= scrollTop && top + 2 * ROW_HEIGHT <= scrollTop + clientHeight;
    if (top >= 0 && !isVisible) element.scrollTop = top - clientHeight / 2;
    paint();
  }

  store.on("load", arrange);
  store.on("select", reveal);
  new ResizeObserver(reveal).observe(element);
  return { element, tools: h("div.row", {}, filter, subsets, total) };
}
