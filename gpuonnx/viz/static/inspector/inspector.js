// The tensor inspector: a slice, a histogram, statistics and the worst elements.
import { dropdown, fill, h, swatch, table, tableRow } from "../core/dom.js";
import { clamp, count, grouped, indexText, numberText } from "../core/format.js";
import { latestAnswer } from "../core/waiting.js";
import { SPECIAL_COLOURS } from "./heatmap.js";
import { histogram } from "./histogram.js";
import { sliceView } from "./slice_view.js";

function comparison({ labels, size, wrong, differing }) {
  const all = count(size, "element");
  if (wrong) return h("b", { "data-verdict": "mismatch" }, `✕ ${grouped(wrong)} of ${all} wrong`);
  if (labels.length < 2 || differing === undefined) return null;
  return h("span", {}, differing ? `${grouped(differing)} of ${all} not identical` : "identical");
}

function statistics({ labels, statistics: all }) {
  const kinds = Object.keys(SPECIAL_COLOURS).filter((kind) => all.some(({ special }) => special[kind]));
  const key = (kind) => [swatch(SPECIAL_COLOURS[kind]), kind];
  const rows = all.map(({ min, max, mean, special }, at) =>
    tableRow([
      labels[at],
      ...[min, max, mean].map((value) => (value === null ? "–" : numberText(Number(value)))),
      ...kinds.map((kind) => grouped(special[kind])),
    ]),
  );
  return table(["", "min", "max", "mean", ...kinds.map(key)], rows);
}

function notable({ notable: elements, labels, differing }, goTo) {
  const rows = elements.map(({ index, cells }) => {
    const open = () => goTo(index);
    const properties = {
      tabIndex: 0,
      title: "Show this element",
      onclick: open,
      onkeydown: ({ key }) => key === "Enter" && open(),
    };
    return tableRow([h("span.index", {}, indexText(index)), ...cells], properties);
  });
  const head = [differing ? "Worst elements" : "Largest elements", ...labels, ...(labels[1] ? ["difference"] : [])];
  return h("div.notable", {}, table(head, rows));
}

/** A table for values that have no heatmap: text, maps, and values with no elements. */
function texts({ texts: columns, labels, size }) {
  const [first] = columns;
  if (!first.length) return h("p.muted", {}, "This value has no elements.");
  const rows = first.map((_, at) => tableRow([at, ...columns.map((column) => column[at])]));
  const more = size > first.length && h("p.muted", {}, `The first ${first.length} of ${grouped(size)}.`);
  return h("div.texts", {}, table(["flat index", ...labels], rows), more);
}

export function inspector(store) {
  const element = h("section.inspector");
  const ask = latestAnswer(store, element);
  let repaints = [];

  async function show(basis = "own", item = 0) {
    const choice = [store.tensor, basis, item];
    repaints = [];
    const summary = await ask(store.tensor && ["tensor", ...choice]);
    if (!summary) return;
    const name = h("b.tensor-name", {}, choice[0]);
    if (!summary.text)
      return fill(
        element,
        h("div.row", {}, name),
        h("p.muted", {}, summary.problem ?? store.problem ?? "There is no tensor to show."),
      );

    // Ask for the first comparison as "own", which is the key of its cached answer.
    const compare = (chosen) => show(chosen === summary.bases[0][0] ? "own" : chosen, item);
    const against =
      summary.bases.length > 1 ? dropdown("Against", summary.bases, summary.basis, compare) : summary.bases[0]?.[1];
    const pick = ({ target }) => show(basis, clamp(Math.round(Number(target.value)), 0, summary.items - 1));
    const head = h(
      "div.row.tensor-head",
      {},
      name,
      h("span.muted", {}, summary.text),
      summary.items > 0 &&
        h(
          "label",
          {},
          "item",
          h("input", { type: "number", "aria-label": "Item", value: item, onchange: pick }),
          `of ${summary.items}`,
        ),
      comparison(summary),
      against && h("label", {}, "against", h("span", {}, against)),
      summary.note && h("span.muted", {}, summary.note),
    );
    if (summary.texts) return fill(element, head, texts(summary));

    const slice = sliceView(store, choice, summary);
    const spread = histogram(store, summary.histogram);
    const [bars, line] = summary.labels;
    const key = h("div.muted.key", {}, line ? `bars: ${bars}; line: ${line}; log counts` : "log counts");
    repaints = [slice.draw, spread.repaint];
    const figures = h(
      "div.figures",
      {},
      notable(summary, slice.goTo),
      h("div.spread", {}, spread.canvas, key, statistics(summary)),
    );
    fill(element, head, slice.controls, slice.element, summary.size > 1 && figures);
  }

  store.on("tensor", () => show());
  store.on("theme", () => repaints.forEach((repaint) => repaint()));
  return element;
}
