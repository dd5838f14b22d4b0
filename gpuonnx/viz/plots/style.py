"""Colours and helpers that the figures share."""

import io
import warnings

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gpuonnx.text import printable

BLUE, SKY, ORANGE, RED, GREEN, PURPLE, GREY = "#0072B2 #56B4E9 #E69F00 #D55E00 #009E73 #CC79A7 #BBBBBB".split()  # noqa: SIM905


class ShownFigure(Figure):
    """A figure that a notebook shows without pyplot."""

    def _repr_png_(self) -> bytes:
        picture = io.BytesIO()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from")  # a node's name may be in any script
            self.savefig(picture, format="png", dpi=100, facecolor="white")
        return picture.getvalue()


def canvas(title: str, height: float = 3.4, left: float = 0.09) -> tuple[ShownFigure, Axes]:
    """Margins are fixed, since a layout engine takes longer than the drawing."""
    figure = ShownFigure(figsize=(9, height))
    figure.subplots_adjust(left=left, right=0.97, bottom=0.55 / height, top=1 - 0.65 / height)
    figure.text(0.01, 1 - 0.2 / height, title, fontweight="bold", parse_math=False, usetex=False)
    axes = figure.add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def add_legend(figure: ShownFigure, axes: Axes) -> None:
    if axes.get_legend_handles_labels()[0]:
        place = 0.5, 1 - 0.25 / figure.get_figheight()
        legend = figure.legend(loc="upper center", bbox_to_anchor=place, ncols=6, frameon=False, fontsize=9)
        for text in legend.get_texts():
            text.set(parse_math=False, usetex=False)


def short(name: str, max_length: int = 38) -> str:
    name = printable(name).replace("\n", "\\n")
    return name if len(name) <= max_length else f"…{name[-max_length:]}"


def label_rows(axes: Axes, names: list[str]) -> None:
    axes.set_yticks(range(len(names)), map(short, names), parse_math=False, usetex=False, fontsize=9)
    axes.set_ylim(max(len(names), 1) - 0.4, -0.6)


def unit_for(nbytes: float) -> tuple[int, str]:
    power = min(max(int(nbytes).bit_length() - 2, 0) // 10, 3)
    return 1024**power, ("bytes", "KiB", "MiB", "GiB")[power]
