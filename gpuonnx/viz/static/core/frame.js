// The root element of a widget: its theme, its keys, and keeping the focus that they need.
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

/** `keys` maps each key to its action. */
export function bindKeys(root, keys) {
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

/** A control that is rebuilt or disabled drops the focus. It goes to the root, and then to that control's successor. */
function keepFocus(root, signal) {
  let focused = null;
  let label = null;
  let isRestoring = false;
  const leaveOrNote = ({ target }) => {
    if (isRestoring) return;
    focused = root.contains(target) ? target : null;
    label = focused?.getAttribute("aria-label");
  };
  for (const event of ["focusin", "pointerdown"])
    document.addEventListener(event, leaveOrNote, { capture: true, signal });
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

/** Puts a widget into its notebook element, and hides the static output that stands in for it. */
export function mount(model, element, root) {
  element.classList.add("gx-host");
  element.append(h("style", {}, `.${model.get("stand_in")} { display: none; }`), root);
}
