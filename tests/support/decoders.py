"""Tiny language models with the inputs and outputs of real exports, and a plain numpy decoder to compare with."""

import itertools

import numpy as np
import onnx
from onnx import numpy_helper

from tests.support.graphs import rand

VOCABULARY, WIDTH = 24, 8
WEIGHTS = {
    "table": rand(1, VOCABULARY, WIDTH),
    "places": rand(2, 256, WIDTH),
    **{name: rand(seed, WIDTH, WIDTH, scale=0.5) for seed, name in enumerate(["wq", "wk", "wv"], 3)},
    "head": rand(6, WIDTH, VOCABULARY),
}


def parsed(text, weights=WEIGHTS, opset=18):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]>\n{text}')
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in weights.items())
    return model


def renamed(model, **names):
    for value in (*model.graph.input, *model.graph.output):
        value.name = names.get(value.name, value.name)
    for listed in (each for node in model.graph.node for each in (node.input, node.output)):
        listed[:] = [names.get(name, name) for name in listed]
    return model


def decoder_only(**names):
    """One attention head, named as optimum names a GPT-2. Only the last position attends rightly."""
    text = """
    decoder (int64[batch, new] input_ids, int64[batch, total] attention_mask, int64[batch, new] position_ids,
             float[batch, 1, past, 8] past_k, float[batch, 1, past, 8] past_v)
          => (float[batch, new, 24] logits, float[batch, 1, total, 8] new_k, float[batch, 1, total, 8] new_v)
        <int64[1] one = {1}, int64[2] middle = {1, 2}, float masked = {-10000}> {
        [embed] words = Gather(table, input_ids)
        [place] where = Gather(places, position_ids)
        [sum] x = Add(words, where)
        [heads] x4 = Unsqueeze(x, one)
        [query] q = MatMul(x4, wq)
        [key] k = MatMul(x4, wk)
        [value] v = MatMul(x4, wv)
        [keys] new_k = Concat<axis = 2>(past_k, k)
        [values] new_v = Concat<axis = 2>(past_v, v)
        [turn] turned = Transpose<perm = [0, 1, 3, 2]>(new_k)
        [score] raw = MatMul(q, turned)
        [flags] flags = Cast<to = 9>(attention_mask)
        [spread] seen = Unsqueeze(flags, middle)
        [mask] scores = Where(seen, raw, masked)
        [softmax] shares = Softmax(scores)
        [mix] mixed = MatMul(shares, new_v)
        [merge] y = Squeeze(mixed, one)
        [residual] z = Add(x, y)
        [head] logits = MatMul(z, head)
    }"""
    usual = {"past_k": "past_key_values.0.key", "past_v": "past_key_values.0.value"}
    return renamed(parsed(text), **usual | {"new_k": "present.0.key", "new_v": "present.0.value"} | names)


def _attend(q, states):
    scores = np.exp((raw := states @ WEIGHTS["wk"] @ q) - raw.max())
    return scores / scores.sum() @ states @ WEIGHTS["wv"]


def greedy(prompt, steps, encoder=None):
    """The tokens that both models should give. It has no cache, no batch and no mask."""
    text = list(prompt)
    for _ in range(steps):
        x = WEIGHTS["table"][text].astype(float) + (WEIGHTS["places"][: len(text)] if encoder is None else 0)
        q = x[-1] @ WEIGHTS["wq"]
        z = x[-1] + _attend(q, x) + (0 if encoder is None else _attend(q, encoder))
        text.append(int((z @ WEIGHTS["head"]).argmax()))
    return text[len(prompt) :]


def merged_decoder():
    """As optimum merges T5 or Whisper: one If holds it all, and with a cache the encoder's outputs are empty."""

    def branch(is_cached):
        if is_cached:
            cache = """
            dk = Concat<axis = 2>(pdk, k)
            dv = Concat<axis = 2>(pdv, v)
            ek = Identity(pek)
            ev = Identity(pev)
            ok = Constant<value = float[0, 1, 1, 8] {}>()
            ov = Constant<value = float[0, 1, 1, 8] {}>()"""
        else:
            cache = """
            dk = Identity(k)
            dv = Identity(v)
            states = Unsqueeze(encoder_hidden_states, one)
            ek = MatMul(states, wk)
            ev = MatMul(states, wv)
            ok = Identity(ek)
            ov = Identity(ev)"""
        attention = "".join(
            f"""
            {s}t = Transpose<perm = [0, 1, 3, 2]>({s}k)
            {s}r = MatMul(q, {s}t)
            {s}m = {"Where(seen, er, masked)" if s == "e" else "Identity(dr)"}
            [{s}softmax] {s}s = Softmax({s}m)
            {s}y = MatMul({s}s, {s}v)"""
            for s in "de"
        )
        return f"""branch () => (float[?, ?, 24] out, float[?, 1, ?, 8] dk, float[?, 1, ?, 8] dv,
                                 float[?, 1, ?, 8] ok, float[?, 1, ?, 8] ov) {{
            x = Gather(table, input_ids)
            x4 = Unsqueeze(x, one)
            q = MatMul(x4, wq)
            k = MatMul(x4, wk)
            v = MatMul(x4, wv)
            flags = Cast<to = 9>(encoder_attention_mask)
            seen = Unsqueeze(flags, middle)
            {cache}{attention}
            both = Add(dy, ey)
            y = Squeeze(both, one)
            z = Add(x, y)
            out = MatMul(z, head)
        }}"""

    parts = {f"{side[0]}{part[0]}": f"0.{side}.{part}" for side in ("decoder", "encoder") for part in ("key", "value")}
    inputs = ", ".join(f"float[batch, 1, {key[0]}_length, 8] p{key}" for key in parts)
    outputs = ", ".join(f"float[?, 1, ?, 8] n{key}" for key in parts)
    text = f"""merged (int64[batch, source] encoder_attention_mask, int64[batch, new] input_ids,
        float[batch, source, 8] encoder_hidden_states, {inputs}, bool[1] use_cache_branch)
        => (float[batch, new, 24] logits, {outputs})
        <int64[1] one = {{1}}, int64[2] middle = {{1, 2}}, float masked = {{-10000}}> {{
        [choose] logits, ndk, ndv, nek, nev = If<then_branch = {branch(True)}, else_branch = {branch(False)}>
            (use_cache_branch)
    }}"""
    for key, name in parts.items():
        text = text.replace(f"p{key}", f'"past_key_values.{name}"').replace(f"n{key}", f'"present.{name}"')
    return parsed(text)


def from_step(first, fault):
    """A patch that is right until this step."""
    steps = itertools.count()
    return lambda x: fault(x) if next(steps) >= first else x


def word_tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({f"w{at}": at for at in range(VOCABULARY)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return tokenizer


def before_step(number, prompt, action):
    """Feeds that call `action` before this step."""

    def mask(step, input_ids):
        if step == number:
            action()
        return np.ones((1, len(prompt) + step), np.int64)

    return {"attention_mask": mask}
