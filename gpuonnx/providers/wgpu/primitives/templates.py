"""Renders shader templates, and appends the library functions that they call."""

import re
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import jinja2

# Templates are found by file name alone, so no two may share one.
_FILES = sorted(Path(__file__).parent.parent.rglob("*.wgsl"))
_FUNCTION = re.compile(r"^(?://[^\n]*\n)*fn (\w+)\((?:[^\n]*\}|.*?^\})$", re.MULTILINE | re.DOTALL)
_CALL = re.compile(r"\b(\w+)\(")
_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(sorted({path.parent for path in _FILES})),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)


@lru_cache(maxsize=4096)
def shader_source(template: str, **constants: Any) -> str:
    """`template` is the name of a WGSL file. The constants must be hashable."""
    source = _ENVIRONMENT.get_template("launcher.wgsl").render(template=template, **constants)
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
    for name in (path.name for path in _FILES if path.name.endswith(".lib.wgsl")):
        text = _ENVIRONMENT.get_template(name).render()
        functions |= {match[1]: match[0] for match in _FUNCTION.finditer(text)}
    return functions
