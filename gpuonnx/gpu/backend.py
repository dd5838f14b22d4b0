"""Loads wgpu's native backend."""

import importlib
import re
from functools import cache
from typing import Any


@cache
def load_backend() -> None:
    backend = importlib.import_module("wgpu.backends.wgpu_native")
    _parse_types_briefly(getattr(getattr(backend, "ffi", None), "_parser", None))


def _parse_types_briefly(parser: Any) -> None:
    """At the first use of each type, cffi parses all of wgpu's 400 type names again. It needs only those in the type.

    That is a third of a second in all. A cffi whose parser is built otherwise is left as it is.
    """
    if not (hasattr(parser, "_parse") and isinstance(getattr(parser, "_declarations", None), dict)):
        return

    def parse(source: str) -> Any:
        brief, named = type(parser)(), {f"typedef {word}" for word in re.findall(r"\w+", source)}
        brief._declarations = {key: parser._declarations[key] for key in named & parser._declarations.keys()}
        return brief._parse(source)

    parser._parse = parse
