import assert from "node:assert/strict";
import { test } from "node:test";
import { setImmediate } from "node:timers/promises";
import { Store } from "../../gpuonnx/viz/static/core/store.js";
import { runOf, storeOf } from "./runs.js";

/** A store whose kernel answers only when told to: `await requests[0].answer(answer, ...followUps)`. */
function connected(run = runOf([..."abc"])) {
  const requests = [];
  const store = new Store(
    (question, sample) =>
      new Promise((resolve) => {
        const answer = (reply, ...followUps) => setImmediate(resolve([[question, reply], ...followUps]));
        requests.push({ question, sample, answer });
      }),
  );
  store.load(run);
  return { store, requests };
}

test("loading decodes JSON's stand-ins for NaN and Inf, and counts a host culprit as a data node", () => {
  const store = storeOf(
    runOf([
      { name: "a", own: 0.5 },
      { name: "b", own: null, placement: "host" },
      { name: "c", own: "Infinity", placement: "host", verdict: "mismatch" },
    ]),
  );
  const [a, b, c] = store.nodes;
  assert.deepEqual([a.own, b.own, c.own, a.total], [0.5, NaN, Infinity, NaN]);
  assert.deepEqual([store.dataNodes, store.culprits], [[a, c], [c]]);
});

test("the previous node's tensor is dropped as soon as another node is selected", async () => {
  const { store, requests } = connected();
  store.select(store.find("a"));
  await requests[0].answer({ opening: "a_out" });
  assert.equal(store.tensor, "a_out");
  store.select(store.find("b"));
  assert.equal(store.tensor, undefined);
});

test("a late answer about the previous node does not change the tensor", async () => {
  const { store, requests } = connected();
  store.select(store.find("a"));
  store.select(store.find("b"));
  await requests[1].answer({ opening: "b_out" });
  await requests[0].answer({ opening: "a_out" });
  assert.equal(store.tensor, "b_out");
});

test("a late answer does not replace a tensor that was chosen meanwhile", async () => {
  const { store, requests } = connected();
  store.select(store.find("a"));
  await store.select(store.find("a"), "x"); // a click on the model input that it reads
  await requests[0].answer({ opening: "a_out" });
  assert.equal(store.tensor, "x");
});

test("a late answer about an earlier run is neither shown nor cached", async () => {
  const { store, requests } = connected();
  store.select(store.find("a"));
  store.load(runOf([..."abc"]), "a");
  await requests[0].answer({ opening: "stale" });
  assert.deepEqual([store.tensor, store.known(["node", 0])], [undefined, undefined]);
});

test("preloaded answers, answers and their follow-ups need no further request", async () => {
  const { store, requests } = connected(runOf([..."abc"], { answers: [[["node", 0], { id: 0 }]] }));
  store.ask(["node", 1]);
  await requests[0].answer({ id: 1 }, [["node", 2], { id: 2 }]);
  for (const id of [0, 1, 2]) assert.deepEqual(await store.ask(["node", id]), { id });
  assert.equal(requests.length, 1);
});

test("a problem is reported, and is not cached", async () => {
  const { store, requests } = connected();
  store.select(store.find("a"));
  await requests[0].answer({ problem: "gone" });
  assert.deepEqual([store.tensor, store.problem, store.known(["node", 0])], [null, "gone", undefined]);
});

test("a full cache drops old answers, but not the preloaded ones", async () => {
  const store = storeOf(runOf(["a"], { answers: [[["node", 0], {}]] }));
  for (let at = 0; at < 300; at++) await store.ask(["plane", at]);
  assert.ok(store.known(["node", 0]) && store.known(["plane", 299]) && !store.known(["plane", 0]));
});

test("a sample is shown only once it has arrived, with the same node and none of the old answers", async () => {
  const { store, requests } = connected(runOf([..."abc"], { answers: [[["node", 1], { opening: "old" }]] }));
  await store.select(store.find("b"));
  store.showSample(1);
  assert.deepEqual([store.run.sample, store.wantedSample, requests[0].sample], [0, { position: 1 }, 1]);
  const overview = runOf([..."abc"], { sample: 1 });
  delete overview.answers; // the kernel sends none with a sample
  await requests[0].answer(overview);
  assert.deepEqual([store.run.sample, store.wantedSample, store.node.name, store.tensor], [1, null, "b", undefined]);
  assert.deepEqual([requests[1].question, requests[1].sample], [["node", 1], 1]);
});

test("a sample without the selected node opens on its own default", async () => {
  const { store, requests } = connected();
  store.select(store.find("b"), "b_out");
  store.showSample(1);
  await requests[0].answer(runOf([..."acd"], { sample: 1, opening: 2 }));
  assert.equal(store.node.name, "d");
});

test("the last sample asked for wins, in whichever order the answers come", async () => {
  for (const order of ["01", "10"]) {
    const { store, requests } = connected();
    store.showSample(1);
    store.showSample(2);
    for (const at of order) await requests[at].answer(runOf([..."abc"], { sample: requests[at].sample }));
    assert.equal(store.run.sample, 2);
  }
});

test("a sample that cannot be fetched leaves the current one", async () => {
  const { store, requests } = connected();
  store.showSample(1);
  await requests[0].answer({ problem: "gone" });
  assert.deepEqual([store.run.sample, store.wantedSample.problem], [0, "gone"]);
});

test("a move goes to the nearest node of the list in its direction, and wraps around", () => {
  const store = storeOf(runOf([..."abcde"]));
  const moved = (from, direction, names = "bd") => {
    store.select(store.find(from));
    const nodes = store.nodes.filter((node) => names.includes(node.name));
    store.move(nodes, direction);
    return store.node.name;
  };
  assert.equal([..."abcde"].map((from) => moved(from, 1)).join(""), "bddbb");
  assert.equal([..."abcde"].map((from) => moved(from, -1)).join(""), "ddbbd");
  assert.deepEqual([moved(null, 1), moved(null, -1), moved("c", 1, "")], ["b", "d", "c"]);
});
