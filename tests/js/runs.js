// Runs in the format that the kernel sends, and the graphs that show them.
import { Store } from "../../gpuonnx/viz/static/core/store.js";
import { scopePaths, visibleGraph } from "../../gpuonnx/viz/static/graph/scopes.js";

/** Each node is a name, or { name, sources, placement, verdict }. By default it reads the node before it. */
export function runOf(given, fields = {}) {
  const nodes = given.map((node, at) => ({
    sources: at ? [at - 1] : [],
    placement: "gpu",
    verdict: "ok",
    op: "Relu",
    result: "float32[4]",
    reason: 0,
    isExit: false,
    ...(typeof node === "string" ? { name: node } : node),
  }));
  return {
    nodes: Object.fromEntries(Object.keys(nodes[0]).map((key) => [key, nodes.map((node) => node[key])])),
    inputs: [{ tensor: "x", result: "float32[4]", nodes: [0] }],
    outputs: [{ tensor: "y", result: "float32[4]", nodes: [nodes.length - 1] }],
    reasons: [""],
    answers: [],
    sample: 0,
    opening: 0,
    ...fields,
  };
}

export function storeOf(run) {
  const store = new Store(async (question) => [[question, {}]]);
  store.load(run);
  return store;
}

/** The graph of a run's data nodes. */
export function graphOf(run, isOpen = () => true) {
  const store = storeOf(run);
  const paths = scopePaths(store.nodes);
  return visibleGraph(store, store.dataNodes, (node) => paths[node.at], isOpen);
}

export const nameOf = (item) => item.node?.name ?? item.path ?? item.label;

/** A seeded generator of integers from 0 to below a limit. */
function randomIntegers(seed) {
  return (limit) => {
    seed = (Math.imul(seed, 1664525) + 1013904223) >>> 0;
    return Math.floor((seed / 2 ** 32) * limit);
  };
}

/** Has nested scopes, scopes that feed each other, unscoped nodes, shape nodes, long edges and several roots. */
function randomRun(below) {
  let scope = [];
  const nodes = Array.from({ length: 2 + below(90) }, (_, at) => {
    if (!below(3)) scope = [...scope.slice(0, below(3)), `s${below(4)}`];
    const source = () => at - 1 - below(below(5) ? Math.min(at, 3) : at);
    return {
      name: below(10) ? `/${scope.join("/")}/n${at}` : `n${at}`,
      sources: at && below(12) ? [...new Set(Array.from({ length: 1 + below(3) }, source))] : [],
      placement: below(8) ? "gpu" : "host",
    };
  });
  return runOf(nodes);
}

/** Calls `check(graph, run)` on random graphs: every other one is all unfolded, and the rest in part. */
export function forRandomGraphs(check) {
  for (let seed = 1; seed <= 150; seed++) {
    const below = randomIntegers(seed * 7919);
    const run = randomRun(below);
    const graph = graphOf(run, () => seed % 2 === 0 || below(3) > 0);
    try {
      check(graph, run);
    } catch (error) {
      throw new Error(`Failed on the graph of seed ${seed}`, { cause: error });
    }
  }
}
