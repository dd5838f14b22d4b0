"""Runs a command, and measures it together with every process that it starts."""

import os
import re
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class Usage:
    seconds: float  # until it prints "verdict at" and the time, or else until it ends
    cpu_seconds: float  # 0 on Windows, which does not add up children
    peak_bytes: int  # of the resident memory of all the processes at once, sampled over those seconds
    code: int | None  # None if it was stopped at the limit
    output: str


def measure(command: list, limit: float, folder: os.PathLike | None = None) -> Usage:
    # Without bytecode on disk, every start would compile its imports, as no installed package does.
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
    with tempfile.TemporaryFile() as log:
        cpu, start, sizes, code = _cpu_of_children(), time.time(), {0.0: 0}, None
        child = psutil.Popen(list(map(str, command)), stdout=log, stderr=subprocess.STDOUT, env=environment, cwd=folder)
        family, polls = [child], 0
        while (code := child.poll()) is None and time.time() - start < limit:
            with suppress(psutil.Error):
                if (polls := polls + 1) % 10 == 0:  # finding children is slow
                    family = [child, *child.children(recursive=True)]
                sizes[time.time() - start] = sum(each.memory_info().rss for each in family if each.is_running())
            time.sleep(0.02)
        seconds = time.time() - start
        if code is None:
            for process in family:
                with suppress(psutil.Error):
                    process.kill()
            child.wait()
        log.seek(0)
        output = log.read().decode(errors="replace")
    if stamp := re.search(r"^verdict at ([\d.]+)", output, re.MULTILINE):
        seconds = float(stamp[1]) - start
    peak = max(size for at, size in sizes.items() if at <= seconds)
    return Usage(seconds, _cpu_of_children() - cpu, peak, code, output)


def _cpu_of_children() -> float:
    times = os.times()
    return times.children_user + times.children_system
