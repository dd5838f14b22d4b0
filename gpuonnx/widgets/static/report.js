// The offline page's entry point: every answer that it has lies in the page.
import { explorer } from "./app.js";
import { button } from "./dom.js";
import { bytesOf } from "./plane.js";
import { Store } from "./store.js";

const ABSENT =
  "This is not in the report, which holds the worst slices of the culprits' tensors. A notebook shows all.";

export async function start() {
  const packed = new Blob([bytesOf(document.getElementById("contents").textContent)]);
  const contents = await new Response(packed.stream().pipeThrough(new DecompressionStream("gzip"))).json();
  for (const [, answer] of contents.answers) answer.shaders &&= answer.shaders.map((at) => contents.shaders[at]);

  const store = new Store(async (question) => [[question, { problem: ABSENT }]]);
  const page = document.documentElement;
  const root = explorer(
    store,
    button("Theme", "Switch between light and dark", () => {
      page.style.colorScheme = root.dataset.theme === "dark" ? "light" : "dark";
      page.setAttribute("theme", page.style.colorScheme);
    }),
  );
  document.querySelector("main").replaceChildren(root);
  store.load(contents, contents.nodes.name[contents.node]);
  root.focus({ preventScroll: true });
}
