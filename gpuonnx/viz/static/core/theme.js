// Colours and symbols, after Okabe and Ito. Each verdict has a symbol too, so none depends on colour alone.

export const VERDICTS = {
  error: { symbol: "!", rank: 5 },
  mismatch: { symbol: "✕", rank: 4 },
  overflow: { symbol: "▲", rank: 3 },
  unstable: { symbol: "≈", rank: 2.5 },
  inherited: { symbol: "↓", rank: 2 },
  // Above "ok", so that a folded scope never looks better checked than it is.
  unchecked: { symbol: "?", rank: 1 },
  ok: { symbol: "✓", rank: 0 },
};

export const isCulprit = (verdict) => VERDICTS[verdict].rank >= VERDICTS.unstable.rank;

const PALETTES = {
  light: {
    page: "#ffffff",
    panel: "#f5f6f8",
    text: "#1b1f24",
    muted: "#59626d",
    line: "#d5d9df",
    edge: "#8a939e",
    accent: "#0b63c5",
    ok: "#0072b2",
    inherited: "#a86f00",
    unchecked: "#6b7480",
    mismatch: "#c8410b",
    error: "#a3195b",
    overflow: "#7b3fbf",
    unstable: "#96309e",
  },
  dark: {
    page: "#16181c",
    panel: "#20242a",
    text: "#e7eaee",
    muted: "#a0a9b4",
    line: "#3a4049",
    edge: "#737d89",
    accent: "#79b8ff",
    ok: "#56b4e9",
    inherited: "#e6b422",
    unchecked: "#98a1ac",
    mismatch: "#ff7f4d",
    error: "#ff85b8",
    overflow: "#c39bff",
    unstable: "#e39bf0",
  },
};

export const SANS = 'system-ui, -apple-system, "Segoe UI", "Liberation Sans", sans-serif';

function isDark() {
  const { dataset, classList } = document.body;
  const declared = document.documentElement.getAttribute("theme"); // Colab, and the report's own switch
  if (dataset.jpThemeLight) return dataset.jpThemeLight === "false";
  if (dataset.vscodeThemeKind) return !dataset.vscodeThemeKind.endsWith("light");
  if (classList.contains("vscode-dark") || classList.contains("vscode-light")) return classList.contains("vscode-dark");
  return declared ? declared === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
}

/** Keeps `store.palette` and the root's CSS variables in sync with the page's theme. */
export function followTheme(root, store) {
  const apply = () => {
    const theme = isDark() ? "dark" : "light";
    if (root.dataset.theme === theme) return;
    root.dataset.theme = root.style.colorScheme = theme;
    store.palette = PALETTES[theme];
    for (const [name, colour] of Object.entries(store.palette)) root.style.setProperty(`--gx-${name}`, colour);
    store.emit("theme");
  };
  const observer = new MutationObserver(apply);
  for (const element of [document.body, document.documentElement]) observer.observe(element, { attributes: true });
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", apply, { signal: store.signal });
  store.signal.addEventListener("abort", () => observer.disconnect());
  apply();
}
