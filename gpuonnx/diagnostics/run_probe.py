"""Run a probe in a process of its own, since a driver may crash or hang whatever touches it."""

import ctypes
import importlib
import json
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from gpuonnx.runtime.environment.libraries import loaded_libraries

Facts = dict[str, Any]
# Not multiprocessing, whose spawn runs the caller's script again.
_START = f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); import {__name__} as c; c.serve(*sys.argv[2:])"
# Colours, and the time and place that start a line of onnxruntime's log.
_LOG_NOISE = re.compile(r"\x1b\[[\d;]*m|[\d-]{10} [\d:.]+ \[\w:onnxruntime[^]]*\]")


def in_child(probe: Callable[..., Iterator[Facts]], *arguments: object, timeout: float) -> Facts:
    """All that the probe yielded before it ended, with its "libraries" and its "failure", which is None for none."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        # Facts go to a file, because drivers print what they like.
        answers, log = Path(folder, "facts"), Path(folder, "log")
        answers.touch()
        call = [json.dumps([str(entry) for entry in sys.path]), probe.__module__, probe.__name__, json.dumps(arguments)]
        try:
            with log.open("wb") as output:
                command = [sys.executable, "-P", "-c", _START, *call, str(answers)]
                done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, timeout=timeout)
            failure = _exit_text(done.returncode) if done.returncode else None
        except subprocess.TimeoutExpired:
            failure = f"gave no answer in {timeout:g} s"
        except OSError as error:
            failure = f"Python could not be started: {error}"
        facts: Facts = {"libraries": []}
        for line in answers.read_text(encoding="utf-8").split("\n")[:-1]:
            facts |= json.loads(line)
        printed = _log_lines(log.read_bytes())
    facts["failure"] = facts.get("failure") or failure or (None if "failure" in facts else "ended early")
    facts["output"] = printed[-5:] if facts["failure"] else []
    return facts


def serve(module: str, name: str, arguments: str, answers: str) -> None:
    if sys.platform == "win32":  # or a crash waits for a click in a dialog
        ctypes.windll.kernel32.SetErrorMode(0x8003)

    def tell(facts: Facts) -> None:
        with Path(answers).open("a", encoding="utf-8") as file:
            print(json.dumps({**facts, "libraries": loaded_libraries()}), file=file)

    try:
        for facts in getattr(importlib.import_module(module), name)(*json.loads(arguments)):
            tell(facts)
    except Exception as error:
        tell({"failure": str(error).strip() or type(error).__name__})
    else:
        tell({"failure": None})


def _log_lines(log: bytes) -> list[str]:
    text = _LOG_NOISE.sub("", log.replace(b"\0", b"").decode(errors="replace"))  # on Windows, onnxruntime writes UTF-16
    return [line.strip() for line in text.splitlines() if line.strip()]


def _exit_text(code: int) -> str:
    if code < 0:
        return f"crashed ({signal.strsignal(-code) or f'signal {-code}'})"
    return f"crashed (status {code:#x})" if code > 255 else f"exited with code {code}"
