"""Diffs real models on generated inputs, and prints a row for each.

python benchmarks/real_models.py MODEL.onnx ...
"""

import sys
import time
from pathlib import Path

import gpuonnx


def main() -> None:
    print("| model | data nodes | on the CPU | culprits | largest own error | largest bound ratio | seconds |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    for path in map(Path, sys.argv[1:]):
        start = time.perf_counter()
        diff = gpuonnx.Session(path).diff()
        seconds = time.perf_counter() - start
        table = diff.table[diff.table.placement != "host"]
        on_cpu = table.op_type[table.placement == "cpu"].value_counts()
        fallbacks = ", ".join(f"{number} {op_type}" for op_type, number in on_cpu.items()) or "0"
        errors = f"{table.own_error.max():.1e} | {table.bound_ratio.max():.2f}"
        print(f"| {path.stem} | {len(table):,} | {fallbacks} | {len(diff.culprits)} | {errors} | {seconds:.1f} |")
        if diff.culprits:
            print(diff, file=sys.stderr)
    print(f"\n{diff.device}")


if __name__ == "__main__":
    main()
