// What every view shares: the run, the selection, and a way to ask for more.
import { isCulprit } from "./theme.js";

const MOST_REMEMBERED = 200;

/** Events: "load" (another run), "select" (another node), "tensor" (another tensor) and "theme". */
export class Store {
  node = null;
  tensor = null;
  #listeners = {};
  #life = new AbortController();
  #remembered = new Map();
  #given = new Map();

  /** `request(question)` promises [question, answer] pairs, the first of them for that question. */
  constructor(request) {
    this.request = request;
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
    this.nodes = columns.name.map((name, at) => ({
      at,
      name,
      op: columns.op[at],
      result: columns.result[at],
      sources: columns.sources[at],
      placement: columns.placement[at],
      verdict: columns.verdict[at],
      groupSize: columns.groupSize[at],
      reason: contents.reasons[columns.reason[at]],
      computedIn: columns.computedIn?.[at],
      impact: measure("impact", at),
      own: measure("own", at),
      total: measure("total", at),
      ratio: measure("ratio", at),
      isExit: columns.isExit[at], // it hands on the results of a body, so data flows through it
      isData: columns.placement[at] !== "host" || isCulprit(columns.verdict[at]),
    }));
    this.culprits = this.nodes.filter((node) => isCulprit(node.verdict));
    this.likeCulprits = (contents.likeCulprits ?? []).map((group) => group.map((at) => this.nodes[at]));
    this.#given = new Map(contents.answers.map(([question, answer]) => [JSON.stringify(question), answer]));
    this.#remembered = new Map();
    this.node = this.find(selectedName);
    this.emit("load");
    this.select(this.node, contents.tensor);
  }

  find(name) {
    return this.nodes.find((node) => node.name === name) ?? null;
  }

  /** Without a `tensor`, the inspector goes to the node's own first choice. */
  async select(node, tensor = null) {
    this.node = node;
    this.emit("select");
    const name = tensor ?? (node && (await this.ask(["node", node.at])).opening);
    if (node === this.node) this.inspect(name ?? null);
  }

  inspect(tensor) {
    this.tensor = tensor;
    this.emit("tensor");
  }

  /** Selects the next of `nodes` in running order, or with `direction` -1 the one before. Wraps around. */
  move(nodes, direction) {
    const ordered = direction > 0 ? nodes : [...nodes].reverse();
    const next = ordered.find((node) => this.node && (node.at - this.node.at) * direction > 0) ?? ordered[0];
    if (next) this.select(next);
  }

  async ask(question) {
    const key = JSON.stringify(question);
    const known = this.#given.get(key) ?? this.#remembered.get(key);
    if (known) return known;
    const remembered = this.#remembered; // a late answer about an earlier run must not reach the new one's
    const pairs = await this.request(question);
    if (remembered.size > MOST_REMEMBERED) remembered.clear();
    for (const [asked, answer] of pairs) if (!answer.problem) remembered.set(JSON.stringify(asked), answer);
    return pairs[0][1];
  }

  dispose() {
    this.#life.abort();
  }
}

/** Asks on behalf of `element`: it is marked busy meanwhile, and an answer that has been overtaken is null. */
export function latestAnswer(store, element) {
  let turn = 0;
  return async (question) => {
    const mine = ++turn;
    element.setAttribute("aria-busy", true);
    const answer = await (question && store.ask(question));
    if (mine !== turn) return null;
    element.setAttribute("aria-busy", false);
    return answer ?? {};
  };
}
