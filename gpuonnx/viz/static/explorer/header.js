// The headline, the tally of verdicts, and the links to the culprits.
import { button, fill, h, unbreakableNumbers } from "../core/dom.js";
import { errorText, grouped } from "../core/format.js";
import { VERDICTS } from "../core/theme.js";
import { sampleMenu } from "./sample_menu.js";

const KEYS = "n, p: next and previous culprit\nj, k: next and previous node\n/: search\n+, -, f: zoom and fit";
const MAX_NAMED = 3;

export function badge(verdict, text = verdict) {
  return h("span.badge", { "data-verdict": verdict }, `${VERDICTS[verdict].symbol} ${text}`);
}

function verdictButtons(store) {
  const verdicts = Object.keys(VERDICTS).filter((verdict) => store.run.compared || verdict === "error");
  return verdicts.map((verdict) => {
    const found = store.dataNodes.filter((node) => node.verdict === verdict);
    const label = badge(verdict, `${grouped(found.length)} ${verdict}`);
    return found.length > 0 && button(label, `Go to the next ${verdict} node`, () => store.move(found, 1));
  });
}

/** A link to the first of a group of similar culprits. */
function culpritLink(store, [node, ...others]) {
  const { name, groupSize, impact, verdict } = node;
  const group = store.run.twoRuns ? `somewhere in ${groupSize} nodes` : `${groupSize} nodes together`;
  const remarks = [
    impact === 0 ? "changes no output" : Number.isFinite(impact) && `impact ${errorText(impact)}`,
    others.length > 0 && `${grouped(others.length)} more ${node.op} like it`,
  ].filter(Boolean);
  const label = [
    h("b", { "data-verdict": verdict }, VERDICTS[verdict].symbol),
    groupSize > 1 ? ` ${group}, ending at ${name}` : ` ${name}`,
    remarks.length > 0 && h("span.remark", {}, unbreakableNumbers(` (${remarks.join(", ")})`)),
  ];
  return button(label, verdict, () => store.select(node));
}

function culpritLines(store) {
  const line = (label, groups) => {
    const more = groups.slice(MAX_NAMED).flat().length;
    const links = groups.slice(0, MAX_NAMED).map((group) => culpritLink(store, group));
    return links.length > 0 && h("div.row", {}, label, links, more > 0 && `and ${grouped(more)} more`);
  };
  const isFew = store.culprits.length <= MAX_NAMED;
  const groups = isFew ? store.likeCulprits.flat().map((node) => [node]) : store.likeCulprits;
  const isShared = ([node]) => store.run.shared.includes(node.at);
  const own = groups.filter((group) => !isShared(group));
  return [line(store.run.twoRuns ? "They part:" : "At fault:", own), line("Wrong in both:", groups.filter(isShared))];
}

function noteLines(notes) {
  const lines = notes.map((note) => h("div", {}, unbreakableNumbers(note)));
  const [first, second, ...rest] = lines;
  if (rest.length < 2) return lines;
  return [first, h("details", {}, h("summary", {}, second, `(${rest.length} more lines)`), rest)];
}

export function header(store, action) {
  const [headline, tally, notes, position] = [h("div.headline"), h("div.tally"), h("div.notes"), h("span.position")];
  const [named, outputs] = [h("div.named"), h("div.outputs")];
  const step = (label, word, direction) =>
    button(label, `${word} culprit (${word[0].toLowerCase()})`, () => store.move(store.culprits, direction));
  const culprits = h(
    "div.row",
    { title: KEYS },
    step("‹ Previous", "Previous", -1),
    position,
    step("Next ›", "Next", 1),
  );

  store.on("load", () => {
    const { run } = store;
    headline.textContent = run.headline;
    culprits.hidden = !store.culprits.length;
    fill(outputs, unbreakableNumbers(run.outputsLine));
    fill(tally, verdictButtons(store));
    fill(named, culpritLines(store));
    fill(notes, noteLines(run.notes));
  });
  store.on("select", () => {
    const at = store.culprits.indexOf(store.node);
    position.textContent = `culprit ${at < 0 ? "–" : grouped(at + 1)} of ${grouped(store.culprits.length)}`;
  });
  const samples = sampleMenu(store);
  const actions = h("div.row.actions", {}, culprits, samples.menu, action);
  return h("header", {}, h("div.row", {}, headline, tally), actions, samples.status, outputs, named, notes);
}
