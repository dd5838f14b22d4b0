"""Run a probe in a process of its own, since a driver may crash or hang whatever touches it."""

import ctypes
import importlib
import json
import locale
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from gpuonnx.runtime.child_process import describe_exit, log_lines, run_python
from gpuonnx.runtime.environment.libraries import loaded_libraries

Facts = dict[str, Any]
# With exactly this sys.path, since the doctor reports which onnxruntime it leads to.
_START = f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); import {__name__} as c; c.serve(*sys.argv[2:])"


def in_child(probe: Callable[..., Iterator[Facts]], *arguments: object, timeout: float) -> Facts:
    """The merged facts that the probe yielded, with its "libraries" and its "failure", which is None on success."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        # Facts go to a file, because drivers write to stdout too.
        answers = Path(folder, "facts")
        answers.touch()
        paths = json.dumps([str(entry) for entry in sys.path])
        call = paths, probe.__module__, probe.__name__, json.dumps(arguments), str(answers)
        try:
            code, printed = run_python("-c", _START, *call, timeout=timeout)
            failure = (
                f"gave no answer in {timeout:g} s" if code is None else code and f"crashed ({describe_exit(code)})"
            )
        except OSError as error:
            failure, printed = f"Python could not be started: {error}", ""
        facts: Facts = {"libraries": []}
        for line in answers.read_text(encoding="utf-8").split("\n")[:-1]:
            facts |= json.loads(line)
    facts["failure"] = facts.get("failure") or failure or (None if "failure" in facts else "ended early")
    facts["output"] = log_lines(printed)[-5:] if facts["failure"] else []
    return facts


def error_text(error: Exception) -> str:
    """Windows words its part of an error in the user's code page, which onnxruntime then fails to read as UTF-8."""
    if isinstance(error, UnicodeDecodeError):
        return error.object.decode(locale.getencoding(), errors="replace").strip()
    return str(error).strip() or type(error).__name__


def serve(module: str, name: str, arguments: str, answers: str) -> None:
    if sys.platform == "win32":  # or a crash waits for a click in a dialog
        ctypes.windll.kernel32.SetErrorMode(0x8003)

    def report(facts: Facts) -> None:
        with Path(answers).open("a", encoding="utf-8") as file:
            print(json.dumps({**facts, "libraries": loaded_libraries()}), file=file)

    try:
        for facts in getattr(importlib.import_module(module), name)(*json.loads(arguments)):
            report(facts)
    except Exception as error:
        report({"failure": error_text(error)})
    else:
        report({"failure": None})
