"""Each kind of decoder gives the tokens of a decoder that has no cache."""

import json
import re

import numpy as np
import onnx
import pytest

import gpuonnx
from benchmarks.random_llama import SIZES, write_llama
from tests.support.decoders import WEIGHTS, decoder_only, greedy, merged_decoder, parsed, word_tokenizer
from tests.support.graphs import rand

PROMPT = [3, 1, 4, 1, 5]


def decode(model, *arguments, **options):
    return gpuonnx.Session(model, "cpu").decode(*arguments, **options)


def rows(diff):
    return np.array(list(diff.steps.token)).T.tolist()


def test_each_step_is_a_diff_on_the_providers_own_cache():
    diff = gpuonnx.Session(decoder_only()).decode(PROMPT, tokens=6)
    assert isinstance(diff, gpuonnx.Diff) and diff.ok and diff.coverage == 1
    assert list(diff.samples) == list(diff.steps.step) == list(range(6))
    assert list(diff.steps.token) == list(diff.steps.reference_token) == greedy(PROMPT, 6)
    assert len(set(diff.steps.token)) > 2
    assert diff.steps.error.max() < 1e-5 and not diff.steps.culprits.any()
    assert (diff.text, diff.divergence) == (None, None)
    assert "The CPU chooses the same token at every step" in str(diff)
    for step in range(1, 6):
        feeds, before = diff.samples[step].trace.feeds, diff.samples[step - 1].trace
        assert np.array_equal(feeds["past_key_values.0.key"], before["present.0.key"])
        assert feeds["input_ids"].tolist() == [[diff.steps.token[step - 1]]]
        assert (feeds["position_ids"].tolist(), feeds["attention_mask"].shape) == ([[4 + step]], (1, 5 + step))


def test_a_batch_is_padded_for_you_or_by_you():
    expected = [greedy(PROMPT, 4), greedy([7, 2], 4)]
    assert rows(decode(decoder_only(), [PROMPT, [7, 2]], 4)) == expected
    for ids, mask in (([0, 0, 0, 7, 2], [0, 0, 0, 1, 1]), ([7, 2, 0, 0, 0], [1, 1, 0, 0, 0])):
        feeds = {"attention_mask": np.array([[1] * 5, mask])}
        assert rows(decode(decoder_only(), np.array([PROMPT, ids]), 4, feeds)) == expected


def test_decoding_goes_on_from_a_given_cache():
    trace = decode(decoder_only(), PROMPT[:3], 1).trace
    cache = {f"past_key_values.0.{part}": trace[f"present.0.{part}"] for part in ("key", "value")}
    assert rows(decode(decoder_only(), PROMPT[3:], 4, cache)) == greedy(PROMPT, 4)


def test_a_function_replaces_what_would_be_filled_in():
    diff = decode(decoder_only(), PROMPT, 3, {"position_ids": lambda step, ids: np.full(ids.shape, 10 * step)})
    assert diff.trace["position_ids"].tolist() == [[20]]
    diff = decode(decoder_only(), PROMPT, 3, {"position_ids": np.arange(10, 15)})
    assert diff.trace["position_ids"].tolist() == [[16]]


def test_a_merged_decoder_takes_its_branches_in_turn():
    states = rand(9, 2, 6, 8)
    diff = gpuonnx.Session(merged_decoder()).decode([[1], [2]], 5, {"encoder_hidden_states": states})
    assert diff.ok and "Never ran" not in str(diff)
    assert rows(diff) == [greedy([1], 5, states[0]), greedy([2], 5, states[1])]
    softmaxes = diff.table[diff.table.node.str.endswith("dsoftmax")]
    assert [name.split("/")[1] for name in softmaxes.node] == ["else_branch", *["then_branch"] * 4]


def test_a_model_without_a_cache_reads_the_whole_text():
    text = """plain (int32[1, length] text) => (float[1, 24] scores) {
        x = Gather(table, text)
        mean = ReduceMean<axes = [1], keepdims = 0>(x)
        scores = MatMul(mean, head)
    }"""
    tokens = [3]
    for _ in range(4):
        tokens.append(int((WEIGHTS["table"][tokens].mean(0) @ WEIGHTS["head"]).argmax()))
    diff = decode(parsed(text, opset=13), [3], 4)
    assert rows(diff) == tokens[1:] and diff.trace["text"].tolist() == [tokens[:-1]]


def test_group_query_attention_gets_its_padding_on_the_right_and_may_share_a_buffer(tmp_path):
    session = gpuonnx.Session(write_llama(tmp_path, SIZES["tiny"], np.float32), "cpu")
    alone = [rows(session.decode(prompt, 4)) for prompt in (PROMPT, [7, 2])]
    assert rows(session.decode([PROMPT, [7, 2]], 4)) == alone
    assert rows(session.decode(PROMPT + alone[0][:3], 1)) == alone[0][3:]
    buffer = np.zeros((1, 2, 16, 16), np.float32)
    shared = session.decode(PROMPT, 4, {f"past_key_values.{at}.{p}": buffer for at in (0, 1) for p in ("key", "value")})
    assert rows(shared) == alone[0] and shared.trace["present.0.key"].shape == buffer.shape
    with pytest.raises(gpuonnx.InputError, match="padded on the right"):
        session.decode([[0, 7, 2]], 2, {"attention_mask": [[0, 1, 1]]})


ODD = {"input_ids": "t", "attention_mask": "m", "position_ids": "p", "logits": "l"}
ODD |= {"past_k": "a0", "past_v": "b0", "new_k": "c0", "new_v": "d0"}


def test_genai_config_names_the_inputs_and_sizes(tmp_path):
    model = decoder_only(**ODD)
    for cache in model.graph.input[3:]:
        cache.type.tensor_type.shape.dim[3].dim_param = "kv_cache_dim"
    onnx.save(model, path := tmp_path / "model.onnx")
    inputs = {"input_ids": "t", "attention_mask": "m", "position_ids": "p"}
    inputs |= {"past_key_names": "a%d", "past_value_names": "b%d"}
    outputs = {"logits": "l", "present_key_names": "c%d", "present_value_names": "d%d"}
    config = tmp_path / "genai_config.json"
    config.write_text(json.dumps({"model": {"decoder": {"inputs": inputs, "outputs": outputs, "head_size": 8}}}))
    assert rows(decode(path, PROMPT, 3)) == greedy(PROMPT, 3)
    config.write_text(json.dumps({"model": {"decoder": {"inputs": inputs, "outputs": outputs}}}))
    with pytest.raises(gpuonnx.InputError, match=r"empty cache for 'a0'.*np.zeros"):
        decode(path, PROMPT, 3)
    config.write_text("{")
    with pytest.raises(gpuonnx.InputError, match=r"Cannot read model.decoder from .*genai_config.json"):
        decode(path, PROMPT, 3)


@pytest.mark.parametrize(
    "past, present", [("past_{}_0", "present_{}_0"), ("{}_cache_in", "{}_cache_out"), ("{}_cache", "new_{}_cache")]
)
def test_other_usual_names_of_a_cache(past, present):
    names = {f"{side}_{p}": name.format(p) for side, name in (("past", past), ("new", present)) for p in "kv"}
    assert rows(decode(decoder_only(**names), PROMPT, 3)) == greedy(PROMPT, 3)


def test_the_error_for_an_unknown_cache_says_what_works():
    model = decoder_only(past_k="past_memory")
    with pytest.raises(gpuonnx.InputError, match=re.escape("cache={'past_memory': output}")):
        decode(model, PROMPT, 3)
    assert rows(decode(model, PROMPT, 3, cache={"past_memory": "present.0.key"})) == greedy(PROMPT, 3)


def test_text_in_and_text_out(tmp_path):
    onnx.save(decoder_only(), path := tmp_path / "model.onnx")
    with pytest.raises(gpuonnx.InputError, match="needs a tokenizer"):
        decode(path, "w3 w1", 3)
    expected = ["".join(f" w{token}" for token in greedy(prompt, 3)) for prompt in ([3, 1], [7])]
    assert decode(path, "w3 w1", 3, tokenizer=word_tokenizer()).text == expected[0]
    word_tokenizer().save(str(tmp_path / "tokenizer.json"))
    diff = decode(path, ["w3 w1", "w7"], 3)
    assert diff.text == expected and f"'w7' → {expected[1]!r}" in str(diff)
    assert "".join(texts[0] for texts in diff.steps.text) == expected[0]
    with pytest.raises(gpuonnx.FileError, match="also an input"):
        diff.save(tmp_path / "tokenizer.json")


@pytest.mark.parametrize(
    "model, options, message",
    [
        (decoder_only, {"tokens": 0}, "tokens is 0"),
        (decoder_only, {"input_ids": []}, "prompt is empty"),
        (decoder_only, {"input_ids": [1.5]}, "whole numbers"),
        (decoder_only, {"input_ids": [-1]}, "whole numbers"),
        (decoder_only, {"input_ids": np.ones((1, 1, 2), int)}, "one row, or a batch"),
        (decoder_only, {"feeds": {"attention_msk": [1]}}, "Did you mean 'attention_mask'"),
        (decoder_only, {"feeds": {"attention_mask": [1]}}, r"in the shape \[1, 5\]"),
        (decoder_only, {"feeds": {"input_ids": [1]}}, "first argument"),
        (decoder_only, {"feeds": [1]}, "must map input names"),
        (decoder_only, {"feeds": {"position_ids": lambda: 1}}, "function for 'position_ids' raised TypeError"),
        (decoder_only, {"cache": {"past_key_values.0.key": "presnt.0.key"}}, "no output 'presnt.0.key'"),
        (decoder_only, {"tokenizer": "absent.json"}, "Cannot read the tokenizer"),
        (lambda: decoder_only(position_ids="speaker"), {}, r"input 'speaker', int64\[batch, new\].*feeds="),
        (lambda: decoder_only(logits="last_hidden_state"), {}, "next token's logits"),
        (merged_decoder, {}, "'encoder_hidden_states'.*Run the encoder first"),
        (merged_decoder, {"input_ids": [[1], [1, 2]], "feeds": {"encoder_hidden_states": rand(0, 2, 3, 8)}}, "differ"),
    ],
)
def test_bad_arguments_are_named(model, options, message):
    with pytest.raises(gpuonnx.InputError, match=message):
        decode(model(), **{"input_ids": PROMPT, "tokens": 2} | options)
