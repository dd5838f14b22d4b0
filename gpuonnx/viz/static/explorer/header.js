// The headline, the tally of verdicts, and the way from culprit to culprit.
import { button, fill, h, withWholeNumbers } from "../core/dom.js";
import { errorText, grouped } from "../core/format.js";
import { VERDICTS } from "../core/theme.js";
import { sampleMenu } from "./sample_menu.js";

const KEYS = "n, p: next and previous culprit\nj, k: next and previous node\n/: search\n+, -, f: zoom and fit";
const MOST_NAMED = 3;

export function badge(verdict, text = verdict) {
  return h("span.badge", { "data-verdict": verdict }, `${VERDICTS[verdict].symbol} ${text}`);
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
    const { run, nodes } = store;
    headline.textContent = run.headline;
    fill(outputs, withWholeNumbers(run.outputsLine));
    culprits.hidden = !store.culprits.length;
    const verdicts = Object.keys(VERDICTS).filter((verdict) => run.compared || verdict === "error");
    fill(
      tally,
      verdicts.map((verdict) => {
        const found = nodes.filter((node) => node.isData && node.verdict === verdict);
        const label = badge(verdict, `${grouped(found.length)} ${verdict}`);
        return found.length > 0 && button(label, `Go to the next ${verdict} node`, () => store.move(found, 1));
      }),
    );
    const several = (size) => (run.twoRuns ? `somewhere in ${size} nodes` : `${size} nodes together`);
    const title = ({ name, groupSize }) => (groupSize > 1 ? `${several(groupSize)}, ending at ${name}` : name);
    const remarks = (node, others) => [
      node.impact === 0 ? "changes no output" : Number.isFinite(node.impact) && `impact ${errorText(node.impact)}`,
      others.length > 0 && `${grouped(others.length)} more ${node.op} like it`,
    ];
    const remark = (...group) =>
      remarks(...group)
        .filter(Boolean)
        .join(", ");
    const link = ([node, ...others]) =>
      button(
        [
          h("b", { "data-verdict": node.verdict }, VERDICTS[node.verdict].symbol),
          ` ${title(node)}`,
          remark(node, others) && h("span.remark", {}, withWholeNumbers(` (${remark(node, others)})`)),
        ],
        node.verdict,
        () => store.select(node),
      );
    const line = (label, groups) => {
      const more = groups.slice(MOST_NAMED).flat().length;
      const links = groups.slice(0, MOST_NAMED).map(link);
      return links.length > 0 && h("div.row", {}, label, links, more > 0 && `and ${grouped(more)} more`);
    };
    const isFew = store.culprits.length <= MOST_NAMED;
    const groups = isFew ? store.likeCulprits.flat().map((node) => [node]) : store.likeCulprits;
    const isShared = ([node]) => run.shared.includes(node.at);
    const own = groups.filter((group) => !isShared(group));
    fill(named, line(run.twoRuns ? "They part:" : "At fault:", own), line("Wrong in both:", groups.filter(isShared)));
    const [first, ...rest] = run.notes.map((note) => h("div", {}, withWholeNumbers(note)));
    fill(
      notes,
      first,
      rest.length > 2
        ? h("details", {}, h("summary", {}, rest[0], `(${rest.length - 1} more lines)`), rest.slice(1))
        : rest,
    );
  });
  store.on("select", () => {
    const at = store.culprits.indexOf(store.node);
    position.textContent = `culprit ${at < 0 ? "–" : grouped(at + 1)} of ${grouped(store.culprits.length)}`;
  });
  const samples = sampleMenu(store);
  const actions = h("div.row.actions", {}, culprits, samples.menu, action);
  return h("header", {}, h("div.row", {}, headline, tally), actions, samples.status, outputs, named, notes);
}
