"""Times a healthy diff in this checkout and in another one, each in a new process, and prints the ratios.

python -m benchmarks.healthy_speed FOLDER OTHER, where FOLDER is as for verdicts.py and OTHER holds a gpuonnx package.
"""

import argparse
import itertools
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import onnx

from benchmarks.verdicts import models

PAUSE = 4  # seconds
TIMED = """
import pickle, sys, time
launch = time.perf_counter()
import onnx
from gpuonnx import Session
model, provider, inputs = pickle.load(sys.stdin.buffer)
tiny = '<ir_version: 8, opset_import: ["": 13]> tiny (float[4] x) => (float[4] y) { y = Neg(x) }'
with Session(onnx.parser.parse_model(tiny), provider) as session:
    session.diff()
start = time.perf_counter()
culprits = Session(model, provider, progress=False).diff(**inputs).culprits
print(time.perf_counter() - start, start - launch, len(culprits))
"""


def timed(checkout: Path, case: tuple) -> tuple[float, float, int]:
    """The seconds from opening the Session to the verdict; those of imports and a first, tiny diff; the culprits."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(checkout), os.environ.get("PYTHONPATH", "")])}
    command = [sys.executable, "-P", "-c", TIMED]
    # In a virtual machine, memory that was just freed is faster to get. That would favour the sooner start.
    time.sleep(PAUSE)
    done = subprocess.run(command, input=pickle.dumps(case), stdout=subprocess.PIPE, env=environment, check=True)
    seconds, start_up, culprits = done.stdout.split()[-3:]
    return float(seconds), float(start_up), int(culprits)


def row(options: argparse.Namespace, name: str, provider: str) -> float:
    load, inputs = models(options.folder)[name]
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(model := load(), onnx.ModelProto):
            onnx.save(model, model := Path(folder, "model.onnx"))
        checkouts = [options.other, Path(__file__).parent.parent]
        runs = [[timed(each, (str(model), provider, inputs)) for each in checkouts] for _ in range(options.repeats)]
    (before, start_before, alarms), (now, start_now, culprits) = map(min, zip(*runs, strict=True))
    times = f"{before:.1f} | {now:.1f} | {now / before:.2f} | {start_before:.1f}, {start_now:.1f}"
    print(f"| {name} | {provider} | {times} | {alarms}, {culprits} |", flush=True)
    return now / before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("other", type=Path)
    parser.add_argument("--models", nargs="+", choices=list(models(Path())), default=list(models(Path())))
    parser.add_argument("--providers", nargs="+", default=["wgpu", "ort:webgpu", "ort:cuda"])
    parser.add_argument("--repeats", type=int, default=2, help="the fastest counts")
    parser.add_argument("--jobs", type=int, default=1, help="cases side by side")
    options = parser.parse_args()
    print(
        "| model | provider | other, s | this, s | ratio | start-up of each, s | culprits of each |\n"
        + "| --- " * 7
        + "|"
    )
    with ThreadPoolExecutor(options.jobs) as pool:
        ratios = list(
            pool.map(partial(row, options), *zip(*itertools.product(options.models, options.providers), strict=True))
        )
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}, largest {max(ratios):.2f}")


if __name__ == "__main__":
    main()
