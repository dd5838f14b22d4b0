"""What a provider logs while it runs one node: shaders, dispatches, scratch tensors and sanitizer findings."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Pass:
    """One dispatch, or one block of raw commands, which has no shader."""

    op_type: str  # the node's own, or that of an operator that its kernel calls
    shader: int | None  # an index into KernelLog.shaders
    workgroups: tuple[int, ...]
    reads: dict[str, str]  # for each binding, the name of a model's tensor or of a Scratch
    writes: dict[str, str]


@dataclass(frozen=True)
class Scratch:
    """A tensor that lives only within the node."""

    name: str
    op_type: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int


@dataclass
class KernelLog:
    """Filled in as the node runs, so that it is kept when the node fails."""

    sanitize: bool = False
    shaders: list[str] = field(default_factory=list)
    passes: list[Pass] = field(default_factory=list)
    scratch: list[Scratch] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # what the sanitizer found, a sentence each
    blind_spots: list[str] = field(default_factory=list)  # what it could not check
