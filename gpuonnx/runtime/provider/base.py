"""The base class of providers. docs/adding-a-provider.md is the guide to writing one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, TypeAlias

from gpuonnx.graph.graph import Graph
from gpuonnx.graph.io.load import ModelSource
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Value
from gpuonnx.runtime.provider.kernel import KernelRegistry
from gpuonnx.runtime.provider.kernel_log import KernelLog

# A value as the provider holds it. A tensor's handle has `shape` and `dtype`.
Handle: TypeAlias = Any


@dataclass(frozen=True)
class ProviderOptions:
    """The arguments of `Session` that are for the provider."""

    name: str
    """As the user wrote it, with any suffix, such as "ort:dml"."""
    model: ModelSource | None = None
    """None where the provider is opened again to test a fix."""
    adapter: Any = None
    kernels: KernelRegistry = field(default_factory=KernelRegistry)
    provider_options: Mapping[str, Any] = field(default_factory=dict)
    optimization: str = "all"
    custom_op_libraries: Sequence[str] = ()
    timeout: float | None = 300
    pool_limit: int | None = None
    session_config: Mapping[str, Any] = field(default_factory=dict)
    python: str | None = None
    io_binding: bool = False


class Provider:
    """Runs one node at a time. A subclass sets `device` and implements `execute`; the rest has defaults."""

    device = "its default device"
    """A description of the device."""
    placement: Literal["gpu", "cpu"] = "gpu"
    """Only nodes that run on a "gpu" are checked."""
    accepts: ClassVar[frozenset[str]] = frozenset({"provider_options"})
    """Which of "provider_options", "custom_op_libraries", "session_config", "python", "io_binding", "kernels" and
    "sanitize" a user may give."""
    may_lower_float32: ClassVar[bool] = True
    """Whether float32 nodes may run in TF32 or half precision. If so, probes find out whether they do."""
    full_precision_switch = ""
    """How a user turns that off, as in 'provider_options={"use_tf32": 0}'."""
    probes_with_constants: ClassVar[bool] = False
    """Whether probes upload their weights as constants. They reuse names, so `upload` must not cache by name."""
    adapter: Any = None
    """The value of `Session.adapter`."""
    device_loss_count = 0
    """How often the device was found lost. Handles from before a loss are invalid."""

    def __init__(self, options: ProviderOptions) -> None:
        self.name = options.name
        self.options = replace(options, model=None)  # which may be a second copy of the weights

    def execute(self, node: Node, inputs: Sequence[Handle], kernel_log: KernelLog) -> Sequence[Handle]:
        """Return a handle for each of `node.outputs`, given one for each of `node.reads`; None for an omitted one.

        Raise `Unsupported` to leave the node to the CPU. Any other exception is the node's failure.
        """
        raise NotImplementedError

    def upload(self, name: str, value: Value, constant: bool) -> Handle:
        """Take a host value. A constant has the same value in every run. May raise `Unsupported`."""
        return value

    def download(self, handle: Handle) -> Value:
        """Return the value on the host."""
        return handle

    def download_all(self, handles: Sequence[Handle]) -> list[Value]:
        """The same for many handles, which a provider may fetch at once."""
        return [self.download(handle) for handle in handles]

    def has_kernel_for_body(self, node: Node) -> bool:
        """Whether it runs this If, Loop or function call itself, so that the body is not entered."""
        return False

    def attach(self, graph: Graph) -> None:
        """Called once the Session's model has been loaded."""

    def begin(self, label: str) -> None:
        """Called before each run. The label, such as "sample 0", is for findings about what a run leaves behind."""

    def recover(self) -> int:
        """Open the device again if it has been lost, and return `device_loss_count`."""
        return self.device_loss_count

    def trim(self) -> int:
        """Free idle device memory, and return its bytes."""
        return 0

    def close(self) -> None:
        """Release the device or process, as after an interrupt. A later call must open it again."""

    def environment(self) -> dict[str, Any]:
        """Facts to add to a result's `environment`, as JSON types."""
        return {}

    def settings(self) -> dict[str, Any]:
        """How it was set up, as JSON types. A result keeps this, to open the provider again."""
        options = {
            key: x if isinstance(x, bool | int | float) else str(x) for key, x in self.options.provider_options.items()
        }
        adapter = self.options.adapter
        return {"adapter": adapter if isinstance(adapter, int | None) else str(adapter), "provider_options": options}

    @classmethod
    def session_arguments(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Turn `settings` back into arguments of `Session`. They may come from a file."""
        return {key: settings[key] for key in ("adapter", "provider_options") if settings.get(key) not in (None, {})}

    @classmethod
    def may_load_code(cls, settings: Mapping[str, Any]) -> bool:
        """Whether these settings could name a library. If so, they are never used from a saved run."""
        return bool(settings.get("provider_options"))


def compute_on(
    provider: Provider, is_constant: Callable[[str], bool], node: Node, inputs: Sequence[Value]
) -> list[Value]:
    """Run one node outside any run, from host values to host values."""
    named = zip(node.reads, inputs, strict=True)
    handles = [provider.upload(name, value, is_constant(name)) if name else None for name, value in named]
    results = provider.execute(node, handles, KernelLog())
    return [provider.download(handle) if name else None for name, handle in zip(node.outputs, results, strict=True)]
