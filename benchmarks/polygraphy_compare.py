"""Polygraphy's comparison of ONNX Runtime's WebGPU or CUDA provider with its CPU one, at its default tolerance.

It uses the Python API, since the command line cannot load a plugin. Exits 1 if any tensor differs.
"""

import argparse
import os
import sys
import time
from pathlib import Path

sys.modules["torch"] = None  # Polygraphy would spend seconds in importing it, wherever it is installed

import numpy as np  # noqa: E402
import onnx  # noqa: E402
import onnxruntime as ort  # noqa: E402
from polygraphy import constants  # noqa: E402
from polygraphy.backend.onnx import modify_outputs, onnx_from_path  # noqa: E402
from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx  # noqa: E402
from polygraphy.comparator import Comparator  # noqa: E402
from polygraphy.json import save_json  # noqa: E402


def on_webgpu(model: bytes) -> ort.InferenceSession:
    import onnxruntime_ep_webgpu as plugin

    os.environ.setdefault("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
    ort.register_execution_provider_library("webgpu", plugin.get_library_path())
    devices = [device for device in ort.get_ep_devices() if device.ep_name == plugin.get_ep_name()]
    options = ort.SessionOptions()
    options.add_provider_for_devices([min(devices, key=lambda device: device.device.type.name == "CPU")], {})
    session = ort.InferenceSession(model, options, enable_fallback=False)
    assert plugin.get_ep_name() in session.get_providers()
    return session


def on_cuda(model: bytes) -> ort.InferenceSession:
    ort.preload_dlls()
    session = ort.InferenceSession(model, providers=["CUDAExecutionProvider"], enable_fallback=False)
    assert "CUDAExecutionProvider" in session.get_providers()
    return session


def plant(model: onnx.ModelProto, tensor: str, factor: float) -> None:
    """As a kernel whose result is off by this factor, if the model holds that kernel."""
    for at, node in enumerate(model.graph.node):
        if tensor in node.output:
            node.output[list(node.output).index(tensor)] = "right"
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(factor), "factor"))
            model.graph.node.insert(at + 1, onnx.helper.make_node("Mul", ["right", "factor"], [tensor]))
            return


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("inputs", type=Path, help="an .npz file, which may hold more than the model reads")
    parser.add_argument("--cuda", action="store_true")
    parser.add_argument("--outputs-only", action="store_true")
    parser.add_argument("--fault", nargs=2, metavar=("TENSOR", "FACTOR"))
    parser.add_argument("--save-layers", type=Path, help="the CPU's tensors, as .npz and .json, to feed parts of it")
    options = parser.parse_args()

    model = onnx_from_path(options.model)
    if not options.outputs_only:
        model = modify_outputs(model, outputs=constants.MARK_ALL)
    with np.load(options.inputs) as arrays:
        feeds = {given.name: arrays[given.name] for given in model.graph.input}
    right = suspect = model.SerializeToString()
    if options.fault:
        plant(model, options.fault[0], float(options.fault[1]))
        suspect = model.SerializeToString()
    on_gpu = on_cuda if options.cuda else on_webgpu
    runners = [OnnxrtRunner(lambda: on_gpu(suspect), "gpu"), OnnxrtRunner(SessionFromOnnx(right), "cpu")]
    results = Comparator.run(runners, [feeds])
    layers = results["cpu"][0]
    print(f"tensors: {len(layers)}", flush=True)
    if options.save_layers:
        tensors = feeds | dict(layers.items())
        np.savez(options.save_layers.with_suffix(".npz"), **tensors)
        save_json([tensors], options.save_layers.with_suffix(".json"))
    passed = bool(Comparator.compare_accuracy(results))
    print(f"verdict at {time.time()}", flush=True)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
