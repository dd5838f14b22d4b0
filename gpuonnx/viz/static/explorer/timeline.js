// The tokens of a decoding loop, each under a bar for the error of its logits. A click opens that step.
import { fill, h, unbreakableNumbers } from "../core/dom.js";
import { clamp, count, errorText } from "../core/format.js";
import { VERDICTS } from "../core/theme.js";

const DECADES = 7; // the bars span errors from 1e-7 to 1
const MAX_PROMPT = 60;
const MAX_ROWS = 8;

const measure = (value) => Number(value ?? NaN);

function description(step, at) {
  const { culprit, tokens, sample } = step;
  const lines = [`Step ${at}: the logits are off by ${errorText(measure(step.error))}.`];
  for (const { text, cpu, margin } of tokens)
    if (cpu !== null) lines.push(`The CPU would choose “${cpu}” over “${text}”, by ${errorText(measure(margin))}.`);
  if (culprit) lines.push(`${count(culprit.count, "culprit")}: ${culprit.node}${culprit.count > 1 ? ", …" : ""}`);
  if (step.doubt) lines.push(`Not a pass: ${step.doubt}.`);
  if (sample === null) lines.push("Not checked node by node.");
  return lines.join("\n");
}

function stepButton(store, step, at) {
  const { culprit, tokens, sample } = step;
  const height = clamp(1 + Math.log10(measure(step.error)) / DECADES, 0, 1) || 0;
  const open = async () => {
    if (sample !== store.run.sample || store.wantedSample) await store.showSample(sample);
    if (culprit && sample === store.run.sample && !store.culprits.includes(store.node))
      store.select(store.find(culprit.node));
  };
  const token = ({ text, cpu }) => h("span.token", {}, h("span", {}, text), cpu !== null && h("span.cpu", {}, cpu));
  return h(
    "button.step",
    {
      type: "button",
      title: description(step, at),
      disabled: sample === null,
      onclick: open,
      "data-step": at,
      "data-verdict": culprit?.verdict ?? (sample === null || step.doubt ? "unchecked" : "ok"),
    },
    h("span.meter", {}, h("span", { style: `height: ${100 * height}%` })),
    h("span.count", {}, culprit ? `${VERDICTS[culprit.verdict].symbol} ${at}` : `${step.doubt ? "? " : ""}${at}`),
    tokens.slice(0, MAX_ROWS).map(token),
  );
}

function promptLines(prompts) {
  const ending = (text) => (text.length > MAX_PROMPT ? `…${text.slice(-MAX_PROMPT)}` : text);
  const lines = prompts.slice(0, MAX_ROWS).map((text) => h("span.token", {}, ending(text)));
  return lines.length > 0 && h("div.prompt", {}, h("span.meter"), h("span.count", {}, "prompt"), lines);
}

export function timeline(store) {
  const root = h("section.timeline", { hidden: true, "aria-label": "Tokens" });
  const strip = h("div.steps");
  let shown = null;
  let buttons = [];
  store.on("load", () => {
    const data = store.run.timeline;
    root.hidden = !data;
    if (data && data !== shown) {
      buttons = data.steps.map((step, at) => stepButton(store, step, at));
      const [first, ...rest] = data.summary;
      const rows = data.steps[0].tokens.length;
      fill(
        root,
        h("div.verdict-line", {}, first),
        rest.map((line) => h("div", {}, unbreakableNumbers(line))),
        fill(strip, promptLines(data.prompts), buttons),
        h(
          "div.legend-line",
          {},
          "Bars: the error of the logits, from 1e-7 to 1 on a log scale. ",
          h("span.cpu", {}, "Below a token"),
          ": what the CPU would choose. Click a token to open its step.",
          rows > MAX_ROWS && ` Showing ${MAX_ROWS} of ${rows} rows.`,
        ),
      );
    }
    const current = data?.steps.findIndex((step) => step.sample === store.run.sample);
    buttons.forEach((button, at) => button.setAttribute("aria-pressed", at === current));
    if (data && data !== shown) requestAnimationFrame(() => (strip.scrollTop = buttons[current].offsetTop));
    shown = data;
  });
  return root;
}
