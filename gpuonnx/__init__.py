"""Run an ONNX model on the GPU node by node, and name the node at fault."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpuonnx.api import *  # noqa: F403
else:  # numpy, onnx and wgpu are imported with the first name that is used

    def __getattr__(name):
        if name.isidentifier() and not name.startswith("_") and find_spec(f"gpuonnx.{name}"):
            return import_module(f"gpuonnx.{name}")
        if name == "__all__" or not name.startswith("_"):
            api = import_module("gpuonnx.api")
            globals().update({public: getattr(api, public) for public in api.__all__}, __all__=api.__all__)
        if name not in globals():
            raise AttributeError(f"module 'gpuonnx' has no attribute {name!r}")
        return globals()[name]

    def __dir__():
        return list(__getattr__("__all__"))
