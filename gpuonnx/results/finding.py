"""One culprit."""

from collections.abc import Iterable
from dataclasses import dataclass

from gpuonnx.analysis.judge import CULPRITS, Judgement
from gpuonnx.text import printable


@dataclass(frozen=True, repr=False)
class Finding:
    """A node at fault, with what is wrong in words."""

    nodes: list[str]
    """The model's own node names: one, or several that fail only together."""
    op_type: str
    verdict: str
    """One of "mismatch", "overflow" and "error"."""
    message: str
    cpu_rejects: bool = False
    """Whether the CPU cannot run the node either, so that the provider is not to blame."""

    @property
    def node(self) -> str:
        """The node's name; the last one's, if there are several."""
        return self.nodes[-1]

    def __repr__(self) -> str:
        return printable(f"{self.verdict}: {self.message}")


def findings(judgements: Iterable[Judgement]) -> list[Finding]:
    return [
        Finding(
            list(done.group) or [done.step.node.name],
            done.step.node.op_type,
            done.verdict,
            done.message,
            done.cpu_rejects,
        )
        for done in judgements
        if done.verdict in CULPRITS
    ]
