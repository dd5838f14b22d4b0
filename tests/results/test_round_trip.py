import dataclasses
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import gpuonnx
from gpuonnx import demo
from gpuonnx.analysis.diff.verdict import NodeVerdict
from gpuonnx.analysis.numerics.compare import Mismatch
from gpuonnx.results.file.archive import Reader
from gpuonnx.runtime.provider.kernel_log import KernelLog, Pass, Scratch
from gpuonnx.runtime.record import NodeRecord, RunRecord
from tests.results.shown import exact, round_trip, shown
from tests.runtime import test_control_flow as flow
from tests.support.cases import CASES
from tests.support.graphs import model_of, one_node, op, rand
from tests.viz.models import hostile_session

ODD_NAMES = [
    "../up",
    "C:\\x\\..",
    "a/b:0",
    "CON",
    "x",
    "X",
    " ",
    "é",
    "e\u0301",
    "节点\n\0",
    "blobs/",
    "n" * 70000,
]


def layouts(dtype):
    """Random bits in each layout that an array can have."""
    if dtype.kind == "O":
        full = np.array(["", "é节", "a\0", '"\\\n'] * 6, object)
    else:
        bits = 1 if dtype.kind == "b" else int(next((n for n in "246" if f"t{n}_" in f"{dtype.name}_"), 8))
        full = np.random.default_rng(0).integers(0, 2**bits, 24 * dtype.itemsize, np.uint8).view(dtype)
    full = full.reshape(2, 3, 4)
    return {
        "plain": full,
        "empty": full[:, :0],
        "scalar": full[1, 1, 1, ...],
        "transposed": full.T,
        "strided": full[::-1, :, ::2],
        "broadcast": np.broadcast_to(full[0, 0], (3, 4)),
    }


def trace_holding(values):
    """No model gives every layout, so the values are put into a real trace."""
    model, feeds = one_node("Neg", rand(0, 2))
    trace = gpuonnx.Session(model, "cpu").trace(feeds)
    trace._record.tensors = {**trace._record.tensors, **values}
    return trace


@pytest.mark.parametrize("element_type", sorted(helper.get_all_tensor_dtypes()), ids=TensorProto.DataType.Name)
def test_every_dtype_in_every_layout(element_type):
    values = layouts(np.dtype(helper.tensor_dtype_to_np_dtype(element_type)))
    trace_holding(values).save("run")
    loaded = gpuonnx.load("run")
    assert {name: exact(loaded[name]) for name in values} == {name: exact(value) for name, value in values.items()}
    assert not loaded["plain"].flags.writeable


def test_every_dtype_as_an_input_a_weight_and_a_result():
    arrays = {f"x{kind}": layouts(np.dtype(helper.tensor_dtype_to_np_dtype(kind)))["plain"] for kind in range(1, 25)}
    weights = {f"w{name}": value for name, value in arrays.items()}
    nodes = [op("Identity", name, f"{name}_y") for name in [*arrays, *weights]]
    model = model_of(nodes, arrays, weights, " ".join(node.output[0] for node in nodes), opset=24)
    assert round_trip(gpuonnx.Session(model).diff(arrays)).ok


def test_other_values():
    values = {
        "sequence": [rand(0, 2), np.zeros((0, 1), np.int8)],
        "no items": [],
        "nothing": None,
        "maps": [{"a": 0.1, "é": float("inf")}, {1: 2.5}, {}],
        "bytes": np.array([b"\xff\0", "\ud800"], object),
    }
    trace_holding(values | {"big-endian": np.arange(3, dtype=">i4")}).save("run")
    loaded = gpuonnx.load("run")
    assert {name: exact(loaded[name]) for name in values} == {name: exact(value) for name, value in values.items()}
    assert exact(loaded["big-endian"]) == exact(np.arange(3, dtype=np.int32))


def test_odd_names_stay_names(tmp_path):
    nodes = [op("Neg", "x", "y") for _ in ODD_NAMES]
    for node, source, name in zip(nodes, ["in", *ODD_NAMES], ODD_NAMES, strict=False):
        node.name, node.input[0], node.output[0] = name, source, name
    feeds = {"in": rand(0, 3)}
    model = model_of(nodes, feeds)
    model.graph.output[0].name = ODD_NAMES[-1]
    loaded = round_trip(gpuonnx.Session(model).diff(feeds), tmp_path / "a run é.GPUONNX")
    assert list(loaded.trace) == ["in", *ODD_NAMES]
    assert [path.name for path in tmp_path.iterdir()] == ["a run é.GPUONNX"]
    session, feeds, patch = hostile_session()
    round_trip(session.diff(feeds, patch=patch))


def test_the_demo(flawed, session):
    assert [finding.node for finding in round_trip(flawed).culprits] == ["/attention/Softmax"]
    round_trip(session.trace(until="/attention/Softmax"))


@pytest.mark.parametrize(
    ("text", "feeds"),
    [
        (flow.BRANCHES, flow.branch_feeds(-9)),
        (flow.FUNCTIONS, {"x": flow.X}),
        (flow.NESTED, {"x": flow.X, "trips": np.array(3)}),
    ],
    ids=["branches", "functions", "nested"],
)
def test_bodies(text, feeds, caplog):
    diff = flow.session_of(text).diff(feeds)
    loaded = round_trip(diff)
    for step, saved in zip(diff._record.steps, loaded._record.steps, strict=True):
        assert (step.node.signature, list(step.node.bodies)) == (saved.node.signature, list(saved.node.bodies))
    assert not caplog.records


def test_each_verdict():
    nodes = [
        op("RandomNormalLike", "x", "noise"),
        op("Softmax", "x", "bad", axis=7),
        op("Neg", "bad", "unreached"),
        op("Abs", "x", "misshapen"),
        op("Relu", "noise", "pinned"),
    ]
    feeds = {"x": rand(0, 2, 3)}
    session = gpuonnx.Session(model_of(nodes, feeds, outputs="unreached misshapen pinned"), on_cpu=["Relu"])
    round_trip(session.diff(feeds, patch={"misshapen": np.transpose}, sanitize=True))
    with pytest.warns(UserWarning, match="past a failure"):
        trace = session.trace(feeds)
    assert "axis is 7" in str(round_trip(trace).errors[0])
    model, feeds = CASES["layernorm_decomposed_fp16_outlier"]()
    assert round_trip(gpuonnx.Session(model).diff(feeds)).culprits[0].verdict == "overflow"


def test_tensors_that_were_spilled_or_not_captured(healthy):
    session = gpuonnx.Session(demo.MODEL, kernels=[demo.flawed_softmax], memory_budget=0)
    round_trip(session.diff())
    loaded = round_trip(session.diff(capture=["Add"]))
    assert len(loaded.trace) < len(healthy.trace)
    assert [parting.node for parting in gpuonnx.compare(healthy, loaded).partings] == ["/attention/Softmax"]


def test_a_stepper_that_replaced_a_tensor(session):
    stepper = session.step().run(until="/attention/Softmax")
    stepper["/attention/Softmax_output"] = 0
    assert "Replaced in the stepper" in repr(round_trip(stepper.finish()))


def test_a_fused_group_of_onnxruntime(webgpu):
    model, feeds = CASES["layernorm_decomposed_large_mean"]()
    assert len(round_trip(webgpu(model).diff(feeds)).culprits[0].nodes) == 9


def test_external_data_goes_into_the_file():
    constant = op("Constant", "", "c", value=numpy_helper.from_array(rand(2, 4), "c"))
    feeds = {"x": rand(0, 4)}
    model = model_of([constant, op("Sum", "x w c", "y")], feeds, {"w": rand(1, 4)})
    onnx.save(model, "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0, convert_attribute=True)
    diff = gpuonnx.Session("m.onnx").diff(feeds)
    before = shown(diff)
    diff.save("run")
    Path("elsewhere").mkdir()
    Path("run").rename("elsewhere/run")
    os.chdir("elsewhere")
    assert shown(gpuonnx.load("run")) == before


def test_it_opens_with_no_gpu_no_onnxruntime_and_no_model(flawed):
    flawed.save("run.gpuonnx")
    script = """
import sys, wgpu
sys.modules["onnxruntime"] = sys.modules["wgpu.backends.wgpu_native"] = None
import gpuonnx
diff = gpuonnx.load("run.gpuonnx")
diff.explore()
diff.to_html("page.html")
print(diff)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == f"{flawed}\n", done.stderr


def test_tensors_are_read_only_when_they_are_used(flawed, monkeypatch):
    flawed.save("run")
    read, names = Reader.read, []
    monkeypatch.setattr(Reader, "read", lambda self, name: names.append(name) or read(self, name))
    loaded = gpuonnx.load("run")
    assert loaded.culprits and len(loaded.table) and repr(loaded)
    assert [name for name in names if name.startswith("blobs")] == []
    loaded.explore()
    assert 0 < len({name for name in names if name.startswith("blobs")}) <= 5


def test_equal_tensors_are_stored_once_and_equal_results_give_equal_files(healthy):
    healthy.save("first")
    gpuonnx.load("first").save("second")
    assert Path("first").read_bytes() == Path("second").read_bytes()
    with zipfile.ZipFile("first") as archive:
        assert archive.testzip() is None
        contents = [archive.read(name) for name in archive.namelist()]
    assert len(set(contents)) == len(contents)


def test_a_loaded_result_outlives_a_save_over_its_file_or_says_so(flawed, healthy):
    flawed.save("run")
    loaded = gpuonnx.load("run")
    loaded.save("run")
    assert shown(loaded) == shown(flawed)
    healthy.save("run")
    assert exact(loaded.trace["tokens"]) == exact(flawed.trace["tokens"])
    with pytest.raises(gpuonnx.FileError, match="overwritten since it was loaded"):
        loaded.trace["/attention/Softmax_output"]
    Path("run").unlink()
    with pytest.raises(gpuonnx.FileError, match="Cannot read run"):
        loaded.trace["/attention/Softmax_output"]


def test_the_working_folder_may_change_after_loading(flawed):
    flawed.save("run")
    loaded = gpuonnx.load("run")
    os.chdir(demo.MODEL.parent)
    assert exact(loaded.trace["tokens"]) == exact(flawed.trace["tokens"])


SAVED_FIELDS = {
    RunRecord: "graph provider device seed steps tensors notes environment settings uncaptured "
    "kernels budget capture unwanted probed",
    NodeRecord: "node placement reason declined reached control_deps inputs failure cpu_failure kernel_log patched "
    "originals replaced_reads stretch",
    KernelLog: "sanitize shaders passes scratch faults blind_spots",
    Pass: "op_type shader workgroups reads writes",
    Scratch: "name op_type dtype shape nbytes",
    NodeVerdict: "step verdict reason message own_error total_error bound_ratio mismatches cpu_rejects group together "
    "is_adopted has_nonfinite_cause cause failure computed_in lowerings impacts path earlier_feeds is_vacuous "
    "fallout wrong_together evidence seen_impacts",
    Mismatch: "tensor got expected wrong worst bound",
}


@pytest.mark.parametrize("kind", SAVED_FIELDS, ids=lambda kind: kind.__name__)
def test_no_new_field_goes_unsaved_by_oversight(kind):
    new = {field.name for field in dataclasses.fields(kind)} - set(SAVED_FIELDS[kind].split())
    assert not new, "If a loaded result needs it, add it to results/file/{schema,write,read}.py. Then list it above."
