"""What makes a diff quick must not change its result."""

import subprocess
import sys
import threading

import numpy as np
import pytest

import gpuonnx
from gpuonnx.analysis.diff import judge
from gpuonnx.analysis.numerics import chunks, perturbation
from gpuonnx.analysis.numerics.metrics import relative_error, typical_size
from gpuonnx.graph.values import same
from gpuonnx.providers.registry import open_reference
from tests.support.deep_models import assert_same_diff, layers, off
from tests.support.graphs import blamed, model_of, op, rand


@pytest.fixture(autouse=True)
def many_cores(monkeypatch):
    monkeypatch.setattr(judge, "cores", lambda: 4)


def node_by_node(stepper):
    while not stepper.done:
        stepper.next()
    return stepper.finish()


@gpuonnx.kernel("", "Sin")
def failing_sin(ctx, x):
    raise RuntimeError("broken")


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    ("kernels", "patch"), [([], {}), ([], {"m2": off}), ([], {"s1": lambda x: x[:5]}), ([failing_sin], {"a3": off})]
)
def test_judging_on_threads_gives_what_stepping_gives(dtype, kernels, patch):
    model, feeds = layers(dtype=dtype)
    session = gpuonnx.Session(model, kernels=kernels)
    assert_same_diff(session.diff(feeds, patch=patch), node_by_node(session.step(feeds, patch=patch)))


def test_checks_overlap_the_run_and_their_threads_end_with_it_even_on_an_exception():
    def names():
        ours = {thread.name.split("_")[0] for thread in threading.enumerate() if thread.name.startswith("gpuonnx")}
        return ours - {"gpuonnx-readback"}  # one pool for the whole process

    def stop(x):
        seen.update(names())
        raise KeyboardInterrupt

    (model, feeds), seen = layers(), set()
    session = gpuonnx.Session(model)
    with pytest.raises(KeyboardInterrupt):
        session.diff(feeds, patch={"s3": stop})
    assert seen == {"gpuonnx-reference", "gpuonnx-check"}
    assert not names()
    assert session.diff(feeds).ok


def test_a_users_reference_stays_on_the_users_thread():
    threads = set()

    def reference(x):
        threads.add(threading.current_thread())
        return np.sin(x)

    model, feeds = layers()
    sine = gpuonnx.kernel("", "Sin", reference=reference)(lambda ctx, x: ctx.op("Sin", x))
    assert gpuonnx.Session(model, kernels=[sine]).diff(feeds).ok
    assert threads == {threading.current_thread()}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_the_size_of_the_chunks_changes_nothing(dtype, monkeypatch):
    feeds = {"x": rand(0, 3, 20, 50, dtype=dtype), "mask": np.where(rand(1, 50) > 1, -1e4, 0).astype(dtype)}
    nodes = [op("MatMul", "x w", "m"), op("Add", "m mask", "a"), op("Softmax", "a", "s"), op("Tanh", "m", "t")]
    nodes += [op("Gelu", "t", "g"), op("Add", "g s", "h"), op("LayerNormalization", "h b", "y")]
    model = model_of(nodes, feeds, {"w": rand(2, 50, 50, dtype=dtype), "b": rand(3, 50, dtype=dtype)})

    def last_element_off(x):
        x.flat[-1] += 0.5
        return x

    session = gpuonnx.Session(model)
    whole = session.diff(feeds, patch={"g": last_element_off})
    for most in (7, 120):
        monkeypatch.setattr(chunks, "_MAX_ELEMENTS", most)
        diff = session.diff(feeds, patch={"g": last_element_off})
        assert blamed(diff) == [("Gelu_g", "mismatch")]
        for column in ("own_error", "total_error", "bound_ratio"):
            np.testing.assert_allclose(diff.table[column], whole.table[column], rtol=1e-5)


@pytest.mark.parametrize("scale", [1e-42, 1e-30, 1e-15, 1, 1e3, 1e20, 1e29])
def test_errors_in_float32_are_those_in_float64(scale):
    want = np.abs(rand(0, 300, 1000, scale=scale))
    got = want * (1 + rand(1, 300, 1000, scale=1e-3))
    exact, rms = want.astype(float), np.sqrt(np.mean(want.astype(float) ** 2))
    assert typical_size(want) == pytest.approx(rms, rel=1e-6, abs=0)
    error = np.max(np.abs(got - exact) / (exact + rms + np.finfo(np.float32).tiny))
    assert relative_error(got, want) == pytest.approx(error, rel=1e-6, abs=0)
    got[-1, -1] = np.nan
    assert relative_error(got, want) == np.inf


def test_one_element_tells_large_arrays_apart():
    first = rand(0, 100_003)
    first[::2] = np.nan
    second = first.copy()
    assert same(first, second)
    second[77] += 1
    assert not same(first, second)


def test_importing_loads_nothing_heavy_and_a_diff_no_plotting_or_widgets():
    script = """
import sys, gpuonnx
assert not {"numpy", "onnx", "wgpu"} & set(sys.modules)
assert "Session" in dir(gpuonnx) and not hasattr(gpuonnx, "Sesion")
assert "no culprit" in repr(gpuonnx.Session(gpuonnx.demo.MODEL).diff())
assert not {"pandas", "matplotlib", "ipywidgets", "anywidget", "IPython"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_perturbed_runs_stop_once_a_result_fits_and_a_wrong_one_gets_them_all(monkeypatch):
    model, feeds = layers()
    diff, runs, changes = gpuonnx.Session(model).diff(feeds), [], perturbation.changes
    monkeypatch.setattr(perturbation, "changes", lambda *arguments: runs.append(1) or changes(*arguments))
    name = model.graph.output[0].name
    want = diff.trace[name]
    lazy, full = (perturbation.PerturbedRuns(diff._record, open_reference(), [name]) for _ in range(2))
    results = full.results(name)
    assert len(runs) == 4
    nearby = (want + 3 * (results[0] - want)).astype(want.dtype)
    assert perturbation.excess(nearby, want, []) > 1 >= lazy.excess(name, nearby, want)
    assert len(runs) == 4 + 1
    assert lazy.excess(name, want * 1.01, want) == perturbation.excess(want * 1.01, want, results) > 1
