"""A provider that is installed from outside the package gets all that a built-in one does."""

import math

import numpy as np
import onnx
import pytest

import gpuonnx
from gpuonnx import cli, demo
from tests.results.shown import round_trip
from tests.support.graphs import blamed, model_of, op, rand

FEEDS = {"x": rand(0, 4, 8)}
NODES = [op("MatMul", "x w", "a"), op("Relu", "a", "b"), op("Add", "b b", "c"), op("Neg", "c", "y")]
MODEL = model_of(NODES, FEEDS, {"w": rand(1, 8, 8)})
ENTRY_POINTS = """
[gpuonnx.providers]
numpy = tests.providers.outside_provider:NumpyProvider
broken = no_such_module:Provider
other = pathlib:Path
"""


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    """The metadata that pip would write for such a package."""
    (folder := tmp_path / "site" / "numpy_provider-1.0.dist-info").mkdir(parents=True)
    (folder / "METADATA").write_text("Metadata-Version: 2.1\nName: numpy-provider\nVersion: 1.0\n")
    (folder / "entry_points.txt").write_text(ENTRY_POINTS)
    monkeypatch.syspath_prepend(folder.parent)
    monkeypatch.chdir(tmp_path)


def leaking():
    return gpuonnx.Session(MODEL, "numpy", provider_options={"leak": 0.1})


def test_it_passes_when_right_and_runs_traces_and_profiles():
    session = gpuonnx.Session(MODEL, "numpy")
    diff = session.diff(FEEDS)
    assert (diff.ok, diff.coverage, diff.provider, diff.device) == (True, 0.75, "numpy", "numpy")
    with pytest.warns(match="numpy has no Neg"):
        np.testing.assert_array_equal(session.run(None, FEEDS)[0], session.trace(FEEDS)["y"])
    profile = session.profile(FEEDS)
    assert (list(profile.fallbacks.op_type), math.isnan(profile.nodes.gpu_ms[0])) == (["Neg"], True)
    profile.to_html("profile.html")


def test_its_fault_gets_a_verdict_a_reproducer_and_a_workaround():
    diff = leaking().diff(FEEDS)
    assert blamed(diff) == [("Relu_b", "mismatch")]
    written = diff.culprits[0].repro("bug", shrink=True, anonymize=True)
    assert written.reproduced and "in a fresh process" in written.message, written
    assert onnx.load(written.folder / "model.onnx").graph.input[0].type.tensor_type.shape.dim[0].dim_value == 1
    workaround = diff.workaround()
    assert (workaround.on_cpu, workaround.error_before > 0.01, workaround.error_after < 1e-5) == (
        ["Relu_b"],
        True,
        True,
    )
    assert "provider_options={'leak': 0.1}" in workaround.code


def test_its_saved_run_opens_and_compares_and_never_chooses_the_options_that_run():
    loaded = round_trip(leaking().diff(FEEDS))
    assert loaded.culprits[0].repro("bug").message.startswith("Not run")
    assert [parting.node for parting in gpuonnx.compare(gpuonnx.Session(MODEL).diff(FEEDS), loaded).partings] == [
        "Relu_b"
    ]


def test_the_command_line_finds_it(capsys):
    onnx.save(MODEL, "m.onnx")
    assert cli.main(["diff", "m.onnx", "--provider", "numpy", "--option", "leak=0.1"]) == 1
    assert "Provider: numpy on numpy" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "arguments", "words"),
    [
        ("nump", {}, "The providers are 'wgpu', 'cpu', 'broken', 'numpy', 'other'"),
        ("wgpu:fast", {}, "There is no provider"),
        ("broken", {}, "cannot be imported from no_such_module:Provider"),
        ("other", {}, "not a subclass of gpuonnx.Provider"),
        ("numpy", {"kernels": [demo.flawed_softmax]}, "does not take kernels="),
    ],
)
def test_a_mistake_is_named(name, arguments, words):
    with pytest.raises(gpuonnx.Error, match=words):
        gpuonnx.Session(MODEL, name, **arguments)
