import json
import pickle
import re

import numpy as np
import onnx
import pytest

import gpuonnx
from gpuonnx import cli, demo
from gpuonnx.providers.ort.scripts import OrtScripts
from tests.fixes.running import everything_in, run_alone, stored
from tests.providers.ort.test_live_failures import FAILURES
from tests.support.cases import CASES, build
from tests.support.graphs import model_of, op, rand

pytestmark = pytest.mark.slow

SHOWN = {
    "softmax_opset11_flattens_trailing_axes": "REPRODUCED: it fails: .*Cannot reduce shape",
    "pow_negative_base_whole_exponent": "REPRODUCED: it fails: .*hash_map",
    "resize_cubic_antialias_downscale": "REPRODUCED: it fails: .*NOT implemented",
    "matmul_empty_inner_dimension": "Segmentation fault|access violation",
    "softmax_fp16_long_flat_row": "REPRODUCED: 180,002 of 180,002 elements .* it gives 0,",
    "layernorm_decomposed_fp16_outlier": "REPRODUCED: 2 of 576 elements .* it gives inf, not 479556",
    # Where a float16 sum stalls depends on how the adapter shares it among threads.
    "matmul_fp16_long_inner_dimension": "REPRODUCED: .* it gives {trace[y][0][0]:g}, not 4096",
    "layernorm_decomposed_large_mean": "REPRODUCED: .* of 3,072 elements of 'y' are wrong",
}


@pytest.mark.parametrize("name", FAILURES)
def test_each_live_failure_shows_in_a_process_without_gpuonnx(live, tmp_path, name):
    (finding,) = live(name).culprits
    written = finding.repro(tmp_path / "a folder")
    assert written.reproduced, written
    model = onnx.load(written.folder / "model.onnx")
    onnx.checker.check_model(model)
    assert [node.name for node in model.graph.node] == finding.nodes
    for tensor, value in stored(written.folder, "input").items():
        np.testing.assert_array_equal(value, live(name).trace[tensor])

    shown = SHOWN[name].format(trace=live(name).trace)
    code, output = run_alone(written.script, tmp_path)
    assert code not in (0, 2)
    assert re.search(shown, output), output
    # The CPU passes the same check, unless the fault is the model's.
    assert ("on the CPU: right" in output) == (finding.verdict != "overflow")
    report = written.report.read_text(encoding="utf-8")
    assert re.search(shown, report)
    assert "onnxruntime-ep-webgpu==" in report
    assert "site-packages" not in report


def test_a_script_passes_once_the_fault_is_gone_and_says_when_it_cannot_run(live, tmp_path):
    script = live("layernorm_decomposed_large_mean").culprits[0].repro(tmp_path).script
    text = script.read_text(encoding="utf-8")
    script.write_text(text.replace("ORT_ENABLE_ALL", "ORT_ENABLE_BASIC"), encoding="utf-8")
    code, output = run_alone(script, tmp_path)
    assert (code, "NOT REPRODUCED" in output) == (0, True), output
    script.write_text(text.replace("onnxruntime_ep_webgpu", "onnxruntime_ep_absent"), encoding="utf-8")
    code, output = run_alone(script, tmp_path)
    assert (code, "CANNOT RUN" in output) == (2, True), output


def test_a_group_is_shrunk_and_loses_its_names_and_values(live, tmp_path):
    diff = live("layernorm_decomposed_large_mean")
    written = diff.culprits[0].repro(tmp_path, shrink=True, anonymize=True)
    assert written.reproduced and written.anonymous, written
    (x,) = stored(tmp_path, "input").values()
    assert x.size <= 16
    assert not np.isin(x, diff.trace["x"]).all()
    assert not re.search(rb"centered|variance|ReduceMean_mean", everything_in(tmp_path))


def test_a_fault_that_was_patched_in_is_not_claimed(webgpu, tmp_path):
    model, feeds = build([op("Neg", "x", "y")], {"x": rand(0, 9)})
    written = webgpu(model).diff(feeds, patch={"y": lambda y: y * 1.01}).culprits[0].repro(tmp_path)
    assert not written.reproduced
    assert "`patch=` changed 'y'" in repr(written)
    assert written.report.read_text(encoding="utf-8").startswith(
        "# The result of Neg was changed by a patch\n\nNot repr"
    )


def test_names_stay_text(webgpu, tmp_path):
    hostile = '../../x"""\n```\n# <b>é</b> {{7*7}}\');open("escaped","w")#'
    model, feeds = CASES["matmul_fp16_long_inner_dimension"]()
    node = model.graph.node[0]
    node.name, node.input[0], node.output[0] = hostile, f"{hostile}a", f"{hostile}y"
    model.graph.input[0].name, model.graph.output[0].name = node.input[0], node.output[0]
    diff = webgpu(model).diff({node.input[0]: feeds["a"], "b": feeds["b"]})
    written = diff.culprits[0].repro(tmp_path / "deep" / "down")
    assert written.reproduced, written
    assert "escaped" not in written.script.read_text(encoding="utf-8")
    assert "escaped" not in re.sub(r"(?ms)^(`{3,})\n.*?^\1$", "", written.report.read_text(encoding="utf-8"))
    files = {path.relative_to(written.folder).as_posix() for path in tmp_path.rglob("*") if path.is_file()}
    data = {f"test_data_set_0/{name}.pb" for name in ("input_0", "input_1", "output_0")}
    assert files == {"model.onnx", "repro.py", "report.md", "checksums.json", "bounds/bound_0.pb", *data}


@pytest.mark.parametrize("provider", ["DmlExecutionProvider", "CUDAExecutionProvider"])
def test_the_script_for_a_provider_that_is_not_here_says_so(tmp_path, provider):
    settings = {"providers": [[provider, {"device_id": "1"}]], "timeout": 5}
    script = tmp_path / "repro.py"
    case = {"optimization": "all", "is_whole": False, "is_overflow": False, "sequences": []}
    script.write_text(OrtScripts.reproducer_script(settings, **case))
    if provider in pytest.importorskip("onnxruntime").get_available_providers():
        pytest.skip("this build has it")
    code, output = run_alone(script, tmp_path)
    assert (code, f"CANNOT RUN {provider}" in output) == (2, True), output


def wrong_above_a_hundred(exactly=None):
    """A Relu that a notebook might define, which no script can import."""
    condition = "x > 100.0" if exactly is None else f"x == {exactly}"
    return gpuonnx.elementwise_kernel("", "Relu", f"select(max(x, 0.0), 0.0, {condition})", since=1)


def relu_finding(kernel):
    x = rand(0, 6, 50)
    x[4, 37] = 123.5
    model = model_of([op("Neg", "private", "a"), op("Relu", "a", "y")], {"private": x})
    return gpuonnx.Session(model, kernels=[kernel]).diff(-x).culprits[0]


def test_shrinking_keeps_the_element_that_fails(tmp_path):
    written = relu_finding(wrong_above_a_hundred()).repro(tmp_path, shrink=True)
    assert written.reproduced
    assert "with your kernel" in written.message
    assert stored(tmp_path, "input")["a"].tolist() == stored(tmp_path, "output")["y"].tolist() == [[123.5]]


def test_values_that_the_fault_needs_stay_and_are_named(tmp_path):
    written = relu_finding(wrong_above_a_hundred(exactly=123.5)).repro(tmp_path, anonymize=True)
    assert (written.reproduced, written.anonymous) == (True, False)
    for text in (repr(written), written.report.read_text(encoding="utf-8")):
        assert "NOT ANONYMOUS" in text
        assert "'x0'" in text


def test_only_an_unedited_reproducer_is_replaced(tmp_path):
    finding = relu_finding(wrong_above_a_hundred())
    (tmp_path / "notes.txt").write_text("mine")
    finding.repro(tmp_path)
    written = finding.repro(tmp_path, shrink=True)
    written.report.write_text("my edits")
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "model.onnx").write_text("my model")
    before = everything_in(tmp_path)
    for folder, cause in [(".", "report.md"), ("own", "model.onnx"), ("notes.txt/under", "is a file")]:
        with pytest.raises(gpuonnx.FileError, match=cause):
            finding.repro(tmp_path / folder)
    with pytest.raises(gpuonnx.FileError, match="named by a path"):
        finding.repro(None)
    assert everything_in(tmp_path) == before


def test_a_pickled_finding_leaves_its_run_behind(tmp_path):
    finding = relu_finding(wrong_above_a_hundred())
    copy = pickle.loads(pickle.dumps(finding))
    assert copy == finding
    with pytest.raises(gpuonnx.InputError, match="copy"):
        copy.repro(tmp_path)


def test_a_kernel_from_a_module_is_imported_by_the_script(tmp_path):
    written = gpuonnx.Session(demo.MODEL, kernels=[demo.flawed_softmax]).diff().culprits[0].repro(tmp_path)
    assert written.reproduced
    assert "in a fresh process" in written.message
    assert "REPRODUCED: mismatch: Softmax node '/attention/Softmax'" in written.output


def test_the_command_line_writes_a_folder_for_each_culprit(tmp_path, capsys):
    model, feeds = CASES["layernorm_decomposed_fp16_outlier"]()
    onnx.save(model, tmp_path / "model.onnx")
    np.savez(tmp_path / "inputs.npz", **feeds)
    arguments = ["diff", str(tmp_path / "model.onnx"), "--inputs", str(tmp_path / "inputs.npz"), "--shrink"]
    assert cli.main(arguments) == 2
    assert "--repro" in capsys.readouterr().err
    assert cli.main([*arguments, "--json", "--repro", str(tmp_path / "bugs")]) == 1
    printed = capsys.readouterr()
    assert json.loads(printed.out)["culprits"][0]["verdict"] == "overflow"
    assert "Reproduced with 1 node" in printed.err
    (square,) = stored(tmp_path / "bugs" / "culprit-1", "output").values()
    assert square.size == 1
    assert 65504 < square.item() < np.inf
