// The ways to colour the graph. Each turns the nodes of an item into a look, { fill, line, ink, mark, note }.
import { h } from "../core/dom.js";
import { errorText, timeText } from "../core/format.js";
import { blend, css, errorScale, gradient, inkOn, rgb } from "../core/scales.js";
import { VERDICTS, isCulprit } from "../core/theme.js";

const [LEAST_POWER, MOST_POWER] = [-8, 0];
const PLACEMENTS = { cpu: "inherited", none: "mismatch", gpu: "ok", "?": "unchecked", host: "unchecked" }; // most telling first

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
  const colour = errorScale(Math.min(1, Math.sqrt(time / (nodes[0].slowest || 1))));
  const note = `${timed.length < nodes.length ? "over " : ""}${timeText(time)}`;
  return { fill: css(colour), line: palette.edge, solid: css(colour), ink: inkOn(colour), note };
}

function timeLegend() {
  const ramp = h("span.ramp");
  ramp.style.background = gradient(errorScale);
  return ["0", ramp, "the slowest node"];
}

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
