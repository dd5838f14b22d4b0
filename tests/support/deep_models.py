import numpy as np

from tests.support.graphs import model_of, op, rand

TENSOR_BYTES = 64 * 1024 * 4


def layers(depth=6, rows=1024, dtype=np.float32):
    """Each layer makes m, s and a, of TENSOR_BYTES in float32: large enough to be judged on another thread."""
    nodes, last = [], "x"
    for at in range(depth):
        nodes += [op("MatMul", f"{last} w", f"m{at}"), op("Sin", f"m{at}", f"s{at}")]
        nodes.append(op("Add", f"s{at} {last}", last := f"a{at}"))
    feeds = {"x": rand(0, rows, 64, dtype=dtype)}
    weights = {"w": rand(1, 64, 64, scale=0.1, dtype=dtype)}
    return model_of([*nodes, op("Relu", last, "y")], feeds, weights), feeds


def off(x):
    return x * x.dtype.type(1.25)


def assert_same_diff(diff, other):
    assert diff.table.equals(other.table)
    for got, want in ((diff.trace, other.trace), (diff.reference, other.reference)):
        assert list(got) == list(want)
        for name in want:
            np.testing.assert_array_equal(got[name], want[name], strict=True)
