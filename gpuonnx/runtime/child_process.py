"""Starts Python in a child process, for code that a driver may crash or hang."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpuonnx.errors import InputError

_WINDOWS_CRASHES = {0xC0000005: "an access violation", 0xC0000409: "an abort", 0xC00000FD: "a stack overflow"}
# Colours, and the time and place that start a line of onnxruntime's log.
_LOG_NOISE = re.compile(r"\x1b\[[\d;]*m|\d{4}-\d\d-\d\d [\d:.]+ \[[A-Z]:[^\]]*\] *")


def find_interpreter(python: object) -> str:
    """The absolute path. Links are not resolved, since a virtual environment's interpreter is one."""
    found = isinstance(python, str | os.PathLike) and shutil.which(os.path.expanduser(python))  # noqa: PTH111
    if not found:
        example = r"venv\Scripts\python.exe" if sys.platform == "win32" else "venv/bin/python"
        raise InputError(f"python is {str(python)!r}, which is not a program. Give an interpreter, such as {example}.")
    return str(Path(found).absolute())


def python_command(*arguments: str, python: str | None = None) -> list[str]:
    """The child's command line. multiprocessing is avoided because its spawn runs the user's script again."""
    return [python or sys.executable, "-u", *arguments]


def child_environment(python: str | None = None) -> dict[str, str]:
    """The child imports from the same places as this process. Another interpreter imports only its own packages."""
    environment = {**os.environ, "PYTHONSAFEPATH": "1", "PYTHONIOENCODING": "utf-8"}
    if python:
        return {key: value for key, value in environment.items() if key not in ("PYTHONPATH", "PYTHONHOME")}
    paths = os.pathsep.join(str(entry) for entry in (*sys.path, os.environ.get("PYTHONPATH")) if entry)
    return environment | {"PYTHONPATH": paths}


def run_python(
    *arguments: str, timeout: float | None, variables: Mapping[str, str] = {}, python: str | None = None
) -> tuple[int | None, str]:
    """Return the exit code, or None after the timeout, and all that was printed."""
    code, environment = None, child_environment(python) | dict(variables)
    command = python_command(*arguments, python=python)
    with tempfile.TemporaryFile() as log:  # a driver's own child could hold a pipe open
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        with suppress(subprocess.TimeoutExpired):
            code = subprocess.run(command, env=environment, timeout=timeout, **streams).returncode
        log.seek(0)
        return code, clean_log(log.read())


def enlarge_pipes(process: subprocess.Popen[bytes]) -> None:
    """Tensors cross several times as fast through a larger pipe. Popen's `pipesize` would raise where it is refused."""
    if sys.platform == "linux":
        import fcntl

        for pipe in filter(None, (process.stdin, process.stdout)):
            with suppress(OSError):
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 1 << 20)


def clean_log(log: bytes) -> str:
    text = log.replace(b"\0", b"").decode(errors="replace")  # on Windows, onnxruntime writes UTF-16
    return _LOG_NOISE.sub("", text).replace("\r\n", "\n")


def log_lines(text: str) -> list[str]:
    return [line.strip() for line in text.splitlines() if line.strip()]


def describe_exit(code: int) -> str:
    if code < 0:
        return f"{signal.Signals(-code).name}, {(signal.strsignal(-code) or '').lower()}"
    return _WINDOWS_CRASHES.get(code, f"status {code:#x}" if code > 255 else f"exit code {code}")
