"""`gpuonnx.compare`: opens two runs, each a result, a saved file or a tensor dump."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from gpuonnx.analysis.numerics.compare import Tolerance
from gpuonnx.analysis.numerics.precision.probing import shown_by_run
from gpuonnx.analysis.two_runs import dumps
from gpuonnx.analysis.two_runs.compared_run import ComparedRun
from gpuonnx.analysis.two_runs.divergence import DivergenceFinder
from gpuonnx.analysis.two_runs.dumps import DumpedTensors, Loaders
from gpuonnx.errors import InputError
from gpuonnx.files_in_use import INPUT, FilesInUse
from gpuonnx.graph.graph import Graph
from gpuonnx.graph.inputs.read import read_feeds
from gpuonnx.graph.inputs.validate import checked_feeds
from gpuonnx.graph.io.load import ModelSource, load_graph
from gpuonnx.graph.values import Value, Weights, describe
from gpuonnx.providers.registry import find_provider, open_reference
from gpuonnx.results.comparison import Comparison
from gpuonnx.results.diff import Diff
from gpuonnx.results.load import load
from gpuonnx.results.model_comparison import ModelComparison
from gpuonnx.results.multi_sample import select_sample
from gpuonnx.results.trace import Trace
from gpuonnx.runtime.executor import Executor
from gpuonnx.runtime.plan import plan_nodes
from gpuonnx.runtime.provider.base import Provider
from gpuonnx.runtime.provider.reference import Reference
from gpuonnx.runtime.record import NodeRecord, RunRecord
from gpuonnx.runtime.tensor_store.store import SpillConfig
from gpuonnx.text import count, listing

Source: TypeAlias = Diff | Trace | str | os.PathLike[str] | Mapping[str, Any]
Dump: TypeAlias = tuple[str, Loaders]  # where it came from, and its tensors


def compare(
    a: Source,
    b: Source,
    *,
    model: ModelSource | None = None,
    sample: int | str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Comparison:
    """Find where two runs diverge, which is wrong there, and how their environments differ. It needs no GPU.

    Args:
        a: The run that works: a Diff, a Trace or a saved one's path. Or another program's tensors: a folder of .npy
            or .pb files, an .npz or .safetensors file, or a mapping of names to arrays.
        b: The run that fails, in any of the same forms.
        model: The model, where both runs are another program's.
        sample: Which sample to take from a diff that has several.
        rtol: With `atol`, replaces the automatic bounds of float tensors.
        atol: See `rtol`.
    """
    return compare_runs(a, b, model, sample, Tolerance(rtol, atol))


def compare_runs(
    a: Source,
    b: Source,
    model: ModelSource | None,
    sample: int | str | None,
    tolerance: Tolerance,
    outputs: Iterable[tuple[Path | None, str]] = (),
) -> Comparison:
    """`outputs` are the files that the caller goes on to write."""
    opened = {"a": _open("a", a, sample), "b": _open("b", b, sample)}
    runs = [run.record for run in opened.values() if isinstance(run, ComparedRun)]
    dumped = {name: dump for name, dump in opened.items() if not isinstance(dump, ComparedRun)}
    if runs and model is not None:
        raise InputError("model is only for two runs of other programs. A Diff or a Trace holds its own.")
    graphs = [run.graph for run in runs] if model is None else [load_graph(model)]
    files = FilesInUse(*(graph.files for graph in graphs))
    for path in (source for source in (a, b) if isinstance(source, str | os.PathLike)):
        files.add(path, INPUT)
    files.plan(outputs)
    cpu = open_reference()
    template = runs[0] if runs else _cpu_run(graphs[0], dumped, cpu) if graphs else None
    notes: list[str] = []
    first, second = (
        run if isinstance(run, ComparedRun) else _run_of_dump(name, run, template, notes)
        for name, run in opened.items()
    )
    for run in (first, second):
        if find_provider(run.record.provider, default=Provider).may_lower_float32 and not run.record.probed:
            run.record = replace(run.record, probed=shown_by_run(run.record, cpu))
    outcome = DivergenceFinder(first, second, cpu, tolerance).run()
    outcome.notes += notes
    return Comparison(first, second, outcome, files)


def _open(name: str, source: Source, sample: int | str | None) -> ComparedRun | Dump:
    label = ""
    if isinstance(source, str | os.PathLike):
        label, path = os.fspath(source), Path(source).expanduser()
        if path.is_dir():
            return label, dumps.folder_loaders(path)
        if path.suffix.lower() in (".npy", ".pb"):
            raise InputError(f"{label} is one tensor. Give the folder that holds it.")
        opened = read_feeds(path) if path.suffix.lower() in (".npz", ".safetensors") else load(source)
        if isinstance(opened, ModelComparison):
            raise InputError(f"{label} holds a comparison of two models, and not a run. Open it with `gpuonnx show`.")
        source = opened
    if isinstance(source, Diff):
        (saved,) = select_sample(source, sample)._saved()
        judgements = {judgement.step.node.name: judgement for judgement in saved.judgements}
        return ComparedRun(name, label, saved.record, judgements, saved.replaced)
    if isinstance(source, Trace):
        return ComparedRun(name, label, source._record)
    if isinstance(source, Mapping):
        return label, dumps.mapping_loaders(source)
    raise InputError(
        f"Run {name} is {type(source).__name__}, but must be a Diff, a Trace, a path, or a mapping of names to arrays."
    )


def _cpu_run(graph: Graph, dumped: Mapping[str, Dump], cpu: Reference) -> RunRecord:
    """Run the model on the dumps' inputs, to learn which nodes run and each tensor's type and shape."""
    feeds: dict[str, Value] = {}
    declared = {given.name: given for given in graph.inputs}
    for _, loaders in reversed(list(dumped.values())):
        for label, name in dumps.model_names(loaders, [*declared, *graph.producers], graph).items():
            if name in declared:
                dtype, shape = declared[name].dtype, declared[name].shape
                sizes = [size for size in shape or () if isinstance(size, int)]
                feeds[name] = dumps.restored(loaders[label](), dtype, sizes if tuple(sizes) == shape else None)
    if missing := [given.name for given in graph.required_inputs if given.name not in feeds]:
        raise InputError(f"Neither run holds the model's input {listing(missing)}. Add it to one of them.")
    record = RunRecord(graph, cpu.name, cpu.device, budget=SpillConfig(None, None).budget(is_diff=True))
    record.tensors = record.new_store()
    for _ in Executor(graph, plan_nodes(graph, ()), cpu, cpu, checked_feeds(graph, feeds), record):
        pass
    return record


def _run_of_dump(name: str, dump: Dump, template: RunRecord | None, notes: list[str]) -> ComparedRun:
    """A dump's tensors as a run of the template's graph. Adds to `notes` what was left out, converted or assumed."""
    source, loaders = dump
    if template is None:
        record = RunRecord(Graph("", [], [], [], Weights({}), {}), "", "")
        record.tensors = DumpedTensors(loaders)  # type: ignore[assignment]
        return ComparedRun(name, source, record, is_dump=True)
    graph = template.graph
    inputs = [given.name for given in graph.inputs]
    computed = [output for step in template.steps for output in step.node.outputs if output]
    known = list(dict.fromkeys([*inputs, *computed, *graph.weights]))
    fitted = _fitted(name, loaders, _matched(name, loaders, known, graph, notes), template, notes)
    if assumed := [given for given in inputs if given in template.tensors and given not in fitted]:
        notes.append(f"Run {name} holds no copy of the input {listing(assumed)}, and is taken to have had the other's.")
    fitted |= {given: partial(template.value, given) for given in assumed}
    steps = [NodeRecord(step.node, "host" if step.placement == "host" else "gpu") for step in template.steps]
    record = RunRecord(graph, "", "", steps=steps, uncaptured=set(computed) - fitted.keys())
    record.tensors = DumpedTensors({each: fitted[each] for each in known if each in fitted})  # type: ignore[assignment]
    return ComparedRun(name, source, record, is_dump=True, assumed=frozenset(assumed))


def _matched(name: str, loaders: Loaders, known: list[str], graph: Graph, notes: list[str]) -> Mapping[str, str]:
    """The model's tensor name for each label of the dump that matches exactly one."""
    if not (names := dumps.model_names(loaders, known, graph)):
        raise InputError(
            f"No tensor of run {name} has the name of one of the model's. It has {listing(list(loaders))}, and the "
            f"model's outputs are {listing(graph.outputs)}."
        )
    if unmatched := [label for label in loaders if label not in names]:
        notes.append(f"Left out of run {name}, since no one tensor of the model has the name: {listing(unmatched)}.")
    return names


def _fitted(name: str, loaders: Loaders, names: Mapping[str, str], template: RunRecord, notes: list[str]) -> Loaders:
    """Loaders by tensor name, which give each tensor the dtype and shape that it has in the template."""
    fitted: Loaders = {}
    adjusted = []
    for label, tensor in names.items():
        like = template.value(tensor) if template.has(tensor) else None
        dtype, shape = getattr(like, "dtype", None), getattr(like, "shape", None)
        value = dumps.restored(raw := loaders[label](), dtype, shape)
        if dtype is not None and getattr(value, "dtype", None) != dtype:
            problem = f"{label!r} is {describe(raw)}, and not {describe(like)}"
            raise InputError(f"Run {name} does not suit the model: {problem}.")
        fitted[tensor] = partial(_restored, loaders[label], dtype, shape)
        if describe(value) != describe(raw):
            adjusted.append(f"{label!r} from {describe(raw)} to {describe(value)}")
    if adjusted:
        more = f", and {count(len(adjusted) - 1, 'other tensor')} likewise" if len(adjusted) > 1 else ""
        notes.append(f"Restored in run {name}, with the values as they were: {adjusted[0]}{more}.")
    return fitted


def _restored(loader: Any, dtype: Any, shape: Any) -> Value:
    return dumps.restored(loader(), dtype, shape)
