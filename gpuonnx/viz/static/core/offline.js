// What the two offline pages share.
import { button } from "./dom.js";
import { bytesOf } from "./format.js";

export function pageContents() {
  const packed = new Blob([bytesOf(document.getElementById("contents").textContent)]);
  return new Response(packed.stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

export function themeButton() {
  return button("Theme", "Switch between light and dark", ({ target }) => {
    const page = document.documentElement;
    page.style.colorScheme = target.closest(".gx-explorer").dataset.theme === "dark" ? "light" : "dark";
    page.setAttribute("theme", page.style.colorScheme);
  });
}
