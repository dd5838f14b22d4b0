"""All that the analysis knows about an operator is in numerics/operators/."""

import ast
import re
from pathlib import Path

import onnx.defs
import pytest

from gpuonnx import analysis
from gpuonnx.analysis.numerics.operators.table import TABLE

ROOT = Path(analysis.__file__).parent
OPERATORS = {schema.name for schema in onnx.defs.get_all_schemas()} | {name.rpartition("::")[2] for name in TABLE}
CONTROL_FLOW = {"If", "Constant"}
PROBES = "numerics/precision/probing.py"  # builds its own small models


def operators_named(source):
    """In a string that only lists operators, or anywhere in a message for a name that is no English word."""
    tree, found = ast.parse(source), set()
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("gpuonnx.graph.attributes"):
            found.add(node.module)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
            words = set(re.findall(r"\w+", re.sub(r"[\w.]+::", "", node.value)))
            is_list = words <= OPERATORS or "::" in node.value
            found |= {word for word in words & OPERATORS if is_list or not word.istitle()}
    return found - CONTROL_FLOW


def test_no_other_module_names_an_operator():
    sources = {path.relative_to(ROOT).as_posix(): path.read_text("utf-8") for path in ROOT.rglob("*.py")}
    others = [name for name in sources if not name.startswith("numerics/operators/") and name != PROBES]
    assert {name: found for name in others if (found := operators_named(sources[name]))} == {}


@pytest.mark.parametrize(
    "source",
    [
        'node.operator == "Cast"',
        'names = "Add Mul".split()',
        'key = "com.microsoft::FusedGemm"',
        'text = "change the MatMulNBits nodes"',
        "from gpuonnx.graph.attributes import matmul_nbits",
    ],
)
def test_the_check_finds_a_name(source):
    assert operators_named(source)
