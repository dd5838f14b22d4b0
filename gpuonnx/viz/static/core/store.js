// The state that all views share: the run, the selection, and a cache of the kernel's answers.
import { isCulprit } from "./theme.js";

const MAX_CACHED = 200;

/** Events: "load" (another run), "select" (another node), "tensor" (another tensor), "sample" and "theme". */
export class Store {
  node = null;
  tensor = null;
  wantedSample = null; // { position, problem }, from asking for another sample until it is shown
  #selections = 0; // a counter, so that a late answer can tell that it has been superseded
  #listeners = {};
  #life = new AbortController();
  #cache = new Map();
  #preloaded = new Map(); // the answers that came with the run
  #request;

  /** `request(question, sample)` promises [question, answer] pairs, the first of them for that question. */
  constructor(request) {
    this.#request = request;
    this.signal = this.#life.signal;
  }

  on(events, listener) {
    for (const event of events.split(" ")) (this.#listeners[event] ??= []).push(listener);
  }

  emit(event) {
    for (const listener of this.#listeners[event] ?? []) listener();
  }

  load(contents, selectedName) {
    const columns = contents.nodes;
    const measure = (column, at) => Number(columns[column]?.[at] ?? NaN);
    this.run = contents;
    this.wantedSample = null;
    this.nodes = columns.name.map((name, at) => ({
      at,
      name,
      op: columns.op[at],
      module: columns.module?.[at] ?? null,
      sourceLine: contents.sourceLines?.[columns.sourceLine[at]] ?? null,
      result: columns.result[at],
      sources: columns.sources[at],
      placement: columns.placement[at],
      verdict: columns.verdict[at],
      groupSize: columns.groupSize?.[at],
      reason: contents.reasons[columns.reason[at]],
      computedIn: columns.computedIn?.[at],
      impact: measure("impact", at),
      own: measure("own", at),
      total: measure("total", at),
      ratio: measure("ratio", at),
      isExit: columns.isExit[at], // it passes on a subgraph's outputs, so data flows through it
      isData: columns.placement[at] !== "host" || isCulprit(columns.verdict[at]) || at === contents.outputsNode,
    }));
    this.dataNodes = this.nodes.filter((node) => node.isData);
    this.culprits = this.nodes.filter((node) => isCulprit(node.verdict));
    this.likeCulprits = (contents.likeCulprits ?? []).map((group) => group.map((at) => this.nodes[at]));
    this.#preloaded = new Map(contents.answers.map(([question, answer]) => [JSON.stringify(question), answer]));
    this.#cache = new Map();
    this.node = this.find(selectedName);
    this.emit("load");
    this.select(this.node, contents.tensor);
  }

  /** Switches to another sample, and keeps the selected node if that sample has it. */
  async showSample(position) {
    const wanted = (this.wantedSample = { position });
    this.emit("sample");
    const [[, other]] = await this.#request(["sample"], position);
    if (wanted !== this.wantedSample) return;
    if (other.problem) {
      wanted.problem = other.problem;
      return this.emit("sample");
    }
    const names = other.nodes.name;
    const selected = names.includes(this.node?.name) ? this.node.name : names[other.opening];
    this.load({ ...this.run, answers: [], tensor: null, ...other }, selected);
  }

  find(name) {
    return this.nodes.find((node) => node.name === name) ?? null;
  }

  /** Without a `tensor`, the inspector shows the node's default tensor. */
  async select(node, tensor = null) {
    const selection = ++this.#selections;
    this.node = node;
    this.emit("select");
    const question = node && !tensor && ["node", node.at];
    if (question && !this.known(question)) this.inspect(undefined);
    const answer = question && (await this.ask(question));
    if (selection === this.#selections) this.inspect(tensor ?? answer?.opening ?? null, answer?.problem);
  }

  /** `tensor` is undefined while it is not known yet, and null if there is none; `problem` may say why. */
  inspect(tensor, problem) {
    [this.tensor, this.problem] = [tensor, problem];
    this.emit("tensor");
  }

  /** Selects the next of `nodes` in running order, or with `direction` -1 the one before. Wraps around. */
  move(nodes, direction) {
    const ordered = direction > 0 ? nodes : [...nodes].reverse();
    const next = ordered.find((node) => this.node && (node.at - this.node.at) * direction > 0) ?? ordered[0];
    if (next) this.select(next);
  }

  known(question) {
    const key = JSON.stringify(question);
    return this.#preloaded.get(key) ?? this.#cache.get(key);
  }

  /** Asks even if the answer is known, and does not cache it. */
  request(question) {
    return this.#request(question, this.run.sample);
  }

  async ask(question) {
    const known = this.known(question);
    if (known) return known;
    const cache = this.#cache; // a late answer about an earlier run must not enter the new run's cache
    const pairs = await this.request(question);
    if (cache.size > MAX_CACHED) cache.clear();
    for (const [asked, answer] of pairs) if (!answer.problem) cache.set(JSON.stringify(asked), answer);
    return pairs[0][1];
  }

  dispose() {
    this.#life.abort();
  }
}
