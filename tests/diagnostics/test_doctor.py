import json
import locale
import mmap
import sys
import time
from pathlib import Path

import psutil
import pytest
from IPython.core.formatters import DisplayFormatter

import gpuonnx
from gpuonnx import demo
from gpuonnx.cli import main
from gpuonnx.diagnostics import doctor, probes
from gpuonnx.diagnostics.run_probe import in_child
from gpuonnx.runtime.environment.packages import onnxruntime_packages
from tests.support.other_builds import python_with
from tests.support.pe_files import write_pe
from tests.support.wheels import install_build

pytestmark = pytest.mark.slow

on_mesa = pytest.mark.skipif(sys.platform != "linux", reason="hides drivers from Linux's loaders")


@pytest.fixture
def without_onnxruntime(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)


@pytest.fixture
def without_drivers(monkeypatch):
    for variable in ("VK_ICD_FILENAMES", "VK_DRIVER_FILES", "__EGL_VENDOR_LIBRARY_FILENAMES"):
        monkeypatch.setenv(variable, "absent.json")


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Of this machine, and of an application that lacks its DirectML.dll."""
    folder = tmp_path_factory.mktemp("pc")
    write_pe(folder / "app/onnxruntime.dll", "1.15.1")
    write_pe(folder / "Windows/System32/DirectML.dll", "1.8.0")
    with pytest.MonkeyPatch.context() as patched:
        if sys.platform != "win32":
            patched.setenv("SYSTEMROOT", str(folder / "Windows"))
        return gpuonnx.doctor(write_pe(folder / "app/App.exe"))


def test_the_report_has_each_adapter_with_its_driver_limits_and_libraries(report):
    facts, text = json.loads(json.dumps(report.to_dict())), repr(report)
    assert report.ok and facts["ok"]
    assert DisplayFormatter().format(report)[0] == {"text/plain": text}

    assert [adapter["name"] for adapter in facts["adapters"]] == [adapter.name for adapter in gpuonnx.adapters()]
    [default] = [adapter for adapter in facts["adapters"] if adapter["default"]]
    assert default["self_test"]["failure"] is None
    assert default["self_test"]["nodes"] > 20
    assert default["driver"] in text
    assert f"max-buffer-size={default['limits']['max-buffer-size']}" in text
    [wgpu] = [library for library in default["self_test"]["libraries"] if library["kind"] == "wgpu"]
    assert Path(wgpu["path"]).is_file() and wgpu["path"] in text and wgpu["version"]


def test_the_report_has_onnxruntime_and_its_providers(report):
    onnxruntime, facts = pytest.importorskip("onnxruntime"), report.to_dict()["onnxruntime"]
    assert facts["version"] == onnxruntime.__version__
    providers = {provider["name"]: provider for provider in facts["providers"]}
    assert set(providers) >= set(onnxruntime.get_available_providers())
    assert providers["CPUExecutionProvider"]["devices"][0]["type"] == "CPU"


def test_the_webgpu_plugin_is_run_and_its_libraries_are_listed(report):
    pytest.importorskip("onnxruntime_ep_webgpu")
    if all(adapter.backend == "OpenGL" or "Mesa 22" in adapter.driver for adapter in gpuonnx.adapters()):
        pytest.skip("the plugin takes neither OpenGL nor Mesa 22")
    providers = report.to_dict()["onnxruntime"]["providers"]
    [webgpu] = [provider for provider in providers if provider["plugin"] == "onnxruntime_ep_webgpu"]
    last_try = webgpu["with_help"] or webgpu["self_test"]
    assert last_try["failure"] is None, report
    assert "onnxruntime provider" in {library["kind"] for library in last_try["libraries"]}
    assert bool(webgpu["with_help"]) == any("works only with" in warning for warning in report.warnings)


def test_the_report_names_the_applications_stale_directml(report):
    taken = report.to_dict()["app"]["libraries"][1]["taken"]
    assert f"would load: {taken['path']} ({taken['version']}, x64, system)" in repr(report)
    assert "The parameter is incorrect" in report.warnings[-1]


@on_mesa
def test_with_no_driver_it_exits_1_and_says_what_to_install(without_drivers, without_onnxruntime, capsys):
    assert main(["doctor", "--json"]) == 1
    facts = json.loads(capsys.readouterr().out)
    assert (facts["ok"], facts["adapters"]) == (False, [])
    assert "mesa-vulkan-drivers" in facts["warnings"][0]


def test_adapters_that_crash_or_do_not_open_are_lines_in_the_report(tmp_path, monkeypatch, without_onnxruntime, capsys):
    """Every child sees three adapters, of which only the last is left as it is."""
    (tmp_path / "sitecustomize.py").write_text(f"""
import ctypes, sys, types, wgpu

def refuse(**options):
    raise RuntimeError("no compute shaders")

def crash(**options):
    print("the driver's last words", file=sys.stderr)
    ctypes.CFUNCTYPE(None)(1)()

def broken(real, name, request):
    info = dict(real.info, device=name, adapter_type="DiscreteGPU")
    return types.SimpleNamespace(info=info, features=real.features, limits=real.limits, request_device_sync=request)

real = next(a for a in wgpu.gpu.enumerate_adapters_sync() if a.info["device"] == {gpuonnx.adapters()[0].name!r})
wgpu.gpu.enumerate_adapters_sync = lambda: [broken(real, "Crasher", crash), broken(real, "Refuser", refuse), real]
""")
    monkeypatch.syspath_prepend(tmp_path)  # ahead of the sitecustomize that Debian's Python has
    monkeypatch.delenv("GPUONNX_ADAPTER", raising=False)
    assert main(["doctor"]) == 0
    text = capsys.readouterr().out
    assert "FAILED: crashed (" in text
    assert "| the driver's last words" in text
    assert "cannot be opened: no compute shaders" in text
    assert "The default adapter fails its self-test. Pass adapter=2" in text
    assert "1 of 3 adapters passed" in text


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"kernels": [demo.flawed_softmax]}, "mismatch: Softmax"), ({"on_cpu": ["Softmax"]}, "Softmax was not checked")],
)
def test_a_wrong_or_unchecked_node_fails_the_self_test(monkeypatch, without_onnxruntime, changes, cause):
    monkeypatch.setattr(probes, "Session", lambda *model, **options: gpuonnx.Session(*model, **options, **changes))
    with pytest.raises(gpuonnx.AdapterError, match=cause):
        list(probes.try_adapter(0))


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_provider_that_does_not_start_never_passes_on_the_cpu():
    if "DmlExecutionProvider" in pytest.importorskip("onnxruntime").get_available_providers():
        pytest.skip("needs a build without DirectML")
    with pytest.raises(gpuonnx.Error, match="did not start"):
        list(probes.try_provider("DmlExecutionProvider", None, False))


@on_mesa
def test_builds_that_overwrite_each_other_abort_on_import_and_are_shadowed(tmp_path, monkeypatch, without_drivers):
    install_build(tmp_path, "onnxruntime-directml", "1.24.4")
    install_build(tmp_path, "onnxruntime-gpu", "1.30.0", directml="1.15.4")
    (tmp_path / "onnxruntime/__init__.py").write_text("import os; os.write(2, b'\\x1b[2Jbad library'); os.abort()")
    monkeypatch.syspath_prepend(tmp_path)
    stale = write_pe(tmp_path / "System32/DirectML.dll", "1.8.0")
    with stale.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ):
        text = repr(gpuonnx.doctor())
    assert f"{stale} (1.8.0) is loaded in place of the newer" in text
    assert f"onnxruntime-directml 1.24.4 in {tmp_path / 'onnxruntime'} [overwritten]" in text
    assert "pip uninstall onnxruntime-directml onnxruntime-gpu" in text
    assert "onnxruntime cannot be imported: crashed (SIGABRT, aborted)" in text
    assert "\\x1b[2Jbad library" in text


@on_mesa
def test_an_opengl_context_without_compute_shaders_is_not_offered(monkeypatch):
    mesa = [each for each in gpuonnx.adapters() if each.backend == "OpenGL" and "Mesa" in each.driver]
    if not mesa:
        pytest.skip("needs Mesa's OpenGL")
    monkeypatch.setenv("MESA_GL_VERSION_OVERRIDE", "3.3")
    monkeypatch.setenv("MESA_EXTENSION_OVERRIDE", "-GL_ARB_compute_shader")
    failure = in_child(probes.try_adapter, mesa[-1].index, timeout=120)["failure"]
    assert failure.startswith(("No adapter matches", "No GPU adapter was found"))
    assert str(mesa[-1]) not in failure


def test_the_default_is_the_first_adapter_that_opens(monkeypatch):
    tests = iter([{"failure": "cannot be opened", "refused": True}, {"failure": None}])
    monkeypatch.setattr(doctor, "in_child", lambda *call, timeout: next(tests))
    adapters = [{"index": index, "type": "discrete"} for index in range(2)]
    warnings = doctor._test_adapters({"adapters": adapters, "candidates": [0, 1], "failure": None}, 1)
    assert [adapter["default"] for adapter in adapters] == [False, True]
    assert warnings == ["Adapter 0 cannot be opened, so the default is adapter 1."]


def test_the_qnn_plugin_is_found_and_run(tmp_path, monkeypatch):
    for folder in Path(python_with("qnn")).parents[1].glob("lib/*/site-packages/onnxruntime_qnn*"):
        (tmp_path / folder.name).symlink_to(folder)
    monkeypatch.syspath_prepend(tmp_path)
    facts = onnxruntime_packages()
    facts["plugins"] = [plugin for plugin in facts["plugins"] if plugin["name"] == "onnxruntime-qnn"]
    [warning] = doctor._examine_onnxruntime(facts, 120)
    assert warning.startswith("QNNExecutionProvider works only with the option backend_type=htp")


@pytest.mark.parametrize("step", ["__init__", "run"])
def test_an_error_in_windows_code_page_keeps_its_text(monkeypatch, step):
    def fail(*arguments, **options):
        "80070057 Paramètre incorrect.".encode("cp1252").decode()

    class Started:
        def __init__(self, *arguments, **options):
            self.get_providers = lambda: ["DmlExecutionProvider"]

    monkeypatch.setattr(pytest.importorskip("onnxruntime"), "InferenceSession", type("", (Started,), {step: fail}))
    monkeypatch.setattr(locale, "getencoding", lambda: "cp1252")
    with pytest.raises(gpuonnx.Error, match="80070057 Paramètre incorrect"):
        list(probes.try_provider("DmlExecutionProvider", None, False))


def test_a_tensorrt_that_fails_is_told_where_its_libraries_belong():
    provider = {"name": "TensorrtExecutionProvider", "plugin": None}
    if provider["name"] in pytest.importorskip("onnxruntime").get_available_providers():
        pytest.skip("needs a build without TensorRT")
    [warning] = doctor._test_provider(provider, 120)
    assert "fails its self-test" in warning and "LD_LIBRARY_PATH" in warning


def hanging():
    yield {}
    time.sleep(3600)


def test_a_probe_that_hangs_is_killed():
    before = set(psutil.Process().children())
    assert in_child(hanging, timeout=0.5)["failure"] == "gave no answer in 0.5 s"
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize("arguments", [["--app", "absent.exe"], ["--timeout", "0"], ["--timeout", "nan"]])
def test_bad_arguments_are_named(arguments, capsys):
    assert main(["doctor", *arguments]) == 2
    assert arguments[1] in capsys.readouterr().err
