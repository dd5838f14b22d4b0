"""The forms in which a caller may give several sets of inputs."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from gpuonnx.errors import InputError
from gpuonnx.graph.graph import Graph
from gpuonnx.graph.inputs.validate import checked_feeds


def are_samples(graph: Graph, feeds: Any) -> bool:
    """Whether it is a list of feeds. A list of maps may also be the value of a model's only input."""
    if not (isinstance(feeds, list | tuple) and feeds and all(isinstance(each, Mapping) for each in feeds)):
        return False
    inputs = graph.required_inputs
    return len(inputs) != 1 or inputs[0].dtype is not None or all(inputs[0].name in each for each in feeds)


def named_samples(graph: Graph, feeds: Any, samples: Any, seed: int) -> dict[int | str, tuple[Any, int]]:
    """Each sample's feeds, or None and a seed to generate them from. All are checked before any is run."""
    if feeds is not None and samples is not None:
        raise InputError("feeds and samples cannot both be given. Make the feeds one of the samples.")
    samples = feeds if samples is None else samples
    named: dict[int | str, tuple[Any, int]]
    if isinstance(samples, Integral) and not isinstance(samples, bool):
        named = {f"seed {each}": (None, each) for each in range(seed, seed + int(samples))}
    elif isinstance(samples, Iterable) and not isinstance(samples, str | bytes):
        named = {}
        if isinstance(samples, Mapping) and _is_one_set(graph, samples):
            raise InputError("samples holds the feeds of one run. Give a list of feeds, or map a name to each.")
        for name, given in samples.items() if isinstance(samples, Mapping) else enumerate(samples):
            key = int(name) if isinstance(name, Integral) else str(name)
            if key in named:
                raise InputError(f"Two samples are called {key!r}.")
            try:
                named[key] = checked_feeds(graph, given), seed
            except InputError as error:
                raise InputError(f"Sample {key!r}: {error}") from error
    else:
        raise InputError(
            f"samples is {samples!r}, but must be a list of feeds, a mapping of names to feeds, "
            "or the number of samples to generate."
        )
    if not named:
        raise InputError("There must be at least one sample.")
    return named


def _is_one_set(graph: Graph, samples: Mapping[Any, Any]) -> bool:
    inputs = {declared.name for declared in graph.inputs}
    return bool(samples) and all(name in inputs and not isinstance(samples[name], Mapping) for name in samples)
