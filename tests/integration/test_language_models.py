"""Models made of onnxruntime's own operators: healthy runs, planted faults and second opinions."""

import itertools

import numpy as np
import pytest

import gpuonnx
from gpuonnx.providers.ort.provider import OrtProvider
from tests.providers.wgpu.ops.contrib.witnesses import node_model
from tests.support.graphs import assert_passes, blamed, rand
from tests.support.hub import downloaded
from tests.support.language_models import decoder, random_bytes
from tests.support.minilm import padded_sentence

MODELS = {
    "prompt": {},
    "padded prompt": {"lengths": (7, 3), "dtype": np.float32},
    "padded step": {"lengths": (9, 4), "past": 8},
    "experts": {"experts": "MoE", "dtype": np.float32},
    "quantized experts": {"experts": "QMoE"},
}


def assert_faults_are_found(session, feeds, healthy):
    """Scales the outputs of the first node of each of onnxruntime's operators by 3%, an output of each at a time."""
    table = healthy.table
    own = set(gpuonnx.operators().query("domain == 'com.microsoft'").op_type) | {"SimplifiedLayerNormalization"}
    rows = table[table.op_type.isin(own) & (table.placement == "gpu")].drop_duplicates("op_type")
    for at in range(4):
        outputs = {row.node: row.outputs[at] for row in rows.itertuples() if any(row.outputs[at : at + 1])}
        sites = {node: name for node, name in outputs.items() if healthy.trace[name].dtype.kind == "f"}
        diff = session.diff(feeds, patch=dict.fromkeys(sites.values(), lambda x: (x * 1.03).astype(x.dtype)))
        assert sorted(blamed(diff)) == sorted((node, "mismatch") for node in sites)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_decoder_is_checked_whole(name):
    model, feeds = decoder(**MODELS[name])
    session = gpuonnx.Session(model)
    healthy = session.diff(feeds, sanitize=True)
    assert_passes(healthy)
    assert_faults_are_found(session, feeds, healthy)


def test_a_decoder_is_checked_without_onnxruntime(each_reference):
    model, feeds = decoder(experts="QMoE")
    assert_passes(gpuonnx.Session(model).diff(feeds))


def test_a_replay_follows_the_lengths_and_the_routing():
    model, feeds = decoder(experts="QMoE", lengths=(9, 4), past=8)
    other = decoder(experts="QMoE", lengths=(2, 9), past=8)[1] | {"input_ids": feeds["input_ids"] // 2}
    session = gpuonnx.Session(model)
    session.run(None, feeds)
    np.testing.assert_array_equal(session.run(["logits"], other)[0], session.diff(other).trace["logits"])


@pytest.mark.slow
@pytest.mark.parametrize("float16", [False, True])
def test_a_fused_minilm_is_checked_whole(float16):
    from onnxruntime.transformers.optimizer import optimize_model

    fused = optimize_model(downloaded("minilm"), "bert", num_heads=12, hidden_size=384, opt_level=0)
    if float16:
        fused.convert_float_to_float16()
    fused.topological_sort()
    session, feeds = gpuonnx.Session(fused.model), padded_sentence(8, 6)
    healthy = session.diff(feeds)
    assert_passes(healthy)
    assert {"Attention", "BiasGelu", "EmbedLayerNormalization", "SkipLayerNormalization"} < set(healthy.table.op_type)
    assert_faults_are_found(session, feeds, healthy)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["prompt", "padded prompt", "quantized experts"])
def test_a_decoder_is_clean_on_onnxruntimes_webgpu(webgpu, name):
    model, feeds = decoder(**MODELS[name])
    with webgpu(model) as session:
        diff = session.diff(feeds)
    assert diff.ok and not diff.culprits, diff


@pytest.mark.slow
def test_an_ignored_softcap_gets_a_second_opinion(webgpu):
    inputs = rand(0, 1, 4, 48), None, None, *[rand(0, 1, 1, 0, 16)] * 2, np.int32([3]), np.int32(4)
    model, feeds = node_model("GroupQueryAttention", *inputs, outputs="y k v", num_heads=1, kv_num_heads=1, softcap=1.0)
    with webgpu(model) as session:
        (culprit,) = session.diff(feeds).culprits
    assert culprit.verdict == "mismatch" and "Second opinion: wgpu" in culprit.message
    assert "gets it right on the same inputs" in culprit.message


def patched(kind, inputs, patch, **options):
    model, feeds = node_model(kind, *inputs, **options)
    return blamed(gpuonnx.Session(model).diff(feeds, patch=patch))


def with_values(index, value):
    def change(x):
        x = x.copy()
        x[index] = value
        return x

    return change


def test_only_padding_and_empty_rows_of_a_cache_may_hold_anything():
    inputs = rand(0, 2, 4, 48), None, None, *[rand(1, 2, 1, 6, 16)] * 2, np.int32([3, 1]), np.int32(4)
    options = {"outputs": "y k v", "num_heads": 1, "kv_num_heads": 1}
    free = {"y": with_values(np.s_[1, 2:], 1e9), "k": with_values(np.s_[1, :, 2:], np.nan)}
    assert not patched("GroupQueryAttention", inputs, free, **options)
    for fault in [
        {"y": with_values(np.s_[1, 1:], 1e9)},
        {"v": with_values(np.s_[0, :, 3], 0)},
        {"y": lambda y: free["y"](y * 1.01)},  # garbage must not widen the bound of the rest
    ]:
        assert patched("GroupQueryAttention", inputs, fault, **options) == [("GroupQueryAttention_y", "mismatch")]


@pytest.mark.parametrize(
    ("tensor", "padding", "value", "is_ok"),
    [
        ("present_key", np.s_[1, :, 3:], 0, True),
        ("present_value", np.s_[1, :, 3:], np.nan, True),
        ("attended", np.s_[1, 3:], 0, True),
        ("attended", np.s_[1, 3:], np.nan, False),
    ],
)
def test_results_for_padding_make_no_output_unstable_unless_nan_spreads(tensor, padding, value, is_ok):
    model, feeds = decoder(**MODELS["padded prompt"])
    diff = gpuonnx.Session(model).diff(feeds, patch={tensor: with_values(padding, value)})
    assert diff.ok == is_ok, diff
    if is_ok:
        assert diff.outputs.error.max() < 1e-5 and "GroupQueryAttention leaves results for padding open" in str(diff)
    else:
        assert "gives NaN or Inf for padding" in diff.culprits[0].message


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "is_ok"), [(np.s_[1, :, 3:], True), (np.s_[1, :, 2:], False)])
def test_a_whole_model_may_leave_other_garbage_in_a_caches_empty_rows(webgpu, monkeypatch, rows, is_ok):
    model, feeds = decoder(**MODELS["padded prompt"])
    at, run = [each.name for each in model.graph.output].index("present_key"), OrtProvider.run_original
    garbage = itertools.cycle([np.nan, 1e9, -7])

    def uninitialized(*arguments):
        outputs = list(run(*arguments))
        outputs[at] = with_values(rows, next(garbage))(outputs[at])
        return outputs

    monkeypatch.setattr(OrtProvider, "run_original", uninitialized)
    with webgpu(model) as session:
        diff = session.diff(feeds)
    assert diff.ok == is_ok and ("disagree" not in str(diff)) == is_ok, diff


def test_a_query_that_sees_no_key_may_give_any_finite_result():
    inputs, options = [*rand(0, 3, 1, 4, 8), None, np.int32([[0, 1, 1, 1]])], {"num_heads": 2, "unidirectional": 1}
    assert not patched("MultiHeadAttention", inputs, {"y": with_values(np.s_[0, 0], 0)}, **options)
    assert patched("MultiHeadAttention", inputs, {"y": with_values(np.s_[0, 0], np.nan)}, **options)
    assert patched("MultiHeadAttention", inputs, {"y": with_values(np.s_[0, 1], 0)}, **options)


def test_either_of_two_tied_experts_may_be_chosen_but_no_other():
    x, layers = rand(0, 1, 8), [rand(1, 3, 4, 8), None, rand(2, 3, 8, 4)]
    for expert in range(3):
        patch = {"y": lambda y, at=expert: np.maximum(x @ layers[0][at].T, 0) @ layers[2][at].T}
        culprits = patched("MoE", [x, np.float32([[0, -1, 0]]), *layers], patch, normalize_routing_weights=1)
        assert bool(culprits) == (expert == 1)
    assert patched("MoE", [x, np.float32([[1, -1, 1]]), *layers], {"y": lambda y: y * 1.03})


def test_a_quantized_mixture_may_take_its_softmax_over_all_experts_unless_it_normalizes():
    layers = [random_bytes(0, 2, 32, 8), rand(1, 2, 32), None, random_bytes(2, 2, 16, 16), rand(3, 2, 16)]
    inputs, patch = [rand(0, 1, 16), np.log(np.float32([[0.75, 0.25]])), *layers], {"y": lambda y: y * 0.75}
    assert not patched("QMoE", inputs, patch)
    assert patched("QMoE", inputs, patch, normalize_routing_weights=1)
    assert patched("QMoE", inputs, {"y": lambda y: y * 0.8})
