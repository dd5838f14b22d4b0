// Hit testing, tooltips and the breadcrumb of open scopes.
import { button, fill, h } from "../core/dom.js";
import { count } from "../core/format.js";
import { TITLE_HEIGHT } from "./layout.js";

const contains = (box, { x, y }) =>
  x >= box.left && x <= box.left + box.width && y >= box.top && y <= box.top + box.height;
export const titleOf = ({ left, top, width }) => ({ left, top, width, height: TITLE_HEIGHT });
export const nameOf = (item) => item.node?.name ?? item.path ?? item.label;

export function itemAt(scene, point) {
  const titled = scene.items.find((item) => item.isOpen && contains(titleOf(item), point));
  return (
    scene.stubs.find((stub) => contains(stub, point)) ??
    scene.items.find((item) => !item.isOpen && contains(item, point)) ??
    titled
  );
}

export function describe(item) {
  if (item.kind === "stub") return [item.side ? "Also read by" : "Also reads", ...item.others.slice(0, 12).map(nameOf)];
  if (item.kind === "scope")
    return [item.path, `${count(item.nodes.length, "node")}. Click to ${item.isOpen ? "fold" : "unfold"}.`];
  const { module, sourceLine, result, reason } = item.node ?? { result: `Model ${item.role}, ${item.result}` };
  return [nameOf(item), module, sourceLine, result, reason];
}

/** The open scopes around the middle of the view whose titles are off screen, each as a button that folds it. */
export function scopeTrail(fold) {
  const element = h("div.trail");
  let shown = [];
  function update({ items }, camera) {
    const { top, left } = camera.viewport;
    const scopes = items.filter(
      (item) => item.isOpen && contains(item, camera) && (item.top < top || item.left < left),
    );
    if (scopes.length === shown.length && scopes.every((scope, at) => scope === shown[at])) return;
    shown = scopes;
    fill(
      element,
      scopes.map((scope) => button(`▾ ${scope.label}`, `Fold ${scope.path}`, () => fold(scope))),
    );
  }
  return { element, update };
}
