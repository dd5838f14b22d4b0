"""A reproducer that says it is anonymous holds nothing real."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from onnx import helper, numpy_helper

import gpuonnx
from gpuonnx import cli
from gpuonnx.fixes.repro.anonymize import _like
from tests.fixes.running import everything_in, stored
from tests.support.graphs import model_of, one_node, op, rand

pytestmark = pytest.mark.slow

SECRET = 987654321


def always_wrong(op_type):
    return gpuonnx.kernel("", op_type)(lambda ctx, x, *_: ctx.op("Add", ctx.op("Abs", x), ctx.op("Abs", x)))


def assert_gone(folder, value):
    content = everything_in(folder)
    assert np.asarray(value).tobytes() not in content
    assert str(np.ravel(value)[0]).encode() not in content


@pytest.mark.parametrize(
    "value", [np.array([SECRET], np.int32), np.full(3, SECRET, np.int32), np.array(SECRET), np.float32([1234.5677])]
)
@pytest.mark.parametrize("is_weight", [False, True])
def test_an_input_or_weight_of_one_number_is_swapped(tmp_path, value, is_weight):
    feeds = {"x": np.ones_like(value)} | ({} if is_weight else {"secret": value})
    model = model_of([op("Sub", "secret x", "y")], feeds, {"secret": value} if is_weight else {})
    written = (
        gpuonnx.Session(model, kernels=[always_wrong("Sub")]).diff(feeds).culprits[0].repro(tmp_path, anonymize=True)
    )
    assert written.reproduced and written.anonymous, written
    for real in (value, value - 1, value * 2):
        assert_gone(tmp_path, real)


def test_a_number_that_the_fault_needs_is_not_called_anonymous(tmp_path):
    model, feeds = one_node("Neg", np.array([SECRET], np.int32))
    kernel = gpuonnx.elementwise_kernel("", "Neg", f"select(-x, x, x == {SECRET})", since=1)
    written = gpuonnx.Session(model, kernels=[kernel]).diff(feeds).culprits[0].repro(tmp_path, anonymize=True)
    assert (written.reproduced, written.anonymous) == (True, False)


def test_a_number_in_the_place_of_a_size_is_swapped(tmp_path):
    model, feeds = one_node("Slice", rand(0, 4), np.array([0]), np.array([SECRET]))
    diff = gpuonnx.Session(model).diff(feeds, patch={"y": np.negative})
    assert diff.culprits[0].repro(tmp_path, anonymize=True).anonymous
    assert_gone(tmp_path, np.array([SECRET]))


def test_a_mask_value_is_not_copied(tmp_path):
    x = rand(0, 8, 8)
    x[:, 6:] = -9.876543e8
    kernel = gpuonnx.elementwise_kernel("", "Neg", "select(-x, x, x < -1e6)", since=1)
    model, feeds = one_node("Neg", x)
    written = gpuonnx.Session(model, kernels=[kernel]).diff(feeds).culprits[0].repro(tmp_path, anonymize=True)
    assert written.reproduced and written.anonymous, written
    assert not np.isin(stored(tmp_path, "input")["x0"], x).any()


def test_data_in_an_attribute_is_named_and_its_text_is_dropped(tmp_path):
    def written(value, folder):
        attribute = numpy_helper.from_array(np.float32([value]), "secret_name")
        model, feeds = one_node("ConstantOfShape", np.array([2]), value=attribute)
        diff = gpuonnx.Session(model).diff(feeds, patch={"y": lambda y: y + 1})
        return diff.culprits[0].repro(tmp_path / folder, anonymize=True)

    assert not written(1234.5, "data").anonymous
    assert written(1, "round").anonymous
    assert b"secret_name" not in everything_in(tmp_path)
    words = helper.make_node(
        "LabelEncoder", ["x"], ["y"], domain="ai.onnx.ml", keys_int64s=[SECRET], values_floats=[1.0]
    )
    model = model_of([words], feeds := {"x": np.array([1, 2])})
    model.opset_import[0].version = 2
    diff = gpuonnx.Session(model).diff(feeds, patch={"y": lambda y: y + 1})
    assert "'node0.keys_int64s'" in diff.culprits[0].repro(tmp_path / "words", anonymize=True).message


def test_an_option_that_names_a_node_is_not_called_anonymous(webgpu, tmp_path):
    model = model_of([op("Neg", "x", "a"), op("Abs", "a", "y")], feeds := {"x": rand(0, 4)})
    session = webgpu(model, provider_options={"forceCpuNodeNames": "Neg_a"})
    written = session.diff(feeds, patch={"y": np.negative}).culprits[0].repro(tmp_path, anonymize=True)
    assert (written.anonymous, "provider_options.forceCpuNodeNames" in written.message) == (False, True)


@given(st.sampled_from(["i1", "u1", "i4", "i8", "u8"]).flatmap(lambda dtype: arrays(dtype, 5)), st.integers(0, 3))
def test_random_integers_fit_any_type(value, draw):
    for each in (value, value.astype(ml_dtypes.int4)):
        swapped = _like(each, np.random.default_rng(0), draw)
        assert (swapped.dtype, swapped.shape) == (each.dtype, each.shape)


def test_a_second_command_leaves_no_earlier_reproducer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nodes = [op("Exp", "secret_a", "y"), op("Exp", "secret_b", "z")]
    large, small = np.full(3, 20, np.float16), np.ones(3, np.float16)
    onnx.save(model_of(nodes, {"secret_a": large, "secret_b": large}, outputs="y z"), "m.onnx")
    np.savez("two.npz", secret_a=large, secret_b=large)
    np.savez("one.npz", secret_a=large, secret_b=small)
    assert cli.main(["diff", "m.onnx", "--inputs", "two.npz", "--repro", "bugs"]) == 1
    report, again = tmp_path / "bugs/culprit-2/report.md", ["diff", "m.onnx", "--inputs", "one.npz", "--repro", "bugs"]
    unedited = report.read_bytes()
    report.write_text("my edits")
    assert (cli.main([*again, "--anonymize"]), report.read_text()) == (2, "my edits")
    report.write_bytes(unedited)
    assert cli.main([*again, "--anonymize"]) == 1
    assert [path.name for path in (tmp_path / "bugs").iterdir()] == ["culprit-1"]
    assert b"secret" not in everything_in(tmp_path / "bugs")
