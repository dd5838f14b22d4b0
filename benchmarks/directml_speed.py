"""A diff on DirectML, beside onnxruntime's own load and run of the model, unoptimized, with every tensor an output.

python benchmarks/directml_speed.py MINILM.onnx

Both are timed after their imports.
"""

import argparse
import time

import numpy as np
import onnx
import onnxruntime

from gpuonnx import Session

LENGTH = 32


def plain_seconds(path: str, feeds: dict) -> float:
    model = onnx.load(path)
    outputs = {output.name for output in model.graph.output}
    made = (name for node in model.graph.node for name in node.output if name not in outputs)
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, made))
    options, serialized = onnxruntime.SessionOptions(), model.SerializeToString()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_pattern, options.log_severity_level = False, 3
    start = time.perf_counter()
    providers = [("DmlExecutionProvider", {"device_id": 0})]
    onnxruntime.InferenceSession(serialized, options, providers=providers, enable_fallback=False).run(None, feeds)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    path = parser.parse_args().model
    ids = np.random.default_rng(0).integers(1000, 20000, (1, LENGTH))
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    plain = plain_seconds(path, feeds)
    print(f"plain load and run: {plain:.1f} s", flush=True)
    start = time.perf_counter()
    with Session(path, "ort:dml", adapter=0) as session:
        for label in ("Session and diff", "second diff"):
            diff = session.diff(feeds)
            seconds, start = time.perf_counter() - start, time.perf_counter()
            print(f"{label}: {seconds:.1f} s, {seconds / plain:.1f} times the plain run", flush=True)
    print(diff)


if __name__ == "__main__":
    main()
