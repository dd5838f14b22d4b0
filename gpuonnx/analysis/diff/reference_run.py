"""The reference run: the CPU alone on the same feeds, kept in step with the provider's run."""

from collections.abc import Sequence
from concurrent.futures import Future

from gpuonnx.analysis.numerics.metrics import relative_error
from gpuonnx.analysis.numerics.recompute import LocalCheck
from gpuonnx.analysis.numerics.replay import by_output
from gpuonnx.errors import InvalidNode, Unsupported
from gpuonnx.graph.op_traits import is_random
from gpuonnx.graph.values import Value, same
from gpuonnx.runtime.provider.reference import Reference
from gpuonnx.runtime.record import NodeRecord, RunRecord


def advance(
    cpu_run: RunRecord, record: RunRecord, step: NodeRecord, reference: Reference, own: Future[LocalCheck]
) -> bool:
    """Returns whether the CPU computed the node from the reference run's own tensors."""
    node = step.node
    reference_step = NodeRecord(node, "host" if step.placement == "host" else "cpu", replaced_reads=step.replaced_reads)
    reference_step.reached = all(map(cpu_run.has, node.reads))
    cpu_run.steps.append(reference_step)
    results = None
    if step.cpu_rejects and step.placement == "host" and node.bodies:
        return True  # a loop that would not end is not tried again, and gets the benefit of the doubt
    if reference_step.reached and not is_random(node, inputs := [cpu_run.value(name) for name in node.reads]):
        if all(map(record.has, node.reads)) and all(map(same, inputs, map(record.value, node.reads))):
            results = own.result().expected
        try:
            results = reference.execute(node, inputs) if results is None else results
        except (InvalidNode, Unsupported) as error:
            reference_step.reason = str(error)
    if results is None:  # adopting the provider's result keeps the nodes after it comparable
        cpu_run.tensors.update({name: record.tensors[name] for name in node.outputs if name in record.tensors})
        return False
    cpu_run.tensors.update(by_output(node, results))
    return True


def total_error(pairs: Sequence[tuple[Value, Value]]) -> float:
    """The largest relative error among pairs of the provider's output and the reference run's."""
    return max((relative_error(got, want) for got, want in pairs), default=float("nan"))
