"""Loads external data. Large files are memory-mapped, so their weights are never copied."""

import mmap
import os
from functools import cache
from pathlib import Path, PureWindowsPath

import numpy as np
import onnx
import onnx_ir as ir

from gpuonnx.errors import ModelError
from gpuonnx.graph.io.file_formats import HEAD, PLACEHOLDERS, foreign_kind

# Smaller files are read: on Windows, a mapped file cannot be overwritten.
SMALLEST_MAPPED = 64 << 20
# Each mapping holds a file descriptor, and some exporters write a file for each weight.
_MAX_MAPPED = os.sysconf("SC_OPEN_MAX") // 4 if hasattr(os, "sysconf") else 4096


def attach_external_data(model: ir.Model, path: Path | None) -> "list[DataFile]":
    """Replace every external tensor in the model with its data, and return the files."""
    files = _Files(path)
    graphs = [*model.graphs(), *(g for f in model.functions.values() for g in (f.graph, *f.subgraphs()))]
    for graph in graphs:
        for value in graph.initializers.values():
            if isinstance(value.const_value, ir.ExternalTensor):
                value.const_value = files.tensor(value.const_value)
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if isinstance(attribute.value, ir.ExternalTensor):
                    node.attributes[name] = ir.AttrTensor(name, files.tensor(attribute.value))
                elif attribute.type == ir.AttributeType.TENSORS and attribute.value:
                    tensors = [files.tensor(t) if isinstance(t, ir.ExternalTensor) else t for t in attribute.value]
                    node.attributes[name] = ir.AttrTensors(name, tensors)
    return list(files.by_location.values())


class DataFile:
    def __init__(self, path: Path, may_map: bool) -> None:
        self.path = path
        with path.open("rb") as file:
            self._status = os.fstat(file.fileno())
            self.is_mapped = may_map and self._status.st_size >= SMALLEST_MAPPED
            self.content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if self.is_mapped else file.read()

    def require_unchanged(self) -> None:
        """After an edit in place, GPU and CPU would see different weights, and reading past the end would crash."""
        try:
            now, then = self.path.stat(), self._status
        except OSError:
            return  # a mapping stays valid after its file is deleted
        if os.path.samestat(now, then) and (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns):
            raise changed_file(self.path)

    def require_same_on_disk(self) -> None:
        """Check that the path still holds the same data, for a runtime that opens the file itself."""
        try:
            now = self.path.stat()
            if _stamp(now) != _stamp(self._status) and not self._has_same_content(now):
                raise changed_file(self.path)
        except OSError as error:
            raise changed_file(self.path) from error

    def _has_same_content(self, now: os.stat_result) -> bool:
        if self.is_mapped:  # a mapping changes with its file, so the old content is unknown
            return _stamp(now)[:-1] == _stamp(self._status)[:-1]
        is_same = self.path.read_bytes() == self.content
        self._status = now if is_same else self._status
        return is_same


def changed_file(path: str | Path) -> ModelError:
    return ModelError(f"The file {path} has changed since the Session read it. Make a new Session.")


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    """Identifies a version of a file. A copy may preserve mtime, but not ctime."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class _Files:
    def __init__(self, model: Path | None) -> None:
        self._model = model
        self.by_location: dict[str, DataFile] = {}
        self._mapped = 0

    def tensor(self, stored: ir.ExternalTensor) -> ir.TensorProtocol:
        location, start = str(stored.location), stored.offset or 0
        subject = f"The weight {stored.name!r} is stored in {location!r}"
        if location not in self.by_location:
            self.by_location[location] = self._open(location, subject)
        file = self.by_location[location]
        if min(stored.shape.numpy(), default=0) < 0 or stored.length not in (None, 0, stored.nbytes):
            given = f"{stored.dtype.name.lower()}{stored.shape}"
            raise ModelError(f"{subject} with a length of {stored.length} bytes, which does not fit {given}.")
        # Offsets may point into a file of any format, so refuse only placeholders such as Git LFS pointers.
        if (kind := foreign_kind(file.content[:HEAD])) in PLACEHOLDERS.values():
            raise ModelError(f"{subject}, but that file is {kind}")
        if start + stored.nbytes > len(file.content):
            sizes = f"it has {len(file.content):,} bytes, and needs at least {start + stored.nbytes:,}"
            raise ModelError(f"{subject}, but that file is cut short: {sizes}.")
        content = memoryview(file.content)[start : start + stored.nbytes]
        decoded = cache(lambda: _decoded(stored, content))

        def read() -> ir.TensorProtocol:
            if file.is_mapped:
                file.require_unchanged()
            return decoded()

        return ir.LazyTensor(read, stored.dtype, stored.shape, name=stored.name)

    def _open(self, location: str, subject: str) -> DataFile:
        if self._model is None:
            raise ModelError(f"{subject}. Pass the model's path, so that the file can be found.")
        folder, written = self._model.parent, PureWindowsPath(location)  # which knows both separators
        path = folder.joinpath(*written.parts)
        try:
            if written.anchor or ".." in written.parts or not _belongs(path.resolve(), self._model):
                raise ModelError(f"{subject}, which leads outside the model's folder. Such a file is never read.")
            if not path.is_file():
                raise ModelError(f"{subject}, but there is no such file in {folder}. Keep it beside the model.")
            file = DataFile(path, may_map=self._mapped < _MAX_MAPPED)
        except OSError as error:
            raise ModelError(f"{subject}, which cannot be read: {error.strerror}.") from error
        self._mapped += file.is_mapped
        return file


def _belongs(target: Path, model: Path) -> bool:
    """In a Hugging Face cache, the model and its data are both links into one other folder."""
    return target.is_relative_to(model.parent.resolve()) or target.parent == model.resolve().parent


def _decoded(stored: ir.ExternalTensor, content: memoryview) -> ir.TensorProtocol:
    shape = stored.shape.numpy()
    if stored.dtype.bitwidth < 8:
        packed = onnx.TensorProto(dims=shape, data_type=stored.dtype, raw_data=bytes(content))
        return ir.Tensor(ir.serde.deserialize_tensor(packed).numpy(), stored.dtype)
    array = np.frombuffer(content, stored.dtype.numpy()).reshape(shape)
    return ir.Tensor(np.require(array, requirements="A"), stored.dtype)
