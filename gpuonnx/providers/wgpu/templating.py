"""A user's shader as a Jinja template."""

import traceback
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import jinja2

from gpuonnx.errors import KernelError

_template = lru_cache(maxsize=256)(jinja2.Environment(undefined=jinja2.StrictUndefined).from_string)


def rendered(wgsl: str, constants: Mapping[str, Any]) -> str:
    try:
        return _template(wgsl).render(constants)
    except jinja2.TemplateError as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == "<template>"]
        line = lines[-1] if lines else getattr(error, "lineno", "?")
        raise KernelError(
            f"the shader's template fails at line {line}: {error.message} (the constants are {sorted(constants)})"
        ) from error
