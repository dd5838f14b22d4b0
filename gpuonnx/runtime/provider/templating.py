"""Renders the scripts and reports that are handed to the user."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import jinja2
import msgspec

from gpuonnx.errors import InputError
from gpuonnx.text import printable

T = TypeVar("T")


def render(caller: str, template: str, **values: Any) -> str:
    """Render from the folder `templates` beside the file `caller`.

    Whatever comes from a model must pass through `literal` in a script, and `fenced` in Markdown.
    """
    return _templates(caller).get_template(f"{template}.jinja").render(**values)


def checked_settings(settings: Mapping[str, Any], kind: type[T]) -> T:
    """Validate settings, since they may come from a file and end up in a script."""
    try:
        return msgspec.convert(settings, kind)
    except msgspec.ValidationError as error:
        raise InputError(f"The settings of this result are damaged: {error}") from error


@cache
def _templates(caller: str) -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader([Path(file).with_name("templates") for file in (caller, __file__)]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"literal": ascii, "fenced": _fenced}
    return templates


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{printable(text.strip())}\n{fence}"
