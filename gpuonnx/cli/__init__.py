"""The command line."""

import errno
import io
import os
import sys
import traceback
import warnings
from collections.abc import Sequence

from gpuonnx.cli.arguments import build_parser
from gpuonnx.cli.commands import CANNOT_JUDGE
from gpuonnx.errors import Error, SpillError
from gpuonnx.text import printable


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a Windows code page cannot spell every node name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *where: _report(f"note: {message}")
            return int(options.command(options))
    except Error as error:
        _report(f"error: {error}")
        for result in (*error.samples.values(), error.partial) if isinstance(error, SpillError) else ():
            for finding in getattr(result, "culprits", ()):
                _report(f"found before that: {finding}")
    except KeyboardInterrupt:
        _report("interrupted")
    except Exception as error:  # Python's own exit code, 1, would claim that culprits were found
        if _is_closed_pipe(error):  # as under `head`; Python would complain again when it flushes at exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        else:
            traceback.print_exc()
    return CANNOT_JUDGE


def _is_closed_pipe(error: Exception) -> bool:
    """Windows calls writing to one an invalid argument."""
    is_invalid = isinstance(error, OSError) and (error.errno, error.filename) == (errno.EINVAL, None)
    return isinstance(error, BrokenPipeError) or (is_invalid and sys.platform == "win32")


def _report(message: str) -> None:
    print(printable(f"gpuonnx: {message}"), file=sys.stderr)
