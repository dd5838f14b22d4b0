"""ONNX's own node tests. `python -m tests.support.conformance [REGEX]` prints what does not pass on the GPU."""

import re
import sys
import tomllib
import warnings
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper
from onnx.backend.test.loader import load_model_tests

import gpuonnx

CORE_TYPES = {getattr(TensorProto, name) for name in ["FLOAT", "FLOAT16", "INT32", "INT64", "INT8", "UINT8", "BOOL"]}


@cache
def node_cases():
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in load_model_tests(kind="node")}


@cache
def exceptions():
    """The outcome of each case that does not pass on the GPU."""
    groups = tomllib.loads(Path(__file__).with_name("conformance_exceptions.toml").read_text(encoding="utf-8"))
    return {f"test_{name}": group["outcome"] for group in groups["group"] for name in group["cases"].split()}


def is_core(case):
    """Not an expanded function, and with only common tensor types going in and out."""
    values = [*case.model.graph.input, *case.model.graph.output]
    return "_expanded" not in case.name and all(v.type.tensor_type.elem_type in CORE_TYPES for v in values)


def plain(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value if value is None else np.asarray(value)


def feeds_of(case):
    inputs = case.data_sets[0][0]
    return {given.name: plain(value) for given, value in zip(case.model.graph.input, inputs, strict=False)}


def assert_close(got, want, rtol, atol):
    if want is None:
        assert got is None
    elif isinstance(want, list):
        assert isinstance(got, list), type(got)
        for pair in zip(got, want, strict=True):
            assert_close(*pair, rtol, atol)
    elif want.dtype.kind in "OSU":
        assert got.astype(str).tolist() == want.astype(str).tolist()
    else:
        assert (got.dtype, got.shape) == (want.dtype, want.shape), (
            f"{got.dtype}{got.shape}, not {want.dtype}{want.shape}"
        )
        if want.dtype.kind in "iub":
            np.testing.assert_array_equal(got, want)
        else:
            rtol = max(rtol, 2**-6) if want.dtype.name == "bfloat16" else rtol  # as ONNX's own runner does
            np.testing.assert_allclose(got.astype(np.float64), want.astype(np.float64), rtol, atol)


def outcome(case):
    """("gpu" | "cpu" | "fails" | "blamed", why). "blamed" has right outputs, yet the diff names a culprit."""
    try:
        with warnings.catch_warnings(action="ignore"):
            session, feeds = gpuonnx.Session(case.model), feeds_of(case)
            for got, want in zip(session.run(None, feeds), case.data_sets[0][1], strict=True):
                assert_close(got, plain(want), case.rtol, case.atol)
            diff = session.diff(feeds)
    except (gpuonnx.Error, AssertionError) as error:
        return "fails", " ".join(str(error).split())
    if faults := [finding for finding in diff.culprits if finding.verdict != "overflow"]:
        return "blamed", " ".join(faults[0].message.split())
    reasons = [node["reason"] for node in diff.to_dict()["nodes"] if node["placement"] == "cpu"]
    return ("cpu", reasons[0]) if reasons else ("gpu", "")


if __name__ == "__main__":
    totals, core = Counter(), Counter()
    for name, case in node_cases().items():
        if re.search(sys.argv[1] if len(sys.argv) > 1 else "", name):
            result, why = outcome(case)
            totals[result] += 1
            core[result] += is_core(case)
            if result != "gpu":
                print(f"{name}{' (core)' if is_core(case) else ''}: {result}: {why[:300]}", flush=True)
    print(f"{gpuonnx.Session(case.model).adapter}\nall: {dict(totals)}\ncore: {dict(core)}")
