// The profile: the explorer's graph and selection, with lanes, memory and tables around them.
import { button, fill, h, tabs } from "./dom.js";
import { graphView } from "./graph_view.js";
import { bytesOf } from "./plane.js";
import { laneChart, lifetimeChart, memoryChart, reachChooser } from "./profile_charts.js";
import { TABLES, factsPanel, policyChooser } from "./profile_tables.js";
import { searchBox } from "./search.js";
import { Store } from "./store.js";
import { followTheme } from "./theme.js";

/** Besides the explorer's events, the store emits "policy" for another allocator, and "reach" for another zoom. */
function profile(contents, selected, action) {
  const store = new Store(async (question) => [[question, {}]]);
  Object.assign(store, { policy: contents.policies[0], reach: Infinity });
  store.on("load", () => {
    for (const node of store.nodes) {
      Object.assign(node, contents.facts[node.at]);
      node.time = node.times[contents.timed ? 0 : 1];
    }
    const slowest = store.nodes.reduce((most, node) => Math.max(most, node.time ?? 0), 0);
    for (const node of store.nodes) node.slowest = slowest;
  });
  const root = h("div.explorer.profile", { "data-lm-suppress-shortcuts": true, tabIndex: 0 });
  root.classList.add("tex2jax_ignore", "mathjax_ignore");
  followTheme(root, store);

  const [graph, search] = [graphView(store), searchBox(store)];
  const [headline, ...lines] = contents.lines;
  const charts = { Overview: h("div", {}, laneChart(store), memoryChart(store)), Lifetimes: lifetimeChart(store) };
  const below = h("div.below");
  let shown = "Overview";
  const show = (name) => fill(below, charts[(shown = name)] ?? h("div.scrolls", {}, TABLES[name](store)));
  const names = [...Object.keys(charts), ...Object.keys(TABLES)].map((name) => [name, name]);
  store.on("load policy", () => show(shown));
  root.append(
    h(
      "header",
      {},
      h("div.headline", {}, headline),
      action?.(root) ?? h("span"),
      h(
        "div.findings",
        {},
        lines.map((line) => h("div", {}, line)),
      ),
    ),
    h(
      "div.middle",
      {},
      h("section.nodes", {}, h("div.toolbar", {}, search.element, graph.tools), graph.element),
      factsPanel(store),
    ),
    h(
      "div.toolbar.parts",
      {},
      tabs(names, shown, show),
      h("div.row", {}, reachChooser(store, contents.facts.length), policyChooser(store, contents.policies)),
    ),
    below,
  );
  const step = (direction) => () =>
    store.move(
      store.nodes.filter((node) => node.isData),
      direction,
    );
  const keys = { j: step(1), k: step(-1), "/": search.focus, ...graph.keys };
  root.addEventListener("keydown", (event) => {
    const isOthers = event.target.matches("input, select") || event.ctrlKey || event.metaKey || event.altKey;
    if (isOthers || !Object.hasOwn(keys, event.key)) return;
    event.preventDefault();
    keys[event.key]();
  });
  store.load(contents, selected);
  return { root, store };
}

/** The notebook's entry point. */
export function render({ model, el }) {
  const { root, store } = profile(model.get("_contents"), model.get("selected"));
  el.append(h("style", {}, `.${model.get("stand_in")} { display: none; }`), root);
  const follow = () =>
    model.get("selected") !== (store.node?.name ?? "") && store.select(store.find(model.get("selected")));
  model.on("change:selected", follow);
  store.on("select", () => {
    model.set("selected", store.node?.name ?? "");
    model.save_changes();
  });
  return () => {
    model.off("change:selected", follow);
    store.dispose();
  };
}

/** The offline page's entry point. */
export async function start() {
  const packed = new Blob([bytesOf(document.getElementById("contents").textContent)]);
  const contents = await new Response(packed.stream().pipeThrough(new DecompressionStream("gzip"))).json();
  const page = document.documentElement;
  const theme = (root) =>
    button("Theme", "Switch between light and dark", () =>
      page.setAttribute("theme", (page.style.colorScheme = root.dataset.theme === "dark" ? "light" : "dark")),
    );
  document.querySelector("main").replaceChildren(profile(contents, contents.opening, theme).root);
}
