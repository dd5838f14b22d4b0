// The ways to colour the graph. Each turns the nodes of an item into a look, { fill, line, ink, mark, note }.
import { h } from "./dom.js";
import { errorText } from "./format.js";
import { blend, css, errorScale, gradient, inkOn, rgb } from "./scales.js";
import { VERDICTS, isCulprit } from "./theme.js";

const [LEAST_POWER, MOST_POWER] = [-8, 0];
const PLACEMENTS = { cpu: "inherited", none: "mismatch", gpu: "ok", host: "unchecked" }; // most telling first

function tinted(palette, colour, mark) {
  return {
    fill: css(blend(rgb(palette.page), rgb(colour), 0.13)),
    line: colour,
    ink: palette.text,
    mark,
    markInk: colour,
  };
}

function worstVerdict(nodes) {
  const data = nodes.filter((node) => node.isData);
  const worse = (a, b) => (VERDICTS[b.verdict].rank > VERDICTS[a.verdict].rank ? b : a);
  return (data.length ? data : nodes).reduce(worse).verdict;
}

function byVerdict(nodes, palette) {
  const verdict = worstVerdict(nodes);
  const [colour, mark] = [palette[verdict], VERDICTS[verdict].symbol];
  const loud = isCulprit(verdict) && { fill: colour, ink: inkOn(rgb(colour)), markInk: inkOn(rgb(colour)) };
  return { ...tinted(palette, colour, mark), ...loud };
}

function byError(key) {
  const look = (nodes, palette) => {
    const error = nodes.reduce((most, node) => (Number.isNaN(node[key]) ? most : Math.max(most, node[key])), -1);
    const mark = VERDICTS[worstVerdict(nodes)].symbol;
    if (error < 0) return { ...tinted(palette, palette.unchecked, mark), note: "not measured" };
    const colour = errorScale((Math.log10(error) - LEAST_POWER) / (MOST_POWER - LEAST_POWER));
    const ink = inkOn(colour);
    return {
      fill: css(colour),
      line: palette.edge,
      solid: css(colour),
      ink,
      mark,
      markInk: ink,
      note: errorText(error),
    };
  };
  const legend = () => {
    const ramp = h("span.ramp");
    ramp.style.background = gradient(errorScale);
    return [`1e${LEAST_POWER}`, ramp, "1"];
  };
  return { look, legend, compared: true };
}

function byPlacement(nodes, palette) {
  if (nodes.some((node) => node.verdict === "error")) return byVerdict(nodes, palette);
  const placement = Object.keys(PLACEMENTS).find((place) => nodes.some((node) => node.placement === place));
  const there = nodes.filter((node) => node.placement === placement).length;
  const note = nodes.length > 1 ? `${there} of ${nodes.length} on ${placement}` : null;
  return {
    ...tinted(palette, palette[PLACEMENTS[placement]], placement === "none" ? "–" : placement[0].toUpperCase()),
    note,
  };
}

export const COLOURINGS = {
  verdict: { look: byVerdict, compared: true }, // the tally in the header is its legend
  "own error": byError("own"),
  "total error": byError("total"),
  placement: {
    look: byPlacement,
    legend: () =>
      ["gpu", "cpu", "host"].map((place) =>
        h("span.badge", { "data-verdict": PLACEMENTS[place] }, `${place[0].toUpperCase()} ${place}`),
      ),
  },
};
