"""Shows a result as the last line of a cell."""

import base64
import html
from collections.abc import Callable, Sequence
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.display import display

from gpuonnx.analysis.diff.verdict import NodeVerdict

_display: Callable[..., Any] = display


def display_result(
    summary: str, widget: Callable[[], Any], plotted: Sequence[NodeVerdict] = ()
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
    handle = _display(_fallback(name, summary, plotted), raw=True, display_id=True)
    return lambda summary: handle.update(_fallback(name, summary, ()), raw=True)


def _fallback(css_class: str, summary: str, plotted: Sequence[NodeVerdict]) -> dict[str, str]:
    static = {"text/plain": summary}
    content = f'<pre style="white-space: pre-wrap; word-break: normal">{html.escape(summary)}</pre>'
    if plotted:
        static["image/png"] = _error_plot(plotted)
        content += f'<img alt="Error along the graph" src="data:image/png;base64,{static["image/png"]}">'
    # Both classes keep MathJax away from a dollar sign in a name.
    return static | {"text/html": f'<div class="{css_class} tex2jax_ignore mathjax_ignore">{content}</div>'}


def _error_plot(judgements: Sequence[NodeVerdict]) -> str:
    from gpuonnx.viz.plots.errors import error_figure

    return base64.b64encode(error_figure(judgements)._repr_png_()).decode()
