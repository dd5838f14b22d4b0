"""Renders the scripts that users are given, and runs them in a fresh process."""

import math
import os
import re
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec
from onnx import numpy_helper

from gpuonnx.errors import Cause, Failure, InputError
from gpuonnx.fixes.rerun import Rerunner
from gpuonnx.graph.values import Value, describe
from gpuonnx.runtime.child_process import describe_exit, run_python
from gpuonnx.runtime.provider import templating
from gpuonnx.runtime.provider.kernel import Kernel

_START_SECONDS = 120
_TRACEBACK_FOLDER = re.compile(r'(?<=File ")[^"\n]*[/\\]')


def render(template: str, **values: Any) -> str:
    return templating.render(__file__, template, **values)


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


def write_values(folder: Path, prefix: str, names: Sequence[str], values: Mapping[str, Value]) -> None:
    """Write ONNX test data: a file for each value, numbered by its position in `names`."""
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


def run_script(script: Path, rerunner: Rerunner, runs: int = 1) -> ScriptResult:
    """The script ends itself if the provider hangs for `timeout` seconds; the limit here covers any other hang."""
    timeout, python = rerunner.settings.timeout, rerunner.session_arguments.get("python")
    limit = timeout and min(_START_SECONDS + (runs + 1) * timeout, 1e6)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path, start = Path(folder, "status.json"), time.monotonic()
        code, text = run_python(str(script), timeout=limit, variables={"REPRO_STATUS_FILE": str(path)}, python=python)
        status = msgspec.json.decode(path.read_bytes(), type=ScriptStatus) if path.exists() else ScriptStatus()
    text += "\nIt gave no answer, and was ended." if code is None else ""
    # Paths hold users' names, and this goes into a bug report.
    text = _TRACEBACK_FOLDER.sub("", text.replace(f"{script.parent}{os.sep}", "")).strip()
    status.detail = status.detail.replace(f"{script.parent}{os.sep}", "")
    failure = None
    if status.state == "fails" and rerunner.scripts:
        failure = rerunner.scripts.script_failure(status.detail)
    elif status.state == "running":  # faulthandler ends a script that hangs with the code 1
        has_hung = code is None or (code == 1 and time.monotonic() - start >= (timeout or math.inf))
        crash = Failure(Cause.CRASH, f"the provider's process crashed ({describe_exit(code or 0)})")
        failure = Failure(Cause.HANG, "it hung") if has_hung else crash
    return ScriptResult(text, status, failure)
