// Finds a node by any words of its name, op type, module or source line, or of why it fell back to the CPU.
import { fill, h } from "./dom.js";
import { grouped } from "./format.js";

const MAX_SHOWN = 8;

export function matcher(query, textOf) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  return (node) => {
    const text = textOf(node).toLowerCase();
    return words.every((word) => text.includes(word));
  };
}

const searchedText = ({ name, op, module, sourceLine, placement, reason }) =>
  [name, op, module, sourceLine, placement === "cpu" ? `cpu fallback fell back ${reason}` : ""].join(" ");

export function searchBox(store) {
  let found = [];
  let active = 0;
  const input = h("input", { type: "search", placeholder: "Find a node  ( / )", "aria-label": "Find a node" });
  const list = h("div.matches", { role: "listbox", hidden: true, onmousedown: (event) => event.preventDefault() });

  function show() {
    const first = Math.max(0, active - MAX_SHOWN + 1);
    const option = (node) =>
      h(
        "div",
        { role: "option", "aria-selected": node === found[active], onclick: () => choose(node) },
        h("b", {}, node.op),
        " ",
        node.name,
        node.module && !node.name.startsWith("/") && h("span.muted", {}, ` in ${node.module}`),
        node.placement === "cpu" && h("span.muted", {}, " on the CPU"),
      );
    const total = h("div.muted", {}, `${grouped(found.length)} found`);
    fill(list, found.slice(first, first + MAX_SHOWN).map(option), total).hidden = !input.value.trim();
  }

  function choose(node) {
    input.closest(".gx-explorer").focus({ preventScroll: true });
    if (node) store.select(node);
  }

  input.oninput = input.onfocus = () => {
    const weight = (node) => (node.name === input.value.trim() ? 2 : Number(node.isData));
    found = store.nodes.filter(matcher(input.value, searchedText));
    found.sort((a, b) => weight(b) - weight(a));
    active = 0;
    show();
  };
  input.onblur = () => (list.hidden = true);
  input.onkeydown = (event) => {
    const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (event.key === "Enter" || event.key === "Escape") choose(event.key === "Enter" && found[active]);
    else if (move && found.length) {
      active = (active + move + found.length) % found.length;
      show();
    } else return;
    event.preventDefault();
    event.stopPropagation();
  };
  const focus = () => {
    input.focus();
    input.select();
  };
  return { element: h("div.search", {}, input, list), focus };
}
