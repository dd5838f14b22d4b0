"""The schedules that hardware GPUs get for a matrix product, on whatever adapter the tests have."""

import numpy as np
import pytest

from gpuonnx.providers.wgpu.primitives import gemm as product
from gpuonnx.providers.wgpu.primitives import gemm_tiling as tiles
from tests.support.graphs import agrees, rand


@pytest.fixture
def as_on_hardware(monkeypatch):
    monkeypatch.setattr(tiles, "is_parallel", lambda ctx: True)


@pytest.fixture(params=tiles.SHARED_TILES, ids=lambda tile: f"{tile.rows}x{tile.columns}")
def each_tile(request, monkeypatch):
    def schedule(ctx, batches, rows, columns, depth):
        return tiles.shared(request.param, 1 if depth < 30 else 3, depth)

    monkeypatch.setattr(product, "schedule", schedule)


def test_every_tile_multiplies_past_its_edges(each_tile):
    a, b = rand(0, 2, 131, 19), rand(1, 2, 19, 133)
    a[0, 0, -1] = b[1, -1, 5] = np.inf  # the last term must not be counted again where the tile overhangs
    agrees("MatMul", a, b)
    agrees("MatMul", rand(2, 9, 3500), rand(3, 3500, 10))


def test_every_tile_convolves_samples_and_groups(each_tile):
    x, w, bias = rand(0, 3, 10, 9, 13), rand(1, 18, 5, 3, 2), rand(2, 18)
    agrees("Conv", x, w, bias, group=2, pads=[1, 0, 2, 1], strides=[1, 2], dilations=[2, 1])


@pytest.mark.parametrize(
    ("kind", "inputs", "attributes"),
    [
        ("Gemm", [rand(0, 40, 35), rand(1, 33, 40)], {"transA": 1, "transB": 1}),
        ("Gemm", [rand(0, 1, 700), rand(1, 30, 700)], {"transB": 1}),
        ("MatMul", [rand(0, 9, 40, dtype=np.float16), rand(1, 40, 9, dtype=np.float16)], {}),
        ("MatMul", [rand(0, 9, 40, scale=99, dtype=np.int32), rand(1, 40, 9, scale=99, dtype=np.int32)], {}),
        ("MatMul", [rand(0, 0, 9, 9), rand(1, 0, 9, 9)], {}),
        ("MatMul", [rand(0, 9, 0), rand(1, 0, 9)], {}),
        ("MatMul", [rand(0, 1, 300_000), rand(1, 300_000, 2)], {}),
        ("Conv", [rand(0, 2, 600, 5, 5), rand(1, 9, 600, 1, 1), rand(2, 9)], {"strides": [2, 2], "pads": [1] * 4}),
        ("Conv", [rand(0, 2, 3, 70), rand(1, 3, 1, 65), rand(2, 3)], {"group": 3}),
        ("ConvTranspose", [rand(0, 2, 18, 7), rand(1, 18, 4, 3)], {"group": 2, "strides": [2]}),
    ],
)
def test_the_chosen_schedule(as_on_hardware, kind, inputs, attributes):
    agrees(kind, *inputs, **attributes)


@pytest.mark.parametrize("depth", [500, 1024, 4096])
def test_equal_terms_round_the_same_way_and_still_pass(monkeypatch, depth):
    monkeypatch.setattr(product, "schedule", lambda *_: tiles.shared(min(tiles.SHARED_TILES), 1, depth))
    terms = np.broadcast_to(np.linspace(1, 2, 256, dtype=np.float32)[:, None] / 7, (256, depth))
    agrees("MatMul", terms, np.ones((depth, 8), np.float32))
