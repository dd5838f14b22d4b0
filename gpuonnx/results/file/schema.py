"""The index of formats 1 and 2, which every later release must open.

A field may be added, with a default. None may be renamed or removed, or change its meaning or its default.
"""

from __future__ import annotations

from typing import Annotated, Any, Literal, TypeAlias

import msgspec

from gpuonnx.analysis.numerics.precision.formats import Lowering
from gpuonnx.errors import Cause

Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0, lt=2**63 - 1)]
Blob: TypeAlias = str  # the name of a member of the archive
Measure: TypeAlias = Annotated[float, msgspec.Meta(ge=0)] | Literal["inf"] | None  # None if it was not measured


class _Entry(msgspec.Struct, omit_defaults=True):
    pass


class TensorEntry(_Entry, tag_field="kind", tag="tensor"):
    dtype: str  # as numpy and ml_dtypes name it, or "string"
    shape: Annotated[list[Count], msgspec.Meta(max_length=64)]
    data: Blob


class SequenceEntry(_Entry, tag_field="kind", tag="sequence"):
    items: list[Value]


class MapEntry(_Entry, tag_field="kind", tag="map"):
    keys: TensorEntry
    values: TensorEntry


Value: TypeAlias = TensorEntry | SequenceEntry | MapEntry | None  # None is the empty optional


class DeclaredEntry(_Entry):
    name: str
    dtype: str | None = None
    shape: list[int | str | None] | None = None


class ExitEntry(_Entry):
    """The node's body was entered: its first inputs are the body's results, and the rest are control dependencies."""

    whole: Count  # the node as the model has it, which comes earlier in Model.nodes
    decisions: list[Value] = []  # the values of the control dependencies


class NodeEntry(_Entry):
    name: str
    op_type: str
    scope: Count  # a position in Model.scopes
    domain: str = ""
    overload: str = ""
    inputs: list[str] = []
    outputs: list[str] = []
    attributes: Blob | None = None  # an ONNX NodeProto that holds only attributes
    has_bodies: bool = False
    captures: list[str] = []  # the outer tensors that its bodies read
    capture_labels: list[str] = []  # what the bodies call them
    exit: ExitEntry | None = None
    module: str | None = None
    source: str | None = None


class ScopeEntry(_Entry):
    opsets: dict[str, Count]
    functions: Blob | None = None  # an ONNX ModelProto that holds only functions


class ModelEntry(_Entry):
    name: str
    scopes: list[ScopeEntry]
    nodes: list[NodeEntry]  # those of the main graph, and those of each visit to a body
    graph: list[Count]  # the main graph's positions in `nodes`, in running order
    inputs: list[DeclaredEntry]
    outputs: list[DeclaredEntry]
    declared: list[DeclaredEntry]
    weights: dict[str, TensorEntry]


class PassEntry(_Entry):
    op_type: str
    shader: Count | None = None  # a position in Step.shaders
    workgroups: list[int] = []
    reads: dict[str, str] = {}
    writes: dict[str, str] = {}


class ScratchEntry(_Entry):
    name: str
    op_type: str
    dtype: str
    shape: list[Count]
    nbytes: Count


class FailureEntry(_Entry):
    cause: Cause
    detail: str
    while_loading: bool = False
    node: str = ""


class StepEntry(_Entry):
    node: Count  # a position in Model.nodes
    placement: Literal["gpu", "cpu", "host"]
    reason: str = ""
    declined: bool = False
    unreached: bool = False
    steering: list[str] = []  # control dependencies
    inputs: list[str] = []
    provider_failure: FailureEntry | None = None
    cpu_failure: FailureEntry | None = None
    # Format 1 has these four in place of the two above.
    failure: str = ""
    cpu_rejection: str = ""
    cpu_lack: str = ""
    beyond_limit: bool = False
    sanitized: bool = False
    shaders: list[Count] = []  # positions in Index.shaders
    passes: list[PassEntry] = []
    scratch: list[ScratchEntry] = []
    faults: list[str] = []
    blind_spots: list[str] = []
    patched: list[str] = []


class RunEntry(_Entry):
    provider: str
    device: str
    steps: list[StepEntry]
    tensors: dict[str, Value]
    seed: int | None = None
    uncaptured: list[str] = []  # the tensors that were computed, and not kept
    notes: list[str] = []
    environment: dict[str, Any] = {}
    settings: dict[str, Any] = {}
    probed: dict[str, list[Lowering]] = {}


class MismatchEntry(_Entry):
    tensor: str
    got: Value
    expected: Value
    wrong: TensorEntry | None = None  # of booleans; None where the shape or type is what is wrong
    worst: list[Count] = []
    bound: Measure = None


class VerdictEntry(_Entry):
    verdict: Literal["ok", "inherited", "mismatch", "overflow", "unstable", "error", "unchecked"]
    reason: str = ""
    message: str = ""
    cause: Cause | None = None
    failure: FailureEntry | None = None
    own_error: Measure = None
    total_error: Measure = None
    bound_ratio: Measure = None
    mismatches: list[MismatchEntry] = []
    cpu_rejects: bool = False
    group: list[str] = []
    together: dict[str, Value] = {}
    wrong_together: dict[str, TensorEntry] = {}  # of booleans
    evidence: dict[str, Value] = {}  # the tensors as the node read them, where the stepper replaced them
    adopted: bool = False
    vacuous: bool = False
    computed_in: str = ""
    lowerings: list[Lowering] = []
    impacts: dict[str, Measure] = {}
    path: list[str] = []
    earlier_feeds: list[dict[str, Value]] = []


class OutputEntry(_Entry):
    output: str
    error: Measure = None
    cosine: Annotated[float, msgspec.Meta(ge=-1, le=1)] | None = None
    nonfinite: Count = 0
    against_float64: bool = False
    excuse: str = ""


class CheckEntry(_Entry):
    """What a diff has beyond a trace."""

    reference: RunEntry
    judgements: list[VerdictEntry]  # one for each step of the provider's run
    shared: list[str] = []  # the reference's tensors that it took from the provider's run, and did not compute
    replaced: list[str] = []
    outputs: list[OutputEntry] = []


class TokenEntry(_Entry):
    token: Count
    reference_token: Count
    margin: Measure = None
    text: str = ""
    reference_text: str = ""


class DecodedStepEntry(_Entry):
    choices: list[TokenEntry]  # one for each row of the batch
    error: Measure = None
    cache_error: Measure = None
    step_error: Measure = None
    step_shift: Measure = None
    doubt: str = ""


class DecodingEntry(_Entry):
    logits: str
    steps: list[DecodedStepEntry]
    prompts: list[str] = []
    texts: list[str] = []
    cache_dtype: str = ""
    whole: bool = False
    stop_reason: str = ""
    random: bool = False


class SampleEntry(_Entry):
    run: RunEntry
    check: CheckEntry | None = None  # None in a trace
    name: int | str | None = None  # None unless the diff was given samples
    decoding: DecodingEntry | None = None  # in the first sample, if the samples are the steps of a decoding loop


class IndexEntry(_Entry):
    model: ModelEntry
    samples: Annotated[list[SampleEntry], msgspec.Meta(min_length=1)]
    shaders: list[str] = []
