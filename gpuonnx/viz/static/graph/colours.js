// The graph's colour schemes. Each maps the nodes of an item to a look, { fill, line, text, mark, note }.
import { colourBar, h } from "../core/dom.js";
import { errorText, timeText } from "../core/format.js";
import { blend, css, errorScale, gradient, textColourOn, rgb } from "../core/scales.js";
import { VERDICTS, isCulprit } from "../core/theme.js";

const [MIN_POWER, MAX_POWER] = [-8, 0];
const PLACEMENTS = { cpu: "inherited", none: "mismatch", gpu: "ok", "?": "unchecked", host: "unchecked" }; // by priority

function tinted(palette, colour, mark) {
  return {
    fill: css(blend(rgb(palette.page), rgb(colour), 0.13)),
    line: colour,
    text: palette.text,
    mark,
    markText: colour,
  };
}

function shaded(palette, share, note) {
  const colour = errorScale(share);
  const text = textColourOn(colour);
  return { fill: css(colour), line: palette.edge, solid: css(colour), text, markText: text, note };
}

const scaleLegend = (low, high) => () => [low, colourBar(gradient(errorScale)), high];

function worstVerdict(nodes) {
  const data = nodes.filter((node) => node.isData);
  const worse = (a, b) => (VERDICTS[b.verdict].rank > VERDICTS[a.verdict].rank ? b : a);
  return (data.length ? data : nodes).reduce(worse).verdict;
}

function byVerdict(nodes, palette) {
  const verdict = worstVerdict(nodes);
  const [colour, mark] = [palette[verdict], VERDICTS[verdict].symbol];
  const highlight = isCulprit(verdict) && {
    fill: colour,
    text: textColourOn(rgb(colour)),
    markText: textColourOn(rgb(colour)),
  };
  return { ...tinted(palette, colour, mark), ...highlight };
}

function byError(key) {
  const look = (nodes, palette) => {
    const error = nodes.reduce((most, node) => (Number.isNaN(node[key]) ? most : Math.max(most, node[key])), -1);
    const mark = VERDICTS[worstVerdict(nodes)].symbol;
    if (error < 0) return { ...tinted(palette, palette.unchecked, mark), note: "not measured" };
    const share = (Math.log10(error) - MIN_POWER) / (MAX_POWER - MIN_POWER);
    return { ...shaded(palette, share, errorText(error)), mark };
  };
  return { look, legend: scaleLegend(`1e${MIN_POWER}`, "1"), compared: true };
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

/** The placement, with the partitions that the nodes lie in. */
function byPartition(nodes, palette) {
  const numbers = nodes.map((node) => node.partition).filter((number) => number !== null);
  const [first, last] = [numbers[0], numbers.at(-1)];
  const note = first === last ? `partition ${first}` : `partitions ${first} to ${last}`;
  return { ...byPlacement(nodes, palette), ...(numbers.length && { note }) };
}

function byTime(nodes, palette) {
  const timed = nodes.filter((node) => node.time !== null);
  if (!timed.length) return { ...tinted(palette, palette.unchecked), note: "time unknown" };
  const time = timed.reduce((sum, node) => sum + node.time, 0);
  const note = `${timed.length < nodes.length ? "over " : ""}${timeText(time)}`;
  return shaded(palette, Math.sqrt(time / (nodes[0].slowest || 1)), note);
}

const timeLegend = scaleLegend("0", "the slowest node");

export const COLOURINGS = {
  verdict: { look: byVerdict, compared: true }, // the tally in the header is its legend
  "own error": byError("own"),
  "total error": byError("total"),
  partition: { look: byPartition, legend: () => COLOURINGS.placement.legend(), needs: (run) => run.profiled },
  placement: {
    look: byPlacement,
    legend: () =>
      ["gpu", "cpu", "host"].map((place) =>
        h("span.badge", { "data-verdict": PLACEMENTS[place] }, `${place[0].toUpperCase()} ${place}`),
      ),
  },
  "GPU time": { look: byTime, legend: timeLegend, needs: (run) => run.timed },
  "CPU time": { look: byTime, legend: timeLegend, needs: (run) => run.profiled && !run.timed },
};
