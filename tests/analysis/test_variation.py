"""A refusal or crash comes with the smallest change that makes the node run."""

import itertools

import numpy as np
import pytest

import gpuonnx
from gpuonnx.analysis.variation.trials import MAX_TRIALS
from gpuonnx.errors import Cause, Failure
from tests.analysis.refusing_provider import RefusingProvider
from tests.support.cases import CASES
from tests.support.conformance import feeds_of, node_cases
from tests.support.graphs import blamed, ints, model_of, one_node, op, rand


@pytest.fixture
def refusing(tmp_path, monkeypatch):
    """Makes Sessions on a provider that refuses by a rule."""
    (folder := tmp_path / "site" / "refusing-1.0.dist-info").mkdir(parents=True)
    (folder / "METADATA").write_text("Metadata-Version: 2.1\nName: refusing\nVersion: 1.0\n")
    (folder / "entry_points.txt").write_text(
        f"[gpuonnx.providers]\nrefusing = {RefusingProvider.__module__}:RefusingProvider"
    )
    monkeypatch.syspath_prepend(folder.parent)

    def session(model, rule):
        monkeypatch.setattr(RefusingProvider, "rule", rule)
        monkeypatch.setattr(RefusingProvider, "calls", 0)
        return gpuonnx.Session(model, "refusing")

    return session


def explanation(session, feeds):
    (finding,) = session.diff(feeds).culprits
    return finding.message.partition("The CPU accepts this node with the same inputs.")[2].strip()


def conv(*shape, group=1, **attributes):
    weights = {"w": rand(1, 4, shape[1] // group, *[3] * (len(shape) - 2)), "b": rand(2, 4)}
    feeds = {"x": rand(0, *shape)}
    return model_of([op("Conv", "x w b", "y", group=group, **attributes)], feeds, weights), feeds


def above_rank(most):
    return lambda a, x, c: x[0].ndim > most


RELU = one_node("Relu", rand(0, 3, 5))
PLANTED = {
    "at rank 8 and below": (CASES["broadcast_min_rank9"](), above_rank(8)),
    "at rank 4 and below": (one_node("Transpose", rand(0, 2, 3, 2, 3, 2, 3), perm=[5, 0, 3, 1, 2, 4]), above_rank(4)),
    "at rank 3 and below": (one_node("ReduceSum", rand(0, 2, 3, 4, 5), ints(3)), above_rank(3)),
    "at rank 2 and below": (one_node("Pad", rand(0, 2, 3, 4), ints(0, 1, 1, 0, 1, 1)), above_rank(2)),
    "at ranks 3 to 4": (conv(1, 2, 5, 5, 5, pads=[1] * 6), above_rank(4)),
    "at ranks 2 to 3": (one_node("Relu", rand(0, 2, 2, 2, 2)), lambda a, x, c: x[0].ndim not in (2, 3)),
    "at rank 4, with a last axis of length 1 added": (conv(1, 2, 9, strides=[2]), lambda a, x, c: x[0].ndim != 4),
    "with 'x0' as float32 instead of float64": (
        one_node("Relu", rand(0, 3, dtype="f8")),
        lambda a, x, c: x[0].itemsize > 4,
    ),
    "with 'x0' as float16 instead of float32": (RELU, lambda a, x, c: x[0].dtype != np.float16),
    "with 'x1' as int32 instead of int64": (
        one_node("Gather", rand(0, 5), ints(4, 0)),
        lambda a, x, c: x[1].itemsize > 4,
    ),
    "with 'x1' constant instead of fed": (one_node("Reshape", rand(0, 6), ints(2, 3)), lambda a, x, c: not c[1]),
    "with 'b' fed instead of constant": (conv(1, 2, 5, 5), lambda a, x, c: any(c[2:])),
    "without its optional input 'b'": (conv(1, 2, 5, 5), lambda a, x, c: len(x) > 2),
    "with group=1 instead of 2": (conv(1, 4, 5, 5, group=2), lambda a, x, c: a["group"] > 1),
    "without the attribute dilations": (
        conv(1, 2, 7, 7, dilations=[2, 2], pads=[1] * 4),
        lambda a, x, c: "dilations" in a,
    ),
    "without the attribute pads and without the attribute strides": (
        conv(1, 2, 7, 7, dilations=[2, 2], pads=[1] * 4, strides=[2, 2]),
        lambda a, x, c: "pads" in a or "strides" in a,
    ),
    "with a length of 1 instead of 0 for axis 0 of 'x0'": (
        one_node("Concat", rand(0, 0, 2), rand(1, 3, 2), axis=0),
        lambda a, x, c: not x[0].size,
    ),
    "with a length of 65,535 instead of 70,001 for axis 0 of 'x0', and fails with 65,536": (
        one_node("Softmax", rand(0, 70001, 2)),
        lambda a, x, c: x[0].size // x[0].shape[-1] > 65535,
    ),
    "with a length of 333 instead of 5,000 for axis 1 of 'x0', and fails with 334": (
        one_node("Relu", rand(0, 3, 5000)),
        lambda a, x, c: x[0].size > 1000,
    ),
    "with a length of 4 instead of 5 for axis 1 of 'x0'": (RELU, lambda a, x, c: x[0].size % 4),
    "with the first 7 of its 40 inputs, and fails with 8": (CASES["concat_forty_inputs"](), lambda a, x, c: len(x) > 7),
    "without broadcasting, with each input expanded to [3, 4]": (
        one_node("Add", rand(0, 3, 1), rand(1, 4)),
        lambda a, x, c: x[0].shape != x[1].shape,
    ),
}


@pytest.mark.parametrize("words", PLANTED)
def test_a_planted_rule_is_found(refusing, words):
    (model, feeds), rule = PLANTED[words]
    assert explanation(refusing(model, rule), feeds) == f"It runs {words}."


def test_if_nothing_helps_it_says_what_was_tried(refusing):
    assert explanation(refusing(RELU[0], lambda *_: True), RELU[1]) == (
        "No change that was tried makes it run: constant inputs, lower ranks, a higher rank, shorter axes, float16."
    )


def test_a_variant_that_goes_to_the_cpu_does_not_run(refusing):
    def rule(attributes, inputs, constant):
        if inputs[0].dtype == np.float16:
            raise gpuonnx.Unsupported("no float16")
        return True

    assert explanation(refusing(RELU[0], rule), RELU[1]).startswith("No change")


def test_a_variant_that_is_invalid_never_reaches_the_provider(refusing):
    seen = []
    model, feeds = one_node("Gather", rand(0, 40), ints(39))
    explanation(refusing(model, lambda a, x, c: not seen.append(len(x[0]))), feeds)
    assert set(seen) == {40}


@pytest.mark.parametrize("failures", [[1], [1, 1], [1, 1, 1, 0, 1], [1, 1, 0, 0, 0]])
def test_a_failure_that_comes_and_goes_is_not_explained(refusing, failures):
    fails = itertools.chain(failures, itertools.repeat(0))
    text = explanation(refusing(RELU[0], lambda *_: next(fails)), RELU[1])
    assert text and "It runs" not in text


@pytest.mark.parametrize(("hangs_from", "calls"), [(1, 1), (3, 3)])
def test_a_hang_is_not_varied_and_ends_a_search(refusing, hangs_from, calls):
    def rule(*_):
        if RefusingProvider.calls >= hangs_from:
            raise gpuonnx.ProviderError(Failure(Cause.HANG, "no answer"))
        return True

    explanation(refusing(RELU[0], rule), RELU[1])
    assert RefusingProvider.calls == calls


def test_like_failures_are_varied_once_and_few_in_a_diff(refusing):
    kinds = ["Relu", "Relu", "Neg", "Abs", "Tanh"]
    nodes = [op(kind, f"t{at}", f"t{at + 1}") for at, kind in enumerate(kinds)]
    feeds = {"t0": rand(0, 2, 2, 2)}
    diff = refusing(model_of(nodes, feeds, outputs="t5"), above_rank(2)).diff(feeds)
    assert ["It runs at rank 2" in finding.message for finding in diff.culprits] == [True, False, True, True, False]
    assert "Only 'Relu_t1', which fails like it, was varied" in diff.culprits[1].message


def test_trials_leave_nothing_in_the_sessions_provider(refusing):
    model, feeds = conv(1, 4, 5, 5, group=2)
    session = refusing(model, lambda a, x, c: a["group"] > 1)
    assert explanation(session, feeds).startswith("It runs")
    assert session._setup.provider.constants.keys() == {"w", "b"}


@pytest.mark.slow
def test_an_anonymized_reproducer_leaves_the_line_out(refusing, tmp_path):
    feeds = {"secret": rand(0, 3, dtype="f8")}
    session = refusing(model_of([op("Relu", "secret", "y")], feeds), lambda a, x, c: x[0].itemsize > 4)
    (finding,) = session.diff(feeds).culprits
    assert "It runs with 'secret' as float32" in finding.message
    assert "secret" not in (finding.repro(tmp_path / "b", anonymize=True).folder / "report.md").read_text()


@pytest.mark.slow
def test_any_operator_can_be_varied_within_the_bound(refusing):
    cases = {
        case.model.graph.node[0].op_type: case for case in node_cases().values() if len(case.model.graph.node) == 1
    }
    varied = 0
    for case in cases.values():
        diff = refusing(case.model, lambda *_: True).diff(feeds_of(case))
        varied += any("No change that was tried" in finding.message for finding in diff.culprits)
        assert (
            case.model.graph.node[0].op_type in ("Loop", "Scan", "SequenceMap")
            or RefusingProvider.calls <= MAX_TRIALS + 2
        )
    assert varied > 150


LIVE = {
    "resize_cubic_antialias_downscale": "with antialias=0 instead of 1",
    "matmul_empty_inner_dimension": "with a length of 1 instead of 0 for axis 1 of 'a' and axis 0 of 'b'",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LIVE)
def test_the_webgpu_plugins_own_failures(webgpu, name):
    model, feeds = CASES[name]()
    diff = webgpu(model).diff(feeds)
    assert [verdict for _, verdict in blamed(diff)] == ["error"]
    assert f"\nIt runs {LIVE[name]}.\n" in diff.culprits[0].message
    assert "failed once" not in str(diff)
