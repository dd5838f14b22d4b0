"""Times each way to divide a matrix product, on the products of ResNet-50 and BERT-base.

It prints a JSON line for each product, against which to check the estimates in the wgpu provider's gemm_tiling.py.
"""

import json
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

import gpuonnx
from gpuonnx.providers.wgpu.primitives import gemm as product
from gpuonnx.providers.wgpu.primitives import gemm_tiling as tiles

REPEATS = 5
# Channels, filters, the input's side, taps and stride.
CONVOLUTIONS = [
    *[(3, 64, 224, 7, 2), (64, 64, 56, 3, 1), (64, 256, 56, 1, 1), (256, 64, 56, 1, 1), (128, 128, 28, 3, 1)],
    *[(128, 512, 28, 1, 1), (512, 128, 28, 1, 1), (256, 256, 14, 3, 1), (256, 1024, 14, 1, 1)],
    *[(1024, 256, 14, 1, 1), (512, 512, 7, 3, 1), (512, 2048, 7, 1, 1), (2048, 512, 7, 1, 1)],
]


def products() -> Iterator[tuple[str, list[tuple[int, ...]], dict[str, Any]]]:
    for batch, length in [(1, 128), (8, 256)]:
        for depth, columns in [(768, 768), (768, 3072), (3072, 768)]:
            yield "MatMul", [(batch * length, depth), (depth, columns)], {}
        for depth, columns in [(64, length), (length, 64)]:
            yield "MatMul", [(batch * 12, length, depth), (batch * 12, depth, columns)], {}
    for batch in (1, 16):
        for channels, filters, side, taps, stride in CONVOLUTIONS:
            shapes = [(batch, channels, side, side), (filters, channels, taps, taps), (filters,)]
            yield "Conv", shapes, {"strides": [stride] * 2, "pads": [taps // 2] * 4}


def session_of(kind: str, shapes: list[tuple[int, ...]], attributes: dict[str, Any]) -> gpuonnx.Session:
    """The product several times over, and one element of it as the output."""
    names = "abc"[: len(shapes)]
    values = [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes]
    weights = dict(zip(names, values, strict=True)) | {"flat": np.array([-1]), "first": np.array(0)}
    nodes = [helper.make_node(kind, list(names), [f"y{at}"], **attributes) for at in range(REPEATS)]
    nodes.append(helper.make_node("Reshape", [f"y{REPEATS - 1}", "flat"], ["row"]))
    nodes.append(helper.make_node("Gather", ["row", "first"], ["y"]))
    initializers = [numpy_helper.from_array(value, name) for name, value in weights.items()]
    graph = helper.make_graph(nodes, "products", [], [helper.make_empty_tensor_value_info("y")], initializers)
    return gpuonnx.Session(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), progress=False)


def microseconds(session: gpuonnx.Session) -> float:
    """By the GPU's own timestamps."""
    return round(float(session.profile({}).nodes.gpu_ms.iloc[:REPEATS].median()) * 1000, 1)


def main() -> None:
    """Arguments are further tiles to try, as in 128,64,8,4,16."""
    candidates = [*tiles.SHARED_TILES, *(tiles.Tile(*map(int, text.split(","))) for text in sys.argv[1:])]
    chosen: list[Any] = []

    def noted(*problem: Any) -> tiles.Schedule:
        chosen[:] = problem[1:], tiles.schedule(*problem)
        return chosen[1]

    for kind, shapes, attributes in products():
        session, product.schedule = session_of(kind, shapes, attributes), noted
        line = {"kind": kind, "shapes": shapes, "time": microseconds(session), "chosen": chosen, "others": []}
        batches, rows, columns, depth = chosen[0]
        for tile in candidates:
            count = batches * np.prod(tile.counts(rows, columns))
            for parts in (1, 2, 3, 4, 8, 16, 32):
                if (parts == 1 or (count * parts <= 1200 and depth >= 32 * parts)) and (count * parts >= 24):
                    forced = tiles.shared(tile, parts, depth)
                    product.schedule = lambda *_, forced=forced: forced
                    line["others"].append([tile, parts, microseconds(session)])
        print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()
