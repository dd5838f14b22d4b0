import gc
import subprocess
import sys
import weakref

import numpy as np
import pytest
from onnx import helper

import gpuonnx
from gpuonnx import demo
from tests.support.graphs import model_of, op, rand
from tests.two_models.models import SAMPLES, Reader, blamed, changed, mlp, renamed

FAULTS = {"tiny": lambda w: w * 1.00002, "small": lambda w: w * 1.05, "total": lambda w: w[::-1]}


def test_equal_models_are_exact():
    report = gpuonnx.compare_models(mlp(), mlp(), SAMPLES)
    assert report.ok and (report.layers.total_sqnr == np.inf).all() and (report.layers.impact == 0).all()
    assert list(report.outputs.error) == [0, 0, 0] and list(report.outputs["sample"]) == [0, 1, 2]


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("has_names", [True, False])
def test_a_changed_weight_is_the_only_culprit(fault, has_names):
    candidate = changed(mlp(), w1=FAULTS[fault])
    report = gpuonnx.compare_models(mlp(), candidate if has_names else renamed(candidate), SAMPLES)
    assert blamed(report) == ["MatMul_h1"] and not report.unaligned, report
    assert report.culprits[0].impact == pytest.approx(np.sqrt(np.mean(report.outputs.error**2)), rel=0.05)


def test_two_faults_without_names():
    candidate = renamed(changed(mlp(), w0=FAULTS["total"], b3=lambda b: b + 0.01))
    assert blamed(gpuonnx.compare_models(mlp(), candidate, SAMPLES)) == ["MatMul_h0", "Add_s3"]


def test_fused_nodes_are_one_layer_and_the_report_says_so():
    report = gpuonnx.compare_models(mlp(), mlp("Gemm"), SAMPLES)  # whose h0 is the other's s0
    assert report.ok and report.unaligned == [f"MatMul_h{at}" for at in range(4)], report
    assert "Not aligned, and counted with the next layer, 4 nodes: 'MatMul_h0'" in repr(report)
    (finding,) = gpuonnx.compare_models(mlp(), changed(mlp("Gemm"), b2=lambda b: -b), SAMPLES).culprits
    assert finding.nodes == ["MatMul_h2", "Add_s2"]


def test_names_that_mean_other_tensors_blame_nothing():
    shifted = {f"{kind}{at}": f"{kind}{(at + 1) % 4}" for kind in "hsa" for at in range(4)}
    report = gpuonnx.compare_models(mlp(), renamed(mlp(), shifted), SAMPLES)
    assert report.ok and not report.unaligned, report


def test_a_scale_that_was_moved_between_layers_is_no_fault():
    nodes = [op("MatMul", "x u", "h"), op("Relu", "h", "a"), op("MatMul", "a v", "y")]
    model = model_of(nodes, SAMPLES[0], {"u": rand(0, 32, 32), "v": rand(1, 32, 32)})
    report = gpuonnx.compare_models(model, changed(model, u=lambda u: u * 3, v=lambda v: v / 3), SAMPLES)
    assert report.ok and report.unaligned == ["MatMul_h", "Relu_a"], report


def test_tensors_that_only_the_first_sample_makes_equal_are_told_apart():
    feeds = [{"x": rand(0, 8, 32), "mask": mask} for mask in (np.zeros((8, 32), np.float32), rand(1, 8, 32))]
    reference = model_of([op("Tanh", "x", "t"), op("Sum", "t mask k", "y")], feeds[0], {"k": rand(2, 32)})
    nodes = [op("Tanh", "x", "u"), op("Add", "u mask", "v"), op("Add", "v k", "y")]
    report = gpuonnx.compare_models(reference, model_of(nodes, feeds[0], {"k": rand(2, 32)}), iter(feeds))
    assert report.ok and not report.unaligned and len(report.outputs) == 2, report


def test_a_formula_that_cancels_its_digits_is_a_culprit():
    feeds = {"x": rand(0, 8, 32) + 3000}
    mean = op("ReduceMean", "x", "m", axes=[1])
    centred = [mean, op("Sub", "x m", "d"), op("Mul", "d d", "s"), op("ReduceMean", "s", "y", axes=[1])]
    naive = [mean, op("Mul", "x x", "q"), op("ReduceMean", "q", "e", axes=[1]), op("Mul", "m m", "n")]
    models = (model_of(nodes, feeds, opset=17) for nodes in (centred, [*naive, op("Sub", "e n", "y")]))
    assert blamed(gpuonnx.compare_models(*models, feeds)) == ["ReduceMean_y"]


def branching(scale):
    def branch(name, kind):
        nodes = [op("Mul", f"x {name}_k", f"{name}_m"), op(kind, f"{name}_m", name)]
        return helper.make_graph(nodes, name, [], [helper.make_empty_tensor_value_info(name)])

    node = op("If", "flag", "z", then_branch=branch("yes", "Tanh"), else_branch=branch("no", "Sin"))
    weights = {"yes_k": np.float32(2), "no_k": np.float32(scale)}
    return model_of([node, op("Neg", "z", "y")], {"flag": np.array(True), **SAMPLES[0]}, weights)


def test_a_fault_in_a_branch_that_only_a_later_sample_takes(tmp_path):
    samples = [{"flag": np.array(flag), **feeds} for flag, feeds in zip((True, False, True), SAMPLES, strict=True)]
    assert gpuonnx.compare_models(branching(3), branching(3), samples).ok
    report = gpuonnx.compare_models(branching(3), branching(4), samples)
    assert blamed(report) == ["If_z/else_branch/Mul_no_m"] and report.culprits[0].impact > 0.1
    report.save(tmp_path / "saved.gpuonnx")
    gpuonnx.load(tmp_path / "saved.gpuonnx").to_html(tmp_path / "page.html")


def test_what_cannot_be_compared_is_not_a_pass():
    feeds = SAMPLES[0]
    both = model_of([op("Neg", "x", "y"), op("Abs", "x", "z")], feeds, outputs="y z")
    lost = gpuonnx.compare_models(both, model_of([op("Neg", "x", "y")], feeds), feeds)
    assert not lost.ok and "only the reference has the output 'z'" in repr(lost)
    random = model_of([op("RandomNormalLike", "x", "r"), op("Add", "x r", "y")], feeds)
    drawn = gpuonnx.compare_models(random, random, feeds)
    assert not drawn.ok and not drawn.culprits and "draws random numbers" in repr(drawn)
    reshaped = gpuonnx.compare_models(
        both, model_of([op("Flatten", "x", "y", axis=0), both.graph.node[1]], feeds, outputs="y z"), feeds
    )
    assert [(finding.node, finding.cause) for finding in reshaped.culprits] == [("Neg_y", "shape")]


def test_a_providers_fault_is_told_from_the_models():
    healthy = gpuonnx.compare_models(demo.MODEL, demo.MODEL, 2, "wgpu")
    assert healthy.ok and "on wgpu" in repr(healthy) and np.isfinite(healthy.layers.own_sqnr.min())
    (finding,) = gpuonnx.compare_models(demo.MODEL, demo.MODEL, 1, "wgpu", kernels=[demo.flawed_softmax]).culprits
    assert finding.op_type == "Softmax" and "computed wrongly by the provider" in finding.message


def test_samples_are_read_one_by_one_and_not_held():
    held = []

    def stream():
        for seed in range(5):
            gc.collect()
            assert sum(each() is not None for each in held) <= 2
            held.append(weakref.ref(x := rand(seed, 8, 32)))
            yield {"x": x}

    assert len(gpuonnx.compare_models(mlp(), mlp(), stream()).outputs) == 5


@pytest.mark.parametrize(
    ("samples", "names"),
    [
        (SAMPLES[0], [0]),
        (SAMPLES[0]["x"], [0]),
        ({"a": SAMPLES[0]}, ["a"]),
        (Reader(SAMPLES), [0, 1, 2]),
        (1, ["seed 0"]),
    ],
)
def test_the_forms_of_samples(samples, names):
    assert list(gpuonnx.compare_models(mlp(), mlp(), samples).outputs["sample"]) == names


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"samples": []}, "at least one sample"),
        ({"samples": None}, "samples is None"),
        ({"samples": [SAMPLES[0], {"z": 1}]}, "Sample 1: The model has no input 'z'"),
        ({"tolerance": float("nan")}, "tolerance is nan"),
        ({"impact_samples": 0}, "impact_samples is 0"),
        ({"candidate": model_of([op("Add", "a b", "y")], {"a": rand(0, 2), "b": rand(0, 2)})}, "takes the inputs 'a'"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(gpuonnx.InputError, match=message):
        gpuonnx.compare_models(**{"reference": mlp(), "candidate": mlp(), "samples": SAMPLES} | arguments)


def test_a_model_that_does_not_run_is_named():
    broken = model_of([op("MatMul", "x w", "y")], SAMPLES[0], {"w": rand(0, 5, 5)})
    with pytest.raises(gpuonnx.NodeError, match="The candidate does not run"):
        gpuonnx.compare_models(mlp(), broken, SAMPLES)


@pytest.mark.slow
def test_two_onnx_models_never_import_torch():
    code = "import sys, gpuonnx, gpuonnx.demo as d; assert gpuonnx.compare_models(d.MODEL, d.MODEL).ok"
    subprocess.run([sys.executable, "-c", f"{code} and 'torch' not in sys.modules"], check=True)


@pytest.mark.parametrize("x", [np.full((8, 32), np.nan, np.float32), np.zeros((0, 32), np.float32)])
def test_outputs_that_hold_no_value_are_not_a_pass(x, tmp_path):
    right, wrong = (model_of([op(kind, "x", "y")], {"x": x}, dims={"x": ["n", 32]}) for kind in ("Neg", "Abs"))
    report = gpuonnx.compare_models(right, wrong, [x])
    assert not report.ok and "'y' is NaN or empty in every sample" in repr(report)
    report.save(tmp_path / "saved.gpuonnx")
    assert not gpuonnx.load(tmp_path / "saved.gpuonnx").ok
    assert gpuonnx.compare_models(right, right, [x, SAMPLES[0]]).ok


def test_a_branch_that_no_sample_takes_is_named():
    yes, no = ({"flag": np.array(flag), **SAMPLES[0]} for flag in (True, False))
    assert "no sample ran it: the else_branch of 'If_z'" in repr(
        gpuonnx.compare_models(branching(3), branching(4), yes)
    )
    assert "no sample ran" not in repr(gpuonnx.compare_models(branching(3), branching(3), [yes, no]))
