"""Einsum, as diagonals, sums and batched matrix products."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from gpuonnx.providers.wgpu import primitives as prim
from gpuonnx.providers.wgpu.ops.linalg.matmul import multiply
from gpuonnx.providers.wgpu.primitives import Context, Strided, Tensor, kernel, require
from gpuonnx.text import count

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


@dataclass(frozen=True, eq=False)
class _Operand:
    tensor: Tensor
    labels: Sequence[str]


@kernel("", "Einsum", since=12)
def einsum(ctx: Context, *tensors: Tensor, equation: str) -> Tensor:
    terms, output = _parse(equation, [tensor.ndim for tensor in tensors])
    sizes = _label_sizes(terms, tensors)
    operands = [_without_ones(ctx, tensor, term) for tensor, term in zip(tensors, terms, strict=True)]

    def needed_after(*used: _Operand) -> set[str]:
        return {*output, *(label for other in operands if other not in used for label in other.labels)}

    def product_size(pair: Sequence[_Operand]) -> int:
        return math.prod(sizes[label] for label in needed_after(*pair) & {*pair[0].labels, *pair[1].labels})

    operands = [_summed(ctx, operand, needed_after(operand)) for operand in operands]
    while len(operands) > 1:
        pair = min(itertools.combinations(operands, 2), key=product_size)
        product = _contracted(ctx, *pair, needed_after(*pair), sizes)
        operands = [product, *(other for other in operands if other not in pair)]
    result = _arranged(ctx, operands[0], [label for label in output if sizes[label] != 1])
    return prim.convert(ctx, ctx.view(result, [sizes[label] for label in output]), tensors[0].dtype)


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """The labels of each input and of the output. The ellipsis's axes are "...1", "...2", counted from the back."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    problem = f"equation is {equation!r}, but"
    texts = left.split(",")
    require(len(texts) == len(ranks), f"{problem} must have a term for each of {count(len(ranks), 'input')}")

    def labels(text: str, hidden: int) -> list[str]:
        match = _TERM.fullmatch(text)
        require(match, f"{problem} its term {text!r} must hold only letters and at most one '...'")
        before, ellipsis, after = match.groups() if match else ()
        return [*before, *(f"...{back}" for back in range(hidden if ellipsis else 0, 0, -1)), *after]

    spare = [rank - len(text.replace(".", "")) for text, rank in zip(texts, ranks, strict=True)]
    terms = list(map(labels, texts, spare))
    for at, (term, rank) in enumerate(zip(terms, ranks, strict=True)):
        require(len(term) == rank, f"{problem} its term {texts[at]!r} must fit input {at}'s rank, {rank}")
    uses = Counter(label for term in terms for label in term)
    implied = "..." + "".join(sorted(label for label, times in uses.items() if times == 1 and label.isalpha()))
    output = labels(right if arrow else implied, max(spare))
    require(len(uses.keys() & output) == len(output), f"{problem} its output must name the inputs' labels, once each")
    return terms, output


def _label_sizes(terms: Sequence[Sequence[str]], tensors: Sequence[Tensor]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for term, tensor in zip(terms, tensors, strict=True):
        own = dict(zip(term, tensor.shape, strict=True))
        for label, size in zip(term, tensor.shape, strict=True):
            name, known = repr(label[:3]), sizes.get(label, 1)
            require(size == own[label], f"the diagonal {name} has sizes {size} and {own[label]}, which must be equal")
            require(1 in (size, known) or size == known, f"{name} has sizes {known} and {size}, which must be equal")
            sizes[label] = known if size == 1 else size
    return sizes


def _without_ones(ctx: Context, tensor: Tensor, term: Sequence[str]) -> _Operand:
    """An axis of size 1 broadcasts, which is the same as not having its label."""
    labels = [label for label, size in zip(term, tensor.shape, strict=True) if size != 1]
    return _Operand(ctx.view(tensor, [size for size in tensor.shape if size != 1]), labels)


def _arranged(ctx: Context, operand: _Operand, order: Sequence[str]) -> Tensor:
    """An axis for each label of `order`. A repeated label gives its diagonal."""
    if list(operand.labels) == list(order):
        return operand.tensor
    shape = operand.tensor.shape
    axes = list(zip(operand.labels, prim.dense_strides(shape), strict=True))
    strides = [sum(stride for label, stride in axes if label == wanted) for wanted in order]
    sizes = [shape[operand.labels.index(label)] for label in order]
    return prim.rearrange(ctx, Strided(operand.tensor, strides), sizes)


def _summed(ctx: Context, operand: _Operand, needed: Collection[str]) -> _Operand:
    labels = list(dict.fromkeys(operand.labels))
    tensor = _arranged(ctx, operand, labels)
    if axes := [axis for axis, label in enumerate(labels) if label not in needed]:
        kept = [size for axis, size in enumerate(tensor.shape) if axis not in axes]
        tensor = ctx.view(prim.fold(ctx, tensor, axes, "add"), kept)
    return _Operand(tensor, [label for label in labels if label in needed])


def _contracted(ctx: Context, a: _Operand, b: _Operand, needed: Collection[str], sizes: dict[str, int]) -> _Operand:
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label in b.labels and label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]

    def matrices(operand: _Operand, *groups: Sequence[str]) -> Tensor:
        arranged = _arranged(ctx, operand, list(itertools.chain(*groups)))
        return ctx.view(arranged, [math.prod(sizes[label] for label in group) for group in groups])

    product = multiply(ctx, matrices(a, batch, rows, inner), matrices(b, batch, inner, columns))
    labels = batch + rows + columns
    return _Operand(ctx.view(product, [sizes[label] for label in labels]), labels)
