"""Joins the front end into one script and one style sheet, since widgets and offline pages cannot import files."""

import posixpath
import re
from functools import cache
from pathlib import Path

STATIC = Path(__file__).with_name("static")
_STYLE_ORDER = ("core", "graph", "inspector", "explorer", "profile")  # later folders override earlier ones
_IMPORT = re.compile(r'^import (\{[^}]*\}) from "(\.[\w./]+)\.js";$', re.MULTILINE)
_EXPORT = re.compile(r"^export ((?:async )?(?:function|class|const) (\w+))", re.MULTILINE)


@cache
def script(entry: str) -> str:
    """A module such as "explorer/widget" with all that it imports. Its exports are in the constant `entry`."""
    wrapped: dict[str, str] = {}  # each module after those that it imports

    def include(name: str) -> str:
        def link(found: re.Match[str]) -> str:
            return f"const {found[1]} = {include(posixpath.normpath(f'{name}/../{found[2]}'))};"

        exported = f'modules["{name}"]'
        if name not in wrapped:
            source = _IMPORT.sub(link, (STATIC / f"{name}.js").read_text(encoding="utf-8"))
            body, names = _EXPORT.sub(r"\1", source), ", ".join(found[2] for found in _EXPORT.finditer(source))
            wrapped[name] = f"{exported} = (() => {{\n{body}\nreturn {{ {names} }};\n}})();"
        return exported

    last = f"const entry = {include(entry)};"
    return "\n".join(["const modules = {};", *wrapped.values(), last])


@cache
def style() -> str:
    sheets = (path for folder in _STYLE_ORDER for path in sorted((STATIC / folder).glob("*.css")))
    return "\n".join(path.read_text(encoding="utf-8") for path in sheets)
