"""Proposes pairs of tensors from what the models call them: tensor names, node names and PyTorch modules."""

from collections.abc import Collection, Iterator

from gpuonnx.analysis.two_models.counterparts import Basis, Counterparts, are_alike
from gpuonnx.analysis.two_models.model_run import ModelRun, is_host

Proposal = tuple[str, str, Basis]  # the candidate's tensor first


def labelled_pairs(reference: ModelRun, candidate: ModelRun, known: Counterparts) -> Iterator[Proposal]:
    """The surest come first. A tensor may be in several."""
    # Constants count too: the look-up of fixed positions in a quantized table is a layer.
    ours, theirs = ({n: s.node for n, s in run.producers.items() if not is_host(s)} for run in (candidate, reference))

    def fits(name: str, other: str) -> bool:
        return are_alike(known.dequantized(name, candidate.value(name)), reference.value(other))

    for name in ours:
        other = known.integers[name][0] if name in known.integers else name
        if other in theirs and fits(name, other):
            yield name, other, "name"
    by_name = {node.name: node for node in theirs.values()}
    for node in dict.fromkeys(ours.values()):
        if (twin := by_name.get(node.name)) and twin.operator == node.operator:
            pairs = zip(node.outputs, twin.outputs, strict=False)
            yield from ((name, other, "metadata") for name, other in pairs if name and other and fits(name, other))
    our_modules, their_modules = _by_module(candidate), _by_module(reference)
    for module, names in our_modules.items():
        if others := their_modules.get(_same_module(module, their_modules, our_modules)):
            results = (name for name in names[::-1] if name not in known.copies and fits(name, others[-1]))
            if last := next(results, None):
                yield last, others[-1], "metadata"


def _by_module(run: ModelRun) -> dict[str | None, list[str]]:
    """The tensors that each module's own code makes, in running order."""
    found: dict[str | None, list[str]] = {}
    for name in run.data:
        if (module := run.producers[name].node.origin.module) is not None:
            found.setdefault(module, []).append(name)
    return found


def _same_module(module: str | None, others: Collection[str | None], own: Collection[str | None]) -> str | None:
    """One model's paths may be longer: it was exported in a wrapper, or the exporter left out a ModuleDict."""
    if module in others:
        return module
    free = (other for other in others if other and other not in own)
    found = [other for other in free if other.endswith(f".{module}") or str(module).endswith(f".{other}")]
    return found[0] if len(found) == 1 else None
