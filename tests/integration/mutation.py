"""Seeded mutants of valid models. Run as a script, so that a crash or a hang is seen too.

python -m tests.integration.mutation FIRST_SEED COUNT [--node-tests]
"""

import faulthandler
import json
import random
import sys
import traceback
import warnings
from collections import Counter

import numpy as np
import onnx
from onnx import AttributeProto, numpy_helper

import gpuonnx
from gpuonnx import demo
from gpuonnx.graph import limits
from gpuonnx.runtime.control_flow import unroll as control
from tests.support.odd_models import parsed

SECONDS_FOR_ONE = 120
INTEGERS = [0, 1, -1, 2, 3, -5, 7, 99, 2**31 - 1, 2**31, -(2**31), 2**40, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 0.3, 1e-40, 1e9, 3e38, float("inf"), float("nan")]
OP_TYPES = sorted({schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain})

VISION = """g (float[n, 2, 6, 6] x) => (y, at) <
    float[2, 2, 1, 1] w = {1, 2, 3, 4}, float[2] b = {1, 2}, float[4] scales = {1, 1, 2, 2},
    int64[8] pads = {0, 0, 1, 1, 0, 0, 1, 1}, int64[2] flat = {0, -1}, int64[1] k = {3}, int64[2] times = {1, 2}
> {
    c = Conv<pads = [1, 1, 1, 1], strides = [2, 2], dilations = [1, 1], group = 1>(x, w, b)
    n = BatchNormalization<epsilon = 0.1>(c, b, b, b, b)
    p = MaxPool<kernel_shape = [2, 2], strides = [1, 1], pads = [0, 0, 0, 0]>(n)
    r = Resize<mode = "linear">(p, , scales)
    d = Pad<mode = "reflect">(r, pads)
    f = Reshape(d, flat)
    t, at = TopK<axis = -1>(f, k)
    y = Tile(t, times)
}"""
CONTROL = """g (float[3] x) => (y, all) <int64 trips = {2}, bool go = {1}, float limit = {99}> {
    last, all = Loop<body = b (int64 i, bool c, float[3] v) => (bool more, float[3] next, float sum) {
        next = local.Scale<by = 2.0>(v)
        sum = ReduceSum<keepdims = 0>(next)
        more = Less(sum, limit)
    }>(trips, go, x)
    picked = If<then_branch = t () => (r) { r = Neg(last) }, else_branch = e () => (r) { r = Abs(x) }>(go)
    y = Scan<num_scan_inputs = 1, body = s (float a, float e) => (float o) { o = Add(a, e) }>(limit, picked)
}
<domain: "local", opset_import: ["": 21]>
Scale <by> (p) => (q) { k = Constant<value_float: float = @by>() q = Mul(p, k) }"""


def own_models():
    return [(model, None) for model in (onnx.load(demo.MODEL), parsed(VISION), parsed(CONTROL))]


def node_tests():
    """With the inputs as weights, so that they are mutated too."""
    from onnx.backend.test.loader import load_model_tests

    found = []
    for case in load_model_tests(kind="node"):
        graph, values = case.model.graph, case.data_sets[0][0]
        if "expanded" not in case.name and all(isinstance(value, np.ndarray) and value.size < 999 for value in values):
            graph.initializer.extend(map(numpy_helper.from_array, values, [given.name for given in graph.input]))
            del graph.input[1:]
            found.append((case.model, {given.name: values[0] for given in graph.input}))
    return found


def _parts(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for item in [value] if hasattr(value, "ListFields") else value:
                yield from _parts(item)


def _edit_list(draw, values, choices):
    at = draw.randrange(len(values) + 1)
    values[at : at + draw.choice([0, 1, 1, 1])] = draw.choice([[], *[[draw.choice(choices)]] * 3])


def _edit_node(draw, node, names):
    match draw.randrange(6):
        case 0:
            node.op_type = draw.choice(OP_TYPES)
        case 1 | 2:
            _edit_list(draw, node.input, names)
        case 3:
            _edit_list(draw, node.output, ["", "extra"])
        case 4 if node.attribute:
            del node.attribute[draw.randrange(len(node.attribute))]
        case _:
            known = onnx.defs.get_schema(node.op_type).attributes if node.op_type in OP_TYPES else {}
            name = draw.choice([*sorted(known), "axis"])
            _edit_attribute(draw, node.attribute.add(name=name, type=int(known[name].type) if name in known else 2))


def _edit_attribute(draw, attribute, names=()):
    match attribute.type if draw.random() < 0.9 else None:
        case AttributeProto.INT:
            attribute.i = draw.choice(INTEGERS)
        case AttributeProto.INTS:
            _edit_list(draw, attribute.ints, INTEGERS)
        case AttributeProto.FLOAT:
            attribute.f = draw.choice(FLOATS)
        case AttributeProto.STRING:
            attribute.s = draw.choice([b"", b"SAME_UPPER", b"cubic", b"wrap", b"max", b"\xff"])
        case _:
            attribute.type = draw.choice(AttributeProto.AttributeType.values())


def _edit_tensor(draw, tensor, names):
    try:
        array = numpy_helper.to_array(tensor).copy()
        match draw.randrange(6):
            case 0:
                array = array.astype(draw.choice(["f2", "f4", "f8", "i1", "i4", "i8", "u4", "?"]))
            case 1:
                array = draw.choice([array[None], array.ravel(), array.ravel()[:0], array.ravel()[1:], array.T])
            case _:
                array.flat[draw.randrange(array.size)] = draw.choice(INTEGERS if array.dtype.kind in "iu" else FLOATS)
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    except (ValueError, OverflowError, TypeError, NotImplementedError):
        _edit_list(draw, tensor.dims, INTEGERS)


_EDITS = {
    onnx.NodeProto: _edit_node,
    AttributeProto: _edit_attribute,
    onnx.TensorProto: _edit_tensor,
    onnx.TensorShapeProto.Dimension: lambda draw, dim, names: setattr(dim, "dim_value", draw.choice(INTEGERS)),
    onnx.TypeProto.Tensor: lambda draw, kind, names: setattr(kind, "elem_type", draw.randrange(30)),
    onnx.OperatorSetIdProto: lambda draw, opset, names: setattr(opset, "version", draw.choice([*range(32), 2**40])),
}


def mutant(original, draw):
    if draw.random() < 0.2:
        content = bytearray(original.SerializeToString())
        for _ in range(draw.randint(1, 3)):
            content[draw.randrange(len(content))] = draw.randrange(256)
        return bytes(content)
    model = onnx.ModelProto.FromString(original.SerializeToString())
    for _ in range(draw.randint(1, 2)):
        parts = [part for part in _parts(model) if type(part) in _EDITS]
        names = ["", *(name for part in parts if isinstance(part, onnx.NodeProto) for name in part.input)]
        (part,) = draw.choices(parts, [4 if hasattr(part, "name") else 1 for part in parts])
        _EDITS[type(part)](draw, part, names)
    return model.SerializeToString()


def outcome(content, feeds):
    try:
        session = gpuonnx.Session(content)
        diff = session.diff(feeds)
        json.dumps([repr(diff), diff.to_dict()], allow_nan=False)
        session.run(None, diff.trace.feeds)
    except gpuonnx.NodeError:
        return "node named"
    except gpuonnx.Error:
        return "refused"
    return "ran"


def main(first, count, corpus):
    # Small limits keep the mutants that are just within them quick.
    limits.LARGEST_TENSOR, control.MAX_OPEN_ITERATIONS, control.MAX_ITERATIONS = 1 << 20, 20, 50
    warnings.simplefilter("ignore")
    faulthandler.enable()
    outcomes = Counter()
    for seed in range(first, first + count):
        print(seed, end="\r", file=sys.stderr, flush=True)
        faulthandler.dump_traceback_later(SECONDS_FOR_ONE, exit=True)
        draw = random.Random(seed)
        model, feeds = draw.choice(corpus)
        content = mutant(model, draw)
        try:
            outcomes[outcome(content, feeds)] += 1
        except Exception:
            outcomes["escaped"] += 1
            print(f"seed {seed}, {model.graph.name}: {traceback.format_exc(-4)}", file=sys.stderr)
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), node_tests() if "--node-tests" in sys.argv else own_models())
