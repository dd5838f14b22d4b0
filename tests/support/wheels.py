"""Packages laid out as pip installs them."""

from tests.support.pe_files import write_pe


def install(site, name, version, files):
    info = site / f"{name.replace('-', '_')}-{version}.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (info / "RECORD").write_text("".join(f"{file},,\n" for file in files))
    for file in files:
        (site / file).parent.mkdir(parents=True, exist_ok=True)
        (site / file).touch()


def install_build(site, name, version, directml=None):
    about, dll = "onnxruntime/capi/build_and_package_info.py", "onnxruntime/capi/DirectML.dll"
    install(site, name, version, ["onnxruntime/__init__.py", about, *([dll] if directml else [])])
    (site / about).write_text(f"package_name = '{name}'\n__version__ = '{version}'\n")
    if directml:
        write_pe(site / dll, directml)
