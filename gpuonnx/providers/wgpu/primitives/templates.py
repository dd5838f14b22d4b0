"""Renders shader templates, and appends the library functions that they call."""

import re
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import jinja2

_ROOT = Path(__file__).parent.parent
_FUNCTION = re.compile(r"^(?://[^\n]*\n)*fn (\w+)\((?:[^\n]*\}|.*?^\})$", re.MULTILINE | re.DOTALL)
_CALL = re.compile(r"\b(\w+)\(")
_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(_ROOT),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)


@lru_cache(maxsize=4096)
def shader_source(template: str, **constants: Any) -> str:
    """`template` is a path below the kernels package. The constants must be hashable."""
    source = _ENVIRONMENT.get_template("primitives/launch.wgsl").render(template=template, **constants)
    library = _library()
    called: dict[str, str] = {}
    pending = [source]
    while pending:
        for name in _CALL.findall(pending.pop()):
            if name in library and name not in called:
                called[name] = library[name]
                pending.append(library[name])
    return "\n\n".join([source, *called.values()]) + "\n"


@cache
def _library() -> dict[str, str]:
    """The functions of every *.lib.wgsl file. A shader gets only those it needs, and so stays readable."""
    functions: dict[str, str] = {}
    for path in sorted(_ROOT.rglob("*.lib.wgsl")):
        text = _ENVIRONMENT.get_template(path.relative_to(_ROOT).as_posix()).render()
        functions |= {match[1]: match[0] for match in _FUNCTION.finditer(text)}
    return functions
