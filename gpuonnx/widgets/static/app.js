// Puts the views together around one store.
import { h, tabs } from "./dom.js";
import { errorPlot } from "./error_plot.js";
import { graphView } from "./graph_view.js";
import { header } from "./header.js";
import { inspector } from "./inspector.js";
import { nodePanel } from "./node_panel.js";
import { searchBox } from "./search.js";
import { tableView } from "./table.js";
import { followTheme } from "./theme.js";

/** `action` is the host's own button. The views stay empty until `store.load`. */
export function explorer(store, action) {
  // The first attribute keeps JupyterLab's shortcuts out; the classes keep MathJax away from dollar signs.
  const root = h("div.explorer", { "data-lm-suppress-shortcuts": true, tabIndex: 0 });
  root.classList.add("tex2jax_ignore", "mathjax_ignore");
  followTheme(root, store);

  const views = { Graph: graphView(store), Table: tableView(store) };
  const show = (chosen) => {
    for (const [name, view] of Object.entries(views)) view.element.hidden = view.tools.hidden = name !== chosen;
  };
  show("Graph");
  const search = searchBox(store);
  const names = Object.keys(views).map((name) => [name, name]);
  const parts = Object.values(views);
  const toolbar = h(
    "div.toolbar",
    {},
    tabs(names, "Graph", show),
    search.element,
    parts.map((view) => view.tools),
  );
  const nodes = h(
    "section.nodes",
    {},
    toolbar,
    parts.map((view) => view.element),
    errorPlot(store),
  );
  root.append(header(store, action), h("div.middle", {}, nodes, nodePanel(store)), inspector(store));

  const data = () => store.nodes.filter((node) => node.isData);
  const keys = {
    n: () => store.move(store.culprits, 1),
    p: () => store.move(store.culprits, -1),
    j: () => store.move(data(), 1),
    k: () => store.move(data(), -1),
    "/": search.focus,
    ...views.Graph.keys,
  };
  root.addEventListener("keydown", (event) => {
    const isTyping = event.target.matches("input:not([type=checkbox], [type=range]), select");
    if (isTyping || event.ctrlKey || event.metaKey || event.altKey || !Object.hasOwn(keys, event.key)) return;
    event.preventDefault();
    event.stopPropagation();
    root.focus({ preventScroll: true }); // the key may rebuild the part that has the focus
    keys[event.key]();
  });
  return root;
}
