"""Runs a region at fixed sizes: a list of launches on raw addresses."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch

from einsmith.api.library import HOST
from einsmith.api.pytorch import PYTORCH, place_of
from einsmith.ir.dtypes import DType
from einsmith.ir.expr import Tensor
from einsmith.runtime import arenas
from einsmith.runtime.executable import Bound
from einsmith.runtime.layout import known, span
from einsmith.torch.compile.error_flags import DeviceErrorFlags, HostErrorFlags
from einsmith.torch.compile.kernels import Kernel
from einsmith.torch.compile.memory import Lease, arrange
from einsmith.torch.compile.regions import Region
from einsmith.torch.compile.replay import Replayer
from einsmith.torch.compile.sizes import Dim, Formula, Values, value_at
from einsmith.torch.compile.subgraphs import Placed
from einsmith.torch.compile.values import Buffer, View
from einsmith.torch.dtypes import dtype_of

Tensors = Sequence[torch.Tensor]


@dataclass(frozen=True)
class Use:
    """A kernel at one place in a region."""

    placed: Placed
    kernel: Kernel


class Binder:
    """One set of sizes. Equal partitions share their prepared launches."""

    def __init__(self, values: Values) -> None:
        self.values = values
        self.size: Callable[[Dim], int] = cache(partial(value_at, values=values))
        self._bound: dict[object, Bound] = {}

    def symbols(self, placed: Placed) -> dict[str, int]:
        return {symbol.name: self.size(size) for size, symbol in placed.symbols.items()}

    def tensor(self, buffer: Buffer) -> Tensor:
        shape, strides = (tuple(map(self.size, each)) for each in (buffer.shape, buffer.strides))
        return Tensor("", dtype_of(buffer.dtype), shape, strides)

    def bound(self, use: Use, movable: tuple[str, ...]) -> Bound:
        sizes = self.symbols(use.placed)
        key = use.kernel, movable, *sizes.values()
        if key not in self._bound:
            self._bound[key] = use.kernel.executable.bind(sizes, movable=movable)
        return self._bound[key]


@dataclass(frozen=True)
class _Step:
    launch: Callable[..., Any]
    places: list[tuple[int, int]]
    """For each address, a slot and the bytes from that slot's own address."""
    params: list[Callable[[Tensors], Any]]
    faults: int
    """The address of its fault words. On the host, it counts from the call's own."""
    results: dict[str, int]
    """The slots that the vendor library's own results may take over."""


class Runner:
    """Its slots are the region's inputs, then its outputs, then the parts of its arena."""

    def __init__(
        self,
        region: Region,
        uses: Sequence[Use],
        binder: Binder,
        error_flags: DeviceErrorFlags,
        replays: bool,
    ) -> None:
        device = next(iter(region.outputs)).device
        place = place_of(device)
        self._device_error_flags, self._host_error_flags = error_flags, HostErrorFlags()
        self._place_alarm = self._host_error_flags.place if place == HOST else error_flags.place
        self._stream = PYTORCH.stream(place)
        self._expected = [(binder.tensor(seen), b.alignment) for b, seen in region.inputs.items()]
        self._strides = [tensor.strides for tensor, _ in self._expected]
        self._masks = [alignment - 1 for _, alignment in self._expected]
        outputs = [binder.tensor(seen) for seen in region.outputs.values()]
        self._allocators = [PYTORCH.allocator(tensor, place) for tensor in outputs]
        self._slots = {buffer: at for at, buffer in enumerate([*region.inputs, *region.outputs])}
        self._outer = len(self._slots)
        self._leases: list[Lease] = []
        self._last = {view.buffer: at for at, use in enumerate(uses) for view in use.placed.inputs}
        self._steps = [self._step(at, use, binder) for at, use in enumerate(uses)]
        self._offsets, self._bytes = arrange(self._leases)
        arena = Tensor.dense("", DType.UINT8, (self._bytes,))
        self._device_arena = None if place == HOST else PYTORCH.allocator(arena, place)
        self._has_params = any(step.params for step in self._steps)
        is_steady = not any(
            callable(s) for use in uses for s in use.kernel.lowered.sources.values()
        )
        self._replayer = Replayer(device) if replays and is_steady and place != HOST else None

    def __call__(self, given: Tensors) -> list[torch.Tensor]:
        self._device_error_flags.check()
        addresses = [tensor.data_ptr() for tensor in given]
        is_aligned = not any(map(int.__and__, addresses, self._masks))
        if not is_aligned or [tensor.stride() for tensor in given] != self._strides:
            given = [
                _conformed(t, *wanted) for t, wanted in zip(given, self._expected, strict=True)
            ]
            addresses = [tensor.data_ptr() for tensor in given]
        outputs = [allocate() for allocate in self._allocators]
        addresses += [tensor.data_ptr() for tensor in outputs]
        params = [[ask(given) for ask in s.params] for s in self._steps] if self._has_params else []
        if self._device_arena is None:
            host, words = arenas.borrow(self._bytes), self._host_error_flags.blank()
            self._run(addresses, host.address, params, ctypes.addressof(words))
            arenas.give_back(host)
            self._host_error_flags.check(words)
            return outputs
        arena = self._device_arena()  # the allocator hands it out again only in this stream's order
        start = arena.data_ptr()
        if self._replayer is None:
            self._run(addresses, start, params)
        else:
            # A scalar on the host counts by its value, which is among the parameters.
            tensors = zip((*given, *outputs), addresses, strict=True)
            key = start, *(at for tensor, at in tensors if tensor.is_cuda), *map(tuple, params)
            self._replayer.run(key, partial(self._run, addresses, start, params))
        return outputs

    def _run(self, outer: list[int], arena: int, params: list[list[Any]], words: int = 0) -> None:
        slots, stream = outer + [arena + offset for offset in self._offsets], self._stream()
        adopted: dict[int, torch.Tensor] = {}
        for at, step in enumerate(self._steps):
            arguments = [slots[slot] + offset for slot, offset in step.places]
            moved = step.launch(stream, words + step.faults, *arguments, *(params and params[at]))
            for name in step.results.keys() & moved if moved else ():
                slot = step.results[name]
                # It lives until another takes the same bytes' place, by when it has been read.
                adopted[self._offsets[slot - self._outer]] = moved[name]
                slots[slot] = moved[name].data_ptr()

    def _step(self, at: int, use: Use, binder: Binder) -> _Step:
        placed, executable = use.placed, use.kernel.executable
        artifact = executable.artifact
        for buffer in placed.outputs:
            if buffer not in self._slots:
                size = span(binder.tensor(buffer))[1]
                self._slots[buffer] = self._lease(Lease(at, self._last.get(buffer, at), size))
        written = [self._slots[buffer] for buffer in placed.outputs]
        pairs = zip(artifact.outputs, written, strict=True)
        results = {
            t.name: slot for t, slot in pairs if artifact.calls_vendor and slot >= self._outer
        }
        bound = binder.bound(use, tuple(results))
        places = [
            (self._slots[view.buffer], binder.size(view.offset) * view.buffer.dtype.itemsize)
            for view in placed.inputs
        ]
        # An input that only carries a form's loose symbols is never read.
        places += [(0, 0)] * (len(artifact.inputs) - len(places))
        places += [(slot, 0) for slot in written]
        if bound.offsets:
            scratch = self._lease(Lease(at, at, bound.scratch_bytes))
            places += [(scratch, offset) for offset in bound.offsets.values()]
        launch, sources = bound.launch, use.kernel.lowered.sources
        params = [
            self._asker(source if callable(source) else placed.passed[source], binder)
            for source in sources.values()
        ]
        if sources:
            order = [[*sources].index(param.name) for param in artifact.params]
            launch = partial(_with_params, launch, len(places), order)
        return _Step(launch, places, params, self._place_alarm(executable), results)

    def _asker(self, source: Any, binder: Binder) -> Callable[[Tensors], Any]:
        """What gives a parameter's value at each call."""
        if isinstance(source, View):
            return partial(_item, self._slots[source.buffer], binder.size(source.offset))
        if isinstance(source, Formula):
            value = source.at(binder.values)
            return lambda _: value
        return lambda _: source()

    def _lease(self, lease: Lease) -> int:
        self._leases.append(lease)
        return self._outer + len(self._leases) - 1


def _item(slot: int, offset: int, tensors: Tensors) -> Any:
    tensor = tensors[slot]
    return tensor.as_strided((), (), tensor.storage_offset() + offset).item()


def _with_params(launch: Callable[..., Any], count: int, order: list[int], *given: Any) -> Any:
    """Each source is asked once, and a kernel may take its value in several types or none."""
    return launch(*given[: 2 + count], *(given[2 + count + at] for at in order))


def _conformed(tensor: torch.Tensor, wanted: Tensor, alignment: int) -> torch.Tensor:
    """An ATen kernel may lay its result out otherwise than tracing foresaw."""
    shape, strides = tuple(tensor.shape), known(wanted.strides)
    steps = zip(shape, tensor.stride(), strides, strict=True)
    is_alike = all(size == 1 or ours == theirs for size, ours, theirs in steps)
    if not math.prod(shape) or (is_alike and tensor.data_ptr() % alignment == 0):
        return tensor
    copy = torch.empty_strided(shape, strides, dtype=tensor.dtype, device=tensor.device)
    distinct = tuple(slice(None) if step else slice(1) for step in strides)
    copy[distinct].copy_(tensor.detach()[distinct])
    return copy
