"""How a matrix product is divided: into tiles of its result, and its sums into parts."""

from functools import lru_cache
from typing import NamedTuple

from gpuonnx.providers.wgpu.context import Context
from gpuonnx.providers.wgpu.primitives.launcher import LOOP_BUDGET


class Tile(NamedTuple):
    rows: int
    columns: int
    # Set if a workgroup shares the tile: each thread's rows and columns, and the terms loaded at a time.
    thread_rows: int = 0
    thread_columns: int = 0
    step: int = 0

    @property
    def lanes(self) -> int:
        return self.step and self.rows // self.thread_rows * (self.columns // self.thread_columns)

    @property
    def shared_bytes(self) -> int:
        return 4 * self.step * (self.rows + self.columns + 8)

    def counts(self, rows: int, columns: int) -> tuple[int, int]:
        return -(-rows // self.rows), -(-columns // self.columns)


class Schedule(NamedTuple):
    tile: Tile
    parts: int  # of each sum, computed in parallel
    run: int  # the terms of one part in one dispatch


# Each with an estimate of the share of the GPU's arithmetic peak that it reaches.
SHARED_TILES = {
    Tile(128, 128, 8, 8, 8): 0.65,
    Tile(64, 128, 8, 8, 8): 0.6,
    Tile(64, 64, 4, 4, 16): 0.4,
    Tile(32, 32, 4, 4, 16): 0.3,
}
# Terms added in sequence lose accuracy.
_MAX_SHARED_RUN = 1024
_MIN_SHARED_SIZE = 8
_PARTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64)
# WebGPU does not report a GPU's size, so these describe a large one. A smaller one gets needlessly many parts.
_PROCESSORS = 132
_PRODUCTS_PER_CYCLE = 128
_LOAD_CYCLES = 700
_DISPATCH_CYCLES = 10_000
_ELEMENTS_PER_CYCLE = 150
_BUSY_THREADS = 1 << 16


def is_parallel(ctx: Context) -> bool:
    """On a software adapter, workgroup memory is ten times slower than registers, and parts gain nothing."""
    return not ctx.adapter.software


def schedule(ctx: Context, batches: int, rows: int, columns: int, depth: int) -> Schedule:
    own = Tile(1 if rows < 3 else 4 if rows < 16 else 8, 4)
    if not is_parallel(ctx):
        return Schedule(own, 1, LOOP_BUDGET)
    lanes = ctx.limits["max-compute-invocations-per-workgroup"]
    memory = ctx.limits["max-compute-workgroup-storage-size"]
    if batches and min(rows, columns, depth) >= _MIN_SHARED_SIZE:
        return _fastest_shared(batches, rows, columns, depth, lanes, memory)
    row_tiles, column_tiles = own.counts(rows, columns)
    parts = max(1, min(_BUSY_THREADS // max(batches * row_tiles * column_tiles, 1), depth // 32))
    return Schedule(own, parts, min(max(-(-depth // parts), 1), LOOP_BUDGET))


@lru_cache(maxsize=4096)
def _fastest_shared(batches: int, rows: int, columns: int, depth: int, lanes: int, memory: int) -> Schedule:
    def cycles(choice: Schedule) -> float:
        tile, parts, run = choice
        row_tiles, column_tiles = tile.counts(rows, columns)
        turns = -(-parts * batches * row_tiles * column_tiles // _PROCESSORS)
        arithmetic = turns * tile.rows * tile.columns * tile.step / _PRODUCTS_PER_CYCLE / SHARED_TILES[tile]
        dispatches = -(-depth // (parts * run))
        stores = parts * batches * rows * columns / _ELEMENTS_PER_CYCLE + _DISPATCH_CYCLES
        return dispatches * run / tile.step * max(arithmetic, _LOAD_CYCLES) + (dispatches + (parts > 1)) * stores

    tiles = [tile for tile in SHARED_TILES if tile.lanes <= lanes and tile.shared_bytes <= memory]
    return min((shared(tile, parts, depth) for tile in tiles for parts in _PARTS), key=cycles)


def shared(tile: Tile, parts: int, depth: int) -> Schedule:
    dispatches = -(-depth // (parts * _MAX_SHARED_RUN))
    return Schedule(tile, parts, -(-depth // (parts * dispatches * tile.step)) * tile.step)
