"""Models as exporters and caches leave them give the same result as a clean one."""

import os
import shutil

import ml_dtypes
import numpy as np
import onnx
import psutil
import pytest
from onnx import helper, numpy_helper, parser

import gpuonnx
from gpuonnx.demo.lab import write_notebook
from gpuonnx.graph.io.load import load_graph
from gpuonnx.graph.io.save import editable, write_model
from tests.support.graphs import ints, model_of, op, rand
from tests.support.odd_models import EXPECTED, FEEDS, WEIGHTS, clean, link, parsed, repointed, saved_apart


def assert_like_clean(source, make=gpuonnx.Session, feeds=FEEDS):
    with make(source) as session:
        diff = session.diff(feeds)
        assert (diff.ok, diff.coverage) == (True, 1), diff
        np.testing.assert_allclose(diff.trace["y"], EXPECTED, atol=1e-6)
        np.testing.assert_allclose(session.run(["y"], feeds)[0], EXPECTED, atol=1e-6)
    return diff


def old_ir(model):
    model.ir_version, model.opset_import[0].version = 3, 7
    model.graph.input.extend(helper.make_tensor_value_info(name, 1, w.shape) for name, w in WEIGHTS.items())


def unsorted(model):
    model.graph.node.reverse()


def unnamed(model):
    for node in model.graph.node:
        node.ClearField("name")


def no_shapes(model):
    model.graph.input[0].type.tensor_type.ClearField("shape")


def wrong_inner_shape(model):
    model.graph.value_info.append(helper.make_tensor_value_info("m", 1, [7, 7]))


def outputs_that_are_inputs_or_constants(model):
    model.graph.node.append(op("Constant", "", "c", value_floats=[1.0]))
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, "xwc"))


def long_domain(model):
    for part in (*model.graph.node, *model.opset_import):
        part.domain = "ai.onnx"


def unused_weight_and_opset(model):
    model.graph.initializer.append(numpy_helper.from_array(ints(), "idle"))
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))


def weights_as_numbers(model):
    model.graph.initializer[0].CopyFrom(helper.make_tensor("w", 1, (3, 4), WEIGHTS["w"].ravel()))


def sparse_weights(model):
    def sparse(name, indices):
        values = numpy_helper.from_array(WEIGHTS[name].ravel(), name)
        return helper.make_sparse_tensor(values, numpy_helper.from_array(indices), WEIGHTS[name].shape)

    del model.graph.initializer[:]
    model.graph.sparse_initializer.append(sparse("w", np.argwhere(WEIGHTS["w"])))
    model.graph.node.insert(0, op("Constant", "", "b", sparse_value=sparse("b", np.arange(4))))


def twin_names(model):
    for node in model.graph.node:
        node.name = "twin"


def newest_opset(model):
    model.ir_version, model.opset_import[0].version = onnx.IR_VERSION, onnx.defs.onnx_opset_version()


ORT_LOADS = [old_ir, unsorted, unnamed, no_shapes, outputs_that_are_inputs_or_constants]
ORT_LOADS += [long_domain, unused_weight_and_opset, weights_as_numbers, sparse_weights]


def edited(edit):
    model = clean()
    edit(model)
    return model


@pytest.mark.parametrize("edit", [*ORT_LOADS, wrong_inner_shape, twin_names, newest_opset])
def test_an_odd_model_runs_and_is_left_as_it_was(each_reference, edit, capfd):
    model = edited(edit)
    assert_like_clean(model)
    assert model == edited(edit)
    assert capfd.readouterr() == ("", "")


def test_all_those_oddities_at_once_on_onnxruntime(webgpu):
    model = clean()
    for edit in ORT_LOADS[1:-1]:
        edit(model)
    assert "agrees with this run" in repr(assert_like_clean(model, webgpu))


def test_an_opset_beyond_onnx_itself_gets_a_notice():
    model = clean()
    model.opset_import[0].version = 99
    with pytest.warns(UserWarning, match="opset is 99"):
        assert_like_clean(model)


def test_an_unused_input_must_be_fed_and_is_generated():
    model = clean()
    model.graph.input.append(helper.make_tensor_value_info("idle", 7, ["n"]))
    assert_like_clean(model, feeds=FEEDS | {"idle": ints(1)})
    assert gpuonnx.Session(model).diff().ok


def test_names_that_are_not_utf8_are_escaped():
    content = clean().SerializeToString().replace(b"Add_a", b"Add\xd6\xd0").replace(b"test", b"t\xe9st")
    assert "Add\\xd6\\xd0" in list(assert_like_clean(content).table.node)


@pytest.fixture(params=["read", "mapped"])
def each_way(request, monkeypatch):
    if request.param == "mapped":
        monkeypatch.setattr("gpuonnx.graph.io.external_data.SMALLEST_MAPPED", 1)


def in_odd_folder(root):
    return saved_apart(root / "my models (新) é", name="Final v2.ONNX", location="wéights 1.bin")


def in_hugging_face_cache(root):
    blobs, snapshot = saved_apart(root / "blobs", name="1a2b").parent, root / "snapshots" / "3c4d" / "onnx"
    (blobs / "weights.bin").rename(blobs / "5e6f")
    link(snapshot / "model.onnx", "../../../blobs/1a2b")
    link(snapshot / "weights.bin", "../../../blobs/5e6f")
    return snapshot / "model.onnx"


def in_linked_folder(root):
    link(root / "shortcut", saved_apart(root / "real").parent)
    return root / "shortcut" / "model.onnx"


def hard_linked(root):
    path = saved_apart(root)
    os.link(root / "weights.bin", root / "backup.bin")
    return path


def saved_on_windows(root):
    path = saved_apart(root)
    (root / "data").mkdir()
    (root / "weights.bin").rename(root / "data" / "weights.bin")
    return repointed(path, location="data\\weights.bin")


def a_file_for_each_weight(root):
    return saved_apart(root, all_tensors_to_one_file=False)


@pytest.mark.parametrize(
    "place",
    [in_odd_folder, in_hugging_face_cache, in_linked_folder, hard_linked, saved_on_windows, a_file_for_each_weight],
)
def test_external_data_is_found(each_way, place, tmp_path):
    assert_like_clean(place(tmp_path))


def test_onnxruntime_finds_it_too_after_a_change_of_folder(webgpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    session = webgpu(in_hugging_face_cache(tmp_path / "my cache é").relative_to(tmp_path))
    monkeypatch.chdir(tmp_path.parent)
    assert "agrees with this run" in repr(assert_like_clean(None, lambda _: session))


def test_the_notebook_of_lab_keeps_the_link(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "snapshots" in write_notebook(in_hugging_face_cache(tmp_path)).read_text(encoding="utf-8")


def test_external_data_in_attributes_subgraphs_and_functions(each_way, tmp_path):
    model = parsed("""g (float[2] x, bool c) => (float[2] y) {
        k = Constant<value = float[2] {1, 2}>()
        i = If<then_branch = t () => (float[2] r) <float[2] w = {10, 20}> { r = Add(x, w) },
               else_branch = e () => (float[2] r) { r = Neg(x) }>(c)
        s = Add(i, k)
        y = local.F(s)
    }
    <domain: "local", opset_import: ["": 21]>
    F (p) => (q) { h = Constant<value = float[2] {100, 200}>() q = Add(p, h) }""")
    nodes = model.graph.node
    tensors = nodes[0].attribute[0].t, nodes[1].attribute[0].g.initializer[0], model.functions[0].node[0].attribute[0].t
    for tensor in tensors:
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor), tensor.name))
    path = saved_apart(tmp_path, model, convert_attribute=True)
    assert (tmp_path / "weights.bin").stat().st_size == 24
    diff = gpuonnx.Session(path).diff({"x": [0, 0], "c": True})
    assert diff.ok
    assert diff.trace["y"].tolist() == diff.reference["y"].tolist() == [111, 222]


def test_packed_empty_and_unaligned_weights(each_way, tmp_path):
    weights = {"a": np.array([-8, 7, 1], ml_dtypes.int4), "b": np.uint8([9]), "c": rand(0, 3), "d": rand(0, 0)}
    weights["e"] = rand(0, 2, dtype=ml_dtypes.bfloat16)
    path = saved_apart(tmp_path, model_of([], {}, weights, outputs="a b c d e"))
    for got, want in zip(gpuonnx.Session(path).run(None, None), weights.values(), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def test_many_weights_do_not_use_up_the_file_descriptors(monkeypatch, tmp_path):
    monkeypatch.setattr("gpuonnx.graph.io.external_data.SMALLEST_MAPPED", 1)
    monkeypatch.setattr("gpuonnx.graph.io.external_data._MAX_MAPPED", 5)
    weights = {f"w{at}": ints(at) for at in range(200)}
    for is_one_file in (True, False):
        model = model_of([op("Concat", " ".join(weights), "y", axis=0)], {}, weights)
        path = saved_apart(tmp_path / str(is_one_file), model, all_tensors_to_one_file=is_one_file)
        session = gpuonnx.Session(path, "cpu")
        assert session.run(None, {})[0].tolist() == list(range(200))
        assert sum(str(path.parent) in file.path for file in psutil.Process().open_files()) <= 5


def test_a_session_outlives_a_new_export_or_says_that_it_cannot(each_way, tmp_path, request):
    session = gpuonnx.Session(saved_apart(tmp_path))
    assert session.diff(FEEDS).ok
    if "read" in request.node.name:
        shutil.rmtree(tmp_path)
        assert_like_clean(None, lambda _: session)
    elif os.name != "nt":  # where a mapped file cannot be written
        (tmp_path / "weights.bin").write_bytes(b"")
        with pytest.raises(gpuonnx.ModelError, match="has changed since"):
            session.diff(FEEDS)


def test_later_edits_of_the_callers_proto_do_not_reach_the_session():
    model = clean()
    session = gpuonnx.Session(model)
    model.graph.initializer[0].raw_data = bytes(48)
    assert_like_clean(None, lambda _: session)


def test_an_old_function_with_an_omitted_output_is_written_without_a_warning(tmp_path, caplog):
    model = parser.parse_model("""
        <ir_version: 8, opset_import: ["": 18, "local": 1]>
        main (float[2, 3] x, float[3] scale) => (float[2, 3] y) { y = local.Norm(x, scale) }
        <domain: "local", opset_import: ["": 18]>
        Norm (x, scale) => (y) { normal, "", inverse = LayerNormalization(x, scale)  y = Add(normal, inverse) }
    """)
    written = onnx.load(write_model(editable(load_graph(model)), tmp_path / "copy.onnx"))
    onnx.checker.check_model(written)
    assert (written.ir_version, written.functions[0].node[0].output) == (8, ["normal", "", "inverse"])
    assert not caplog.records
