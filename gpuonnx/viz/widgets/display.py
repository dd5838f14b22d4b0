"""Shows a result as the last line of a cell."""

import base64
import html
from collections.abc import Callable
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.display import display

_display: Callable[..., Any] = display


def display_result(
    summary: str, widget: Callable[[], Any], plot: Callable[[], Any] | None = None
) -> Callable[[str], None]:
    """Displays the widget, and under it a static fallback that stays hidden while the widget is live.

    The fallback is what a saved notebook shows. It is a second output so that the widget need not wait for it.
    Returns a function that updates its summary.
    """
    if not hasattr(get_ipython(), "kernel"):  # IPython in a terminal
        print(summary)
        return lambda summary: None
    shown = widget()
    _display(shown)
    name = shown.fallback_class
    handle = _display(_fallback(name, summary, plot), raw=True, display_id=True)
    return lambda summary: handle.update(_fallback(name, summary, None), raw=True)


def _fallback(css_class: str, summary: str, plot: Callable[[], Any] | None) -> dict[str, str]:
    static = {"text/plain": summary}
    content = f'<pre style="white-space: pre-wrap; word-break: normal">{html.escape(summary)}</pre>'
    if plot:
        static["image/png"] = base64.b64encode(plot()._repr_png_()).decode()
        content += f'<img alt="Error along the graph" src="data:image/png;base64,{static["image/png"]}">'
    # Both classes keep MathJax away from a dollar sign in a name.
    return static | {"text/html": f'<div class="{css_class} tex2jax_ignore mathjax_ignore">{content}</div>'}
