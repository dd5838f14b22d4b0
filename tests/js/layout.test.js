import assert from "node:assert/strict";
import { test } from "node:test";
import { TITLE_HEIGHT, layOut } from "../../gpuonnx/viz/static/graph/layout.js";
import { forRandomGraphs, graphOf, nameOf, runOf } from "./runs.js";

const right = (box) => box.left + box.width;
const bottom = (box) => box.top + box.height;
const middle = (box) => box.left + box.width / 2;
const overlap = (a, b) => a.left < right(b) && b.left < right(a) && a.top < bottom(b) && b.top < bottom(a);
const encloses = (scope, item) => Boolean(item) && (item === scope || encloses(scope, item.parent));
const boxes = (graph) => Object.fromEntries(layOut(graph).map((item) => [nameOf(item), item]));
const stubs = ({ edges }) => edges.filter((edge) => edge.isStub).map(({ from, to }) => [nameOf(from), nameOf(to)]);
const chain = (length) => Array.from({ length }, (_, at) => `n${at}`);

test("no two items overlap, unless one is a scope around the other", () => {
  forRandomGraphs((graph) => {
    const items = layOut(graph);
    for (const a of items)
      for (const b of items)
        assert.equal(overlap(a, b), encloses(a, b) || encloses(b, a), `${nameOf(a)} and ${nameOf(b)}`);
  });
});

test("a scope contains its children, below its title", () => {
  forRandomGraphs((graph) => {
    for (const item of layOut(graph)) {
      const { parent } = item;
      assert.ok(item.left > parent.left && right(item) < right(parent), nameOf(item));
      assert.ok(item.top >= parent.top + TITLE_HEIGHT && bottom(item) < bottom(parent), nameOf(item));
    }
  });
});

test("an edge is a stub, or runs down from its source to its target", () => {
  forRandomGraphs((graph) => {
    layOut(graph);
    for (const { from, to, points, isStub } of graph.edges) {
      assert.equal(isStub, !points);
      if (isStub) continue;
      assert.deepEqual(points[0], [middle(from), bottom(from)]);
      assert.deepEqual(points.at(-1), [middle(to), to.top]);
      assert.ok(points.slice(1).every(([x, y], at) => Number.isFinite(x) && y >= points[at][1]));
    }
  });
});

test("no edge passes through a node or a folded scope", () => {
  forRandomGraphs((graph) => {
    const leaves = layOut(graph).filter((item) => !item.isOpen);
    for (const { points = [] } of graph.edges) {
      points.slice(1).forEach(([x, y], at) => {
        const [lastX, top] = points[at];
        const segment = { left: Math.min(x, lastX), top, width: Math.abs(x - lastX), height: y - top };
        assert.deepEqual(leaves.filter((item) => overlap(item, segment)).map(nameOf), []);
      });
    }
  });
});

test("a chain is straight, and has no stub", () => {
  const graph = graphOf(runOf(chain(40)));
  assert.equal(new Set(layOut(graph).map((item) => Math.round(middle(item)))).size, 1);
  assert.deepEqual(stubs(graph), []);
});

test("a skip connection is drawn past 14 nodes, and is a stub past 15", () => {
  const skipping = (count) => {
    const graph = graphOf(runOf([...chain(count + 1), { name: "add", sources: [0, count] }]));
    layOut(graph);
    return stubs(graph);
  };
  assert.deepEqual(skipping(14), []);
  assert.deepEqual(skipping(15), [["n0", "add"]]);
});

test("of two scopes that feed each other, the earlier is on top and the back edge is a stub", () => {
  const graph = graphOf(runOf(["/a/1", "/b/1", "/a/2", "/b/2"]));
  const { a, b } = boxes(graph);
  assert.ok(bottom(a) < b.top);
  assert.deepEqual(stubs(graph), [["/b/1", "/a/2"]]);
});

test("a branch computed from constants sits just above its reader", () => {
  const run = runOf([...chain(5), { name: "bias", sources: [] }, { name: "add", sources: [4, 5] }]);
  const { n4, bias } = boxes(graphOf(run));
  assert.equal(bias.top, n4.top);
});

test("a chain of 10,000 nodes does not overflow the stack", () => {
  assert.equal(layOut(graphOf(runOf(chain(10_000)))).length, 10_002);
});
