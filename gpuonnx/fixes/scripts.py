"""Writes Python for the user to run, and runs it in a fresh process."""

import math
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

import jinja2
import msgspec
from onnx import numpy_helper

from gpuonnx.errors import Cause, Failure, InputError
from gpuonnx.fixes.settings import Settings
from gpuonnx.graph.values import Value, describe
from gpuonnx.providers.cpu.engines import ort_failure
from gpuonnx.providers.ort.process import crash
from gpuonnx.providers.wgpu.device.adapters import choose_adapter
from gpuonnx.runtime.provider.kernel import Kernel
from gpuonnx.text import printable

_START_SECONDS = 120
_TRACEBACK_FOLDER = re.compile(r'(?<=File ")[^"\n]*[/\\]')
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


def render(template: str, **values: Any) -> str:
    """Whatever comes from a model must pass through `literal` in a script, and `fenced` in Markdown."""
    return _templates().get_template(f"{template}.jinja").render(**values)


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"literal": ascii, "fenced": _fenced}
    return templates


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{printable(text.strip())}\n{fence}"


def kernel_imports(kernels: Sequence[Kernel]) -> list[tuple[str, str]] | None:
    """The module and the name of each kernel; None if one cannot be imported, as from a notebook's cell."""
    found = []
    for kernel in kernels:
        module = getattr(kernel.function, "__module__", "__main__")
        members = vars(sys.modules[module]) if module != "__main__" and module in sys.modules else {}
        name = next((name for name, member in members.items() if member is kernel), "")
        if not all(part.isidentifier() for part in [*module.split("."), name]):
            return None
        found.append((module, name))
    return found


def adapter_argument(settings: Settings) -> str:
    """An index means nothing on another machine, so the default adapter goes without one."""
    is_default = settings.adapter is None or settings.adapter == choose_adapter().index
    return "" if is_default else f", adapter={settings.adapter}"


def write_values(folder: Path, prefix: str, names: Sequence[str], values: Mapping[str, Value]) -> None:
    """As ONNX's test data: a file for each, numbered by its place among `names`."""
    for at, name in enumerate(names):
        if name not in values:
            continue
        value = values[name]
        if not isinstance(value, list) and not hasattr(value, "dtype"):
            raise InputError(f"{name!r} is {describe(value)}, and only tensors and sequences can be given to a script.")
        proto = numpy_helper.from_list(value, name) if isinstance(value, list) else numpy_helper.from_array(value, name)
        folder.mkdir(exist_ok=True)
        (folder / f"{prefix}_{at}.pb").write_bytes(proto.SerializeToString())


class ScriptStatus(msgspec.Struct):
    """What a script writes, as JSON, to the file that REPRO_STATUS_FILE names."""

    state: Literal["unavailable", "running", "right", "wrong", "fails"] = "unavailable"
    detail: str = ""
    verdict: str = ""  # from a script that runs a diff


@dataclass(frozen=True)
class ScriptResult:
    output: str
    status: ScriptStatus
    failure: Failure | None = None  # why the provider gave no result


def run_script(script: Path, settings: Settings, runs: int = 1) -> ScriptResult:
    """The script ends itself if the provider hangs; the limit here is for all else."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "PYTHONIOENCODING": "utf-8"}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path, start = Path(folder, "status.json"), time.monotonic()
        try:
            done = subprocess.run(
                [sys.executable, "-P", "-u", str(script)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=environment | {"REPRO_STATUS_FILE": str(path)},
                timeout=settings.timeout and min(_START_SECONDS + (runs + 1) * settings.timeout, 1e6),
            )
            output, code = done.stdout, done.returncode
        except subprocess.TimeoutExpired as expired:
            output, code = (expired.stdout or b"") + b"\nIt gave no answer, and was ended.", 1
        status = msgspec.json.decode(path.read_bytes(), type=ScriptStatus) if path.exists() else ScriptStatus()
    # faulthandler ends a script that hangs with the code 1.
    has_hung = code == 1 and time.monotonic() - start >= (settings.timeout or math.inf)
    text = _COLOUR.sub("", output.decode(errors="replace").replace("\0", "").replace("\r\n", "\n"))
    # Paths hold users' names, and this goes into a bug report.
    text = _TRACEBACK_FOLDER.sub("", text.replace(f"{script.parent}{os.sep}", "")).strip()
    status.detail = status.detail.replace(f"{script.parent}{os.sep}", "")
    return ScriptResult(text, status, _failure(status, code, has_hung))


def _failure(status: ScriptStatus, code: int, has_hung: bool) -> Failure | None:
    if status.state == "running":
        return Failure(Cause.HANG, "it hung") if has_hung else crash(code)
    return ort_failure(status.detail) if status.state == "fails" else None
