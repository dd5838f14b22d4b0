"""Opens JupyterLab on a notebook that is ready to run."""

import importlib.util
import itertools
import json
import urllib.parse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpuonnx import demo
from gpuonnx.errors import Error, InputError
from gpuonnx.graph.io.load import load_graph
from gpuonnx.results.file.archive import is_saved_run
from gpuonnx.results.load import load


def open_lab(model: Path | None, lab_options: Sequence[str]) -> None:
    """Writes the notebook in the current folder, and serves it until JupyterLab is stopped."""
    if importlib.util.find_spec("jupyterlab") is None:
        raise Error("`gpuonnx lab` needs JupyterLab. Install it with `pip install jupyterlab`.")
    path = write_notebook(model)
    print(f"Opening {path}. Choose Run > Run All Cells.", flush=True)
    # The file is for the browser that JupyterLab opens, and the default URL for the address that it prints.
    is_chosen = any("default_url" in option for option in lab_options)
    address = [] if is_chosen else [f"--LabApp.default_url=/lab/tree/{urllib.parse.quote(path.name)}"]
    importlib.import_module("jupyterlab.labapp").main([str(path), *address, *lab_options])


def write_notebook(model: Path | None) -> Path:
    """Never overwrites: an unedited notebook with the same content is reused, any other is left alone."""
    if model is None:
        stem, content = "gpuonnx-demo", demo.NOTEBOOK.read_text(encoding="utf-8")
    else:
        stem, content = f"gpuonnx-{model.stem}", json.dumps(_notebook(_sources_for(model)), indent=1)
    for number in itertools.count(1):
        path = Path(f"{stem}.ipynb" if number == 1 else f"{stem}-{number}.ipynb").absolute()
        try:
            with path.open("x", encoding="utf-8") as file:
                file.write(content)
            break
        except FileExistsError:
            if path.is_file() and path.read_text(encoding="utf-8", errors="replace") == content:
                break
        except OSError as error:
            raise InputError(f"Cannot write the notebook {path}: {error.strerror}.") from error
    return path


def _sources_for(path: Path) -> list[str]:
    """The notebook's cells. The file is opened first, so that a bad one is reported before the browser starts."""
    if is_saved_run(path):
        load(path)
        return [f"import gpuonnx\n\nresult = gpuonnx.load({str(path.absolute())!r})\nresult"]
    load_graph(path)
    return [
        f"import gpuonnx\n\nsession = gpuonnx.Session({str(path.absolute())!r})",
        "# None generates inputs. For your own, map input names to arrays.\nfeeds = None\n"
        "diff = session.diff(feeds)\ndiff",
        "# The same run, one node at a time.\nstepper = session.step(feeds)\nstepper",
    ]


def _notebook(sources: Sequence[str]) -> dict[str, Any]:
    blank: dict[str, Any] = {"cell_type": "code", "execution_count": None, "metadata": {}, "outputs": []}
    return {
        "cells": [blank | {"id": f"cell-{at}", "source": source} for at, source in enumerate(sources)],
        "metadata": {"kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"}},
        "nbformat": 4,
        "nbformat_minor": 5,
    }
