import numpy as np
import onnx
import pytest
from onnxruntime.transformers.float16 import convert_float_to_float16

import gpuonnx
from tests.support.graphs import model_of, op, rand
from tests.support.hub import downloaded
from tests.support.minilm import padded_sentence
from tests.two_models.models import (
    IMAGES,
    SAMPLES,
    blamed,
    changed,
    convnet,
    lowest_cosine,
    mlp,
    outputs_of,
    quantized,
    renamed,
    typed,
)

FORMS = ["dynamic", "QDQ", "QOperator"]


@pytest.mark.parametrize("how", FORMS)
def test_a_healthy_quantization_is_ok(how, tmp_path):
    report = gpuonnx.compare_models(mlp(), quantized(mlp(), how, tmp_path), SAMPLES)
    assert report.ok and not report.unaligned, report
    products = report.layers[report.layers.op_type == "MatMul"]
    assert len(products) == 4 and products.lossy.all() and products.own_sqnr.between(30, 50).all()


@pytest.mark.parametrize("how", FORMS)
@pytest.mark.parametrize("has_names", [True, False])
def test_the_damaged_layer_ranks_first_and_not_those_that_inherit(how, has_names, tmp_path):
    model = mlp(outlier=1)
    candidate = quantized(model, how, tmp_path)
    report = gpuonnx.compare_models(
        model, candidate if has_names or how == "QOperator" else renamed(candidate), SAMPLES
    )
    assert not report.ok and blamed(report) == [report.layers.layer.iloc[0]] == ["MatMul_h1"], report
    later = report.layers.set_index("layer").loc["MatMul_h3"]
    assert later.own_sqnr > later.total_sqnr + 10 and later.verdict == "inherited"


@pytest.mark.parametrize("how", ["dynamic", "QDQ"])
def test_a_layers_figures_are_those_of_the_model_in_which_it_alone_is_quantized(how, tmp_path):
    model = mlp(outlier=1)
    layers = gpuonnx.compare_models(
        model, quantized(model, how, tmp_path, op_types_to_quantize=["MatMul"]), SAMPLES
    ).layers
    assert set(layers.layer[layers.impact > 0]) == {f"MatMul_h{at}" for at in range(4)}
    alone = quantized(model, how, tmp_path, nodes_to_quantize=["MatMul_h2"])
    pairs = zip(outputs_of(alone, SAMPLES), outputs_of(model, SAMPLES), strict=True)
    errors = [np.linalg.norm(got - want) / np.linalg.norm(want) for got, want in pairs]
    row = layers.set_index("layer").loc["MatMul_h2"]
    assert row.impact == pytest.approx(np.sqrt(np.mean(np.square(errors))), rel=0.02)

    name = "h2" if how == "dynamic" else "h2_DequantizeLinear_Output"
    got = np.stack([gpuonnx.Session(alone, "cpu").trace(feeds)[name] for feeds in SAMPLES])
    want = np.stack([gpuonnx.Session(model, "cpu").trace(feeds)["h2"] for feeds in SAMPLES])
    assert row.own_sqnr == pytest.approx(20 * np.log10(np.linalg.norm(want) / np.linalg.norm(got - want)), abs=0.05)


def test_a_relu_that_went_into_the_quantizer_counts_with_its_convolution(tmp_path):
    report = gpuonnx.compare_models(convnet(), quantized(convnet(), "QDQ", tmp_path, IMAGES), IMAGES)
    layers = report.layers.set_index("layer")
    assert report.ok and layers.nodes["Conv_h1"] == ("Conv_h1", "Relu_a1") and layers.own_sqnr["Conv_h1"] > 30
    assert layers.own_sqnr["Transpose_y"] == np.inf  # it only repeats the rounding before it


@pytest.mark.parametrize(
    ("how", "model", "samples"),
    [
        *((how, mlp(outlier=1), SAMPLES) for how in FORMS),
        *((how, mlp("Gemm", outlier=2), SAMPLES) for how in FORMS),
        *((how, convnet(outlier=1), IMAGES) for how in FORMS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_quantizer_meets_the_goal_without_the_excluded_nodes(how, model, samples, tmp_path):
    candidate = quantized(model, how, tmp_path, samples)
    assert lowest_cosine(model, candidate, samples) < 0.999
    names = gpuonnx.compare_models(model, candidate, iter(samples)).exclude(cosine=0.999)
    assert 1 <= len(names) <= 4
    assert lowest_cosine(model, quantized(model, how, tmp_path, samples, nodes_to_exclude=names), samples) >= 0.999


def test_the_candidate_on_an_onnxruntime_provider(webgpu, tmp_path):
    model = mlp(outlier=1)
    assert gpuonnx.compare_models(model, model, SAMPLES[0], "ort:webgpu").ok
    report = gpuonnx.compare_models(model, quantized(model, "dynamic", tmp_path), SAMPLES[0], "ort:webgpu")
    assert blamed(report) == report.exclude(cosine=0.999) == ["MatMul_h1"]


def test_other_goals(tmp_path):
    model = mlp(outlier=1)
    report = gpuonnx.compare_models(model, quantized(model, "dynamic", tmp_path), SAMPLES)
    assert report.exclude(cosine=0.5) == []
    assert report.exclude(cosine=0.999) == ["MatMul_h1"]
    assert report.exclude(metric=lambda got, want: -abs(got["y"] - want["y"]).max(), at_least=-0.15) == ["MatMul_h1"]
    names = report.exclude(top1=1)
    mended = quantized(model, "dynamic", tmp_path, nodes_to_exclude=names)
    assert np.array_equal(*(np.argmax(outputs_of(each, SAMPLES), -1) for each in (model, mended)))
    with pytest.raises(gpuonnx.InputError, match="one goal"):
        report.exclude(cosine=0.9, top1=0.9)


def test_exclude_says_why_it_cannot(tmp_path):
    other = quantized(changed(mlp(), b2=lambda b: b + 1), "dynamic", tmp_path)
    with pytest.raises(gpuonnx.InputError, match=r"With no layer quantized at all.*also differ at 'Add_s2'"):
        gpuonnx.compare_models(mlp(), other, SAMPLES).exclude(cosine=0.999)
    unnamed = typed(renamed(mlp(outlier=1)))
    with pytest.raises(gpuonnx.InputError, match="Give each node a unique name"):
        gpuonnx.compare_models(unnamed, quantized(unnamed, "dynamic", tmp_path), SAMPLES).exclude(cosine=0.999)


def test_four_bits():
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    def in_four_bits(**options):
        quantizer = MatMulNBitsQuantizer(mlp(), block_size=32, **options)
        quantizer.process()
        return quantizer.model.model

    report = gpuonnx.compare_models(mlp(), in_four_bits(), SAMPLES)
    assert blamed(report) and set(report.layers.layer[report.layers.lossy]) == {f"MatMul_h{at}" for at in range(4)}
    names = report.exclude(cosine=0.997)
    assert 0 < len(names) < 4 and lowest_cosine(mlp(), in_four_bits(nodes_to_exclude=names), SAMPLES) >= 0.997


@pytest.mark.parametrize("keep_io_types", [True, False])
def test_float16(keep_io_types, recwarn):
    report = gpuonnx.compare_models(mlp(), convert_float_to_float16(mlp(), keep_io_types=keep_io_types), SAMPLES)
    assert report.ok and report.layers.own_sqnr.between(55, 85).all(), report
    assert not [warning for warning in recwarn if "converted" in str(warning.message)]


def test_an_overflow_in_float16_is_blamed_where_it_happens():
    nodes = [op("Mul", "x k", "big"), op("Mul", "big big", "square"), op("Sqrt", "square", "y")]
    model = typed(model_of(nodes, SAMPLES[0], {"k": np.float32(200)}))
    report = gpuonnx.compare_models(model, convert_float_to_float16(changed(model), keep_io_types=True), SAMPLES)
    assert [(finding.node, finding.verdict) for finding in report.culprits] == [("Mul_square", "overflow")]
    assert report.outputs.nonfinite.min() > 0


@pytest.mark.slow
def test_minilm_in_int8(tmp_path):
    model, samples = onnx.load(downloaded("minilm")), [padded_sentence(16, 13)]
    report = gpuonnx.compare_models(model, downloaded("minilm-int8"), samples)
    assert blamed(report)[0] == "/encoder/layer.0/output/dense/MatMul" and not report.unaligned
    squares = (report.layers.impact**2).groupby(report.layers.op_type).sum()
    assert set(squares[squares > 0].index) == {"MatMul", "Gather"} and squares["MatMul"] > 5 * squares["Gather"]
    assert len(report.exclude(cosine=0.99)) <= 8


def test_the_layer_that_harms_one_sample_of_many_is_blamed(tmp_path):
    model = typed(model_of([op("MatMul", "x w", "y")], SAMPLES[0], {"w": rand(1, 32, 32)}, opset=17))
    samples = [SAMPLES[0]] * 200 + [{"x": SAMPLES[0]["x"] * 3}]  # beyond what was calibrated
    (finding,) = gpuonnx.compare_models(model, quantized(model, "QDQ", tmp_path), samples).culprits
    assert finding.node == "MatMul_y" and "in the samples that are beyond the tolerance" in finding.message


def test_a_node_in_a_branch_is_excluded_by_its_own_name(tmp_path):
    inner, feeds = mlp(outlier=1).graph, {"flag": np.array(True), **SAMPLES[0]}
    weights = {each.name: onnx.numpy_helper.to_array(each) for each in inner.initializer}
    del inner.input[:], inner.initializer[:]
    other = onnx.helper.make_graph([op("Neg", "x", "n")], "other", [], [onnx.helper.make_empty_tensor_value_info("n")])
    nodes = [op("If", "flag", "z", then_branch=inner, else_branch=other)]
    model = typed(model_of(nodes, feeds, weights, outputs="z", opset=17))
    options = {"extra_options": {"EnableSubgraph": True}}
    names = gpuonnx.compare_models(model, quantized(model, "dynamic", tmp_path, **options), feeds).exclude(cosine=0.999)
    assert names == ["MatMul_h1"]
    assert (
        lowest_cosine(model, quantized(model, "dynamic", tmp_path, nodes_to_exclude=names, **options), [feeds]) > 0.999
    )


def with_element(value):
    x = SAMPLES[0]["x"].copy()
    x[2, 3] = value
    return [*SAMPLES, {"x": x}]


@pytest.mark.parametrize("how", FORMS)
def test_a_sample_with_nan_blames_no_healthy_layer(how, tmp_path):
    healthy = gpuonnx.compare_models(mlp(), quantized(mlp(), how, tmp_path), with_element(np.nan))
    assert healthy.ok, healthy
    healthy.save(tmp_path / "saved.gpuonnx")
    assert "NaN in the reference's outputs alone, in 1 sample, starting with 3" in repr(
        gpuonnx.load(tmp_path / "saved.gpuonnx")
    )

    model = mlp(outlier=1)
    candidate = quantized(model, how, tmp_path)
    report, clean = (gpuonnx.compare_models(model, candidate, each) for each in (with_element(np.nan), SAMPLES))
    assert blamed(report) == ["MatMul_h1"], report
    assert np.isfinite(report.layers[report.layers.lossy].own_sqnr).all()
    assert report.exclude(cosine=0.999) == clean.exclude(cosine=0.999)


def test_a_layer_that_saturates_an_infinity_is_not_said_to_give_one(tmp_path):
    report = gpuonnx.compare_models(mlp(), quantized(mlp(), "QDQ", tmp_path), with_element(np.inf))
    assert blamed(report)[0] == "MatMul_h0" and "NaN or Inf" not in repr(report), report


def test_a_nan_that_a_float_layer_loses_is_a_fault():
    x = with_element(np.nan)[-1]
    keeps = model_of([op("Relu", "x", "y")], x)
    loses = model_of([op("Greater", "x zero", "g"), op("Where", "g x zero", "y")], x, {"zero": np.float32(0)})
    assert gpuonnx.compare_models(keeps, loses, SAMPLES).ok and not gpuonnx.compare_models(keeps, loses, [x]).ok
