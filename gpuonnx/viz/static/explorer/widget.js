// The notebook's entry point: questions go to the kernel, and the selection is a trait.
import { button, h } from "../core/dom.js";
import { mount } from "../core/frame.js";
import { Store } from "../core/store.js";
import { explorer } from "./app.js";

const GONE = "The kernel that held this result is gone. Run the cell again.";

export function render({ model, el }) {
  const waiting = new Map();
  const notice = h("div.gone", { role: "alert", hidden: true }, GONE);
  const settle = (id, answers) => {
    const { question, resolve } = waiting.get(id) ?? {};
    resolve?.(answers ?? [[question, { problem: GONE }]]);
    waiting.delete(id);
  };
  const giveUp = () => {
    notice.hidden = false;
    for (const id of [...waiting.keys()]) settle(id);
  };
  const attempt = (action) => {
    try {
      if (notice.hidden) return action();
    } catch {
      // The kernel was shut down, or the widget was restored from a saved notebook.
    }
    giveUp();
  };
  const send = (message) => attempt(() => model.send(message));
  const store = new Store(
    (question, sample) =>
      new Promise((resolve) => {
        const id = Math.random().toString(36); // unique across views, which all receive every answer
        waiting.set(id, { question, resolve });
        send({ kind: "ask", id, question, sample });
      }),
  );
  const listeners = {
    "msg:custom": ({ id, answers }) => settle(id, answers),
    comm_live_update: giveUp, // JupyterLab fires this when the kernel restarts
    "change:_contents": () => store.load(model.get("_contents"), model.get("selected")),
    "change:selected": () => {
      const isCurrent = store.run.revision === model.get("_contents").revision;
      const node = store.find(model.get("selected"));
      if (isCurrent && node !== store.node) store.select(node);
    },
  };
  const close = button("Close", "Close the explorer and free its tensors", () => send({ kind: "close" }));
  const root = explorer(store, close);
  root.prepend(notice);
  mount(model, el, root);
  listeners["change:_contents"]();
  store.on("select", () => {
    model.set("selected", store.node?.name ?? "");
    attempt(() => model.save_changes());
  });
  for (const [event, listener] of Object.entries(listeners)) model.on(event, listener);
  send({ kind: "shown" });

  return () => {
    for (const [event, listener] of Object.entries(listeners)) model.off(event, listener);
    store.dispose();
    send({ kind: "hidden" });
  };
}
