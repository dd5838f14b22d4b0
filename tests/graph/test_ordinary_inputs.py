"""Inputs in any usual form give the same result, and bad ones a message that names the cause."""

import io
import json
import types
import warnings
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import gpuonnx
from gpuonnx.cli import main
from tests.support.graphs import ints, model_of, one_node, op

X, IDS = np.float32([[1, 2.5, 3], [4, 5, -6]]), ints(2, 0)
FEEDS = {"pixels": X, "ids": IDS}
MODEL = model_of([op("Gather", "pixels ids", "y", axis=1)], FEEDS)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class NeedsGradient:
    """Behaves as a torch tensor with requires_grad does."""

    dtype, shape = "torch.float32", X.shape

    def __array__(self, *arguments, **options):
        raise RuntimeError("Can't call numpy() on Tensor that requires grad.")

    def detach(self):
        return types.SimpleNamespace(cpu=lambda: types.SimpleNamespace(dtype=self.dtype, numpy=lambda force: X))


def read_only(array):
    return np.broadcast_to(array, array.shape)


def fed(value, like):
    """What the model receives for an input of the type and shape of `like`."""
    return gpuonnx.Session(one_node("Identity", like)[0], "cpu").run(None, {"x0": value})[0]


@pytest.mark.parametrize(
    "feeds",
    [
        types.MappingProxyType(FEEDS),
        [X, IDS],
        {"pixels": X.tolist(), "ids": (2, 0)},
        {"pixels": np.asfortranarray(X), "ids": ints(0, 9, 2)[::-2]},
        {"pixels": read_only(X), "ids": memoryview(IDS)},
        {"pixels": X.astype(">f4"), "ids": IDS.astype(">i8")},
        {"pixels": NeedsGradient(), "ids": numpy_helper.from_array(IDS)},
    ],
    ids=["mapping", "in order", "lists", "strided", "read-only", "big-endian", "tensors"],
)
def test_any_form_gives_the_same_result_and_no_notice(feeds):
    with warnings.catch_warnings(action="error"):
        diff = gpuonnx.Session(MODEL).diff(feeds)
    assert diff.ok
    assert diff.trace["y"].tolist() == [[3, 1], [-6, 4]]


@pytest.mark.parametrize(
    ("value", "want"),
    [
        (3, np.array(3, np.float32)),
        (0.1, np.array(0.1, np.float16)),
        (7, np.int32([7])),
        (True, np.array(True)),
        ([0, 1], np.array([False, True])),
        ([], ints()),
        (np.float32(2), np.array(2, np.float32)),
        ("é", np.array("é", object)),
        (np.array([b"a", b"\xc3\xa9"]), np.array(["a", "é"], object)),
        ([0.1], np.array([0.1], ml_dtypes.float8_e4m3fn)),
        (np.array([1.5], ml_dtypes.bfloat16).view("V2"), np.array([1.5], ml_dtypes.bfloat16)),
    ],
)
def test_plain_values_take_the_inputs_type(value, want):
    with warnings.catch_warnings(action="error"):
        np.testing.assert_array_equal(fed(value, want), want, strict=True)


@pytest.mark.parametrize(
    ("value", "want"),
    [
        (np.array([0.1, np.inf, np.nan], ">f8"), np.float32([0.1, np.inf, np.nan])),
        (np.int32([-1]), ints(-1)),
        (np.uint8([255]), np.float16([255])),
        (np.float32([2]), ints(2)),
        (np.array([1, 2.5], object), np.float32([1, 2.5])),
        (np.array([1.5], ml_dtypes.bfloat16), np.float16([1.5])),
    ],
)
def test_another_dtype_is_converted_with_a_notice(value, want):
    with pytest.warns(UserWarning, match=f"from {value.dtype.name} to {want.dtype.name}"):
        np.testing.assert_array_equal(fed(value, want), want, strict=True)


@pytest.mark.parametrize(
    ("value", "dtype", "cause"),
    [
        (ints(2**24 + 1), np.float32, "cannot represent"),
        (ints(-1), np.uint64, "cannot represent"),
        (ints(2), bool, "cannot represent"),
        (np.float32([np.nan]), np.int32, "cannot represent"),
        (np.float64([1e39]), np.float32, "cannot represent"),
        ([2**64], np.int64, "not 64-bit numbers"),
        ([None], np.float32, "not 64-bit numbers"),
        (None, np.float32, "is None"),
        ([[1], []], np.float32, "not an array"),
        (["1"], np.float32, "holds text"),
        (np.zeros(1, "f4,f4"), np.float32, "holds void"),
        (np.zeros(1, "M8[s]"), np.int64, "holds datetime"),
        ([1j], np.float32, "holds complex"),
        ([1], object, "needs strings"),
        (np.zeros((1, 1)), np.float32, "its rank is 2, not 1"),
        (np.zeros(2), np.float32, "axis 0 is 2, not 1"),
    ],
)
def test_what_would_change_or_does_not_fit_is_refused(value, dtype, cause):
    with pytest.raises(gpuonnx.InputError, match=f"'x0'.*{cause}"):
        fed(value, np.zeros(1, dtype))


def test_the_only_input_may_be_bare_or_listed():
    session = gpuonnx.Session(one_node("Neg", X)[0])
    for feeds in (X, [X], X.tolist(), list(X)):
        np.testing.assert_array_equal(session.run(None, feeds)[0], -X)


def test_the_callers_arrays_are_neither_changed_nor_kept():
    mine = X.copy()
    diff = gpuonnx.Session(one_node("Identity", X)[0]).diff(mine, patch={"y": lambda y: np.negative(y, out=y)})
    np.testing.assert_array_equal(mine, X)
    assert mine.flags.writeable
    mine[:] = 0
    np.testing.assert_array_equal(diff.trace["x0"], X)


def data_set(path, names, values=(X, IDS)):
    path.mkdir(parents=True)
    for at, (name, value) in enumerate(zip(names, values, strict=False)):
        onnx.save_tensor(numpy_helper.from_array(value, name), path / f"input_{at}.pb")
    onnx.save_tensor(numpy_helper.from_array(X), path / "output_0.pb")


TEXT = json.dumps({name: value.tolist() for name, value in FEEDS.items()}, indent=1)
FILES = {
    "named.npz": lambda path: np.savez_compressed(path, **FEEDS),
    "numbered.npz": lambda path: np.savez(path, X, IDS),
    "My Inputs é.JSON": lambda path: path.write_text(TEXT, "utf-8-sig", newline="\r\n"),
    "from powershell.json": lambda path: path.write_text(TEXT, "utf-16"),
    "named": lambda path: data_set(path, ["ids", "pixels"], [IDS, X]),
    "unnamed": lambda path: data_set(path, ["", ""]),
    "named otherwise": lambda path: data_set(path, ["input.1", "input.2"]),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_or_folder_gives_the_same_result(name):
    FILES[name](Path(name))
    for feeds in (name, Path(name)):
        assert gpuonnx.Session(MODEL).run(None, feeds)[0].tolist() == [[3, 1], [-6, 4]]
    onnx.save(MODEL, "model.onnx")
    assert main(["diff", "model.onnx", "--inputs", name]) == 0


def test_a_single_tensor_may_be_npy_pb_or_json():
    np.save("x.npy", np.asfortranarray(X.astype(">f4")))
    onnx.save_tensor(numpy_helper.from_array(X), "x.pb")
    Path("x.json").write_text(json.dumps(X.tolist()))
    for name in ("x.npy", "x.pb", "x.json"):
        np.testing.assert_array_equal(gpuonnx.Session(one_node("Neg", X)[0]).run(None, name)[0], -X)


def test_a_data_set_counts_past_nine_and_may_hold_a_sequence():
    model, feeds = one_node("Concat", *map(ints, range(12)), axis=0)
    data_set(Path("twelve"), [""] * 12, feeds.values())
    assert gpuonnx.Session(model).run(None, "twelve")[0].tolist() == list(range(12))

    model = model_of([op("ConcatFromSequence", "s", "y", axis=0)], {})
    model.graph.input.append(helper.make_tensor_sequence_value_info("s", 7, None))
    Path("s.pb").write_bytes(numpy_helper.from_list([ints(1), ints(2, 3)]).SerializeToString())
    assert gpuonnx.Session(model, "cpu").run(None, "s.pb")[0].tolist() == [1, 2, 3]


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def checkpoint(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("archive/data.pkl", b"")


NPZ = written(lambda file: np.savez(file, **FEEDS))
PETABYTE = {"descr": "<f4", "fortran_order": False, "shape": (2**48,)}
BAD_FILES = [
    ("a.npz", b"", "it is empty"),
    ("a.npz", NPZ[:200], "cut short"),
    ("a.npz", NPZ.replace(X.tobytes(), bytes(24)), "CRC"),
    ("a.npz", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ("a.npz", written(lambda file: np.savez(file, pixels=np.array([Trap()]))), "pickled Python objects"),
    ("a.npz", written(lambda file: np.savez(file, X)), "holds 1 tensor, but the model needs 'pixels', 'ids'"),
    ("a.npz", written(lambda file: np.savez(file, pixel=X, ids=IDS)), "Did you mean 'pixels'"),
    ("a.npz", written(lambda file: np.savez(file, pixels=X)), "lack 'ids'"),
    ("a.npy", written(lambda file: np.save(file, np.array([Trap()]))), "pickled Python objects"),
    ("a.npy", written(lambda file: np.lib.format.write_array_header_1_0(file, PETABYTE)), "limit for a tensor"),
    ("a.pt", written(checkpoint), "PyTorch checkpoint"),
    ("a.json", b"<!DOCTYPE html>", "HTML"),
    ("a.json", TEXT[:30].encode(), "line 5"),
    ("a.json", b'{"ids": 1, "ids": 2}', "gives 'ids' twice"),
    ("a.json", b"null", "must map input names"),
    ("a.json", b"[" * 100_000, "recursion"),
    ("a.pb", numpy_helper.from_array(X).SerializeToString()[:-3], "cut short"),
    ("a.pb", onnx.TensorProto(dims=[2**48], data_type=1).SerializeToString(), "holds no values"),
]


@pytest.mark.parametrize(("name", "content", "cause"), BAD_FILES, ids=[cause for *_, cause in BAD_FILES])
def test_a_bad_file_exits_2_with_one_line(name, content, cause, capfd):
    onnx.save(MODEL, "model.onnx")
    Path(name).write_bytes(content)
    assert main(["diff", "model.onnx", "--inputs", name]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert cause in line
    assert not Path("unpickled").exists()


def test_a_bad_folder_says_what_is_missing():
    data_set(Path("case/test_data_set_0"), FEEDS)
    Path("case/test_data_set_0/input_0.pb").unlink()
    for folder, cause in [("case", "Choose among its folders 'test_data_set_0'"), ("case/test_data_set_0", "input_0")]:
        with pytest.raises(gpuonnx.InputError, match=cause):
            gpuonnx.Session(MODEL).run(None, folder)
