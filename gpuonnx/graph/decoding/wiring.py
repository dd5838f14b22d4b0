"""Finds what each input of a decoder is for, from genai_config.json or the usual names."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any

from gpuonnx.errors import InputError
from gpuonnx.files_in_use import INPUT
from gpuonnx.graph.graph import Graph
from gpuonnx.graph.values import FLOATS, Declared
from gpuonnx.text import listing, shape_text, suggestion


class Role(Enum):
    TOKENS = auto()
    MASK = auto()
    POSITIONS = auto()
    CACHE_POSITIONS = auto()
    PAST_LENGTH = auto()
    TOTAL_LENGTH = auto()
    LAST_POSITIONS = auto()
    USE_CACHE = auto()
    KEPT_LOGITS = auto()
    ENCODER_MASK = auto()


# These are also the keys of genai_config.json, where it has one for the role.
_USUAL_NAMES = {
    Role.TOKENS: "decoder_input_ids input_ids tokens token_ids idx",
    Role.MASK: "decoder_attention_mask attention_mask attn_mask",
    Role.POSITIONS: "position_ids pos_ids",
    Role.CACHE_POSITIONS: "cache_position",
    Role.PAST_LENGTH: "past_sequence_length past_seq_len",
    Role.TOTAL_LENGTH: "total_sequence_length total_seq_len current_sequence_length",
    Role.LAST_POSITIONS: "seqlens_k",
    Role.USE_CACHE: "use_cache_branch",
    Role.KEPT_LOGITS: "num_logits_to_keep logits_to_keep",
    Role.ENCODER_MASK: "encoder_attention_mask",
}
_CACHE_WORDS = {"past", "cache", "state"}
# A cache's input and its output have the same name but for these.
_SIDE_WORDS = {"past", "present", "in", "out", "input", "output", "new", "next", "updated"}
_CONFIG = "genai_config.json"


@dataclass(frozen=True)
class Wiring:
    inputs: Mapping[str, Declared]
    roles: Mapping[Role, str]
    cache: Mapping[str, str]  # the output that each cache input takes at the next step
    logits: str
    config: Mapping[str, Any]  # the "decoder" section of genai_config.json
    pads_right: bool  # GroupQueryAttention takes only each row's length, so its tokens must come first

    @property
    def has_encoder(self) -> bool:
        return any(re.search("encoder|cross|decoder_input", name) for name in self.inputs)

    @property
    def outputs(self) -> list[str]:
        return [self.logits, *self.cache.values()]


def wire(graph: Graph, model_path: str, given: Collection[str], cache: Mapping[str, str] | None) -> Wiring:
    """`given` names the inputs that the user feeds, and `cache` the pairs that the user has spelled out."""
    inputs, config = {declared.name: declared for declared in graph.inputs}, _read_config(graph, model_path)
    if cache is not None and not isinstance(cache, Mapping):
        raise InputError("cache must map the name of each cache input to the name of its output.")
    for name in [*given, *(cache or {})]:
        if name not in inputs:
            raise InputError(f"The model has no input {name!r}.{suggestion(name, inputs)}")
    for name in (cache or {}).values():
        if name not in graph.outputs:
            raise InputError(f"The model has no output {name!r}.{suggestion(name, graph.outputs)}")
    required = [declared.name for declared in graph.required_inputs]
    roles = _roles(required, config.get("inputs", {}))
    others = [name for name in required if name not in roles.values()]
    pairs = _pairs_by_name(others, graph.outputs) | _configured_pairs(others, graph.outputs, config) | dict(cache or {})
    unknown = [inputs[name] for name in others if name not in pairs and name not in given]
    integers = [each for each in unknown if each.dtype is not None and each.dtype.kind in "iu"]
    if Role.TOKENS not in roles and len(integers) == 1:
        roles[Role.TOKENS] = integers[0].name
        unknown.remove(integers[0])
    if unknown:
        raise _not_understood(unknown)
    pads_right = any(node.op_type == "GroupQueryAttention" for node in graph.all_nodes())
    return Wiring(inputs, roles, pairs, _logits(graph, pairs.values(), config), config, pads_right)


def _read_config(graph: Graph, model_path: str) -> dict[str, Any]:
    path = Path(model_path).with_name(_CONFIG) if model_path else None
    if not (path and path.is_file()):
        return {}
    graph.files.add(path, INPUT)
    try:
        decoder = dict(json.loads(path.read_bytes())["model"]["decoder"])
        return decoder | {side: dict(decoder.get(side, {})) for side in ("inputs", "outputs")}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"Cannot read model.decoder from {path}: {type(error).__name__}: {error}") from error


def _roles(names: Collection[str], configured: Mapping[str, Any]) -> dict[Role, str]:
    roles = {}
    for role, usual in _USUAL_NAMES.items():
        candidates = [*map(configured.get, usual.split()), *usual.split()]
        if found := next((name for name in candidates if name in names), None):
            roles[role] = found
    if roles.get(Role.TOKENS) == "decoder_input_ids" and roles.get(Role.MASK) == "attention_mask":
        del roles[Role.MASK]  # it belongs to the encoder's input_ids
    return roles


def _configured_pairs(inputs: Collection[str], outputs: Collection[str], config: Mapping[str, Any]) -> dict[str, str]:
    """The file gives patterns, such as "past_key_names": "past.%d.key" and "present_key_names": "present.%d.key"."""
    pairs = {}
    for key, past in config.get("inputs", {}).items():
        present = config["outputs"].get(key.replace("past", "present"))
        if "past" in key and isinstance(past, str) and isinstance(present, str):
            pattern = re.compile(re.escape(past).replace("%d", r"(\d+)"))
            for found in filter(None, map(pattern.fullmatch, inputs)):
                pairs[found[0]] = present.replace("%d", "".join(found.groups()))
    return {past: present for past, present in pairs.items() if present in outputs}


def _pairs_by_name(inputs: Collection[str], outputs: Collection[str]) -> dict[str, str]:
    by_stem: dict[tuple[str, ...], list[str]] = {}
    for name in outputs:
        by_stem.setdefault(_stem(name), []).append(name)
    matches = {name: by_stem.get(_stem(name), []) for name in inputs if _is_cache(name)}
    return {name: found[0] for name, found in matches.items() if len(found) == 1}


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+|\d+", re.sub("key_values", "", name.lower()))


def _stem(name: str) -> tuple[str, ...]:
    return tuple(word for word in _words(name) if word not in _SIDE_WORDS)


def _is_cache(name: str) -> bool:
    return not _CACHE_WORDS.isdisjoint(_words(name))


def _logits(graph: Graph, presents: Collection[str], config: Mapping[str, Any]) -> str:
    named = [config.get("outputs", {}).get("logits"), "logits"]
    if found := next((name for name in named if name in graph.outputs), None):
        return str(found)
    others = [
        each.name
        for each in graph.declared_outputs
        if each.name not in presents and "present" not in each.name and (each.dtype is None or each.dtype in FLOATS)
    ]
    others = [name for name in others if "logits" in name] or others
    if len(others) != 1 or "hidden" in others[0]:
        raise InputError(
            f"decode needs one output with the next token's logits, and finds none among {listing(graph.outputs)}. "
            f"Call it 'logits', or name it under model.decoder.outputs.logits in a {_CONFIG} beside the model."
        )
    return others[0]


def _not_understood(unknown: list[Declared]) -> InputError:
    first, name = unknown[0], unknown[0].name
    kind = (
        "" if first.dtype is None else f", {first.dtype.name}{'' if first.shape is None else shape_text(first.shape)}"
    )
    advice = f"Give it as feeds={{{name!r}: value}}: an array, or a function of the step and its input_ids."
    if _is_cache(name) and re.search("encoder|cross", name):
        advice = "No output of this model gives it. Use the merged decoder, which computes it, or give it in feeds."
    elif _is_cache(name):
        advice = f"If it is a cache, name the output that updates it, as cache={{{name!r}: output}}. If not: {advice}"
    elif re.search("encoder|audio", name):
        advice = f"Run the encoder first, and give its output as feeds={{{name!r}: states}}."
    elif "embed" in name:
        advice = f"Give a function that embeds the tokens, as feeds={{{name!r}: lambda step, input_ids: ...}}."
    more = f" The same goes for {listing([each.name for each in unknown[1:]], most=4)}." if unknown[1:] else ""
    return InputError(f"decode does not know what to feed the input {name!r}{kind}. {advice}{more}")
