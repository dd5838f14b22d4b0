// The graph: its controls, what is folded, and what a click does.
import { autoCanvas } from "../core/canvas.js";
import { button, dropdown, fill, h } from "../core/dom.js";
import { Camera } from "./camera.js";
import { COLOURINGS } from "./colours.js";
import { layOut } from "./layout.js";
import { minimap } from "./minimap.js";
import { paintGraph, stubsOf } from "./paint.js";
import { describe, itemAt, nameOf, scopeTrail, titleOf } from "./pointer.js";
import { neighbourhood, scopePaths, visibleGraph } from "./scopes.js";

const READABLE_ZOOM = 0.9;
const MAX_UNFOLDED = 16;
const MODES = [
  ["scopes", "Scopes"],
  ["open", "All unfolded"],
  ["near", "Neighbourhood"],
];

export function graphView(store) {
  const settings = { mode: "scopes", colouring: null, showsHost: false };
  const toggled = new Map(); // by scope path: whether the user has opened or closed it
  const revealed = new Set(); // the paths that are open only to show a selection, and fold when it moves far
  let [scene, paths] = [null, []];
  let pending = null; // a camera move that waits until the canvas has a size

  const { canvas, repaint } = autoCanvas("graph", "The model's graph", (context) => {
    pending?.();
    pending = null;
    const { viewport } = camera;
    context.scale(viewport.zoom, viewport.zoom);
    context.translate(-viewport.left, -viewport.top);
    paintGraph(context, scene, viewport, store.palette, scene.itemOfNode.get(store.node?.at));
    map.repaint();
    trail.update(scene, camera);
  });
  const camera = new Camera(canvas, repaint, (point) => activate(itemAt(scene, point)));
  const map = minimap(store, camera, () => scene);
  const [legend, colourings] = [h("div.row.graph-legend"), h("span")];
  const trail = scopeTrail(toggle);

  function rebuild() {
    const isShown = (node) => node.isData || node.isExit || settings.showsHost || node === store.node;
    const isNear = settings.mode === "near" && store.node;
    const nodes = isNear ? neighbourhood(store.nodes, store.node, isShown) : store.nodes.filter(isShown);
    const isOpen = (path) =>
      toggled.get(path) ?? (revealed.has(path) || settings.mode === "open" || nodes.length <= MAX_UNFOLDED);
    const graph = visibleGraph(store, nodes, (node) => (isNear ? [] : paths[node.at]), isOpen);
    scene = { ...graph, items: layOut(graph), stubs: stubsOf(graph.edges) };
    recolour();
  }

  function recolour() {
    const { look, legend: keys } = COLOURINGS[settings.colouring];
    for (const item of scene.items)
      item.look = item.isOpen || !item.nodes.length ? null : look(item.nodes, store.palette);
    fill(legend, keys?.());
    repaint();
  }

  function moveCamera(move) {
    pending = move;
    repaint();
  }

  function lookAt(item, isReset) {
    const { root } = scene;
    if (pending && !isReset) return lookAt(item, true);
    moveCamera(() => {
      const fitting = camera.zoomThatFits(root);
      if (isReset) camera.zoom = fitting > 0.7 ? fitting : READABLE_ZOOM;
      else if (camera.contains(item)) return;
      camera.zoom = Math.max(camera.zoom, 0.7);
      camera.centre(item ?? root, root);
    });
  }

  function reveal(isChanged) {
    const { node } = store;
    const isHidden = node && scene?.itemOfNode.get(node.at)?.node !== node;
    if (isHidden || isChanged) revealed.clear();
    for (const path of paths[node?.at] ?? []) {
      revealed.add(path);
      if (!toggled.get(path)) toggled.delete(path);
    }
    const isReset = isChanged || isHidden || settings.mode === "near";
    if (isReset) rebuild();
    if (node || isReset) lookAt(scene.itemOfNode.get(node?.at), isReset);
    repaint();
  }

  /** A scope opens and closes in place: its top stays where it is, or else scrolls into view. */
  function toggle(scope) {
    const isVisible = scope.top >= camera.viewport.top;
    const [left, top] = isVisible ? [scope.left + scope.width / 2, scope.top] : [camera.x, camera.y];
    toggled.set(scope.path, !scope.isOpen);
    rebuild();
    const now = scene.items.find((item) => item.path === scope.path);
    camera.moveTo(camera.x + now.left + now.width / 2 - left, camera.y + now.top - top);
  }

  function activate(item) {
    if (item?.kind === "node") store.select(item.node);
    else if (item?.kind === "scope") toggle(item);
    else if (item?.kind === "port") store.select(store.nodes[item.ends[0]] ?? null, item.label);
    else if (item?.kind === "stub") {
      const [other] = item.others;
      if (other.kind === "node") store.select(other.node);
      else camera.centre(other, scene.root);
    }
  }

  canvas.tabIndex = 0;
  canvas.addEventListener("pointermove", (event) => {
    const item = itemAt(scene, camera.pointAt(event));
    canvas.style.cursor = item ? "pointer" : "";
    canvas.title = item ? describe(item).filter(Boolean).join("\n") : "";
  });
  /** For scripts that drive the page: where a node or a scope is drawn, or null if it is not. */
  canvas.locate = (name) => {
    const item = scene.items.find((candidate) => nameOf(candidate) === name);
    const box = item?.isOpen ? titleOf(item) : item;
    const { left, top, zoom } = camera.viewport;
    return box && !pending
      ? { x: (box.left + box.width / 2 - left) * zoom, y: (box.top + box.height / 2 - top) * zoom }
      : null;
  };

  const set = (key, then) => (value) => {
    settings[key] = value;
    then();
  };
  const refold = () => {
    toggled.clear();
    reveal(true);
  };
  const fit = () =>
    moveCamera(() => {
      camera.zoom = camera.zoomThatFits(scene.root);
      camera.centre(scene.root, scene.root);
    });
  const keys = { "+": () => camera.zoomBy(1.4), "-": () => camera.zoomBy(1 / 1.4), f: fit };
  const host = h("input", { type: "checkbox", onchange: () => set("showsHost", () => reveal(true))(host.checked) });
  const tools = h(
    "div.row",
    {},
    dropdown("View", MODES, settings.mode, set("mode", refold)),
    colourings,
    h("label", { title: "Show constants and shape arithmetic" }, host, "shape nodes"),
  );
  const zoomer = h(
    "div.zoomer",
    {},
    button("+", "Zoom in (+, or Ctrl and the wheel)", keys["+"]),
    button("−", "Zoom out (-)", keys["-"]),
    button("Fit", "Show the whole graph (f)", fit),
  );

  store.on("load", () => {
    const suits = ({ compared, needs }) => (needs ? needs(store.run) : store.run.compared || !compared);
    const names = Object.keys(COLOURINGS).filter((name) => suits(COLOURINGS[name]));
    settings.colouring ??= names[0];
    const options = names.map((name) => [name, `Colour: ${name}`]);
    fill(colourings, dropdown("Colour", options, settings.colouring, set("colouring", recolour)));
    [scene, paths] = [null, scopePaths(store.nodes)];
  });
  store.on("select", () => reveal(!scene));
  store.on("theme", recolour);
  return { element: h("div.graph-view.view", {}, canvas, map.canvas, trail.element, legend, zoomer), tools, keys };
}
