import json
import re
import urllib.parse
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import gpuonnx
from gpuonnx import demo
from gpuonnx.runtime.environment.snapshot import differences
from tests.runtime import test_control_flow as flow
from tests.support.cases import CASES
from tests.support.graphs import model_of, one_node, op, rand
from tests.support.hub import downloaded
from tests.support.minilm import padded_sentence

SOFTMAX, WEIGHTS = "/attention/Softmax", "/attention/Softmax_output"


def parted(comparison):
    return [(parting.nodes, parting.wrong) for parting in comparison.partings]


def saved(result, name):
    result.save(name)
    return name


def output_of(trace):
    return trace._record.graph.outputs[0]


@pytest.fixture(scope="module")
def on_cpu(healthy):
    return gpuonnx.Session(demo.MODEL, "cpu").trace(healthy.trace.feeds)


FORMS = {
    "diff": lambda diff, name: diff,
    "saved diff": saved,
    "saved trace": lambda diff, name: saved(diff.trace, name),
    "mapping": lambda diff, name: dict(diff.trace),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_the_runs_part_at_the_flaw_and_nowhere_else(flawed, healthy, on_cpu, form):
    bad, good = form(flawed, "bad"), form(healthy, "good")
    comparison = gpuonnx.compare(on_cpu, bad)
    assert parted(comparison) == [([SOFTMAX], "b")]
    assert repr(comparison).startswith(f"The runs part at {SOFTMAX!r}.")
    verdicts = comparison.table.set_index("tensor").verdict
    assert (verdicts["tokens"], verdicts[WEIGHTS], verdicts[output_of(on_cpu)]) == ("same", "parts", "inherited")
    assert parted(gpuonnx.compare(bad, healthy)) == [([SOFTMAX], "a")]
    agreement = gpuonnx.compare(on_cpu, good)
    assert agreement.ok
    assert repr(agreement).startswith("The runs agree to rounding.")
    json.dumps(comparison.to_dict(), allow_nan=False)


def test_equal_runs_agree_exactly_and_a_shared_fault_is_reported(flawed):
    comparison = gpuonnx.compare(flawed, saved(flawed, "run"))
    assert repr(comparison).startswith("The runs agree exactly.")
    assert f"Both runs have a fault at {SOFTMAX!r}" in repr(comparison)
    assert "The two environments are the same." in repr(comparison)


def test_runs_that_are_wrong_in_different_ways(flawed, session):
    other = session.diff(patch={WEIGHTS: lambda x: x * 2})
    assert parted(gpuonnx.compare(flawed, other)) == [([SOFTMAX], "both")]


def test_a_second_fault_behind_the_first_is_found(session, healthy):
    output = output_of(healthy.trace)
    twice = session.diff(patch={WEIGHTS: lambda x: x * 1.01, output: lambda x: x * 1.001})
    assert [parting.tensor for parting in gpuonnx.compare(healthy.trace, twice.trace).partings] == [WEIGHTS, output]
    assert gpuonnx.compare(healthy, twice, rtol=0.05).ok


def test_other_inputs_weights_or_nodes_blame_no_kernel():
    def run(x=1.0, w=2.0, alpha=0.1):
        feeds = {"x": rand(0, 4) * np.float32(x)}
        nodes = [op("Mul", "x w", "p"), op("LeakyRelu", "p", "q", alpha=alpha), op("Neg", "q", "y")]
        return gpuonnx.Session(model_of(nodes, feeds, {"w": np.float32(w)})).trace(feeds)

    for change, nodes, words in [
        ({"x": 3}, [], "The input 'x' differs"),
        ({"w": 3}, [], "The weight 'w' differs"),
        ({"alpha": 0.2}, ["LeakyRelu_q"], "The two models compute 'q' in different ways"),
    ]:
        comparison = gpuonnx.compare(run(), run(**change))
        assert parted(comparison) == [(nodes, None)]
        assert words in repr(comparison)


def test_rounding_that_tips_a_decision_is_no_parting():
    feeds = {"x": np.float32([7, 6])}
    session = gpuonnx.Session(model_of([op("Add", "x x", "s"), op("Floor", "s", "y")], feeds))
    tipped = session.diff(feeds, patch={"s": lambda s: np.nextafter(s, np.float32(0))})
    comparison = gpuonnx.compare(session.trace(feeds), tipped.trace)
    assert comparison.ok
    assert "The output 'y' differs by 0.04" in repr(comparison)


def test_random_draws_are_no_parting_and_hide_none():
    feeds = {"x": rand(0, 8)}
    session = gpuonnx.Session(model_of([op("RandomNormalLike", "x", "noise"), op("Add", "x noise", "y")], feeds))
    first, noise = session.trace(feeds), rand(1, 8)
    assert "but for their random draws" in repr(gpuonnx.compare(first, {"noise": noise, "y": feeds["x"] + noise}))
    assert parted(gpuonnx.compare(first, {"noise": noise, "y": noise})) == [(["Add_y"], "b")]
    unseen = gpuonnx.compare(first, {"y": noise})
    assert (unseen.ok, unseen.partings) == (False, [])
    assert "is random" in repr(unseen)


def test_a_kernel_that_fails_or_has_no_reference():
    def trace(formula):
        kernel = gpuonnx.elementwise_kernel("com.example", "Odd", formula)
        return gpuonnx.Session(model, kernels=[kernel]).trace(feeds)

    model, feeds = one_node("Odd", rand(0, 4), domain="com.example")
    good = trace("x * 2.0")
    differing = gpuonnx.compare(good, trace("x * 3.0"))
    assert parted(differing) == [(["Odd_y"], None)]
    assert "Which is right is unknown" in repr(differing)
    with pytest.warns(UserWarning, match="past a failure"):
        broken = trace("x *")
    assert parted(gpuonnx.compare(good, broken)) == [(["Odd_y"], "b")]
    assert parted(gpuonnx.compare(broken, {"y": good["y"]})) == [(["Odd_y"], "a")]


def test_a_fault_in_a_body_and_runs_that_take_other_branches():
    session, feeds = flow.session_of(flow.LOOP), flow.loop_feeds(3)
    faulty = session.diff(feeds, patch={"loop/iteration 1/next": lambda x: x + 1})
    assert parted(gpuonnx.compare(session.trace(feeds), saved(faulty.trace, "run"))) == [
        (["loop/iteration 1/grow"], "b")
    ]
    session, feeds = flow.session_of(flow.BRANCHES), flow.branch_feeds(-9)
    misled = session.diff(feeds, patch={"cond": np.logical_not})
    assert parted(gpuonnx.compare(saved(session.trace(feeds), "run"), misled.trace)) == [(["test"], "b")]
    assert parted(gpuonnx.compare(saved(session.trace(feeds), "run"), dict(misled.trace))) == [(["test"], "b")]


def test_a_fusion_that_fails_at_one_optimization_level(webgpu):
    model, feeds = CASES["layernorm_decomposed_large_mean"]()
    here = saved(webgpu(model, optimization="basic").diff(feeds), "here")
    with webgpu(model) as session:
        there, (y,) = session.diff(feeds), session.run(None, feeds)
    comparison = gpuonnx.compare(here, saved(there, "there"))
    assert parted(comparison) == [(there.culprits[0].nodes, "b")]
    assert ["optimization", "basic", "all"] in comparison.environment.to_numpy().tolist()
    assert parted(gpuonnx.compare(here, {**feeds, "y": y})) == [(there.culprits[0].nodes, "b")]


def test_a_real_models_output_from_plain_onnxruntime():
    model, feeds = downloaded("minilm"), padded_sentence()
    trace = gpuonnx.Session(model, "cpu").trace(feeds)
    (hidden,) = onnxruntime.InferenceSession(model).run(None, feeds)
    assert gpuonnx.compare(trace, {"output_0": hidden}).table.verdict.tolist() == ["rounding"]
    assert [parting.wrong for parting in gpuonnx.compare(trace, {"output_0": hidden * 1.001}).partings] == ["b"]


def write_pb(path, value, name=""):
    onnx.save_tensor(numpy_helper.from_array(value, name), path)


WRITERS = {
    "underscores": lambda at, name, value: np.save(f"dump/{name.replace('/', '_')}.npy", value),
    "quoted": lambda at, name, value: np.save(f"dump/{urllib.parse.quote(name, safe='')}.npy", value),
    "named pb": lambda at, name, value: write_pb(f"dump/{at}.PB", value, name),
    "flat": lambda at, name, value: np.save(f"dump/{name.replace('/', '-').upper()}.npy", value.ravel()),
    "big-endian double": lambda at, name, value: np.save(f"dump/{name.replace('/', '.')}.npy", value.astype(">f8")),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_a_folder_that_another_program_wrote(flawed, healthy, write):
    Path("dump").mkdir()
    Path("dump/log.txt").write_text("not a tensor")
    for at, (name, value) in enumerate(flawed.trace.items()):
        write(at, name, value)
    assert parted(gpuonnx.compare(healthy, "dump")) == [([SOFTMAX], "b")]


def test_a_few_tensors_narrow_the_fault_to_the_nodes_between_them(flawed, healthy):
    output, table = output_of(healthy.trace), healthy.table
    Path("dump").mkdir()
    write_pb("dump/output_0.pb", flawed.trace[output])
    np.save("dump/unheard of.npy", np.ones(1))
    comparison = gpuonnx.compare(healthy, "dump")
    (parting,) = comparison.partings
    assert parting.nodes == table[table.placement == "gpu"].node.tolist()
    assert "If it was fed other values" in parting.message
    assert "'unheard of'" in repr(comparison)

    before, after = (table.outputs[table.node.tolist().index(SOFTMAX) + shift][0] for shift in (-2, 0))
    few = {name: flawed.trace[name] for name in ("tokens", before, after, output)}
    (parting,) = gpuonnx.compare(healthy, few).partings
    assert (parting.tensor, parting.node) == (WEIGHTS, SOFTMAX)
    assert len(parting.nodes) < 4
    assert gpuonnx.compare(healthy, {name: healthy.reference[name] for name in few}).ok
    assert parted(gpuonnx.compare(flawed, {name: healthy.reference[name] for name in few})) == [([SOFTMAX], "a")]


def test_two_dumps_need_the_model_to_be_judged(flawed, healthy):
    np.savez("good.npz", **healthy.reference)
    assert parted(gpuonnx.compare("good.npz", dict(flawed.trace), model=demo.MODEL)) == [([SOFTMAX], "b")]
    bare = gpuonnx.compare("good.npz", dict(flawed.trace))
    assert (bare.ok, bare.partings) == (False, [])
    assert "Give model=" in repr(bare)
    assert gpuonnx.compare("good.npz", dict(flawed.trace), rtol=1e-3).partings[0].tensor == WEIGHTS
    assert gpuonnx.compare("good.npz", dict(healthy.trace), rtol=1e-3).ok


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_that_was_dumped_as_bits_or_widened(dtype):
    model, feeds = one_node("Identity", rand(0, 2, 3, dtype=dtype))
    trace = gpuonnx.Session(model, "cpu").trace(feeds)
    for dumped in (trace["y"].view(np.uint16), trace["y"].view("V2"), trace["y"].astype(np.float32)):
        assert repr(gpuonnx.compare(trace, {"y": dumped})).startswith("The runs agree exactly")
    with pytest.raises(gpuonnx.InputError, match="does not suit the model"):
        gpuonnx.compare(trace, {"y": rand(0, 2, 3)})


def test_the_run_that_escapes_an_overflow_in_float32_is_not_the_wrong_one():
    model, feeds = CASES["layernorm_decomposed_fp16_outlier"]()
    (sound,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    diff = gpuonnx.Session(model).diff(feeds)
    for overflowing in (diff, diff.trace):
        assert parted(gpuonnx.compare({"y": sound}, overflowing)) == [(["Pow_squared"], "b")]
    dumps = {**feeds, "y": sound}, {"y": diff.trace["y"]}
    assert parted(gpuonnx.compare(*dumps, model=model)) == [(["Pow_squared"], "b")]
    assert parted(gpuonnx.compare(dumps[0], {"y": sound * 2}, model=model))[0][1] == "b"
    unsure = gpuonnx.compare({"y": sound, "squared": diff.trace["squared"]}, diff.trace)
    assert (unsure.ok, unsure.partings) == (False, [])
    assert "'squared' has overflowed" in repr(unsure)


def test_equal_inputs_alone_are_no_pass(healthy):
    comparison = gpuonnx.compare(healthy, healthy.trace.feeds)
    assert not comparison.ok
    assert repr(comparison).startswith("Nothing was compared")


def test_a_name_that_could_be_two_tensors_is_left_out():
    feeds = {"x": rand(0, 2)}
    trace = gpuonnx.Session(model_of([op("Neg", "x", "a/b"), op("Neg", "a/b", "a:b")], feeds, outputs="a:b")).trace(
        feeds
    )
    comparison = gpuonnx.compare(trace, {"x": feeds["x"], "a_b": feeds["x"]})
    assert comparison.table.tensor.tolist() == ["x"]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "holds no .npy or .pb file"),
        ({"tokens.npy": b"1, 2"}, r"Cannot read the tensor in dump.tokens\.npy"),
        ({"tokens.npy": np.array([{}])}, "Cannot read the tensor"),
        ({"tokens.pb": b"\xff\xff"}, "is not an ONNX tensor"),
        ({"tokens.pb": onnx.TensorProto(data_type=1, dims=[2**40]).SerializeToString()}, "Cannot read the tensor"),
        ({"tokens.pb": onnx.TensorProto(data_type=1, data_location=1).SerializeToString()}, "refers to another file"),
        ({"other.npy": np.ones(1)}, "No tensor of run b has the name of one of the model's"),
        ({"x.npy": np.ones(1), "x.pb": numpy_helper.from_array(np.ones(1)).SerializeToString()}, "are both the tensor"),
    ],
)
def test_a_bad_folder(healthy, files, cause):
    Path("dump").mkdir()
    for name, content in files.items():
        np.save(f"dump/{name}", content) if isinstance(content, np.ndarray) else Path("dump", name).write_bytes(content)
    with pytest.raises(gpuonnx.InputError, match=cause):
        gpuonnx.compare(healthy, "dump")


def test_bad_arguments(healthy, session):
    several = session.diff(samples=2)
    assert gpuonnx.compare(healthy, several, sample="seed 0").ok
    for b, options, cause in [
        (several, {}, "has several samples"),
        (several, {"sample": 1}, "has no sample 1"),
        (session, {}, "Run b is Session"),
        ("y.npy", {}, "Give the folder"),
        ("missing", {}, "Cannot read missing"),
        (healthy, {"model": demo.MODEL}, "holds its own"),
    ]:
        with pytest.raises(gpuonnx.Error, match=cause):
            gpuonnx.compare(healthy, b, **options)


def test_what_differs_between_two_sessions(healthy):
    pinned = gpuonnx.Session(demo.MODEL, on_cpu=["Softmax"]).trace()
    table = gpuonnx.compare(healthy.trace, saved(pinned, "run")).environment.set_index("what")
    assert table.b["on the CPU in this run only"] == repr(SOFTMAX)
    assert pinned.environment["driver"] == gpuonnx.Session(demo.MODEL).adapter.driver


def test_libraries_count_by_name_and_version_on_any_system():
    def machine(folder, version, driver):
        libraries = [
            {"path": f"{folder}DirectML.dll", "version": version},
            {"path": f"{folder}dxgi.dll", "version": "10"},
        ]
        return {"os": "Windows", "driver": driver, "libraries": libraries}

    assert differences(machine("C:\\Windows\\", "1.8", None), machine("D:/app/", "1.15", "31.0")) == [
        ("libraries: directml.dll", "1.8", "1.15"),
        ("driver", None, "31.0"),
    ]


def test_the_fault_that_could_hide_is_as_large_as_all_the_perturbed_runs_allow():
    nodes = [
        n for at in range(24) for n in (op("MatMul", f"h{at} w{at}", f"m{at}"), op("Tanh", f"m{at}", f"h{at + 1}"))
    ]
    weights = {f"w{at}": rand(at + 1, 64, 64, scale=0.25, dtype=np.float16) for at in range(24)}
    feeds = {"h0": rand(0, 1, 64, dtype=np.float16)}
    model = model_of(nodes, feeds, weights, outputs="h24")
    (y,) = gpuonnx.Session(model, "cpu").run(None, feeds)
    comparison = gpuonnx.compare(feeds | {"h24": y}, feeds | {"h24": y * np.float16(1.01)}, model=model)
    # The first run alone explains this difference, and would allow 0.41.
    assert float(re.search(r"could hide before 'h24'.* about ([\d.]+)\.", repr(comparison))[1]) > 0.6
