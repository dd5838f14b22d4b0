"""The `gpuonnx` command, followed by the seconds that it spent in each of its parts. Parts nest.

python benchmarks/timed_cli.py [--twice] diff MODEL.onnx ...

With --twice, the same Session then makes the diff again, and its time is given as a share of the first.
"""

import functools
import pkgutil
import sys
import threading
import time
from collections import Counter

PARTS = {
    "load": "graph.io.load.load_graph",
    "open": "session.open_provider",
    "open cpu": "session.open_reference",
    "execute": "providers.wgpu.provider.WgpuProvider.execute providers.ort.provider.OrtProvider.execute",
    "compile": "providers.wgpu.device.device.compile_pipeline",
    "download": "providers.wgpu.provider.WgpuProvider.download",
    "wait": "analysis.diff.judge.Judge.settle",
    "local check": "analysis.diff.judge.check_node",
    "reference run": "analysis.diff.reference_run.advance",
    "total error": "analysis.diff.reference_run.total_error",
    "spill": "runtime.tensor_store.spill_file.SpillFile.write",
    "conclude": "analysis.diff.driver.DiffDriver.conclude",
    "perturbed runs": "analysis.numerics.perturbation.PerturbedRuns._run_next",
    "whole model": "providers.ort.provider.OrtProvider.run_original",
    "plan stretch": "runtime.stretches.planner.StretchPlanner.plan",
    "worker": "providers.ort.process.Worker.call",
}
seconds, calls = Counter(), Counter()


def timed(label, function):
    @functools.wraps(function)
    def wrapper(*arguments, **options):
        start = time.perf_counter()
        try:
            return function(*arguments, **options)
        finally:
            where = "main thread" if threading.current_thread() is threading.main_thread() else "other threads"
            key = where, f"worker {arguments[1]}" if label == "worker" else label
            seconds[key] += time.perf_counter() - start
            calls[key] += 1

    return wrapper


def stamped(summary):
    return lambda diff: f"{summary(diff)}\nverdict at {time.time()}"


def remembered(diff, made):
    def wrapper(*arguments, **options):
        start, result = time.perf_counter(), diff(*arguments, **options)
        made.append((time.perf_counter() - start, functools.partial(wrapper, *arguments, **options)))
        return result

    return wrapper


def main() -> int:
    import gpuonnx

    cli = timed("import", __import__)("gpuonnx.cli").cli
    for label, paths in PARTS.items():
        for *owners, name in (path.split(".") for path in paths.split()):
            owner = pkgutil.resolve_name(".".join(["gpuonnx", *owners]))
            setattr(owner, name, timed(label, getattr(owner, name)))
    diff = gpuonnx.results.diff.Diff
    diff.__repr__ = stamped(diff.__repr__)
    made, is_twice = [], sys.argv[1] == "--twice"
    gpuonnx.Session.diff = remembered(gpuonnx.Session.diff, made)
    code = timed("command", cli.main)(sys.argv[1 + is_twice :])
    for where in ("main thread", "other threads"):
        parts = [(key, spent) for key, spent in seconds.items() if key[0] == where and spent >= 0.01]
        print(f"{where}:", ", ".join(f"{key[1]} {spent:.2f} ({calls[key]})" for key, spent in parts))
    if is_twice and made[0][1]().ok:
        print(f"second diff: {made[1][0] / made[0][0]:.2f} ({made[1][0]:.1f} s)")
    return code


if __name__ == "__main__":
    sys.exit(main())
