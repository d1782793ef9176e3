"""A model's stored tensors as arrays, with the checks on external data."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

import numpy as np
from onnx import SparseTensorProto, TensorProto, numpy_helper

from einsmith.errors import ProgramError
from einsmith.onnx.elements import OnnxType, element_of
from einsmith.onnx.limits import MAX_ELEMENTS, MAX_RANK, MAX_SPARSE_ELEMENTS, quoted, within
from einsmith.onnx.values import NumpyArray, OnnxTensor


class TensorReader:
    """`path` is the model's file, if it came from one."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self._files: dict[str, Path] = {}
        self._ranges: dict[tuple[Path, int, int], bytes] = {}
        self._taken = Counter[Path]()
        self._sparse_elements = 0

    def dense(self, proto: TensorProto) -> OnnxTensor:
        """Raises `Declined` for a type that is not supported."""
        element, count = element_of(proto.data_type), _count(proto.dims, proto.name)
        try:
            if proto.data_location == TensorProto.EXTERNAL:
                array = self._external(proto, element, count)
            else:
                array = numpy_helper.to_array(proto)
        except (ValueError, TypeError, OverflowError) as error:
            raise ProgramError(f"the tensor {quoted(proto.name)} is damaged: {error}") from None
        if element.dtype.kind == "bool":  # a byte other than 0 or 1 is no bool to a kernel
            array = np.asarray(array.view(np.uint8) != 0)
        return OnnxTensor(array.astype(element.dtype.numpy, copy=False), element)

    def sparse(self, proto: SparseTensorProto) -> OnnxTensor:
        name, count = proto.values.name, _count(proto.dims, proto.values.name)
        self._sparse_elements += count
        within(self._sparse_elements, MAX_SPARSE_ELEMENTS, "the size of the sparse tensors")
        values, indices = self.dense(proto.values), np.asarray(self.dense(proto.indices).content)
        array = np.zeros(count, values.dtype.numpy)
        try:
            flat = np.ravel_multi_index(indices.T, proto.dims) if indices.ndim == 2 else indices
            array[flat] = values.content
        except (ValueError, IndexError, TypeError) as error:
            raise ProgramError(f"the sparse tensor {quoted(name)} is damaged: {error}") from None
        return values.holding(array.reshape(proto.dims))

    def _external(self, proto: TensorProto, element: OnnxType, count: int) -> NumpyArray:
        fields = {entry.key: entry.value for entry in proto.external_data}
        location, size = fields.get("location", ""), -(-count * element.bits // 8)
        start, length = int(fields.get("offset", 0)), int(fields.get("length", size))
        if start < 0 or length < size:
            raise ValueError(f"it needs {size} bytes, and is given {length} from {start}")
        try:
            if location not in self._files:
                self._files[location] = self._located(location)
            raw = self._read(self._files[location], start, size, location)
        except OSError as error:
            cause = "is missing" if isinstance(error, FileNotFoundError) else "cannot be read"
            message = f"the external data {quoted(location)} {cause}: {error.strerror}"
            raise ProgramError(message) from None
        if element.bits >= 8:
            return np.frombuffer(raw, element.numpy).reshape(proto.dims)
        packed = TensorProto(data_type=proto.data_type, dims=proto.dims, raw_data=raw)
        return numpy_helper.to_array(packed)

    def _located(self, location: str) -> Path:
        """A model that is itself a link, as in a hub's cache, may keep data beside its target."""
        about = f"the external data {quoted(location)}"
        if self._path is None:
            raise ProgramError(f"{about} is not loaded: give the model's path, not a ModelProto")
        if not isinstance(location, str) or not location or "\0" in location:
            raise ProgramError(f"{about} is not the name of a file")
        folder, spelt = self._path.parent.resolve(), PureWindowsPath(location)
        file = Path(os.path.realpath(folder / location))
        is_inside = file.is_relative_to(folder) or file.parent == self._path.resolve().parent
        depths = np.cumsum([-1 if part == ".." else 1 for part in spelt.parts] or [0])
        if spelt.anchor or depths.min() < 0 or not is_inside:
            raise ProgramError(f"{about} leaves the model's folder")
        if file.exists() and not file.is_file():  # a pipe would block for ever
            raise ProgramError(f"{about} is not a regular file")
        return file

    def _read(self, file: Path, start: int, size: int, location: str) -> bytes:
        if (file, start, size) not in self._ranges:
            about, total = f"the external data {quoted(location)}", file.stat().st_size
            if start + size > total:
                raise ProgramError(f"{about} is truncated: it ends before its tensors do")
            self._taken[file] += size
            if self._taken[file] > total:  # or else a small file could fill all memory
                raise ProgramError(f"{about} holds tensors that overlap")
            with file.open("rb") as opened:
                opened.seek(start)
                self._ranges[file, start, size] = opened.read(size)
        return self._ranges[file, start, size]


def _count(dims: Sequence[int], name: str) -> int:
    within(len(dims), MAX_RANK, f"the rank of {quoted(name)}")
    if min(dims, default=0) < 0:
        raise ProgramError(f"the tensor {quoted(name)} is damaged: it has a negative size")
    within(math.prod(dims), MAX_ELEMENTS, f"the size of {quoted(name)}")
    return math.prod(dims)
