// The button that makes the kernel write a culprit's reproducer, and its result.
import { button, fill, h } from "../core/dom.js";
import { isCulprit } from "../core/theme.js";
import { waitingNotice } from "../core/waiting.js";

/** Returns a function from a culprit to its controls. They are cached, so a result stays when its node is selected again. */
export function reproducer(store) {
  const made = new WeakMap();
  return (node) => {
    if (!store.run.canReproduce || !isCulprit(node.verdict)) return null;
    if (!made.has(node)) made.set(node, controls(store, node));
    return made.get(node);
  };
}

function controls(store, node) {
  const [shrink, anonymize] = [h("input", { type: "checkbox" }), h("input", { type: "checkbox" })];
  const result = h("div", { role: "status" });
  const start = button("Reproducer", "Write a small model, a script and a bug report to a new folder", async () => {
    start.disabled = true;
    fill(result, waitingNotice("Writing and running it…"));
    // Not store.ask, which would remember the answer and write nothing the second time.
    const [[, answer]] = await store.request(["repro", node.at, shrink.checked, anonymize.checked]);
    fill(result, h("div.hint", {}, answer.problem ?? answer.message));
    start.disabled = false;
  });
  const options = [
    h("label", { title: "Shrink the tensors as far as the fault still reproduces" }, shrink, "shrink"),
    h("label", { title: "Replace names, weights and inputs if the fault still reproduces" }, anonymize, "anonymize"),
  ];
  return h("div.reproducer", {}, h("div.row", {}, start, options), result);
}
