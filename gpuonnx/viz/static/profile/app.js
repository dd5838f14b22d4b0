// The profile: the explorer's graph and selection, with a timeline, memory charts and tables.
import { button, fill, h, tabs } from "../core/dom.js";
import { bindKeys, frame, mount } from "../core/frame.js";
import { pageContents, themeButton } from "../core/offline.js";
import { searchBox } from "../core/search.js";
import { Store } from "../core/store.js";
import { graphView } from "../graph/view.js";
import { laneChart, lifetimeChart, memoryChart, zoomDropdown } from "./charts.js";
import { TABLES, factsPanel, policyDropdown } from "./tables.js";

// A provider that compiles its partitions reports no copy and no buffer.
const NEED_TENSORS = ["Transfers", "Buckets", "What if"];

/** Turns the peak's name in the memory summary into a button. */
function withPeakLink(store, line) {
  const { peakText, policies } = store.run;
  const at = line.startsWith("Memory") ? line.indexOf(peakText) : -1;
  if (at < 0) return line;
  const link = button(peakText, "Select the peak", () => store.select(store.nodes[policies[0].peak]));
  return [line.slice(0, at), link, line.slice(at + peakText.length)];
}

/** Besides the explorer's events, the store emits "policy" for another allocator, and "zoom" for another range. */
function profile(contents, selected, action) {
  const store = new Store(async (question) => [[question, {}]]);
  Object.assign(store, { run: contents, policy: contents.policies[0], nodesShown: Infinity });
  store.on("load", () => {
    for (const node of store.nodes) {
      Object.assign(node, contents.facts[node.at]);
      node.time = node.times[contents.timed ? 0 : 1];
    }
    const slowest = store.nodes.reduce((most, node) => Math.max(most, node.time ?? 0), 0);
    for (const node of store.nodes) node.slowest = slowest;
  });
  const root = frame(store, "profile");

  const [graph, search] = [graphView(store), searchBox(store)];
  const [headline, ...lines] = contents.lines;
  const charts = contents.compiled
    ? { Overview: h("div", {}, laneChart(store)) }
    : { Overview: h("div", {}, laneChart(store), memoryChart(store)), Lifetimes: lifetimeChart(store) };
  const tables = Object.keys(TABLES).filter((name) => !(contents.compiled && NEED_TENSORS.includes(name)));
  const below = h("div.below");
  let shown = "Overview";
  const show = (name) => fill(below, charts[(shown = name)] ?? h("div.scrolls", {}, TABLES[name](store)));
  const names = [...Object.keys(charts), ...tables].map((name) => [name, name]);
  store.on("load policy", () => show(shown));
  root.append(
    h(
      "header",
      {},
      h("div.headline", {}, headline),
      action ?? h("span"),
      h(
        "div.findings",
        {},
        lines.map((line) => h("div", {}, withPeakLink(store, line))),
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
      h(
        "div.row",
        {},
        zoomDropdown(store, contents.facts.length),
        !contents.compiled && policyDropdown(store, contents.policies),
      ),
    ),
    below,
  );
  bindKeys(root, store, { "/": search.focus, ...graph.keys });
  store.load(contents, selected);
  return { root, store };
}

/** The notebook's entry point. */
export function render({ model, el }) {
  const { root, store } = profile(model.get("_contents"), model.get("selected"));
  mount(model, el, root);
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
  const contents = await pageContents();
  document.querySelector("main").replaceChildren(profile(contents, contents.opening, themeButton()).root);
}
