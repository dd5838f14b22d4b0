import numpy as np
import onnxruntime
import pytest

import gpuonnx
from tests.support.graphs import rand
from tests.support.hub import downloaded
from tests.support.minilm import padded_sentence
from tests.support.resnet import resnet_50


def whole_graph_on_onnxruntime(model, feeds):
    return onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"]).run(None, feeds)[0]


def assert_healthy(diff):
    assert diff.ok, diff
    assert diff.coverage == 1, diff
    assert set(diff.table.placement) <= {"gpu", "host"}
    assert set(diff.table.verdict[diff.table.placement == "gpu"]) == {"ok"}


def test_minilm_is_healthy(each_reference):
    diff = gpuonnx.Session(downloaded("minilm")).diff(padded_sentence())
    assert_healthy(diff)
    assert f"Reference: {each_reference}" in repr(diff)
    on_host = diff.table[diff.table.placement == "host"]
    computed = [name for names in on_host.outputs[on_host.op_type != "Constant"] for name in names]
    assert {diff.trace[name].dtype for name in computed} == {np.dtype(np.int64)}


def test_minilm_agrees_with_onnxruntime_as_shapes_change():
    path = downloaded("minilm")
    session = gpuonnx.Session(path)
    for feeds in (padded_sentence(), padded_sentence(length=7, tokens=7), padded_sentence()):
        np.testing.assert_allclose(session.run(None, feeds)[0], whole_graph_on_onnxruntime(path, feeds), atol=2e-5)


def test_minilm_takes_generated_inputs():
    diff = gpuonnx.Session(downloaded("minilm")).diff(dims={"batch_size": 2, "sequence_length": 8})
    assert_healthy(diff)
    assert diff.trace["input_ids"].max() > 512
    assert set(diff.trace["token_type_ids"].flat) == set(diff.trace["attention_mask"].flat) == {0, 1}


def test_quantized_minilm_is_healthy():
    assert_healthy(gpuonnx.Session(downloaded("minilm-int8")).diff(padded_sentence(length=12, tokens=9)))


def test_piper_leaves_the_gpu_only_for_its_random_nodes():
    diff = gpuonnx.Session(downloaded("piper")).diff(dims={"phonemes": 4})
    assert diff.ok, diff
    assert list(diff.table.op_type[diff.table.placement == "cpu"]) == ["RandomNormalLike"] * 2


@pytest.fixture(scope="module")
def resnet():
    return resnet_50()


def test_resnet_50_is_healthy_and_agrees_with_onnxruntime(resnet, each_reference):
    feeds = {"image": rand(0, 1, 3, 48, 40)}
    diff = gpuonnx.Session(resnet).diff(feeds)
    assert_healthy(diff)
    np.testing.assert_allclose(
        diff.trace["y"], whole_graph_on_onnxruntime(resnet.SerializeToString(), feeds), atol=1e-4
    )
