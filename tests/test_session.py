import threading

import numpy as np
import onnx
import pytest
from onnx import helper

import gpuonnx
from tests.support import cases
from tests.support.graphs import ints, model_of, op, rand

FEEDS = {"x": rand(0, 2, 3)}
NODES = [op("Neg", "x", "a"), op("Add", "a w", "b"), op("Abs", "b", "y")]
WEIGHTS = {"w": rand(1, 3)}
MODEL = model_of(NODES, FEEDS, WEIGHTS)
EXPECTED = np.abs(WEIGHTS["w"] - FEEDS["x"])


def test_a_model_may_be_a_path_bytes_or_a_proto(tmp_path):
    path, external = tmp_path / "a model é.onnx", tmp_path / "external.onnx"
    onnx.save(MODEL, path)
    onnx.save(onnx.load(path), external, save_as_external_data=True, size_threshold=0)
    for source in (path, str(path), external, path.read_bytes(), MODEL):
        np.testing.assert_array_equal(gpuonnx.Session(source).run(None, FEEDS), [EXPECTED])
    with pytest.raises(gpuonnx.ModelError, match="Pass the model's path"):
        gpuonnx.Session(external.read_bytes())


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("no such file.onnx", "Cannot read the model"),
        (b"", "is empty"),
        (b"<html>Not found</html>", "not an ONNX model"),
        (MODEL.SerializeToString()[:40], "cut short"),
        (7, "not int"),
        (model_of([op("Neg", "ghost", "y")], FEEDS), "reads the tensor 'ghost', which nothing produces"),
        (model_of([op("Neg", "x", "a")], FEEDS), "Nothing produces the output 'y'"),
        (model_of([op("Neg", "y", "a"), op("Neg", "a", "y")], FEEDS), "cycle"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_model_is_refused_with_its_cause(source, cause):
    with pytest.raises(gpuonnx.ModelError, match=cause):
        gpuonnx.Session(source)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda s: s.run(None, {}), "lack 'x'"),
        (lambda s: s.run(None, {"xx": FEEDS["x"]}), "Did you mean 'x'"),
        (lambda s: s.run(None, {"x": rand(0, 3, 3)}), r"shape \[3, 3\], but the model needs \[2, 3\]"),
        (lambda s: s.run(None, {"x": np.full((2, 3), "a")}), "needs float32"),
        (lambda s: s.run(["z"], FEEDS), "no output 'z'"),
        (lambda s: s.trace(FEEDS, until="Add_c"), "Did you mean 'Add_b'"),
        (lambda s: s.trace(FEEDS)["c"], "no tensor 'c'"),
        (lambda s: s.diff(FEEDS, patch={"Add_b": abs}), "That is a node; its output is 'b'"),
        (lambda s: s.diff(FEEDS, patch={"b": 1}), "must be a function"),
        (lambda s: s.diff(FEEDS, patch={"b": lambda b: None}), "returned None"),
        (lambda s: s.diff(FEEDS, patch={"b": lambda b: b[9]}), "raised IndexError"),
        (lambda s: s.diff(FEEDS, patch={"b": lambda b: [[1], []]}), "raised ValueError"),
        (lambda s: s.diff(FEEDS, patch=["b"]), "must map tensor names"),
        (lambda s: s.diff(FEEDS, rtol=-1), "rtol is -1"),
        (lambda s: s.diff(FEEDS, dims={"batch": 1}), "together with feeds"),
        (lambda s: s.register(abs), "not a Kernel"),
        (lambda s: gpuonnx.Session(MODEL, "vulkan"), "no provider 'vulkan'"),
        (lambda s: gpuonnx.Session(MODEL, on_cpu=["Nge"]), "Did you mean 'Neg'"),
    ],
)
def test_a_bad_argument_is_refused_and_the_session_lives_on(call, cause):
    session = gpuonnx.Session(MODEL)
    with pytest.raises(gpuonnx.Error, match=cause):
        call(session)
    assert session.diff(FEEDS).ok


def test_feeds_are_converted_with_a_notice_unless_a_value_would_change():
    feeds = {"x": np.int32([1, 2])}
    session = gpuonnx.Session(model_of([op("Neg", "x", "y")], feeds))
    with pytest.warns(UserWarning, match="converted from int64 to int32"):
        assert session.run(None, {"x": ints(3, 4)})[0].tolist() == [-3, -4]
    assert session.run(None, [3, 4])[0].tolist() == [-3, -4]
    assert session.run(None, np.array([3, 9, 4], ">i4")[::2])[0].tolist() == [-3, -4]
    for bad in (ints(2**40, 0), [1.5, 2], np.uint32([2**31, 0])):
        with pytest.raises(gpuonnx.InputError, match="cannot represent"):
            session.run(None, bad)


def test_run_gives_named_tensors_that_are_the_callers_own():
    session = gpuonnx.Session(model_of(NODES, FEEDS, WEIGHTS, outputs="y w x"))
    for result in session.run(None, FEEDS):
        result[...] = 0
    y, a = session.run(["y", "a"], FEEDS)
    np.testing.assert_array_equal(y, EXPECTED)
    np.testing.assert_array_equal(a, -rand(0, 2, 3))


def test_a_weight_that_is_also_an_input_may_be_fed():
    session = gpuonnx.Session(model_of(NODES, FEEDS | WEIGHTS, WEIGHTS))
    for feeds, expected in [(FEEDS, EXPECTED), (FEEDS | {"w": np.zeros(3, "f")}, abs(FEEDS["x"])), (FEEDS, EXPECTED)]:
        np.testing.assert_array_equal(session.run(None, feeds)[0], expected)


@pytest.mark.parametrize(("until", "names"), [(None, "xaby"), ("Add_b", "xab"), ("a", "xa")])
def test_trace_captures_every_tensor_up_to_until(until, names):
    trace = gpuonnx.Session(MODEL).trace(FEEDS, until=until)
    assert list(trace) == list(names)
    np.testing.assert_array_equal(trace["a"], -FEEDS["x"])
    assert not trace["a"].flags.writeable
    assert not trace.generated
    assert trace.get("missing") is None


def test_unnamed_duplicate_and_unsorted_nodes_get_stable_unique_names():
    nodes = [
        helper.make_node("Abs", ["c"], ["y"], name="twin"),
        helper.make_node("Neg", ["x"], ["a"]),
        helper.make_node("Neg", ["a"], ["b"], name="Neg_0"),
        helper.make_node("Neg", ["b"], ["c"], name="twin"),
    ]
    diff = gpuonnx.Session(model_of(nodes, FEEDS)).diff(FEEDS)
    assert list(diff.table.node) == ["Neg_0_", "Neg_0", "twin", "twin_3"]
    assert diff.ok


def test_shape_arithmetic_is_on_the_host_and_data_never_is():
    model, feeds = cases.shape_arithmetic_prefers_cpu()
    diff = gpuonnx.Session(model).diff(feeds)
    assert list(diff.table.placement) == ["gpu", "host", "host", "host", "host", "gpu", "gpu"]
    assert diff.coverage == 1

    nodes = [op("Add", "n one", "size"), op("Reshape", "x size", "flat"), op("Mul", "w w", "y")]
    feeds = FEEDS | {"n": ints(5)}
    diff = gpuonnx.Session(model_of(nodes, feeds, WEIGHTS | {"one": ints(1)}, "flat y")).diff(feeds)
    assert list(diff.table.placement) == ["gpu"] * 3


def test_a_fallback_is_visible_with_its_reason():
    feeds = {"x": np.float64([1, 2])}
    session = gpuonnx.Session(model_of([op("Exp", "x", "y")], feeds))
    with pytest.warns(UserWarning, match="1 node fell back to the CPU.*float64"):
        np.testing.assert_allclose(session.run(None, feeds)[0], np.exp([1, 2]))
    diff = session.diff(feeds)
    assert list(diff.table.loc[0, ["placement", "verdict"]]) == ["cpu", "unchecked"]
    assert "float64" in diff.table.reason[0]
    assert "float64" in repr(diff)


def test_threads_may_share_a_session():
    session, results = gpuonnx.Session(MODEL), {}

    def work(seed):
        results[seed] = [session.run(None, rand(seed, 2, 3))[0] for _ in range(10)]

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for seed in range(4):
        np.testing.assert_array_equal(results[seed], [np.abs(WEIGHTS["w"] - rand(seed, 2, 3))] * 10)


def test_a_long_run_shows_progress_and_a_short_one_does_not(capsys, monkeypatch):
    gpuonnx.Session(MODEL, "cpu", progress=True).trace(FEEDS)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr("gpuonnx.runtime.progress._DELAY_SECONDS", 0)
    gpuonnx.Session(MODEL, progress=True).diff(FEEDS)
    assert "0/3" in capsys.readouterr().err


def test_names_from_the_model_cannot_steer_a_terminal():
    node = helper.make_node("Neg", ["x\x1b[2J"], ["y"], name="\x1b[2J")
    model = model_of([node], {"x\x1b[2J": FEEDS["x"]})
    assert "\x1b" not in repr(gpuonnx.Session(model).diff(patch={"y": lambda y: y + 1}))


def test_a_model_that_ends_in_a_map_runs():
    nodes = [op("Softmax", "x", "p"), op("ZipMap", "p", "y", domain="ai.onnx.ml", classlabels_int64s=[4, 5, 6])]
    model = model_of(nodes, FEEDS)
    scores = helper.make_map_type_proto(
        onnx.TensorProto.INT64, helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [])
    )
    model.graph.output[0].type.CopyFrom(helper.make_sequence_type_proto(scores))
    diff = gpuonnx.Session(model).diff(FEEDS)
    assert diff.ok
    assert diff.trace["y"][1][6] == diff.trace["p"][1, 2]
