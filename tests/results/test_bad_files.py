import contextlib
import copy
import errno
import json
import os
import pickle
import random
import stat
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import gpuonnx
from gpuonnx import demo
from tests.results.format_1 import DIFF
from tests.results.shown import explored, shown


def parts_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def rewritten(parts, compression=zipfile.ZIP_STORED):
    """With right checksums, as after editing the file in an archiver."""
    with zipfile.ZipFile("edited", "w", compression) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return "edited"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (demo.MODEL.read_bytes(), "not a run that gpuonnx saved"),
        (pickle.dumps({"a": 1}), "not a run that gpuonnx saved"),
        (b"<!DOCTYPE html><title>404</title>", "not a run that gpuonnx saved"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        *((DIFF.read_bytes()[:end], "is cut short") for end in (3, 35, 100, 5000, -30, -1)),
    ],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
def test_a_foreign_or_truncated_file(content, cause):
    Path("run").write_bytes(content)
    with pytest.raises(gpuonnx.FileError, match=cause):
        gpuonnx.load("run")


def test_other_things_that_are_no_saved_run():
    np.savez("arrays.npz", x=np.ones(2))
    cases = {"arrays.npz": "not a run", "missing": "Cannot read missing", ".": "is a folder", 3: "by a path"}
    for path, cause in {**cases, "a\0b": "cannot be a file's name"}.items():
        with pytest.raises(gpuonnx.FileError, match=cause):
            gpuonnx.load(path)
    with pytest.raises(gpuonnx.FileError, match="was compressed"):
        gpuonnx.load(rewritten(parts_of(DIFF), zipfile.ZIP_DEFLATED))


def test_a_newer_format_asks_for_an_upgrade():
    with pytest.raises(gpuonnx.FileError, match=r"has format 3, from gpuonnx '9\.0'.*Upgrade"):
        gpuonnx.load(rewritten({"gpuonnx.json": json.dumps({"format": 3, "gpuonnx": "9.0"})}))


def test_fields_that_a_later_release_adds_are_passed_over():
    parts = parts_of(DIFF)
    index = json.loads(parts["index.json"])
    index["later"] = index["samples"][0]["run"]["steps"][0]["later"] = [1]
    assert shown(gpuonnx.load(rewritten(parts | {"index.json": json.dumps(index)}))) == shown(gpuonnx.load(DIFF))


def test_a_flipped_bit_is_never_shown_as_a_value(flawed):
    flawed.save("run")
    content = bytearray(Path("run").read_bytes())
    content[content.index(flawed.trace["/attention/Softmax_output"].tobytes()) + 100] ^= 1
    Path("run").write_bytes(content)
    loaded = gpuonnx.load("run")
    with pytest.raises(gpuonnx.FileError, match="fails its checksum"):
        loaded.trace["/attention/Softmax_output"]
    assert "fails its checksum" in str(explored(loaded))


def test_an_attribute_cannot_lead_to_another_file():
    Path("other").write_bytes(bytes(4))
    tensor = onnx.TensorProto(data_type=1, dims=[1], data_location=onnx.TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="other")
    parts = parts_of(DIFF)
    blob = next(
        node["attributes"] for node in json.loads(parts["index.json"])["model"]["nodes"] if "attributes" in node
    )
    parts[blob] = onnx.NodeProto(attribute=[onnx.helper.make_attribute("value", tensor)]).SerializeToString()
    with pytest.raises(gpuonnx.FileError, match="refers to another file"):
        gpuonnx.load(rewritten(parts)).save("again")


def flip_bytes(content, chance):
    content = bytearray(content)
    for _ in range(chance.randint(1, 4)):
        at = chance.randrange(len(content) + 1)
        content[at : at + chance.choice([0, 1, 1, 1, 9])] = chance.randbytes(chance.choice([0, 1, 1, 1]))
    return bytes(content)


def mutated_bytes(chance):
    content = DIFF.read_bytes()
    start = chance.choice([0, content.index(b"PK\x01\x02"), len(content) - 22])  # the whole, its directory, its end
    Path("edited").write_bytes(content[:start] + flip_bytes(content[start:], chance))
    return "edited"


def mutated_part(chance):
    parts = parts_of(DIFF)
    name = chance.choice(list(parts))
    return rewritten(parts | {name: flip_bytes(parts[name], chance)})


def slots(holder):
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        yield holder, key
        if isinstance(value, dict | list):
            yield from slots(value)


def mutated_index(chance):
    """Mostly with another value of the same type, which passes the schema."""
    parts = parts_of(DIFF)
    index = json.loads(parts["index.json"])
    for _ in range(chance.randint(1, 3)):
        places = list(slots(index))
        holder, key = chance.choice(places)
        alike = [other[at] for other, at in places if type(other[at]) is type(holder[key])]
        peers = [other[at] for other, at in places if at == key]
        odd = [None, -1, 0, 2**40, 10**30, 1e308, float("nan"), "", "\ud800", [], {}, True]
        if chance.random() < 0.2:
            del holder[key]
        else:
            holder[key] = copy.deepcopy(chance.choice(chance.choice([alike, peers, peers, odd])))
    return rewritten(parts | {"index.json": json.dumps(index)})


def use(result, original):
    """Each use is tried, whether or not an earlier one found the damage."""
    uses = [repr, explored, lambda each: each.table, lambda each: each.save("again")]
    uses += [lambda each: json.dumps(each.to_dict())] if isinstance(result, gpuonnx.Diff) else []
    for name in getattr(result, "samples", ()):
        uses.append(lambda each, name=name: explored(gpuonnx.compare(original, each.samples[name])))
    for each_use in uses:
        with contextlib.suppress(gpuonnx.Error):
            each_use(result)


@pytest.mark.parametrize("mutated", [mutated_bytes, mutated_part, mutated_index])
def test_a_mutated_file_ends_in_a_result_or_an_error(mutated):
    original, opened = gpuonnx.load(DIFF).samples["small"], 0
    count = 2000 if os.environ.get("HYPOTHESIS_PROFILE") == "thorough" else 30
    for seed in range(count):
        try:
            result = gpuonnx.load(mutated(random.Random(seed)))
        except gpuonnx.Error:
            continue
        print("seed", seed)
        use(result, original)
        opened += 1
    assert 0 < opened < count


KILLED = """
import sys, gpuonnx
from gpuonnx.results.file.archive import Writer
def stall(self, name, content, write=Writer.document):
    if name == "index.json":
        print("midway", flush=True)
        sys.stdin.read()
    write(self, name, content)
Writer.document = stall
gpuonnx.load(sys.argv[1]).save("run")
"""


def test_killing_a_save_midway_leaves_the_earlier_file_whole(flawed):
    flawed.save("run")
    earlier = Path("run").read_bytes()
    with subprocess.Popen([sys.executable, "-c", KILLED, DIFF], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdout.readline().strip() == b"midway"
        child.kill()
    (partial,) = Path().glob(".gpuonnx-*.part")
    assert partial.stat().st_size > 0
    assert Path("run").read_bytes() == earlier
    assert gpuonnx.load("run").culprits == flawed.culprits


@pytest.mark.parametrize("share", [0, 0.5, 0.999])
@pytest.mark.parametrize("method", ["save", "to_html"])
def test_a_disk_without_room_loses_nothing(flawed, healthy, method, share):
    resource = pytest.importorskip("resource")
    getattr(flawed, method)("whole")
    getattr(healthy, method)("run")
    earlier, limits = Path("run").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(share * Path("whole").stat().st_size), limits[1]))
    try:
        with pytest.raises(gpuonnx.FileError, match=r"Cannot write run: .+\. The earlier file is as it was"):
            getattr(flawed, method)("run")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (Path("run").read_bytes(), sorted(os.listdir())) == (earlier, ["run", "whole"])  # noqa: PTH208
    getattr(flawed, method)("run")
    assert Path("run").read_bytes() == Path("whole").read_bytes()


@pytest.mark.parametrize(
    ("trouble", "raised"),
    [(OSError(errno.ENOSPC, "No space left on device"), gpuonnx.FileError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failure_at_the_last_moment_leaves_no_file(flawed, monkeypatch, trouble, raised):
    def fail(descriptor):
        raise trouble

    monkeypatch.setattr(os, "fsync", fail)  # where a network drive reports that it is full
    with pytest.raises(raised, match=getattr(trouble, "strerror", None)):
        flawed.save("run")
    assert list(Path().iterdir()) == []


def test_a_place_that_cannot_be_written(flawed):
    for path, cause in {"no/such/run": "does not exist", ".": "is a folder", "n" * 300: "Cannot write"}.items():
        with pytest.raises(gpuonnx.FileError, match=cause):
            flawed.save(path)
    assert list(Path().iterdir()) == []


@pytest.mark.skipif(os.name != "posix", reason="needs links, pipes and file modes")
def test_saving_keeps_a_link_a_mode_and_a_pipe(flawed):
    Path("private").touch(0o600)
    Path("link").symlink_to("private")
    flawed.save("link")
    assert Path("link").is_symlink()
    assert stat.S_IMODE(Path("private").stat().st_mode) == 0o600
    assert gpuonnx.load("private").culprits
    os.mkfifo("pipe")
    with pytest.raises(gpuonnx.FileError, match="not a plain file"):
        flawed.save("pipe")
