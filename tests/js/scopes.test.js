import assert from "node:assert/strict";
import { test } from "node:test";
import { neighbourhood, scopePaths } from "../../gpuonnx/viz/static/graph/scopes.js";
import { forRandomGraphs, graphOf, nameOf, runOf, storeOf } from "./runs.js";

const leaves = (item) => (item.isOpen ? item.children.flatMap(leaves) : [item]);
const arrows = (edges) => edges.map(({ from, to }) => `${nameOf(from)} > ${nameOf(to)}`).sort();
const pathsOf = (names) => scopePaths(storeOf(runOf(names)).nodes);

test("a node's scopes are the prefixes of its name", () => {
  assert.deepEqual(pathsOf(["/a/b/Add", "a//Mul", "/Relu"]), [["a", "a/b"], ["a"], []]);
});

test("a node without a path joins the scopes that both of its neighbours are in", () => {
  const [first, , between, , last] = pathsOf(["Cast_0", "/a/b/Add", "Cast_1", "/a/c/Mul", "Cast_2"]);
  assert.deepEqual([first, between, last], [[], ["a"], []]);
});

const inModules = (...modules) => runOf(modules.map((module, at) => ({ name: `node_${at}`, module })));

test("a module gives scopes, in which a number stays with its list", () => {
  const paths = scopePaths(storeOf(inModules("blocks.0.attn", null, "blocks.0.mlp.2.0", "")).nodes);
  assert.deepEqual(paths, [["blocks.0", "blocks.0.attn"], ["blocks.0"], ["blocks.0", "blocks.0.mlp.2.0"], []]);
});

test("a module that is entered again is a new scope, and a lone node is labelled with its module", () => {
  const { root } = graphOf(inModules("block.act", "block.fc", "block.fc", "block", "block.act"));
  const labels = root.children[1].children.map((item) => item.label);
  assert.deepEqual(labels, ["act", "fc", "node_3", "act (2)"]);
});

test("a body lies within the module of its node", () => {
  const run = runOf(["loop/iteration 0/Add", "loop"].map((name) => ({ name, module: "rnn" })));
  assert.deepEqual(scopePaths(storeOf(run).nodes), [["rnn", "loop", "loop/iteration 0"], ["rnn"]]);
});

test("each data node is in exactly one visible item", () => {
  forRandomGraphs(({ root, itemOfNode }, run) => {
    const shown = leaves(root).flatMap((item) => item.nodes.map((node) => [node.at, item]));
    const expected = storeOf(run).dataNodes.map((node) => node.at);
    assert.deepEqual(shown.map(([at]) => at).sort(), expected.sort());
    for (const [at, item] of shown) assert.ok(itemOfNode.get(at) === item);
  });
});

test("two items have one edge if a node of one reads a node of the other, and else none", () => {
  forRandomGraphs(({ edges, itemOfNode }, run) => {
    const reads = run.nodes.sources
      .flatMap((sources, at) => sources.map((source) => ({ from: itemOfNode.get(source), to: itemOfNode.get(at) })))
      .filter(({ from, to }) => from && to && from !== to);
    const inner = edges.filter(({ from, to }) => from.kind !== "port" && to.kind !== "port");
    assert.deepEqual(arrows(inner), [...new Set(arrows(reads))]);
  });
});

test("a folded scope takes over its nodes' edges", () => {
  const { edges } = graphOf(runOf(["/a/1", "/a/2", "/b/1", "/b/2"]), (path) => path === "b");
  assert.deepEqual(arrows(edges), ["/b/1 > /b/2", "/b/2 > y", "a > /b/1", "x > a"]);
});

test("a scope with one child is left out, and its name joins the child's label", () => {
  const { root } = graphOf(runOf(["/model/block/1", "/model/block/2", "/head/Gemm"]));
  const labels = (scope) => scope.children.map((item) => item.label);
  assert.deepEqual(labels(root), ["x", "model/block", "head/Gemm", "y"]);
  assert.deepEqual(labels(root.children[1]), ["1", "2"]);
});

test("a node that is read only for its shape is anchored to its first dependant", () => {
  const run = runOf(["a", "b", { name: "shape", placement: "host" }, { name: "reshape", sources: [0, 2] }]);
  assert.deepEqual(arrows(graphOf(run).anchors), ["b > reshape"]);
});

test("a neighbourhood reaches three steps each way, but not past a hidden node", () => {
  const { nodes } = storeOf(runOf([..."abcdefghi"]));
  const around = (isShown) => neighbourhood(nodes, nodes[4], isShown).map((node) => node.name);
  const [all, withoutC] = [around(() => true), around((node) => node.name !== "c")];
  assert.deepEqual(all, [..."bcdefgh"]);
  assert.deepEqual(withoutC, [..."defgh"]);
});

test("a neighbourhood has at most 40 nodes each way", () => {
  const readers = Array.from({ length: 100 }, (_, at) => ({ name: `reader${at}`, sources: [0] }));
  const { nodes } = storeOf(runOf(["hub", ...readers]));
  assert.equal(neighbourhood(nodes, nodes[0], () => true).length, 41);
});
