import gc
import subprocess
import sys
import tracemalloc
from contextlib import contextmanager

import ml_dtypes
import numpy as np
import onnx
import psutil
import pytest

import gpuonnx
from gpuonnx import cli
from gpuonnx.runtime.tensor_store import spill_file
from gpuonnx.runtime.tensor_store.store import Budget, Store
from tests.support.deep_models import TENSOR_BYTES, assert_same_diff, layers, off
from tests.support.graphs import blamed, model_of, op, rand


def descriptors():
    process = psutil.Process()
    return process.num_handles() if sys.platform == "win32" else process.num_fds()


@contextmanager
def full_disk(after):
    """The system itself refuses to let a file grow past this many bytes."""
    resource = pytest.importorskip("resource")
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (after, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


@pytest.mark.parametrize("budget", [0, 3 * TENSOR_BYTES])
def test_a_spilled_diff_is_the_same_diff(budget, tmp_path):
    model, feeds = layers()
    patch = {"m1": off, "s4": off}
    spilled = gpuonnx.Session(model, memory_budget=budget).diff(feeds, patch=patch)
    assert blamed(spilled) == [("MatMul_m1", "mismatch"), ("Sin_s4", "mismatch")]
    assert spilled._record.budget.held <= budget < spilled._record.budget.spilled
    assert_same_diff(spilled, gpuonnx.Session(model).diff(feeds, patch=patch))
    spilled.to_html(tmp_path / "report.html")


def test_an_overflow_is_followed_through_spilled_tensors():
    feeds = {"x": rand(0, 64, 64, scale=200, dtype=np.float16)}
    model = model_of([op("Mul", "x x", "square"), op("Sqrt", "square", "y")], feeds)
    assert blamed(gpuonnx.Session(model, memory_budget=0).diff(feeds)) == [("Mul_square", "overflow")]


@pytest.mark.parametrize("faulty_layers", [0, 30])
def test_memory_stays_far_below_the_tensors_size(faulty_layers):
    model, feeds = layers(depth=30)
    session = gpuonnx.Session(model, memory_budget=2 * TENSOR_BYTES)
    session.run(None, feeds)
    tracemalloc.start()
    try:
        diff = session.diff(feeds, patch={f"s{at}": off for at in range(faulty_layers)})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(diff.culprits) == faulty_layers
    assert peak < 0.25 * (len(diff.trace) + len(diff.reference)) * TENSOR_BYTES


@pytest.mark.skipif(not descriptors(), reason="Wine does not count handles")
def test_the_disk_is_given_back_with_the_result_and_its_last_array(tmp_path):
    model, feeds = layers()
    session = gpuonnx.Session(model, memory_budget="100 kB", spill_folder=tmp_path)
    want = session.trace(feeds)["m0"].copy()
    gc.collect()
    before = descriptors()
    diff = session.diff(feeds)
    assert descriptors() > before
    array = diff.trace["m0"]
    del diff
    np.testing.assert_array_equal(array, want)
    del array
    assert descriptors() == before
    assert not list(tmp_path.iterdir())


def test_a_killed_process_leaves_no_file(tmp_path):
    script = (
        "import sys, time, numpy, pathlib; from gpuonnx.runtime.tensor_store.store import Budget, Store\n"
        "store = Store(Budget(0, pathlib.Path(sys.argv[1]))); store['x'] = numpy.ones(9999)\n"
        "print(store.budget.spilled, flush=True); time.sleep(60)"
    )
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], stdout=subprocess.PIPE) as child:
        assert int(child.stdout.readline()) == 8 * 9999
        for process in [*psutil.Process(child.pid).children(), child]:  # a Windows venv has a launcher
            process.kill()
    assert not list(tmp_path.iterdir())


def test_any_value_comes_back_as_it_went_in(monkeypatch):
    monkeypatch.setattr(spill_file, "_MAP_WINDOW", 1 << 16)
    values = {
        "transposed": rand(0, 300, 70).T,
        "odd": np.arange(5001, dtype=np.uint8),
        "bfloat16": rand(1, 5000, dtype=ml_dtypes.bfloat16),
        "broadcast": np.broadcast_to(np.int64(7), (90, 900)),
        "bool": rand(2, 9000) > 0,
        "strings": np.array(["a", "bc"] * 5000, object),
        "empty": np.zeros((0, 9999)),
    }
    store = Store(Budget(0))
    held = {}
    for name, value in values.items():  # earlier maps stay open while the file grows
        store[name] = value.copy("K") if name != "broadcast" else value[...]
        held[name] = store[name]
    assert store.budget.held == 0
    for name, value in values.items():
        np.testing.assert_array_equal(held[name], value, strict=True)
        assert store[name] is held[name]


def test_holding_every_spilled_tensor_takes_few_descriptors():
    store, before = Store(Budget(0)), descriptors()
    store.update((str(at), np.full(1024, at)) for at in range(2000))
    held = dict(store)
    assert [array[0] for array in held.values()] == list(range(2000))
    assert descriptors() <= before + 4


def test_a_full_disk_pauses_a_diff_which_can_go_on(tmp_path):
    model, feeds = layers(depth=12)
    session = gpuonnx.Session(model, memory_budget=TENSOR_BYTES, spill_folder=tmp_path)
    whole = session.diff(feeds, patch={"m0": off})
    with full_disk(after=int(7.5 * TENSOR_BYTES)):
        with pytest.raises(gpuonnx.SpillError, match=r"256 KiB cannot be written to .*too large.*1 culprit") as caught:
            session.diff(feeds, patch={"m0": off})
        stepper = caught.value.partial
        assert str(tmp_path) in str(caught.value)
        assert not stepper.done
        assert [finding.node for finding in stepper.culprits] == ["MatMul_m0"]
        with pytest.raises(gpuonnx.SpillError):
            stepper.finish()
    assert_same_diff(stepper.finish(), whole)


def test_samples_share_a_budget_and_a_full_disk_leaves_those_that_were_finished():
    session = gpuonnx.Session(layers(depth=1)[0], memory_budget=4 * TENSOR_BYTES)
    budgets = {sample._record.budget for sample in session.diff(samples=4).samples.values()}
    assert [budget.held <= 4 * TENSOR_BYTES < budget.spilled for budget in budgets] == [True]
    with full_disk(after=12 * TENSOR_BYTES), pytest.raises(gpuonnx.SpillError) as caught:
        session.diff(samples=9)
    assert 1 < len(caught.value.samples) < 9
    assert all(sample.ok for sample in caught.value.samples.values())


def test_a_full_disk_leaves_the_trace_so_far():
    model, feeds = layers()
    session = gpuonnx.Session(model, memory_budget=0)
    whole = session.trace(feeds)
    with full_disk(after=int(4.5 * TENSOR_BYTES)), pytest.raises(gpuonnx.SpillError, match="first 4 nodes") as caught:
        session.trace(feeds)
    assert list(caught.value.partial) == list(whole)[:5]
    for name, value in caught.value.partial.items():
        np.testing.assert_array_equal(value, whole[name])


def test_the_command_line_cannot_judge_on_a_full_disk(tmp_path, capsys):
    onnx.save(layers()[0], tmp_path / "model.onnx")
    command = ["diff", str(tmp_path / "model.onnx"), "--memory-budget", "0", "--spill-folder", str(tmp_path)]
    assert cli.main(command) == 0
    with full_disk(after=4 * TENSOR_BYTES):
        assert cli.main(command) == 2
        assert "Free some space" in capsys.readouterr().err
        assert cli.main([*command[:3], "4MiB", "--capture", "s5"]) == 0


@pytest.mark.parametrize(
    "argument",
    [{"memory_budget": bad} for bad in (-1, "lots", "2 GiBs", float("nan"), True)]
    + [{"spill_folder": bad} for bad in ("no such folder", __file__, 3)],
)
def test_bad_arguments_are_named(argument):
    with pytest.raises(gpuonnx.InputError, match=next(iter(argument))):
        gpuonnx.Session(layers()[0], **argument)
