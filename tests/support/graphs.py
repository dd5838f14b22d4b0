"""Small models for tests."""

import numpy as np
from onnx import helper, numpy_helper

import gpuonnx


def rand(seed, *shape, scale=1.0, dtype=np.float32):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape, dtype=np.float32) * scale).astype(dtype)


def ints(*values):
    return np.array(values, np.int64)


def op(kind, inputs, outputs, **attributes):
    """A node named <kind>_<first output>. Names are separated by spaces, and "-" omits an optional one."""
    reads, writes = ([name.replace("-", "") for name in names.split()] for names in (inputs, outputs))
    return helper.make_node(kind, reads, writes, name=f"{kind}_{writes[0]}", **attributes)


def model_of(nodes, feeds, weights=None, outputs="y", opset=21, dims=None, functions=()):
    """Not checked, so that it may be invalid. `dims` gives some inputs a declared shape other than their feed's."""
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), (dims or {}).get(name, a.shape))
        for name, a in feeds.items()
    ]
    initializers = [numpy_helper.from_array(np.asarray(a), name) for name, a in (weights or {}).items()]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs.split()]
    domains = {node.domain: 1 for node in [*nodes, *functions]} | {"": opset}
    return helper.make_model(
        helper.make_graph(nodes, "test", inputs, results, initializers),
        ir_version=10,
        opset_imports=[helper.make_opsetid(domain, version) for domain, version in domains.items()],
        functions=functions,
    )


def one_node(kind, *inputs, outputs=1, opset=21, **attributes):
    """A model and its feeds. An input of None is omitted."""
    feeds = {f"x{at}": np.asarray(value) for at, value in enumerate(inputs) if value is not None}
    reads = " ".join("-" if value is None else f"x{at}" for at, value in enumerate(inputs))
    writes = " ".join(["y", *(f"y{at}" for at in range(1, outputs))])
    return model_of([op(kind, reads, writes, **attributes)], feeds, outputs=writes, opset=opset), feeds


def verdicts(diff):
    return dict(zip(diff.table.node, diff.table.verdict, strict=True))


def blamed(diff):
    return [(finding.node, finding.verdict) for finding in diff.culprits]


def assert_as_node_by_node(session, feeds, after_the_diff=lambda: None, **options):
    """The diff has the verdicts, placements, reasons and causes of the stepper's. Returns it."""
    diff = session.diff(feeds, **options)
    after_the_diff()
    stepped, columns = session.step(feeds, **options).finish(), ["node", "verdict", "placement", "reason"]
    assert diff.table[columns].values.tolist() == stepped.table[columns].values.tolist()
    assert [(found.nodes, found.cause) for found in diff.culprits] == [(f.nodes, f.cause) for f in stepped.culprits]
    return diff


def assert_passes(diff):
    """Every data node ran on the GPU and matches the CPU. Empty and all-NaN tensors match too, but prove no pass."""
    assert not diff.culprits, diff
    data = diff.table[diff.table.placement != "host"]
    is_vacuous = data.reason.str.contains("only empty or all-NaN")
    assert (data.placement == "gpu").all() and ((data.verdict == "ok") | is_vacuous).all(), diff
    assert diff.ok == (not is_vacuous.all()), diff


def agrees(kind, *inputs, **options):
    """Assert that the node runs on the GPU and that the diff passes it. Returns its first output."""
    model, feeds = one_node(kind, *inputs, **options)
    diff = gpuonnx.Session(model).diff(feeds)
    assert_passes(diff)
    return diff.trace["y"]


def refusal(kind, *inputs, **options):
    """The message of the error that the node gives."""
    model, feeds = one_node(kind, *inputs, **options)
    diff = gpuonnx.Session(model).diff(feeds)
    assert blamed(diff) == [(f"{kind}_y", "error")], diff
    return diff.culprits[0].message
