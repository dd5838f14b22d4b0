"""Warm `run` and `trace` beside ONNX Runtime's WebGPU provider and PyTorch on CUDA, numpy in and out.

python benchmarks/export_models.py FOLDER resnet-50 bert-base --random-weights
python benchmarks/speed.py FOLDER
"""

import argparse
import multiprocessing
import os
import statistics
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

import gpuonnx

CASES = {"resnet-50": [(1,), (16,)], "bert-base": [(1, 128), (8, 256)]}
MAX_ERROR = 1e-4  # of the largest output, against ONNX Runtime's CPU provider
Feeds = dict[str, np.ndarray]
Runner = Callable[[Feeds], Any]  # returns the model's output


def feeds_of(shape: tuple[int, ...], seed: int) -> Feeds:
    random = np.random.default_rng(seed)
    if len(shape) == 1:
        return {"pixel_values": random.standard_normal((*shape, 3, 224, 224), np.float32)}
    return {"input_ids": random.integers(1, 30_000, shape), "attention_mask": np.ones(shape, np.int64)}


def ours(path: Path) -> dict[str, Runner]:
    session, output = gpuonnx.Session(path, progress=False), onnx.load(path).graph.output[0].name
    return {"run": lambda feeds: session.run(None, feeds)[0], "trace": lambda feeds: session.trace(feeds)[output]}


def webgpu(path: Path) -> dict[str, Runner]:
    os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"  # in a container it discovers no GPU, but uses one
    import onnxruntime_ep_webgpu as plugin

    onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
    device = next(device for device in onnxruntime.get_ep_devices() if device.ep_name == plugin.get_ep_name())

    def runner(model: onnx.ModelProto) -> Runner:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        options.add_provider_for_devices([device], {})
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        if session.get_providers()[0] != plugin.get_ep_name():
            raise RuntimeError("the WebGPU provider did not start")
        parts = [part for part in session.get_provider_graph_assignment_info() if part.ep_name != plugin.get_ep_name()]
        print("WebGPU leaves to the CPU:", dict(Counter(node.op_type for part in parts for node in part.get_nodes())))
        return lambda feeds: session.run(None, feeds)[0]

    model = onnx.load(path)
    plain, last = runner(model), model.graph.output[0].name
    inner = [name for node in model.graph.node for name in node.output if name and name != last]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, inner))
    return {"WebGPU": plain, "WebGPU, all outputs": runner(model)}


def pytorch(path: Path) -> dict[str, Runner]:
    import torch
    from export_models import torch_model

    torch.backends.cudnn.allow_tf32 = False
    model = torch_model(path.stem, random_weights=True).cuda()

    @torch.inference_mode()
    def run(feeds: Feeds) -> Any:
        return model(*(torch.from_numpy(value).cuda() for value in feeds.values())).cpu().numpy()

    return {"PyTorch": run}


def measure(contender: Callable[[Path], dict[str, Runner]], path: Path, expected: dict[Any, Any]) -> dict[Any, float]:
    """Median milliseconds. The timed inputs are not those of the first run, and every result is checked."""
    medians = {}
    for name, run in contender(path).items():
        for shape, want in expected.items():
            run(feeds_of(shape, seed=0))
            feeds, times = feeds_of(shape, seed=1), []
            while len(times) < 4 or (sum(times) < 1 and len(times) < 100):
                start = time.perf_counter()
                output = run(feeds)
                times.append(time.perf_counter() - start)
                if not (error := np.abs(output - want).max() / np.abs(want).max()) < MAX_ERROR:
                    raise AssertionError(f"{name} is off by {error:.1e} on {path.stem} at {shape}")
            medians[path.stem, shape, name] = 1000 * statistics.median(times[1:])
    return medians


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--without-torch", action="store_true")
    options = parser.parse_args()
    print(f"{gpuonnx.adapters()[0]}, {os.cpu_count()} CPU cores, onnxruntime {onnxruntime.__version__}", flush=True)
    times: dict[Any, float] = {}
    for model, shapes in CASES.items():
        path = options.folder / f"{model}.onnx"
        reference = partial(onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run, None)
        expected = {shape: reference(feeds_of(shape, seed=1))[0] for shape in shapes}
        for contender in [ours, webgpu] + ([] if options.without_torch else [pytorch]):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                medians = process.submit(measure, contender, path, expected).result()
            print("\n".join(f"{key}: {median:.1f} ms" for key, median in medians.items()), flush=True)
            times |= medians
    cases = [(model, shape) for model, shapes in CASES.items() for shape in shapes]
    runs = [times[*case, "run"] / times[*case, "WebGPU"] for case in cases]
    traces = [times[*case, "WebGPU, all outputs"] / times[*case, "trace"] for case in cases]
    for case, run, trace in zip(cases, runs, traces, strict=True):
        print(f"{case}: run takes {run:.2f} of WebGPU's time, and trace is {trace:.1f} times as fast")
    print(f"Geometric mean of run: {statistics.geometric_mean(runs):.2f}")


if __name__ == "__main__":
    main()
