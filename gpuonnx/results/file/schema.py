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


class Tensor(_Entry, tag_field="kind", tag="tensor"):
    dtype: str  # as numpy and ml_dtypes name it, or "string"
    shape: Annotated[list[Count], msgspec.Meta(max_length=64)]
    data: Blob


class Sequence(_Entry, tag_field="kind", tag="sequence"):
    items: list[Value]


class Map(_Entry, tag_field="kind", tag="map"):
    keys: Tensor
    values: Tensor


Value: TypeAlias = Tensor | Sequence | Map | None  # None is the empty optional


class Declared(_Entry):
    name: str
    dtype: str | None = None
    shape: list[int | str | None] | None = None


class Exit(_Entry):
    """The node's body was entered: its first inputs are the body's results, and the rest steered the run."""

    whole: Count  # the node as the model has it, which stands earlier in Model.nodes
    decisions: list[Value] = []  # the values of the steering inputs


class Node(_Entry):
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
    exit: Exit | None = None


class Scope(_Entry):
    opsets: dict[str, Count]
    functions: Blob | None = None  # an ONNX ModelProto that holds only functions


class Model(_Entry):
    name: str
    scopes: list[Scope]
    nodes: list[Node]  # those of the main graph, and those of each visit to a body
    graph: list[Count]  # the main graph's positions in `nodes`, in running order
    inputs: list[Declared]
    outputs: list[Declared]
    declared: list[Declared]
    weights: dict[str, Tensor]


class Pass(_Entry):
    op_type: str
    shader: Count | None = None  # a position in Step.shaders
    workgroups: list[int] = []
    reads: dict[str, str] = {}
    writes: dict[str, str] = {}


class Scratch(_Entry):
    name: str
    op_type: str
    dtype: str
    shape: list[Count]
    nbytes: Count


class Failure(_Entry):
    cause: Cause
    detail: str
    while_loading: bool = False
    node: str = ""


class Step(_Entry):
    node: Count  # a position in Model.nodes
    placement: Literal["gpu", "cpu", "host"]
    reason: str = ""
    declined: bool = False
    unreached: bool = False
    steering: list[str] = []
    inputs: list[str] = []
    provider_failure: Failure | None = None
    cpu_failure: Failure | None = None
    # Format 1 has these four in place of the two above.
    failure: str = ""
    cpu_rejection: str = ""
    cpu_lack: str = ""
    beyond_limit: bool = False
    sanitized: bool = False
    shaders: list[Count] = []  # positions in Index.shaders
    passes: list[Pass] = []
    scratch: list[Scratch] = []
    faults: list[str] = []
    blind_spots: list[str] = []
    patched: list[str] = []


class Run(_Entry):
    provider: str
    device: str
    steps: list[Step]
    tensors: dict[str, Value]
    seed: int | None = None
    uncaptured: list[str] = []  # the tensors that were computed, and not kept
    notes: list[str] = []
    environment: dict[str, Any] = {}
    settings: dict[str, Any] = {}
    probed: dict[str, list[Lowering]] = {}


class Mismatch(_Entry):
    tensor: str
    got: Value
    expected: Value
    wrong: Tensor | None = None  # of booleans; None where the shape or type is what is wrong
    worst: list[Count] = []
    bound: Measure = None


class Judgement(_Entry):
    verdict: Literal["ok", "inherited", "mismatch", "overflow", "unstable", "error", "unchecked"]
    reason: str = ""
    message: str = ""
    cause: Cause | None = None
    failure: Failure | None = None
    own_error: Measure = None
    total_error: Measure = None
    bound_ratio: Measure = None
    mismatches: list[Mismatch] = []
    cpu_rejects: bool = False
    group: list[str] = []
    together: dict[str, Value] = {}
    wrong_together: dict[str, Tensor] = {}  # of booleans
    evidence: dict[str, Value] = {}  # the tensors as the node met them, where the stepper replaced them
    adopted: bool = False
    vacuous: bool = False
    computed_in: str = ""
    lowerings: list[Lowering] = []
    impacts: dict[str, Measure] = {}
    path: list[str] = []
    earlier_feeds: list[dict[str, Value]] = []


class Output(_Entry):
    output: str
    error: Measure = None
    cosine: Annotated[float, msgspec.Meta(ge=-1, le=1)] | None = None
    nonfinite: Count = 0
    against_float64: bool = False
    excuse: str = ""


class Check(_Entry):
    """What a diff has beyond a trace."""

    reference: Run
    judgements: list[Judgement]  # one for each step of the provider's run
    shared: list[str] = []  # the reference's tensors that it took from the provider's run, and did not compute
    replaced: list[str] = []
    outputs: list[Output] = []


class Sample(_Entry):
    run: Run
    check: Check | None = None  # None in a trace
    name: int | str | None = None  # None unless the diff was given samples


class Index(_Entry):
    model: Model
    samples: Annotated[list[Sample], msgspec.Meta(min_length=1)]
    shaders: list[str] = []
