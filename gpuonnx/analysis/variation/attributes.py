"""Changes to attributes: back to the default, or to the plainest value."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
from onnx import TensorProto

from gpuonnx.analysis.minimize import minimize
from gpuonnx.analysis.variation.trials import Trials
from gpuonnx.analysis.variation.variant import RunningVariant, Variant
from gpuonnx.graph.schema import all_attributes, default_attributes
from gpuonnx.runtime.messages import attribute_text

_MAX_ALONE, _MAX_NARROWING_TRIALS = 8, 4
_PLAINEST = {"axis": -1, "keepdims": 0, "to": TensorProto.FLOAT}


def plainer_attributes(trials: Trials, base: Variant) -> RunningVariant | None:
    """One attribute at a time, and then all defaults together."""
    resets = dict(_resets(base))
    for name, value in islice([*resets.items(), *_plainest(base)], _MAX_ALONE):
        if trials.runs(_changed(base, {name: value}), f"another {name}"):
            return _change(base, {name: value})

    def suffices(names: Sequence[str]) -> bool:
        return trials.runs(_changed(base, {name: resets[name] for name in names}), "default attributes")

    if len(resets) > 1 and suffices(list(resets)):
        needed = minimize(list(resets), suffices, _MAX_NARROWING_TRIALS)[0] if len(resets) > 2 else resets
        return _change(base, {name: resets[name] for name in needed})
    return None


def _resets(base: Variant) -> Iterator[tuple[str, Any]]:
    """The default of each optional attribute that is set to something else; None where that is to leave it out."""
    node, defined = base.node, base.schema.attributes
    defaults = default_attributes(node.domain, node.op_type, node.opset)
    for name, value in node.attributes.items():
        if name in defined and not defined[name].required and not np.array_equal(value, defaults.get(name)):  # type: ignore[arg-type]
            yield name, defaults.get(name)


def _plainest(base: Variant) -> Iterator[tuple[str, Any]]:
    node, values = base.node, all_attributes(base.node)
    defaults = default_attributes(node.domain, node.op_type, node.opset)
    for name, value in _PLAINEST.items():
        is_last_axis = name == "axis" and values.get(name) == base.rank - 1
        if name in values and value not in (values[name], defaults.get(name)) and not is_last_axis:
            yield name, value
    if max(window := values.get("kernel_shape", ()), default=1) > 1:
        yield "kernel_shape", [1] * len(window)


def _changed(base: Variant, values: Mapping[str, Any]) -> Variant:
    variant = base.with_attributes(values)
    if "group" in values and base.formal(1).name == "W":  # one group has weights for all channels
        return variant.with_inputs({1: np.repeat(base.inputs[1], base.node.attributes["group"], axis=1)})
    return variant


def _change(base: Variant, values: Mapping[str, Any]) -> RunningVariant:
    old = all_attributes(base.node)
    parts = (
        f"without the attribute {name}"
        if value is None
        else f"with {name}={attribute_text(value)} instead of {attribute_text(old[name])}"
        for name, value in values.items()
    )
    return RunningVariant(_changed(base, values), " and ".join(parts))
