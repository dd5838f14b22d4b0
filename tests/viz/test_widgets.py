"""The widgets' Python side, and the figure."""

import gc
import subprocess
import sys
import weakref

import numpy as np
import pytest

import gpuonnx
from tests.support.graphs import one_node, rand
from tests.viz.models import HOSTILE, hostile_session, patched


def test_a_diff_in_a_script_loads_no_library_for_pictures():
    script = (
        "import sys, gpuonnx.demo; repr(gpuonnx.Session(gpuonnx.demo.MODEL).diff());"
        "print(sorted({'matplotlib', 'pandas', 'anywidget'} & set(sys.modules)))"
    )
    before = "import sys, gpuonnx; assert not {'ipywidgets', 'IPython'} & set(sys.modules);"
    assert subprocess.check_output([sys.executable, "-c", before + script], text=True).strip() == "[]"


@pytest.mark.parametrize("show", [gpuonnx.Session.diff, gpuonnx.Session.trace, lambda session: session.step().next()])
def test_closing_a_widget_frees_its_tensors(flawed, show):
    result = show(flawed)
    tensor = weakref.ref(result._record.tensors["/embedding/Gather_output"])
    widget = result.explore()
    del result
    gc.collect()
    assert tensor() is not None
    widget.close()
    gc.collect()
    assert tensor() is None


def test_the_selection_opens_on_the_first_culprit_and_takes_only_nodes(flawed):
    explorer = flawed.diff().explore()
    assert explorer.selected == "/attention/Softmax"
    with pytest.raises(gpuonnx.InputError, match="Did you mean '/attention/Add'"):
        explorer.selected = "/attention/Ad"


def test_a_stepper_widget_follows_calls_from_python(flawed):
    stepper = flawed.step()
    widget = stepper.explore()
    stepper.run(op_type="Transpose")
    assert widget.explorer.selected == "/attention/query/Transpose"


def test_outside_a_notebook_ipython_prints_the_summary(flawed, capsys):
    diff = flawed.diff()
    diff._ipython_display_()
    assert capsys.readouterr().out == f"{diff}\n"


def test_the_figure_labels_culprits_as_they_are_written():
    session, feeds, patch = hostile_session()
    figure = session.diff(feeds, patch=patch).plot()
    assert [label.get_text() for label in figure.axes[0].texts] == HOSTILE
    assert figure._repr_png_().startswith(b"\x89PNG")  # as mathtext, the third name would raise


@pytest.mark.parametrize(
    "make",
    [
        lambda: patched(rand(0, 3), lambda y: y * np.nan),
        lambda: patched(np.zeros(3), lambda y: y + 1e260),
        lambda: gpuonnx.Session(one_node("Shape", rand(0, 3))[0]).diff(),
        lambda: gpuonnx.Session(one_node("Softmax", rand(0, 3), axis=5)[0]).diff(),
    ],
)
def test_the_figure_is_drawn_whatever_was_measured(make):
    assert make().plot()._repr_png_().startswith(b"\x89PNG")
