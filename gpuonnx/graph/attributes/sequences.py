"""The positions and sizes that the sequence operators take."""

from gpuonnx.graph.attributes.shapes import require
from gpuonnx.graph.values import Array, describe


def checked_position(position: Array | None, length: int, last: int) -> int:
    """From the start of the sequence. `last` is the greatest valid position, and the default."""
    if position is not None:
        require(position.size == 1, f"position is {describe(position)}, but must hold one value")
    at = last if position is None else int(position.item())
    require(last >= 0, "the sequence is empty, but must hold a tensor")
    require(-length <= at <= last, f"position is {at}, but must be in [{-length}, {last}] for a sequence of {length}")
    return at + length if at < 0 else at


def split_sizes(split: Array | None, length: int) -> list[int]:
    """A scalar gives the size of every part but the last, which may be smaller."""
    if split is None or not split.ndim:
        size = 1 if split is None else int(split)
        require(size > 0, f"split is {size}, but must be positive")
        return [min(size, length - start) for start in range(0, length, size)]
    sizes: list[int] = split.reshape(-1).tolist()
    is_valid = min(sizes, default=0) >= 0 and sum(sizes) == length
    require(is_valid, f"split is {sizes}, but must hold sizes of at least 0 that add up to {length}")
    return sizes
