"""The front end's files as one script and one style sheet, since a widget and a lone page can import nothing."""

import re
from functools import cache
from pathlib import Path

STATIC = Path(__file__).with_name("static")
_IMPORT = re.compile(r'^import (\{[^}]*\}) from "\./(\w+)\.js";$', re.MULTILINE)
_EXPORT = re.compile(r"^export ((?:async )?(?:function|class|const) (\w+))", re.MULTILINE)


@cache
def script(entry: str) -> str:
    """Defines `modules`, which holds the exports of `entry` and of all that it imports, by file name."""
    wrapped: dict[str, str] = {}

    def add(name: str) -> None:
        source = (STATIC / f"{name}.js").read_text(encoding="utf-8")
        for _, imported in _IMPORT.findall(source):
            if imported not in wrapped:
                add(imported)
        exports = ", ".join(exported for _, exported in _EXPORT.findall(source))
        body = _EXPORT.sub(r"\1", _IMPORT.sub(r"const \1 = modules.\2;", source))
        wrapped[name] = f"modules.{name} = (() => {{\n{body}\nreturn {{ {exports} }};\n}})();"

    add(entry)
    return "\n".join(["const modules = {};", *wrapped.values()])


@cache
def style() -> str:
    return "\n".join(path.read_text(encoding="utf-8") for path in sorted(STATIC.glob("*.css")))
