// The root element of a widget: its theme, keyboard shortcuts and focus handling.
import { h } from "./dom.js";
import { followTheme } from "./theme.js";

export function frame(store, ...classes) {
  // The first attribute keeps JupyterLab's shortcuts out; the classes keep MathJax away from dollar signs.
  const root = h(["div.explorer", ...classes].join("."), { "data-lm-suppress-shortcuts": true, tabIndex: 0 });
  root.classList.add("tex2jax_ignore", "mathjax_ignore");
  followTheme(root, store);
  keepFocus(root, store.signal);
  return root;
}

/** Binds the keys that every widget has, and `extra`, which maps more keys to their actions. */
export function bindKeys(root, store, extra) {
  const keys = { j: () => store.move(store.dataNodes, 1), k: () => store.move(store.dataNodes, -1), ...extra };
  root.addEventListener("keydown", (event) => {
    const isControl = event.target.matches("input, select");
    if (isControl && event.key.startsWith("Arrow")) event.stopPropagation(); // or the notebook moves to the next cell
    const isTyping = event.target.matches("input:not([type=checkbox], [type=range])");
    if (isTyping || event.ctrlKey || event.metaKey || event.altKey || !Object.hasOwn(keys, event.key)) return;
    event.preventDefault();
    event.stopPropagation();
    root.focus({ preventScroll: true });
    keys[event.key]();
  });
}

/** A control that is rebuilt or disabled loses the focus. Move it to the root, then to the control's replacement. */
function keepFocus(root, signal) {
  let focused = null;
  let label = null;
  let isRestoring = false;
  const trackFocus = ({ target }) => {
    if (isRestoring) return;
    focused = root.contains(target) ? target : null;
    label = focused?.getAttribute("aria-label");
  };
  for (const event of ["focusin", "pointerdown"])
    document.addEventListener(event, trackFocus, { capture: true, signal });
  const observer = new MutationObserver(() => {
    if (!focused || (focused.isConnected && !focused.disabled)) return;
    const successor = label && [...root.querySelectorAll("[aria-label]")].findLast((each) => each.ariaLabel === label);
    isRestoring = true;
    (successor || root).focus({ preventScroll: true });
    isRestoring = false;
    if (successor || !label) focused = successor || root;
  });
  observer.observe(root, { childList: true, subtree: true, attributeFilter: ["disabled"] });
  signal.addEventListener("abort", () => observer.disconnect());
}

/** Puts a widget into its notebook element, and hides its static fallback output. */
export function mount(model, element, root) {
  element.classList.add("gx-host");
  element.append(h("style", {}, `.${model.get("fallback_class")} { display: none; }`), root);
}
