"""Formatting helpers for messages."""

import decimal
import difflib
from collections.abc import Iterable, Sequence


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def shape_text(shape: Iterable[object]) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


def listing(names: Sequence[object], most: int = 8) -> str:
    shown = ", ".join(map(repr, names[:most])) or "none"
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def suggestion(name: object, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, with a leading space; empty if none is near."""
    near = difflib.get_close_matches(str(name), list(known), n=1)
    return f" Did you mean {near[0]!r}?" if near else ""


def printable(text: str) -> str:
    """Escape control characters, so that a name from a model cannot inject terminal escape sequences."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def size_text(nbytes: float) -> str:
    power = min(max(int(nbytes).bit_length() - 1, 0) // 10, 4)
    return f"{_rounded(nbytes / 1024**power, 4)} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def time_text(ms: float) -> str:
    return f"{_rounded(ms, 3)} ms"


def _rounded(number: float, digits: int) -> str:
    """Ties round up, as they do in the widgets' JavaScript."""
    return f"{decimal.Context(digits, decimal.ROUND_HALF_UP).create_decimal(float(number)).normalize():f}"
