import json
import mmap
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

import gpuonnx
from gpuonnx.diagnostics.application import inspect_application
from gpuonnx.diagnostics.shadowing import packaged_libraries, shadow_warnings
from gpuonnx.runtime.environment.binaries import is_older, library_version, read_image
from gpuonnx.runtime.environment.libraries import describe, loaded_libraries
from gpuonnx.runtime.environment.packages import onnxruntime_packages
from tests.support.pe_files import write_pe
from tests.support.wheels import install, install_build

NATIVE = "runtimes/win-x64/native"


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder of packages that takes the place of the real one."""
    folder = tmp_path / "site"
    folder.mkdir()
    monkeypatch.setattr(sys, "path", [str(folder), *(entry for entry in sys.path if "site-packages" not in entry)])
    return folder


def test_a_snapshot_is_plain_data_and_starts_neither_a_gpu_nor_onnxruntime():
    script = "from gpuonnx.runtime.environment.snapshot import snapshot; import json, sys\n"
    script += "print(json.dumps(snapshot())); assert 'onnxruntime' not in sys.modules"
    facts = json.loads(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout)
    assert facts["packages"] == {name: metadata.version(name) for name in ("gpuonnx", "onnx", "numpy", "wgpu")}
    assert [(build["version"], build["state"]) for build in facts["onnxruntime"]["builds"]] == [
        (pytest.importorskip("onnxruntime").__version__, "active")
    ]
    assert not {"wgpu", "onnxruntime"} & {library["kind"] for library in facts["libraries"]}


@pytest.mark.parametrize("platform", [sys.platform, "win32"])  # Windows' way, through psutil, works on Linux too
def test_the_libraries_of_another_process_are_its_own(tmp_path, monkeypatch, platform):
    dll = write_pe(tmp_path / "a folder" / "DirectML.dll", "1.8.0")
    script = "import mmap, sys; f = open(sys.argv[1]); m = mmap.mmap(f.fileno(), 0, access=1); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", script, dll], **pipes) as child, monkeypatch.context() as patched:
        child.stdout.readline()
        patched.setattr(sys, "platform", platform)
        assert loaded_libraries(child.pid) == [{"kind": "DirectML", "path": str(dll), "version": "1.8.0"}]
        assert str(dll) not in [library["path"] for library in loaded_libraries()]
        child.communicate(b"\n")
        assert loaded_libraries(child.pid) == []


@pytest.mark.parametrize(
    ("name", "kind", "version"),
    [
        ("libvulkan.so.1.3.239", "Vulkan loader", "1.3.239"),
        ("vulkan-1.dll", "Vulkan loader", None),
        ("libcuda.so.550.54.15", "driver", "550.54.15"),
        ("libgallium-25.0.7-2.so", "driver", None),
        ("libcublasLt.so.12", "CUDA", "12"),
        ("nvrtc64_120_0.dll", "CUDA", None),
        ("cudnn_ops64_9.dll", "cuDNN", None),
        ("libonnxruntime.1.22.0.dylib", "onnxruntime", "1.22.0"),
        ("Metal.framework/Versions/A/Metal", "Metal", None),
        ("libglib-2.0.so.0", None, None),
        ("onnxruntime.lib", None, None),
        ("cuda", None, None),
    ],
)
def test_libraries_are_known_by_name(tmp_path, name, kind, version):
    library = describe(tmp_path / name) or {}
    assert (library.get("kind"), library.get("version")) == (kind, version)


@pytest.mark.parametrize(
    ("text", "version"),
    [
        ("1.15.4+241025-1615.1.dml-1.15.fac7597", "1.15.4"),
        ("1.24.20260316.2.2d92497", "1.24.20260316.2"),
        ("6,14,11,12040", "6.14.11.12040"),
        (None, None),
    ],
)
@pytest.mark.parametrize("architecture", ["x86", "x64", "arm64"])
def test_a_dll_tells_its_version_and_architecture(tmp_path, text, version, architecture):
    image = read_image(write_pe(tmp_path / "a.dll", text, architecture, numbers=(6, 14, 11, 12040)))
    assert (image.version, image.architecture) == (version, architecture)


@pytest.mark.slow
def test_a_damaged_dll_has_no_version_and_raises_nothing(tmp_path):
    dll = write_pe(tmp_path / "a.dll", "1.2", numbers=(1, 2, 0, 0), delayed=["b.dll"])
    whole = dll.read_bytes()
    for length in range(0, len(whole), 29):
        dll.write_bytes(whole[:length])
        assert library_version(dll) in (None, "1.2", "1.2.0.0")
    assert library_version(tmp_path / "absent.dll") is None


def test_versions_compare_as_numbers_and_only_where_known():
    assert is_older("1.8.0", "1.15.4")
    assert is_older("1.0.2007.1310", "1.4.0")
    assert not any(is_older(*pair) for pair in [("1.15.4", "1.8.0"), ("9", "9.1.0"), (None, "1"), ("1", None)])


def states():
    return {build["name"]: build["state"] for build in onnxruntime_packages()["builds"]}


def test_builds_that_share_a_folder_conflict_and_the_last_one_wins(site, tmp_path):
    install_build(site, "onnxruntime-directml", "1.24.4")
    install(site, "onnxruntime-genai", "0.8", ["onnxruntime_genai/__init__.py"])
    install(site, "onnxruntime-ep-webgpu", "0.4.0", ["onnxruntime_ep_webgpu/__init__.py"])
    assert states() == {"onnxruntime-directml": "active"}
    assert onnxruntime_packages()["conflicts"] == []
    assert [plugin["module"] for plugin in onnxruntime_packages()["plugins"]] == ["onnxruntime_ep_webgpu"]

    install_build(site, "onnxruntime", "1.32.0")
    install_build(tmp_path / "later", "onnxruntime-gpu", "1.30.0")
    sys.path.append(str(tmp_path / "later"))
    assert states() == {"onnxruntime": "active", "onnxruntime-directml": "overwritten", "onnxruntime-gpu": "hidden"}
    assert onnxruntime_packages()["conflicts"] == [["onnxruntime", "onnxruntime-directml"]]


def test_only_the_active_build_supplies_libraries_and_their_versions(site, tmp_path):
    binding = "onnxruntime/capi/onnxruntime_pybind11_state.so"
    install(site, "onnxruntime", "1.30.0", ["onnxruntime/__init__.py", binding])
    install(site, "onnxruntime-gpu", "1.32.0", ["onnxruntime/__init__.py", binding])
    (site / "onnxruntime/capi/build_and_package_info.py").write_text("package_name = 'onnxruntime-gpu'")
    install_build(tmp_path / "later", "onnxruntime-directml", "1.24.4", directml="1.15.4")
    sys.path.append(str(tmp_path / "later"))
    own = [library for library in packaged_libraries() if str(tmp_path) in library["path"]]
    assert own == [{"kind": "onnxruntime", "path": str(site / binding), "version": "1.32.0"}]


def test_a_build_whose_files_went_with_another_is_missing(site):
    install_build(site, "onnxruntime-gpu", "1.30.0")
    (site / "onnxruntime" / "__init__.py").unlink()
    assert states() == {"onnxruntime-gpu": "missing"}


@pytest.mark.parametrize(("system", "warns"), [("1.8.0", True), ("1.15.4", False), ("1.15.5", False)])
def test_an_older_directml_that_is_really_loaded_shadows_the_packaged_one(site, tmp_path, system, warns):
    install_build(site, "onnxruntime-directml", "1.24.4", directml="1.15.4")
    dll = write_pe(tmp_path / "System32" / "directml.dll", system)
    with dll.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ):
        warnings = shadow_warnings(loaded_libraries(), packaged_libraries())
    packaged = site / "onnxruntime" / "capi" / "DirectML.dll"
    assert warnings == [f"{dll} (1.8.0) is loaded in place of the newer {packaged} (1.15.4)."] * warns


@pytest.mark.parametrize(
    ("loaded", "warns"),
    [
        (["libcudnn.so.9.1.0"], True),
        (["libcudnn.so.9.10.2"], False),
        (["libcudnn.so.8.9.7"], False),  # asked for by another name
        (["libcudnn.so.9.1.0", "site/nvidia/cudnn/lib/libcudnn.so.9"], False),
    ],
)
def test_a_wheel_lends_its_version_to_its_libraries(site, tmp_path, loaded, warns):
    install(site, "nvidia-cudnn-cu12", "9.10.2.21", ["nvidia/cudnn/lib/libcudnn.so.9"])
    assert bool(shadow_warnings([describe(tmp_path / name) for name in loaded], packaged_libraries())) == warns


@pytest.fixture
def pc(tmp_path, site, monkeypatch):
    """A Windows PC with stale system libraries, an application without any, and Python's onnxruntime-directml."""
    install_build(site, "onnxruntime-directml", "1.24.4", directml="1.15.4")
    write_pe(tmp_path / "Windows/System32/directml.dll", "1.8.0")
    write_pe(tmp_path / "Windows/SysWOW64/directml.dll", "1.8.0", "x86")
    write_pe(tmp_path / "app/App.exe")
    monkeypatch.setenv("SYSTEMROOT", str(tmp_path / "Windows"))
    monkeypatch.setenv("PATH", str(tmp_path / "tools"))
    return tmp_path


def ship(folder, onnxruntime="1.24.20260316.2", directml="1.15.4", architecture="x64"):
    if onnxruntime:
        write_pe(folder / "onnxruntime.dll", onnxruntime, architecture, delayed=["DirectML.dll"])
    if directml:
        write_pe(folder / "DirectML.dll", directml, architecture)


def inspected(pc, program="app/App.exe"):
    """The folders that onnxruntime.dll and DirectML.dll would come from, and the warnings."""
    found = inspect_application(pc / program, packaged_libraries())
    taken = [choice["taken"] for choice in found["libraries"]]
    return [copy and Path(copy["path"]).parent.relative_to(pc).as_posix() for copy in taken], found["warnings"]


@pytest.mark.slow
def test_an_application_with_pythons_libraries_beside_it_gets_no_warning(pc):
    ship(pc / "app")
    assert inspected(pc) == inspected(pc, "app") == (["app", "app"], [])


@pytest.mark.slow
def test_without_its_own_directml_it_takes_the_systems_even_if_path_has_a_newer(pc):
    ship(pc / "app", directml=None)
    ship(pc / "tools")
    folders, [warning] = inspected(pc)
    assert folders == ["app", "Windows/System32"]
    assert "(1.8.0), which is older than Python's (1.15.4)" in warning
    assert "The parameter is incorrect" in warning


@pytest.mark.slow
def test_the_systems_onnxruntime_comes_before_that_on_path(pc):
    ship(pc / "app", onnxruntime=None)
    assert inspected(pc)[0] == [None, "app"]
    assert "would find no onnxruntime.dll" in inspected(pc)[1][0]
    ship(pc / "tools", directml=None)
    assert inspected(pc)[0] == ["tools", "app"]
    ship(pc / "Windows/System32", "1.10.220126", None)
    folders, [foreign, older] = inspected(pc)
    assert folders == ["Windows/System32", "app"]
    assert "not its own" in foreign
    assert "is 1.10.220126 and Python's is 1.24.4" in older


@pytest.mark.parametrize(("release", "directml"), [("1.20.20241119", "Windows/System32"), ("1.21.0", f"app/{NATIVE}")])
@pytest.mark.slow
def test_dotnet_finds_onnxruntime_in_its_native_folder_but_only_a_new_one_finds_directml_there(pc, release, directml):
    ship(pc / "app" / NATIVE, release)
    assert inspected(pc)[0] == [None, "Windows/System32"]
    assets = {f"{NATIVE}/onnxruntime.dll": {"rid": "win-x64", "assetType": "native"}}
    (pc / "app/App.deps.json").write_text(json.dumps({"targets": {"net8.0": {"Ort": {"runtimeTargets": assets}}}}))
    folders, warnings = inspected(pc)
    assert folders == [f"app/{NATIVE}", directml]
    assert any("older than its own" in warning for warning in warnings) == (directml == "Windows/System32")


def test_under_dotnet_exe_the_applications_folder_is_not_searched_for_directml(pc):
    ship(pc / "app", "1.16.0")
    write_pe(pc / "app/App.dll", architecture="x86", dotnet_flags=0x1)
    (pc / "app/App.runtimeconfig.json").write_text("{}")
    folders, warnings = inspected(pc, "app/App.dll")
    assert folders == ["app", "Windows/System32"]
    assert "dotnet.exe" in warnings[-1]


@pytest.mark.parametrize(("flags", "is_32_bit"), [(None, True), (0x1, False), (0x3, True), (0x20003, True)])
def test_a_32_bit_program_cannot_load_64_bit_libraries_but_any_cpu_can(pc, flags, is_32_bit):
    write_pe(pc / "app/App.exe", architecture="x86", dotnet_flags=flags)
    ship(pc / "app")
    folders, warnings = inspected(pc)
    assert folders == ([None, "Windows/SysWOW64"] if is_32_bit else ["app", "app"])
    assert sum("is built for x64" in warning for warning in warnings) == 2 * is_32_bit


def test_its_own_older_directml_is_named(pc):
    ship(pc / "app", directml="1.9.0")
    folders, [warning] = inspected(pc)
    assert folders == ["app", "app"]
    assert "(1.9.0), which is older than Python's (1.15.4)" in warning


def test_a_build_without_directml_is_named_and_the_systems_copy_is_not_blamed(pc):
    write_pe(pc / "app/onnxruntime.dll", "1.24.1", delayed=["dxgi.dll"])
    [warning] = inspected(pc)[1]
    assert "is a build without DirectML" in warning


def test_away_from_windows_it_says_what_it_could_not_see(pc, monkeypatch):
    monkeypatch.delenv("SYSTEMROOT")
    ship(pc / "app", directml=None)
    folders, [missing, unseen] = inspected(pc)
    assert folders == ["app", None]
    assert "no DirectML.dll of its own" in missing
    assert "not Windows" in unseen


def test_for_another_systems_program_the_libraries_beside_it_are_only_listed(pc):
    (pc / "app/server").write_bytes(b"\x7fELF")
    (pc / "app/libonnxruntime.so.1.17.3").touch()
    found = inspect_application(pc / "app/server", [])
    onnxruntime = found["libraries"][0]
    assert (onnxruntime["taken"], onnxruntime["python"]) == (None, "1.24.4")
    assert [copy["version"] for copy in onnxruntime["others"]] == ["1.17.3"]
    assert "no Windows program" in found["warnings"][0]


@pytest.mark.parametrize(
    ("path", "cause"),
    [("absent.exe", "cannot be read"), ("app", "'App.exe', 'Other.exe'"), ("app/onnxruntime.dll", "is a library")],
)
def test_what_is_no_application_is_refused(pc, path, cause):
    ship(pc / "app")
    write_pe(pc / "app/Other.exe")
    with pytest.raises(gpuonnx.InputError, match=cause):
        gpuonnx.doctor(pc / path)
