"""Optional abilities of a provider. It has one by inheriting the class beside `Provider`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from gpuonnx.errors import Cause, Failure
from gpuonnx.graph.graph import Graph
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import DType, Value
from gpuonnx.runtime.executor import Executor
from gpuonnx.runtime.plan import PlannedNode
from gpuonnx.runtime.profiling.data import Measurement
from gpuonnx.runtime.provider.base import Provider, ProviderOptions
from gpuonnx.runtime.provider.history import History, PastRun
from gpuonnx.runtime.record import NodeRecord, RunRecord

Feeds = Mapping[str, Value]
Progress = Callable[[Iterable[NodeRecord]], Iterator[NodeRecord]]
RunBlock = Callable[[], AbstractContextManager[None]]

OPTIMIZATION_LEVELS = ("none", "basic", "extended", "all")


@dataclass(frozen=True)
class Switch:
    """Settings that turn off one of a provider's own optimizations."""

    feature: str  # what they turn off, such as "graph capture"
    session_config: Mapping[str, str] = field(default_factory=dict, hash=False)
    provider_options: Mapping[str, str] = field(default_factory=dict, hash=False)
    is_for_sub_models: bool = True  # or only the Session's own model has the feature

    def __str__(self) -> str:
        given = {"session_config": self.session_config, "provider_options": self.provider_options}
        return ", ".join(f"{argument}={dict(entries)}" for argument, entries in given.items() if entries)


class RunsWholeModels(Provider, ABC):
    """Optimizes and runs many nodes as one model, so a diff also checks its fusions. Failures raise ProviderError."""

    on_cpu: Collection[str] = ()
    """The nodes of the Session's model that it leaves on the CPU."""
    uses_engine_cache = False
    """Whether the kept session, and no other, loads compiled models from the user's cache."""

    def __init__(self, options: ProviderOptions) -> None:
        super().__init__(options)
        self.optimization = options.optimization
        self.history = History()  # what the kept session of the whole model has run
        self.first_users: dict[str, tuple[str, str]] = {}  # for a node that got a used session: the run and node before

    @abstractmethod
    def run_original(self, feeds: Feeds, optimization: str | None = None) -> list[Value]:
        """Run the Session's model: in a new session at this level, or without one in the session that is kept."""

    @abstractmethod
    def run_model(self, model: bytes | str, feeds: Feeds, optimization: str, weights: Feeds) -> list[Value]:
        """Run another model, or the one at this path. `weights` holds the initializers that it marks as external."""

    def start_original(self, feeds: Feeds, times: int) -> None:
        """Begin this many runs in the kept session without waiting, for `run_original` to collect."""

    def run_after(self, earlier: Sequence[Feeds], feeds: Feeds) -> list[Value]:
        """Run the Session's model in a new session that first runs the `earlier` feeds."""
        return self.run_original(feeds, self.optimization)

    def in_new_sessions(self) -> AbstractContextManager[None]:
        """Within this, no node shares a session with an earlier one."""
        return nullcontext()

    @classmethod
    def switches(cls, settings: Mapping[str, Any]) -> list[Switch]:
        """The ways to turn off its own optimizations, besides a lower level."""
        return []

    def switched(self, switch: Switch) -> AbstractContextManager[None]:
        """Within this, new sessions have the switch set."""
        raise NotImplementedError

    def can_keep_on_cpu(self) -> bool:
        """Whether the entries of `WritesScripts.keep_on_cpu` have any effect."""
        return True

    def describe_kept_run(self, feeds: Feeds) -> str:
        """Say how the kept session will run these feeds next, if not in the plain way."""
        return ""

    @property
    def incidents(self) -> list[Failure]:
        """The failures that a new process did not repeat. The caller may clear the list."""
        return []

    def cpu_rejection(self, model: bytes | None = None, feeds: Feeds | None = None) -> Failure | None:
        """Why the same runtime cannot load this model, by default the Session's, or run it on the CPU either."""
        return None

    def optimized_operators(self, model: bytes) -> list[str] | None:
        """The op types that the optimizer turns the model into, or None if they are unknown."""
        return None


class RunsStretches(RunsWholeModels, ABC):
    """Runs many consecutive nodes at once, which spares a diff the loading of each. Each culprit is confirmed alone."""

    @abstractmethod
    def run_stretch(
        self, nodes: Sequence[Node], given: Feeds, constants: Collection[str], nbytes: int
    ) -> tuple[dict[str, Value], Collection[Node]]:
        """Run them unoptimized on what they read from outside. Return every tensor, and the nodes on the device.

        `nbytes` is about the size of the constants and the results.
        """

    def can_pass(self, dtype: DType) -> bool:
        """Whether a stretch may take or give tensors of this type."""
        return True


class Profiles(Provider, ABC):
    """Measures its own runs. Without this, a profile has placements and the host's times."""

    @abstractmethod
    def profile(
        self, graph: Graph, plan: Sequence[PlannedNode], cpu: Provider, series: Sequence[Feeds], progress: Progress
    ) -> list[Measurement]:
        """Measure a run on each of the feeds, after one that warms up."""


class Replays(Provider, ABC):
    """Repeats a recorded run at the same input shapes, without the executor."""

    @abstractmethod
    def recording(self, executor: Executor, outputs: Collection[str] = ()) -> Iterator[NodeRecord]:
        """Iterate over the executor, and record its run if that can be repeated."""

    @abstractmethod
    def replay_outputs(self, names: Sequence[str], feeds: Feeds) -> list[Value] | None:
        """Return these tensors, or None if no recording fits."""

    @abstractmethod
    def replay_into(self, record: RunRecord, feeds: Feeds) -> bool:
        """Fill the record with every tensor, if a recording fits."""

    def node_replay(self) -> RunBlock | None:
        """For runs in which most nodes keep their shapes. Each goes in a block of this context manager, if any.

        A block must read its results before it ends, when it may raise LateFailure. It is not used again after that.
        """
        return None


class OffersSecondOpinion(Provider, ABC):
    """Has another provider for the same device, to separate its own bugs from the hardware's."""

    second_opinion_name = "another provider"

    @abstractmethod
    def open_second_opinion(self) -> tuple[Provider, bool]:
        """Return that provider, and whether it is known to be on the same device."""


class WritesScripts(Provider, ABC):
    """Writes reproducers and workarounds that run without gpuonnx. These need no device, only `settings`."""

    @classmethod
    @abstractmethod
    def reproducer_script(cls, settings: Mapping[str, Any], **case: Any) -> str:
        """Return repro.py, given the case's `optimization`, `is_whole`, `is_overflow`, `sequences`, `earlier_runs`."""

    @classmethod
    @abstractmethod
    def workaround_code(
        cls, settings: Mapping[str, Any], model: str, optimization: str, switch: Switch, is_edited: bool
    ) -> str:
        """Return lines that open `session` on the model at this path, with the settings of `switch` added."""

    @classmethod
    @abstractmethod
    def confirmation_script(cls, settings: Mapping[str, Any], code: str, switch: Switch, runs: int) -> str:
        """Return a script that runs those lines on the pickled list in "feeds", and pickles to "outputs"."""

    @classmethod
    @abstractmethod
    def keep_on_cpu(cls, model: ir.Model, nodes: Sequence[ir.Node]) -> tuple[dict[str, str], bool]:
        """Return the session entries that do so, and whether the model had to be edited."""

    @classmethod
    @abstractmethod
    def requirements(cls, settings: Mapping[str, Any], environment: Mapping[str, Any]) -> str:
        """Return the packages that the scripts need, as arguments for pip."""

    @classmethod
    def script_failure(cls, message: str) -> Failure:
        """Turn the error that a script reports into data."""
        return Failure(Cause.PROVIDER_ERROR, message)


@dataclass
class KeptRuns:
    """Runs of the kept session on the same feeds, with all that a later diff needs of the provider's state."""

    run: PastRun
    how: str  # as `describe_kept_run` said
    history: list[PastRun]
    first_users: dict[str, tuple[str, str]]
    earlier_incidents: list[Failure]
    results: list[list[Value] | Failure] = field(default_factory=list)
    incidents: list[Failure] = field(default_factory=list)
    outputs: list[Value] | None = None  # the first run's, unless it failed, even if a new process cured that

    @property
    def has_failed(self) -> bool:
        return bool(self.earlier_incidents or self.incidents) or any(isinstance(x, Failure) for x in self.results)


class RunsAhead(RunsWholeModels, ABC):
    """Lets a decoding loop take its tokens from the kept session, and a diff judge that very run."""

    @abstractmethod
    def run_ahead(self, feeds: Feeds, times: int) -> KeptRuns:
        """Run the kept session now, for a diff that may come after other runs."""

    @abstractmethod
    def recalling(self, runs: KeptRuns) -> AbstractContextManager[None]:
        """Within this, the first calls of `run_original` for those feeds in the kept session give those results."""
