"""The table of supported operators, and the page made from it."""

import runpy

import numpy as np
import pytest
from onnx import defs

import gpuonnx
from gpuonnx.providers.wgpu.op_support import operators
from tests import ROOT
from tests.support.graphs import one_node

X = np.full(3, 0.5, np.float32)


def test_the_page_is_current():
    script = runpy.run_path(str(ROOT / "docs" / "make_operators.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["current_page"](), "run docs/make_operators.py"


def test_every_standard_operator_has_one_row():
    table = operators()
    standard = {(schema.domain, schema.name) for schema in defs.get_all_schemas()}
    rows = list(zip(table.domain, table.op_type, strict=True))
    assert len(set(rows)) == len(rows) and standard <= set(rows)


def test_onnxruntimes_own_operators_are_listed():
    kernels = operators().query("runs_as == 'kernel'")
    assert {"MatMulNBits", "GroupQueryAttention", "QMoE"} < set(kernels[kernels.domain == "com.microsoft"].op_type)
    assert "SimplifiedLayerNormalization" in set(kernels[kernels.domain == ""].op_type)


@pytest.mark.parametrize(
    ("op_type", "inputs", "runs_as", "placement"),
    [
        ("Add", [X, X], "kernel", "gpu"),
        ("GeGLU", [X, X], "function body", "gpu"),
        ("Shape", [X], "host", "host"),
        ("Bernoulli", [X], "cpu", "cpu"),
    ],
)
def test_a_row_says_where_a_node_runs(op_type, inputs, runs_as, placement):
    row = operators().set_index("op_type").loc[op_type]
    model, feeds = one_node(op_type, *inputs, opset=int(row.since))
    assert (row.runs_as, gpuonnx.Session(model).diff(feeds).table.placement[0]) == (runs_as, placement)


def test_an_opset_before_since_falls_back():
    model, feeds = one_node("Add", X, X, opset=int(operators().set_index("op_type").since["Add"]) - 1)
    assert gpuonnx.Session(model).diff(feeds).table.placement[0] == "cpu"


def test_no_two_shader_templates_share_a_file_name():
    names = [path.name for path in (ROOT / "gpuonnx" / "providers" / "wgpu").rglob("*.wgsl")]
    assert len(set(names)) == len(names) > 0
