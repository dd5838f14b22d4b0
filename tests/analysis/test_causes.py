"""Each finding has a typed cause, and it is the right one."""

import os
import shutil
import textwrap

import numpy as np
import onnx
import pytest

import gpuonnx
from gpuonnx import cli
from gpuonnx.errors import Failure, ProviderError
from gpuonnx.providers.cpu.engines import Engine
from gpuonnx.providers.ort.provider import OrtProvider
from tests.fixes.running import run_alone
from tests.results.format_1 import DIFF
from tests.results.shown import round_trip
from tests.support import reported_cases as cases
from tests.support.cases import CASES
from tests.support.graphs import model_of, one_node, op, rand
from tests.support.lowered import lower

pytestmark = pytest.mark.slow

F32 = np.float32

# Every Python process that starts runs this. It spoils each session whose first run had one row.
STATEFUL_BUG = """
    import onnxruntime

    run = onnxruntime.InferenceSession.run

    def spoilt_by_its_first_run(self, names, feeds, *more):
        rows = next(iter(feeds.values())).shape[0]
        first = self.__dict__.setdefault("first_rows", rows)
        if first == 1 and rows > 1 and self.get_providers()[0] != "CPUExecutionProvider":
            {effect}
        return run(self, names, feeds, *more)

    onnxruntime.InferenceSession.run = spoilt_by_its_first_run
"""


@pytest.fixture
def stateful_bug(tmp_path, monkeypatch):
    def inject(effect):
        (tmp_path / "site").mkdir()
        (tmp_path / "site" / "sitecustomize.py").write_text(textwrap.dedent(STATEFUL_BUG).format(effect=effect))
        monkeypatch.syspath_prepend(tmp_path / "site")

    return inject


def conv_and_samples():
    model, (_, two, one) = cases.conv_empty_batch_then_data()
    return model, {"warm-up": one, "other": {"x": one["x"] + 1}, "batch": two}


def test_causes_are_strings_that_a_saved_run_keeps(webgpu, tmp_path):
    expected = {"softmax_fp16_long_flat_row": "values", "softmax_opset11_flattens_trailing_axes": "provider_error"}
    for name, cause in (expected | {"matmul_empty_inner_dimension": "crash"}).items():
        model, feeds = CASES[name]()
        diff = round_trip(webgpu(model).diff(feeds), tmp_path / name)
        assert diff.culprits[0].cause is gpuonnx.Cause(cause)
        assert diff.to_dict()["culprits"][0]["cause"] == cause


def test_the_cpus_causes():
    def causes(model, feeds, **options):
        return [finding.cause for finding in gpuonnx.Session(model, **options).diff(feeds).culprits]

    assert causes(*one_node("Concat", rand(0, 2), axis=3)) == ["invalid_model"]
    assert causes(*one_node("Expand", rand(0, 1), np.array([2**50]))) == ["limit"]
    unknown = one_node("Odd", rand(0, 2), domain="com.example")
    assert causes(*unknown) == ["unsupported"]
    kernel = gpuonnx.elementwise_kernel("com.example", "Odd", "x", reference=lambda x: 1 / 0)
    assert causes(*unknown, kernels=[kernel]) == ["broken_reference"]


def test_format_1_gets_its_causes_and_outputs():
    diff = gpuonnx.load(DIFF).samples[7]
    assert [finding.cause for finding in diff.culprits] == ["values", "overflow", "invalid_model"]
    assert diff.outputs.set_index("output").error["y"] > 0


def test_a_reproducer_goes_by_the_cause_and_not_by_the_message(webgpu, tmp_path):
    model, feeds = CASES["matmul_empty_inner_dimension"]()
    diff = webgpu(model).diff(feeds)
    (judgement,) = diff._judgements
    judgement.message, judgement.failure = "", Failure(gpuonnx.Cause.CRASH, "in other words")
    assert diff.culprits[0].repro(tmp_path / "crash").reproduced
    judgement.failure = Failure(gpuonnx.Cause.HANG, "onnxruntime's process crashed")
    assert not diff.culprits[0].repro(tmp_path / "hang").reproduced


def test_a_group_that_fails_is_named_after_the_node_in_the_error(webgpu, tmp_path):
    model, feeds = cases.gqa_growing_cache_between_nodes()
    (finding,) = round_trip(webgpu(model).diff(feeds), tmp_path / "run").culprits
    assert (finding.node, finding.op_type, finding.verdict) == ("GroupQueryAttention_y", "GroupQueryAttention", "error")
    assert len(finding.nodes) > 1


def test_an_error_in_an_inserted_copy_is_named_after_the_node_on_the_cpu(webgpu, monkeypatch):
    run_model = OrtProvider.run_model

    def fail(*_):
        raise ProviderError(Failure(gpuonnx.Cause.PROVIDER_ERROR, "Shape mismatch", node="Memcpy_token_0"))

    def fail_as_three(self, model, *more):
        return (fail if len(onnx.load_from_string(model).graph.node) == 3 else run_model)(self, model, *more)

    monkeypatch.setattr(OrtProvider, "run_original", fail)
    monkeypatch.setattr(OrtProvider, "run_model", fail_as_three)
    feeds = {"x": rand(0, 3, 3)}
    nodes = [op("Relu", "x", "a"), op("Det", "a", "b"), op("Neg", "b", "y")]
    (finding,) = webgpu(model_of(nodes, feeds)).diff(feeds).culprits
    assert (finding.node, len(finding.nodes)) == ("Det_b", 3)


@pytest.mark.parametrize(
    ("effect", "verdict"),
    [
        ("return [y * 2 for y in run(self, names, feeds, *more)]", "mismatch"),
        ("raise RuntimeError('stale plan')", "error"),
    ],
    ids=["wrong", "fails"],
)
def test_a_fault_that_an_earlier_run_left_is_reported_with_its_sample(webgpu, stateful_bug, tmp_path, effect, verdict):
    stateful_bug(effect)
    model, samples = conv_and_samples()
    onnx.save(model, tmp_path / "model.onnx")
    del samples["other"]
    diff = round_trip(webgpu(tmp_path / "model.onnx").diff(samples=samples), tmp_path / "run")
    (finding,) = diff.culprits
    assert (finding.sample, finding.verdict, finding.cause) == ("batch", verdict, "earlier_run")
    assert "set up by sample 'warm-up'" in finding.message
    assert "that is clean" not in finding.message
    written = finding.repro(tmp_path / "bug")
    assert written.reproduced, written
    shutil.rmtree(written.folder / "earlier_run_0")
    written.script.write_text(written.script.read_text().replace('read("earlier_run_0"', 'read("test_data_set_0"'))
    assert run_alone(written.script, tmp_path)[0] == 0
    workaround = webgpu(tmp_path / "model.onnx").diff(samples=samples).workaround()
    assert (workaround.found, workaround.optimization) == (True, None)
    assert "open a new session for each run" in workaround.message


def test_a_random_output_does_not_hide_a_small_fault_in_another(webgpu, stateful_bug):
    stateful_bug("return [y * 1.02 for y in run(self, names, feeds, *more)]")
    nodes = [op("Neg", "x", "y"), op("RandomNormalLike", "y", "noise"), op("Add", "y noise", "drawn")]
    first, second = {"x": rand(0, 1, 3)}, {"x": rand(0, 2, 3)}
    session = webgpu(model_of(nodes, first, outputs="y drawn", dims={"x": ["n", 3]}))
    diff = session.diff([first, second])
    assert [(each.node, each.sample, each.cause) for each in diff.culprits] == [("Neg_y", 1, "earlier_run")]
    assert "agrees with this run exactly. It cannot be compared at 'drawn'." in repr(diff.samples[0])


def test_a_small_culprit_does_not_hide_it(webgpu, stateful_bug, monkeypatch):
    stateful_bug("return [y * 2 for y in run(self, names, feeds, *more)]")
    lower(monkeypatch, outputs=lambda y: y * F32(1.001), op_types=["Relu"])
    model, samples = conv_and_samples()
    diff = webgpu(model).diff(samples=samples).samples["batch"]
    assert [(finding.node, finding.cause) for finding in diff.culprits] == [
        ("Conv_features", "earlier_run"),
        ("Relu_y", "values"),
    ]


def test_the_earlier_run_may_be_a_plain_run_of_a_large_model(webgpu, stateful_bug):
    stateful_bug("return [y * 2 for y in run(self, names, feeds, *more)]")
    nodes = [op("Add", f"h{at} c{at}", f"h{at + 1}") for at in range(40)]
    model = model_of(
        nodes, {"h0": rand(0, 1, 3)}, {f"c{at}": F32(at) for at in range(40)}, "h40", dims={"h0": ["n", 3]}
    )
    session = webgpu(model)
    session.run(None, {"h0": rand(0, 1, 3)})
    (finding,) = session.diff({"h0": rand(0, 2, 3)}).culprits
    assert "set up by this Session's call number 1, a run" in finding.message


def test_a_node_whose_kept_session_replays_an_earlier_sample(webgpu, stateful_bug, monkeypatch):
    replaying = STATEFUL_BUG.replace("first == 1 and rows > 1", "rows == 5")
    monkeypatch.setitem(globals(), "STATEFUL_BUG", replaying)
    stateful_bug("return self.__dict__.setdefault('replayed', run(self, names, feeds, *more))")
    model, feeds = one_node("Neg", rand(0, 5))
    (finding,) = webgpu(model).diff([feeds, {"x0": rand(1, 5)}]).culprits
    assert (finding.node, finding.sample, finding.cause) == ("Neg_y", 1, "earlier_run")
    assert "first used by 'Neg_y' in sample 0" in finding.message


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("how", ["overwritten", "replaced", "same time"])
def test_external_data_that_changes_under_a_session_is_said_to(webgpu, tmp_path, how, has_run):
    feeds, data = {"x": rand(0, 4, 64)}, tmp_path / "weights.bin"
    model = model_of([op("MatMul", "x w", "p"), op("Relu", "p", "y")], feeds, {"w": rand(1, 64, 64)})
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location=data.name)
    session, status = webgpu(tmp_path / "model.onnx"), data.stat()
    data.write_bytes(data.read_bytes())
    if has_run:
        assert session.diff(feeds).ok
    if how == "replaced":
        data.unlink()
    data.write_bytes(rand(2, 64, 64).tobytes())
    if how == "same time":
        os.utime(data, ns=(status.st_atime_ns, status.st_mtime_ns))
    for call in (session.diff, lambda feeds: session.run(None, feeds)):
        with pytest.raises(gpuonnx.ModelError, match=r"weights\.bin has changed"):
            call(feeds)


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on the address space")
@pytest.mark.parametrize("provider", ["wgpu", "cpu"])
def test_a_real_lack_of_host_memory_blames_no_node(each_reference, provider):
    import resource

    import psutil

    feeds = {"a": rand(0, 1, 1), "b": rand(1, 1, 1)}
    model = model_of([op("Neg", "a", "n"), op("Add", "n b", "y")], feeds, dims={"a": ["m", 1], "b": [1, "n"]})
    session, limits = gpuonnx.Session(model, provider, on_cpu=["Add"]), resource.getrlimit(resource.RLIMIT_AS)
    session.diff(feeds)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (1 << 30), limits[1]))
    try:
        diff = session.diff({"a": rand(0, 25_000, 1), "b": rand(1, 1, 25_000)})
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert (diff.ok, diff.culprits) == (False, [])
    assert repr(diff).startswith("This machine ran out of memory, so this is not a pass.")
    assert "at fault" not in repr(diff)


def test_a_reference_without_memory_leaves_its_node_unchecked_and_exits_2(monkeypatch, tmp_path, capsys):
    def no_memory(*arguments):
        raise MemoryError

    model, feeds = one_node("Neg", rand(0, 4))
    onnx.save(model, tmp_path / "model.onnx")
    monkeypatch.setattr(Engine, "run", no_memory)
    assert cli.main(["diff", str(tmp_path / "model.onnx")]) == 2
    assert "Not checked, 1 node: this machine ran out of memory" in capsys.readouterr().out
    with pytest.raises(gpuonnx.NodeError, match="says nothing against the model or the provider"):
        gpuonnx.Session(model, "cpu").run(None, feeds)


def test_ties_that_topk_reorders_are_named():
    model, feeds = one_node("TopK", F32([3, 1, 3]), np.array([2]), outputs=2)
    (finding,) = gpuonnx.Session(model).diff(feeds, patch={"y1": lambda indices: indices[::-1]}).culprits
    assert "Ties were reordered" in finding.message
