// The notebook's entry point: questions go to the kernel, and the selection is a trait.
import { explorer } from "./app.js";
import { button, fill, h } from "./dom.js";
import { Store } from "./store.js";

export function render({ model, el }) {
  const waiting = new Map();
  const send = (message) => {
    try {
      model.send(message);
    } catch {
      // A widget restored from a saved notebook has no kernel. It still shows what it was given.
    }
  };
  const store = new Store(
    (question) =>
      new Promise((resolve) => {
        const id = Math.random().toString(36); // every view of this widget hears every answer
        waiting.set(id, resolve);
        send({ kind: "ask", id, question });
      }),
  );
  const listeners = {
    "msg:custom": ({ id, answers }) => {
      waiting.get(id)?.(answers);
      waiting.delete(id);
    },
    "change:_contents": () => store.load(model.get("_contents"), model.get("selected")),
    "change:selected": () => {
      const isCurrent = store.run.edition === model.get("_contents").edition;
      const node = store.find(model.get("selected"));
      if (isCurrent && node !== store.node) store.select(node);
    },
  };
  const hider = document.createElement("style");
  hider.textContent = `.${model.get("stand_in")} { display: none; }`;
  const samples = h("select", { "aria-label": "Sample" });
  samples.addEventListener("change", () => send({ kind: "sample", position: samples.selectedIndex }));
  store.on("load", () => {
    const options = store.run.samples.map((label) => h("option", {}, label));
    fill(samples, options);
    samples.selectedIndex = store.run.sample;
    samples.hidden = !options.length;
  });
  const close = button("Close", "Close the explorer and free its tensors", () => send({ kind: "close" }));
  el.append(hider, explorer(store, [samples, close]));
  listeners["change:_contents"]();
  store.on("select", () => {
    model.set("selected", store.node?.name ?? "");
    model.save_changes();
  });
  for (const [event, listener] of Object.entries(listeners)) model.on(event, listener);
  send({ kind: "shown" });

  return () => {
    for (const [event, listener] of Object.entries(listeners)) model.off(event, listener);
    store.dispose();
    send({ kind: "hidden" });
  };
}
