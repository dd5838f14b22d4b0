"""A device with small limits stands in for tensors of gigabytes. The hard cases meet the real limits."""

import numpy as np
import pytest

import gpuonnx
from gpuonnx.providers.wgpu.device.adapters import choose_adapter
from gpuonnx.providers.wgpu.device.device import open_device
from tests.support.graphs import agrees, ints, one_node, rand

BINDING = "max-storage-buffer-binding-size"


@pytest.fixture
def limits(monkeypatch):
    device = open_device(choose_adapter())
    monkeypatch.setattr(device, "limits", dict(device.limits))
    return device.limits


def reason_for(model, feeds, **options):
    table = gpuonnx.Session(model, **options).diff(feeds).table
    assert list(table.loc[0, ["placement", "verdict"]]) == ["cpu", "unchecked"]
    return table.reason[0]


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int64, np.int8])
def test_a_tensor_beyond_the_binding_limit_is_split(limits, dtype):
    x = rand(0, 37, 71, scale=9, dtype=dtype)
    limits[BINDING] = x.nbytes // 2
    np.testing.assert_array_equal(agrees("Transpose", x), x.T)
    np.testing.assert_array_equal(agrees("Gather", x, ints(36, 0, 20)), x[[36, 0, 20]])
    np.testing.assert_array_equal(agrees("Neg", x), -x)


def test_a_product_with_a_split_weight(limits):
    limits[BINDING] = 4096
    agrees("MatMul", rand(0, 3, 50), rand(1, 50, 60))


def test_too_many_pieces_fall_back_and_name_the_limit(limits):
    limits[BINDING], limits["max-storage-buffers-per-shader-stage"] = 256, 8
    assert f"{BINDING}, 256 bytes" in reason_for(*one_node("Neg", rand(0, 1000)))


def test_a_tensor_beyond_the_buffer_limit_falls_back(limits):
    limits["max-buffer-size"] = 1024
    assert "takes 4,000 bytes, but the device's limit max-buffer-size" in reason_for(*one_node("Neg", rand(0, 1000)))


def test_a_users_shader_cannot_be_given_pieces(limits):
    wgsl = "@group(0) @binding(0) var<storage, read> x: array<f32>; @compute @workgroup_size(1) fn main() {}"
    kernel = gpuonnx.kernel("", "Neg")(lambda ctx, x: ctx.dispatch(wgsl, [x], (1,)))
    limits[BINDING] = 1024
    assert f"{BINDING} allows 1,024" in reason_for(*one_node("Neg", rand(0, 1000)), kernels=[kernel])
