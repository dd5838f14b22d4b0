"""Long abuse of a Session, each kind in a process of its own, whose output and survival the tests check.

python -m tests.integration.endurance interrupts|leaks|threads PROVIDER COUNT
"""

import _thread
import gc
import random
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import wgpu

import gpuonnx
from tests.support.graphs import blamed, model_of, op, rand

X, W = rand(0, 64, 256), rand(1, 256, 4)
MODEL = model_of([op("Neg", "x", "a"), op("MatMul", "a w", "m"), op("Relu", "m", "y")], {"x": X}, {"w": W})


def right(y, x):
    np.testing.assert_allclose(y, np.maximum(-x @ W, 0), atol=1e-3)


def run(session, x):
    for _ in range(3):
        right(session.run(None, x)[0], x)


def trace(session, x):
    right(session.trace(x)["y"], x)


def diff(session, x):
    result = session.diff(x)
    assert result.ok, result
    right(result.trace["y"], x)


def faulty_diff(session, x):
    assert blamed(session.diff(x, patch={"a": lambda a: a * 1.1})) == [("Neg_a", "mismatch")]


def profile(session, x):
    assert len(session.profile(x).nodes) >= 2


USES = [run, trace, diff, faulty_diff, profile]


class Keeper:
    """A Session whose results stay. Python drops an interrupt that meets a finalizer in the caller's own code."""

    def __init__(self, session):
        self._session, self.results = session, []

    def __getattr__(self, method):
        def call(*arguments, **options):
            self.results.append(getattr(self._session, method)(*arguments, **options))
            return self.results[-1]

        return call


def interrupts(provider, count):
    session, draw = Keeper(gpuonnx.Session(MODEL, provider)), random.Random(0)
    sys.setswitchinterval(1e-5)  # or they would arrive only where C code gives the interpreter up

    def interrupt(delay):
        time.sleep(delay)
        _thread.interrupt_main()

    for turn in range(count):
        use = USES[turn % len(USES)]
        session.results.clear()
        start = time.monotonic()
        use(session, rand(turn, *X.shape))
        try:
            _thread.start_new_thread(interrupt, (draw.random() * min(time.monotonic() - start, 0.5),))
            while time.monotonic() < start + 60:
                use(session, X)
            sys.exit(f"Interrupt {turn} was lost.")
        except KeyboardInterrupt:
            pass
    with ThreadPoolExecutor() as elsewhere:  # no lock was left held
        elsewhere.submit(diff, session, X).result(60)


def _held(folder):
    gc.collect()
    me = psutil.Process()
    family = [me, *me.children(recursive=True)]
    return {
        "processes": len(family),
        "threads": threading.active_count(),
        "open files": sum(each.num_handles() if sys.platform == "win32" else each.num_fds() for each in family),
        "files": len(list(Path(folder).rglob("*"))),
        "GPU objects": wgpu.diagnostics.object_counts.get_dict()["total"],
    }, {"objects": len(gc.get_objects()), "bytes": sum(each.memory_info().rss for each in family)}


def leaks(provider, count):
    with tempfile.TemporaryDirectory() as folder:
        session = gpuonnx.Session(MODEL, provider, memory_budget=X.nbytes, spill_folder=folder)

        def repeat(times):
            for turn in range(times):
                is_new = provider == "wgpu" and turn % 10 == 0
                (faulty_diff if turn % 5 == 0 else diff)(gpuonnx.Session(MODEL) if is_new else session, X)

        repeat(30)
        exact, rough = _held(folder)
        repeat(count)
        exact_after, rough_after = _held(folder)
    assert exact_after == exact, (exact, exact_after)
    # Less than an object, and than half of one tensor, for each diff.
    assert rough_after["objects"] - rough["objects"] < count, (rough, rough_after)
    assert rough_after["bytes"] - rough["bytes"] < count * X.nbytes / 2, (rough, rough_after)


def threads(provider, count):
    shared = gpuonnx.Session(MODEL, provider)
    sys.setswitchinterval(1e-5)

    def work(turn):
        is_own = provider == "wgpu" and turn % 3 == 0  # Sessions share their device too
        USES[turn % len(USES)](gpuonnx.Session(MODEL) if is_own else shared, rand(turn, *X.shape))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(count)))


if __name__ == "__main__":
    {"interrupts": interrupts, "leaks": leaks, "threads": threads}[sys.argv[1]](sys.argv[2], int(sys.argv[3]))
