// The offline page's entry point: all answers are embedded in the page.
import { pageContents, themeButton } from "../core/offline.js";
import { Store } from "../core/store.js";
import { explorer } from "./app.js";

const ABSENT =
  "This is not in the report, which holds the worst slices of the culprits' tensors. A notebook shows all.";

export async function start() {
  const { runs, first, pool, shaders } = await pageContents();
  for (const answer of pool) answer.shaders &&= answer.shaders.map((at) => shaders[at]);
  for (const run of runs) {
    run.answers = run.answers.map(([question, at]) => [question, pool[at]]);
    run.isOffline = true;
  }
  const store = new Store(async (question, sample) => [
    [question, question[0] === "sample" ? runs[sample] : { problem: ABSENT }],
  ]);
  const root = explorer(store, themeButton());
  document.querySelector("main").replaceChildren(root);
  store.load(runs[first], runs[first].nodes.name[runs[first].opening]);
  root.focus({ preventScroll: true });
}
