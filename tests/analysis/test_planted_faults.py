"""Faults planted in the real MiniLM must be blamed on their node, and on no other."""

import numpy as np
import pytest

import gpuonnx
from tests.support.graphs import blamed
from tests.support.hub import downloaded
from tests.support.minilm import padded_sentence

pytestmark = pytest.mark.slow

FEEDS = padded_sentence()
ATTENTION = "/encoder/layer.2/attention/self"
MASKED_SCORES = f"{ATTENTION}/Add"
ARITHMETIC = [
    MASKED_SCORES,
    "/Cast",
    f"{ATTENTION}/Softmax",
    f"{ATTENTION}/MatMul",
    "/encoder/layer.0/attention/output/Add",
    "/encoder/layer.1/output/LayerNorm/ReduceMean",
    "/encoder/layer.3/output/LayerNorm/Sub",
    "/encoder/layer.3/output/LayerNorm/Pow",
    "/encoder/layer.4/attention/output/LayerNorm/Sqrt",
    "/encoder/layer.4/intermediate/intermediate_act_fn/Erf",
    "/encoder/layer.4/output/dense/MatMul",
    "/encoder/layer.5/attention/output/LayerNorm/Div",
    "/encoder/layer.5/output/LayerNorm/Mul",
]
MOVEMENT = ["/embeddings/word_embeddings/Gather", f"{ATTENTION}/Reshape", f"{ATTENTION}/Transpose"]


def unmasked(x):
    return np.abs(x) < 1e30


def scaled(x):
    return np.where(unmasked(x), x, 0) * np.float32(1.001) + np.where(unmasked(x), 0, x)


def one_wrong_element(x):
    """0.1% of the larger of the element and the tensor's rms."""
    at = np.random.default_rng(0).choice(np.flatnonzero(unmasked(x)))
    x.flat[at] += 1e-3 * max(abs(x.flat[at]), np.sqrt(np.mean(x[unmasked(x)] ** 2)))
    return x


def one_nan(x):
    x.flat[3] = np.nan
    return x


def rows_swapped(x):
    rows = x.reshape(-1, x.shape[-1]) if x.size > x.shape[-1] else x.reshape(-1, 1)
    other = next(at for at in range(len(rows)) if (rows[at] != rows[0]).any())
    rows[[0, other]] = rows[[other, 0]]
    return x


@pytest.fixture(scope="module")
def session():
    return gpuonnx.Session(downloaded("minilm"))


@pytest.fixture(scope="module")
def healthy(session):
    return session.diff(FEEDS)


@pytest.fixture(scope="module")
def output_of(healthy):
    return {row.node: row.outputs[0] for row in healthy.table.itertuples()}


def test_the_sample_holds_every_float_op_type(healthy, output_of):
    on_gpu = healthy.table[healthy.table.placement == "gpu"].set_index("node").op_type
    floats = {op_type for node, op_type in on_gpu.items() if healthy.trace[output_of[node]].dtype == np.float32}
    assert set(on_gpu[ARITHMETIC + MOVEMENT]) == floats
    assert healthy.trace[output_of[MASKED_SCORES]].min() < -1e38


@pytest.mark.parametrize("fault", [scaled, one_wrong_element, one_nan, rows_swapped])
@pytest.mark.parametrize("node", ARITHMETIC + MOVEMENT)
def test_a_fault_is_blamed_on_its_node_alone(session, healthy, output_of, node, fault):
    diff = session.diff(FEEDS, patch={output_of[node]: fault})
    assert blamed(diff) == [(node, "mismatch")]
    for row in diff.table[(diff.table.placement == "gpu") & (diff.table.node != node)].itertuples():
        if not row.total_error < 1e-4:
            is_all_nan = np.isnan(diff.trace[row.outputs[0]]).all()
            assert row.verdict == ("unchecked" if is_all_nan else "inherited"), row
    assert "inherited" not in set(diff.table.verdict[: list(diff.table.node).index(node)])
    # A wrong element in a padded token changes nothing at the output.
    is_changed = not np.array_equal(diff.trace["last_hidden_state"], healthy.trace["last_hidden_state"])
    if not np.isnan(diff.trace["last_hidden_state"]).all():
        assert diff.table.verdict.iloc[-1] == ("inherited" if is_changed else "ok")
    assert (diff.culprits[0].impact > 0) == is_changed


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("node", [MASKED_SCORES, "/Mul"])
def test_scaling_that_takes_the_mask_to_infinity_is_blamed_on_its_node(session, output_of, node):
    assert blamed(session.diff(FEEDS, patch={output_of[node]: lambda x: x * 1.001})) == [(node, "mismatch")]


def test_three_faults_give_three_culprits(session, output_of):
    faults = {MOVEMENT[0]: rows_swapped, MASKED_SCORES: one_wrong_element, ARITHMETIC[-3]: scaled}
    diff = session.diff(FEEDS, patch={output_of[node]: fault for node, fault in faults.items()})
    assert blamed(diff) == [(node, "mismatch") for node in faults]


def test_a_patch_that_changes_nothing_gives_no_culprit(session, output_of):
    diff = session.diff(FEEDS, patch=dict.fromkeys(output_of.values(), lambda x: x))
    assert diff.ok
    assert "inherited" not in set(diff.table.verdict)


@pytest.mark.parametrize("toward", [np.inf, 0])
def test_one_unit_in_the_last_place_gives_no_culprit(session, healthy, output_of, toward):
    table = healthy.table
    arithmetic = table.op_type.isin(table.op_type[table.node.isin(ARITHMETIC)]) & (table.placement == "gpu")
    of_mask = table.node.isin(["/Cast", "/Sub", "/Mul"])
    plain, masked = (
        session.diff(FEEDS, patch={output_of[node]: lambda x: np.nextafter(x, np.float32(toward)) for node in nodes})
        for nodes in (table.node[arithmetic & ~of_mask], table.node[of_mask])
    )
    assert plain.ok, plain
    # A nudged 1 - mask, times -3.4e38, masks every token. No kernel is wrong, but the output is.
    assert blamed(masked) == [("/Mul", "unstable")], masked
