"""Finds out which lower precisions a provider uses, by running small nodes on it and comparing with each."""

import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self

import numpy as np
import onnx_ir as ir

from gpuonnx.analysis.numerics.bounds import Bounds, unit
from gpuonnx.analysis.numerics.compare import Tolerance, compare
from gpuonnx.analysis.numerics.metrics import distance, typical_size, widened
from gpuonnx.analysis.numerics.operators.table import STORAGE_PROBE, Kind, has_products, permitted, probe_operators
from gpuonnx.analysis.numerics.precision.detect import emulations
from gpuonnx.analysis.numerics.precision.formats import FACTOR_BITS, STORED_IN, Lowering
from gpuonnx.analysis.numerics.replay import Compute
from gpuonnx.errors import InvalidNode, Unsupported
from gpuonnx.graph.attributes.matmul_nbits import MATMUL_NBITS
from gpuonnx.graph.node import Imports, Node
from gpuonnx.graph.values import HALF_FLOATS, Array, DType, Value, describe, dtype_name, is_float, limits
from gpuonnx.runtime.provider.reference import Reference
from gpuonnx.runtime.record import RunRecord

_ACTIVATIONS = "x"
_MAX_NODES_AS_PROBES = 8
_IMPORTS = Imports({"": 17, "com.microsoft": 1}, {})
# The rms error of a float32 sum that is rounded once is 0.2 eps, and 0.3 with a second rounding.
_MAX_WIDE_ERROR = 0.35


def _float_type(values: Sequence[Value]) -> DType | None:
    return next((value.dtype for value in values if is_float(value)), None)


def _probe_names(node: Node, inputs: Sequence[Value]) -> list[str]:
    """The probes that show which precision the provider may use for this node."""
    dtype, operators = _float_type(inputs), probe_operators(node)
    if dtype is not None and dtype in HALF_FLOATS:
        return [f"{operator} {dtype_name(dtype)}" for operator in operators]
    if dtype is None or dtype == np.float32:  # any float32 result may be stored in half precision, even from integers
        return [f"{operator} float32" for operator in [*operators, STORAGE_PROBE]]
    return []


def allowed(node: Node, inputs: Sequence[Value], probed: Mapping[str, Collection[str]]) -> frozenset[Lowering]:
    """The lower precisions that probes have shown or the node permits. Unprobed, a half accumulator is allowed too."""
    names, own = _probe_names(node, inputs), permitted(node)
    shown = {Lowering(lowering) for name in names for lowering in probed.get(name, ())}
    if _float_type(inputs) in HALF_FLOATS and not (names and all(name in probed for name in names)):
        shown.add(Lowering.HALF_ACCUMULATOR)
    if Lowering.INT8 not in own:
        shown -= {Lowering.INT8, Lowering.OTHER_INT8}
    elif not all(name in probed for name in names):
        shown.add(Lowering.OTHER_INT8)
    return own | shown


def is_weight(name: str) -> bool:
    """Whether a probe's input is a weight, for which providers choose other kernels."""
    return name != _ACTIVATIONS


class Probes(NamedTuple):
    """What a Prober knows, for another process."""

    tried: frozenset[str]
    results: dict[str, list[str]]
    may_lower_float32: bool
    is_known_to: bool


class Prober:
    """Runs each probe once, when a node first needs it. `results` is plain data, which a run's record keeps."""

    def __init__(
        self, compute: Compute, reference: Reference, may_lower_float32: bool, is_known_to: bool = False
    ) -> None:
        """`compute` runs a node on the provider, and takes the inputs for which `is_weight` holds as constants.

        `is_known_to` says that the provider is one of those that often lower float32.
        """
        self._compute, self._reference = compute, reference
        self._may_lower_float32, self._is_known_to = may_lower_float32, is_known_to
        self._tried: set[str] = set()
        self.results: dict[str, list[str]] = {}  # the lowerings shown by each probe, named like "MatMul float32"

    @property
    def knowledge(self) -> Probes:
        return Probes(frozenset(self._tried), dict(self.results), self._may_lower_float32, self._is_known_to)

    @classmethod
    def resumed(cls, known: Probes, compute: Compute, reference: Reference) -> Self:
        prober = cls(compute, reference, known.may_lower_float32, known.is_known_to)
        prober._tried, prober.results = set(known.tried), known.results
        return prober

    def covers(self, node: Node, inputs: Sequence[Value]) -> bool:
        return self._tried.issuperset(_probe_names(node, inputs))

    def cover(self, node: Node, inputs: Sequence[Value]) -> None:
        """Run the probes that this node needs. One that the provider cannot run gives no result."""
        for name in _probe_names(node, inputs):
            if name not in self._tried:
                operator, dtype = name.split()
                is_due = self._may_lower_float32 or dtype != "float32"
                shown = [self._shown(*probe) for probe in _probes(operator, np.dtype(dtype))] if is_due else [set()]
                if ran := [found for found in shown if found is not None]:
                    self.results[name] = sorted(str(each) for each in set().union(*ran))
                self._tried.add(name)

    def cover_if_likely(self, node: Node, inputs: Sequence[Value]) -> None:
        """Probe before a product is checked, where that check would probably fail, which takes far longer."""
        if has_products(node) and self._may_lower_float32 and (self._is_known_to or _float_type(inputs) in HALF_FLOATS):
            self.cover(node, inputs)

    def cover_run(self, record: RunRecord) -> None:
        """Run the probes that any node of a finished run needs."""
        for node in (step.node for step in record.steps if step.placement == "gpu"):
            if inputs := [record.value(name) for name in node.reads[:3] if record.has(name)]:
                self.cover(node, inputs)

    def _shown(self, node: Node, inputs: Sequence[Value]) -> set[Lowering] | None:
        try:
            (got,) = self._compute(node, inputs)
        except Exception:  # a user's kernel may raise anything
            return None
        return set(_lowerings(node, inputs, got, self._reference))


def shown_by_run(record: RunRecord, reference: Reference) -> dict[str, list[str]]:
    """Probe results for another program's tensors, with its own float32 nodes as the probes.

    One node that alone loses its mantissa is a fault, so a lower precision counts only where two show it.
    """
    shown: dict[str, Counter[Lowering]] = {}
    tried = Counter[str]()
    for node in (step.node for step in record.steps if step.placement != "host" and len(step.node.outputs) == 1):
        is_probe = has_products(node) or node.operator == STORAGE_PROBE
        if not is_probe or not all(map(record.has, node.reads + node.outputs)):
            continue
        inputs, got = [record.value(name) for name in node.reads], record.value(node.outputs[0])
        name = next(iter(_probe_names(node, inputs)), "")
        if name.endswith("float32") and tried[name] < _MAX_NODES_AS_PROBES:
            tried[name] += 1
            shown.setdefault(name, Counter()).update(_lowerings(node, inputs, got, reference))
    return {name: [str(each) for each, number in found.items() if number > 1] for name, found in shown.items()}


def _lowerings(node: Node, inputs: Sequence[Value], got: Value, reference: Reference) -> Sequence[Lowering]:
    with suppress(InvalidNode, Unsupported), np.errstate(all="ignore"):
        (want,) = reference.execute(node, inputs)
        if is_float(got) and describe(got) == describe(want):
            return _Probe(node, inputs, got, want, reference).lowerings()
    return []


class _Probe:
    """Only a close match counts: a kernel that is simply wrong must not earn its provider any slack."""

    def __init__(self, node: Node, inputs: Sequence[Value], got: Array, want: Array, reference: Reference) -> None:
        self._node, self._inputs, self._got, self._want, self._reference = node, inputs, got, want, reference

    def lowerings(self) -> Sequence[Lowering]:
        if self._got.dtype in HALF_FLOATS:
            return self._in_half_precision()
        if self._explained_by() is not None:
            return []
        for lowering, dtype in reversed(STORED_IN.items()):  # float16 holds most bfloat16 values too
            is_stored = _is_nearly(self._got, self._got.astype(dtype))
            if is_stored and self._explained_by(lowering, Lowering.HALF_ACCUMULATOR) is not None:
                return [lowering, Lowering.HALF_ACCUMULATOR]
            if self._node.operator == STORAGE_PROBE and _is_nearly(self._got, self._product_of_inputs_in(dtype)):
                return [lowering]
        return self._with_rounded_operands()

    def _in_half_precision(self) -> Sequence[Lowering]:
        (truth,) = self._reference.execute_fp64(self._node, self._inputs)
        eps = limits(self._got.dtype)[0]
        if typical_size(widened(self._got) - truth) <= _MAX_WIDE_ERROR * eps * typical_size(truth):
            return []
        own = permitted(self._node)
        found = self._explained_by(Lowering.HALF_ACCUMULATOR, *own)
        if found is None and own:
            found = self._explained_by(Lowering.HALF_ACCUMULATOR, Lowering.OTHER_INT8)
        return [] if found is None else [Lowering.HALF_ACCUMULATOR, *found]

    def _with_rounded_operands(self) -> Sequence[Lowering]:
        bounds = Bounds(self._node, self._inputs, self._reference)
        if bounds.kind != Kind.SUM or not has_products(self._node):
            return []
        basic, own = bounds.basic(self._want, self._want.dtype), permitted(self._node)
        for fit in emulations(bounds.sum, self._want, {*FACTOR_BITS, *own}):
            if (distance(self._got, fit.expected) <= basic + fit.slack).all():
                return fit.lowerings
        return (self._explained_by(Lowering.OTHER_INT8) if own else None) or []

    def _product_of_inputs_in(self, dtype: DType) -> Array:
        first, second = (value.astype(dtype).astype(np.float32) for value in self._inputs)
        return np.asarray(first * second)

    def _explained_by(self, *lowerings: Lowering) -> Sequence[Lowering] | None:
        found = compare(self._node, self._inputs, [self._got], [self._want], self._reference, Tolerance(), lowerings)
        return None if found.mismatches else found.lowerings


def _is_nearly(got: Array, want: Array) -> bool:
    """Equal to within float32 rounding. Qualcomm's HTP sets the last bit of each float16 value that it widens."""
    return bool(np.allclose(got, widened(want), rtol=unit(got.dtype), atol=1e-7))


def _probes(operator: str, dtype: DType) -> Iterator[tuple[Node, list[Value]]]:
    """Several shapes where providers are known to choose their kernel by shape."""
    random = np.random.default_rng(0)

    def normal(*shape: int) -> Array:
        return random.standard_normal(shape, np.float32).astype(dtype)

    if operator == "Mul":
        yield _probe("Mul", normal(1, 8, 8, 8), normal(1, 8, 8, 8))
    elif operator == "MatMul":
        yield _probe("MatMul", normal(64, 256), normal(256, 64))
    elif operator == "Conv":
        yield _probe("Conv", normal(1, 256, 8, 8), normal(64, 256, 1, 1))
        yield _probe("Conv", normal(1, 32, 10, 10), normal(64, 32, 3, 3))
    elif operator == "ReduceSum":
        yield from (_probe("ReduceSum", normal(256, 256), np.array([axis])) for axis in (0, 1))
    elif operator == "CumSum":
        yield _probe("CumSum", normal(16, 128), np.array(1))
    elif operator == "AveragePool":
        yield _probe("AveragePool", normal(1, 16, 14, 14), kernel_shape=[7, 7])
    else:
        weights, scales = random.integers(0, 256, (128, 16, 16), np.uint8), (np.abs(normal(128, 16)) + 1) / 64
        sizes = {"K": 512, "N": 128, "bits": 4, "block_size": 32, "accuracy_level": 4}
        yield from (_probe(MATMUL_NBITS, normal(rows, 512), weights, scales.astype(dtype), **sizes) for rows in (1, 32))


def _probe(operator: str, *inputs: Value, **attributes: Any) -> tuple[Node, list[Value]]:
    domain, _, op_type = operator.rpartition("::")
    # A provider keeps weights by their names.
    names = _ACTIVATIONS, *(f"gpuonnx probe {zlib.crc32(value.tobytes())} {describe(value)}" for value in inputs[1:])
    source = {attribute.name: attribute for attribute in ir.convenience.convert_attributes(attributes)}
    return Node("gpuonnx_probe", op_type, domain, names, ("y",), source, _IMPORTS), list(inputs)
