// The selected node: what is wrong with it, where it ran, its tensors, attributes, passes and WGSL.
import { button, fill, h, tabs, unbreakableNumbers } from "../core/dom.js";
import { errorText, sqnrText } from "../core/format.js";
import { latestAnswer } from "../core/waiting.js";
import { badge } from "./header.js";
import { reproducer } from "./reproducer.js";

const PLACES = { gpu: "the GPU", cpu: "the CPU", host: "the host" };
const MEANINGS = {
  ok: "Within its bound on the inputs that it received.",
  inherited: "Correct on its own inputs, but inherits an error from a culprit upstream.",
};
const BETWEEN_RUNS = {
  ok: "The two runs agree here, at least to rounding.",
  inherited: "The two runs differ here because they parted upstream.",
};

const BETWEEN_MODELS = {
  ok: "Not a culprit.",
  inherited: "Most of its total error comes from upstream, where there is a culprit.",
};

/** Where the node came from in a PyTorch model. */
function origin({ module, sourceLine }) {
  const rows = Object.entries({ module, source: sourceLine }).filter(([, text]) => text);
  const cells = rows.flatMap(([label, text]) => [h("span.muted", {}, label), h("span.code", {}, text)]);
  return rows.length > 0 && h("div.origin", {}, cells);
}

export function nodePanel(store) {
  let [facts, page] = [null, "node"];
  const [title, name, body] = [h("div.row.node-title"), h("div.node-name"), h("div.node-body")];
  const pages = tabs(
    [
      ["node", "Node"],
      ["wgsl", "WGSL"],
    ],
    page,
    (chosen) => {
      page = chosen;
      show();
    },
  );
  const element = h("section.node", {}, h("div.node-head", {}, title, pages, name), body);
  const ask = latestAnswer(store, body);
  const reproducerFor = reproducer(store);

  function tensorRow({ name, text, available, producer }) {
    const source = store.nodes[producer];
    const open = button([h("span.name", {}, h("bdi", {}, name)), h("span.muted", {}, text)], name, () =>
      store.inspect(name),
    );
    open.disabled = !available;
    open.dataset.tensor = name;
    const follow = source && source !== store.node && button("↑", `Go to ${source.name}`, () => store.select(source));
    return h("div.tensor-row", {}, open, follow);
  }

  function details(node) {
    const section = (heading, rows) => rows.length > 0 && [h("h4", {}, heading), rows];
    const noted = ([text, note]) => h("div.code", {}, text, h("div.muted", {}, `   ${note}`));
    const { layer } = facts;
    const measures = Object.entries(
      layer
        ? { "own SQNR": sqnrText(node.own), "total SQNR": sqnrText(node.total), impact: errorText(node.impact) }
        : {
            "own error": errorText(node.own),
            "total error": errorText(node.total),
            "error ÷ bound": errorText(node.ratio),
          },
    );
    const named = (names = []) => names.map((name) => h("div.code", {}, name));
    const elsewhere = store.run.elsewhere.filter(([name]) => name === node.name).map(([, position]) => position);
    const sampleButton = (position) =>
      button(store.run.samples[position], "Show this sample", () => store.showSample(position));
    const meaning = (layer ? BETWEEN_MODELS : store.run.twoRuns ? BETWEEN_RUNS : MEANINGS)[node.verdict];
    const verb = node.verdict === "error" ? "Tried" : "Ran";
    const precision = node.computedIn && `, in lower precision (${node.computedIn})`;
    const place = PLACES[node.placement] ? `${verb} on ${PLACES[node.placement]}${precision}.` : "Did not run.";
    const reason = node.reason && ` ${node.reason[0].toUpperCase()}${node.reason.slice(1).replace(/\.$/, "")}.`;
    return [
      store.run.compared &&
        h(
          "div.measures",
          {},
          measures.map(([name, value]) => h("div", {}, h("b", {}, value), h("span.muted", {}, name))),
        ),
      origin(node),
      reproducerFor(node),
      facts.message && h("div.message", { "data-verdict": node.verdict }, unbreakableNumbers(facts.message)),
      facts.hints.map((hint) => h("div.hint", {}, h("b", {}, "Pattern: "), unbreakableNumbers(hint))),
      elsewhere.length > 0 &&
        h(
          "div.message.row",
          { "data-verdict": "mismatch" },
          "At fault in another sample:",
          elsewhere.map(sampleButton),
        ),
      h(
        "p",
        {},
        meaning && (elsewhere.length ? `In this sample: ${meaning} ` : `${meaning} `),
        !store.run.twoRuns && place,
        reason,
      ),
      section("Inputs", facts.inputs.map(tensorRow)),
      section("Outputs", facts.outputs.map(tensorRow)),
      section("In the reference", named(layer?.nodes)),
      section("In the candidate", named(layer?.candidate_nodes)),
      section(
        "Attributes",
        facts.attributes.map(([name, value]) => h("div.code", {}, unbreakableNumbers(`${name} = ${value}`))),
      ),
      section("Passes", facts.passes.map(noted)),
      section("Scratch", facts.scratch.map(noted)),
      !layer && h("p.muted", {}, `${facts.operator}, opset ${facts.opset}`),
    ];
  }

  function shaders() {
    if (!facts.shaders.length) return h("p.muted", {}, "No shader ran for this node.");
    const lines = (source) =>
      source
        .trimEnd()
        .split("\n")
        .map((line) => h("span", {}, `${line}\n`));
    return facts.shaders.map((source, at) => [
      h("h4", {}, `Shader ${at + 1} of ${facts.shaders.length}`),
      h("pre.wgsl", {}, lines(source)),
    ]);
  }

  function markInspected() {
    for (const row of body.querySelectorAll("[data-tensor]"))
      row.setAttribute("aria-pressed", row.dataset.tensor === store.tensor);
  }

  function show() {
    if (facts === undefined) return; // still waiting
    if (!store.node || !facts) fill(body, h("p.muted", {}, "No node is selected."));
    else fill(body, facts.problem ? h("p", {}, facts.problem) : page === "node" ? details(store.node) : shaders());
    markInspected();
  }

  store.on("select", async () => {
    const { node } = store;
    const verdict = node && (store.run.compared || node.verdict === "error") && badge(node.verdict);
    fill(title, node && [h("b", {}, node.op), verdict]);
    pages.hidden = Boolean(store.run.twoModels);
    name.textContent = node?.name ?? "";
    facts = undefined;
    const answer = await ask(node && ["node", node.at]);
    if (!answer) return;
    facts = node && answer;
    show();
    body.scrollTop = 0;
  });
  store.on("tensor", markInspected);
  return element;
}
