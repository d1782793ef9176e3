"""A model's file of weights, which its library maps. `runtime/weights.h` reads it.

After a header come the constants, and the first values of any state that is not all zeros.
"""

from __future__ import annotations

import hashlib
import mmap
import struct
import weakref
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from einsmith.backends.driver import ALIGNMENT
from einsmith.codegen.sizes import round_up
from einsmith.ir.expr import Tensor
from einsmith.runtime.codec import FormatError
from einsmith.runtime.launch_plan import BufferKind, LaunchPlan, PlanBuffer
from einsmith.runtime.layout import end_of

_MAGIC, _VERSION = b"EINSMITH", 1
_HEADER = struct.Struct("<8sQQQQ")
"""The magic, the version, the file's size and its two sums. Zeros follow, to `ALIGNMENT`."""
_WORDS_AT_ONCE = 1 << 16

_digests = weakref.WeakKeyDictionary[PlanBuffer, bytes]()


class WeightsFile:
    """Equal bytes are held once, whichever plans read them."""

    def __init__(self, plans: Iterable[LaunchPlan]) -> None:
        self.offsets: dict[PlanBuffer, int] = {}
        """In the file."""
        self.states: dict[PlanBuffer, int] = {}
        """In the block that holds all of the state."""
        self.size, self.state_bytes = ALIGNMENT, 0
        self._parts: dict[bytes, tuple[int, bytes | memoryview]] = {}
        for buffer in dict.fromkeys(buffer for plan in plans for buffer in plan.buffers):
            if buffer.kind is BufferKind.STATE:
                self.states[buffer] = self.state_bytes
                self.state_bytes += round_up(len(buffer.data), ALIGNMENT)
            is_set = buffer in self.states and np.frombuffer(buffer.data, np.uint8).any()
            if is_set or buffer.kind is BufferKind.CONSTANT:
                if buffer not in _digests:
                    _digests[buffer] = hashlib.sha256(buffer.data).digest()
                key = _digests[buffer]
                if key not in self._parts:
                    self._parts[key] = self.size, buffer.data
                    self.size += round_up(len(buffer.data), ALIGNMENT)
                self.offsets[buffer] = self._parts[key][0]

    @cached_property
    def sums(self) -> tuple[int, int]:
        """Fletcher's, over the 64-bit words after the header. C takes them at memory's speed."""
        first = second = 0
        for _, data in self._parts.values():
            for start in range(0, len(data), 8 * _WORDS_AT_ONCE):
                piece = bytes(data[start : start + 8 * _WORDS_AT_ONCE])
                words = np.frombuffer(piece + bytes(-len(piece) % ALIGNMENT), "<u8")
                second += first * len(words) + int(words.cumsum().sum())
                first += int(words.sum())
        return first % 2**64, second % 2**64

    def pieces(self) -> Iterator[bytes | memoryview]:
        yield _HEADER.pack(_MAGIC, _VERSION, self.size, *self.sums).ljust(ALIGNMENT, b"\0")
        for _, data in self._parts.values():
            yield data
            yield bytes(-len(data) % ALIGNMENT)

    def place(self, buffer: PlanBuffer) -> dict[str, Any]:
        """What a manifest says of a constant or a state."""
        return {"offset": self.offsets.get(buffer)}


class MappedWeights:
    """Gives back the buffers that `WeightsFile.place` described, each once."""

    def __init__(self, path: Path, sha256: str) -> None:
        try:
            with path.open("rb") as file:
                self._data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        except OSError as error:
            raise FormatError(f"cannot read {path}: {error.strerror}") from None
        except ValueError:  # it is empty
            self._data = memoryview(b"")
        if hashlib.sha256(self._data).hexdigest() != sha256:
            raise FormatError(f"{path} is truncated, or has changed since it was exported")
        self._buffers: dict[object, PlanBuffer] = {}

    def buffer(self, kind: BufferKind, tensor: Tensor, place: Any) -> PlanBuffer:
        offset, size = place["offset"], end_of(tensor, {})
        if (key := (kind, tensor, offset)) not in self._buffers:
            is_zero = offset is None and kind is BufferKind.STATE
            if not is_zero and not ALIGNMENT <= offset <= len(self._data) - size:
                raise ValueError(f"{tensor.name} lies outside the weights")
            data = np.zeros(size, np.uint8).data if is_zero else self._data[offset:][:size]
            self._buffers[key] = PlanBuffer(kind, tensor, data)
        return self._buffers[key]
