// The menu of a diff's samples. It keeps naming the displayed sample until the requested one has arrived.
import { fill, h } from "../core/dom.js";
import { waitingNotice } from "../core/waiting.js";

export function sampleMenu(store) {
  const menu = h("select", { "aria-label": "Sample" });
  const status = h("div.sample-status", { role: "status" });
  menu.onchange = () => store.showSample(menu.selectedIndex);
  store.on("load sample", () => {
    const { samples, sample } = store.run;
    fill(
      menu,
      samples.map((label) => h("option", {}, label)),
    );
    menu.selectedIndex = sample;
    menu.hidden = !samples.length;
    const { position, problem } = store.wantedSample ?? {};
    fill(status, problem ?? (position >= 0 && waitingNotice(`Waiting for the kernel to show ${samples[position]}…`)));
  });
  return { menu, status };
}
