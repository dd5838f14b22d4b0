// Assembles the explorer's views around one store.
import { h, tabs } from "../core/dom.js";
import { bindKeys, frame } from "../core/frame.js";
import { searchBox } from "../core/search.js";
import { graphView } from "../graph/view.js";
import { inspector } from "../inspector/inspector.js";
import { errorPlot } from "./error_plot.js";
import { header } from "./header.js";
import { nodePanel } from "./node_panel.js";
import { sqnrPlot } from "./sqnr_plot.js";
import { tableView } from "./table.js";
import { timeline } from "./timeline.js";

/** `action` is the host's own button. The views stay empty until `store.load`. */
export function explorer(store, action) {
  const root = frame(store);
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
    sqnrPlot(store),
  );
  root.append(timeline(store), header(store, action), h("div.middle", {}, nodes, nodePanel(store)), inspector(store));

  bindKeys(root, store, {
    n: () => store.move(store.culprits, 1),
    p: () => store.move(store.culprits, -1),
    "/": search.focus,
    ...views.Graph.keys,
  });
  return root;
}
