"""How a diff's CPU time and memory grow with the number of nodes, and what the import costs.

python benchmarks/scaling.py [NODES ...]
"""

import argparse
import subprocess
import sys
from itertools import product

import numpy as np
import psutil
from onnx import TensorProto, helper, numpy_helper

WIDTH = 16
FAULT_EVERY = 50  # blocks


def blocks(nodes: int) -> bytes:
    """Residual blocks of four nodes, each with a weight of its own."""
    random, made, weights = np.random.default_rng(0), [], []
    for at in range(nodes // 4):
        weights.append(numpy_helper.from_array(random.standard_normal((WIDTH, WIDTH), np.float32) / 8, f"w{at}"))
        made += [
            helper.make_node("MatMul", [f"x{at}", f"w{at}"], [f"product{at}"]),
            helper.make_node("Tanh", [f"product{at}"], [f"bent{at}"]),
            helper.make_node("Add", [f"bent{at}", f"x{at}"], [f"sum{at}"]),
            helper.make_node("Relu", [f"sum{at}"], [f"x{at + 1}"]),
        ]
    first, last = (helper.make_tensor_value_info(f"x{at}", TensorProto.FLOAT, (4, WIDTH)) for at in (0, nodes // 4))
    graph = helper.make_graph(made, "blocks", [first], [last], weights)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()


def cpu_seconds() -> float:
    """Of this process and its workers."""
    process = psutil.Process()
    return sum(sum(each.cpu_times()[:4]) for each in [process, *process.children()])


def row(nodes: int, provider: str, has_faults: bool) -> str:
    import gpuonnx

    gpuonnx.Session(blocks(8), provider).diff(patch={"bent0": np.negative}).table  # noqa: B018  (imports, and shaders)
    model, process = blocks(nodes), psutil.Process()
    patch = {f"bent{at}": np.negative for at in range(0, nodes // 4, FAULT_EVERY) if has_faults}
    before, start = process.memory_info().rss, cpu_seconds()
    session = gpuonnx.Session(model, provider)
    loaded = cpu_seconds()
    diff = session.diff(patch=patch)
    assert len(diff.culprits) == len(patch) and len(diff.table) == nodes and repr(diff)
    seconds, grown = cpu_seconds() - loaded, process.memory_info().rss - before
    each = f"{1e3 * (seconds + loaded - start) / nodes:.2f} | {grown / 1e3 / nodes:.1f}"
    return (
        f"| {provider} | {nodes:,} | {len(patch)} | {loaded - start:.1f} | {seconds:.1f} | {grown / 1e6:.0f} | {each} |"
    )


def import_seconds(statement: str) -> float:
    script = f"import time; start = time.process_time(); {statement}; print(time.process_time() - start)"
    return min(float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("nodes", type=int, nargs="*", default=[2000, 20000])
    parser.add_argument("--providers", nargs="+", default=["wgpu", "ort:webgpu"])
    parser.add_argument("--healthy", action="store_true", help="plant no faults")
    parser.add_argument("--here", action="store_true", help="in this process, and without the imports")
    options = parser.parse_args()
    if options.here:
        print(row(options.nodes[0], options.providers[0], not options.healthy))
        return
    print("| provider | nodes | faults | load, CPU s | diff, CPU s | MB | ms a node | kB a node |", flush=True)
    for provider, nodes in product(options.providers, options.nodes):
        flags = ["--here", *["--healthy"] * options.healthy, "--providers", provider]
        subprocess.run([sys.executable, __file__, str(nodes), *flags], check=True)
    for statement in ("import gpuonnx", "import onnx, onnx_ir, wgpu", "from gpuonnx import Session"):
        print(f"{statement}: {import_seconds(statement):.2f} CPU s", flush=True)


if __name__ == "__main__":
    main()
