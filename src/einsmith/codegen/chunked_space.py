"""The schedules of a chunked recurrence, for any general emitter."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from einsmith.codegen.cpu.schedule import CpuSchedule
from einsmith.codegen.gpu.machine import (
    LATENCY,
    MOST_REGISTERS,
    clock,
    powers,
    resident_blocks,
    tiles,
)
from einsmith.codegen.gpu.schedule import PipelinedSchedule
from einsmith.codegen.simt.collective import least_bytes
from einsmith.codegen.simt.limits import most_warps, shared_limit
from einsmith.codegen.simt.products import panel_bytes
from einsmith.codegen.sizes import round_up
from einsmith.codegen.triton.schedule import TritonSchedule
from einsmith.codegen.triton.split_space import builds_splits
from einsmith.devices.device import Device
from einsmith.ir.dtypes import DType
from einsmith.ir.walk import hint
from einsmith.lower.chunked.kernels import mapping_of, segment_count
from einsmith.lower.chunked.products import instructions, part_count, part_pairs
from einsmith.lower.schedule import Schedule
from einsmith.lower.split_floats import PAIRS, PARTS
from einsmith.plan.chunked.form import ENTRY_STEPS
from einsmith.plan.cost import launch_seconds, loaded_bytes, traffic
from einsmith.plan.group import Group, points
from einsmith.plan.mapping import exact_type

_SEGMENTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_MOST_OPEN = 32
"""The segments that a run-time batch may take."""
_OFFERED, _WORST_SPILLS = 24, 20
_UNFIT = 1.0
"""Seconds, for a tile that the model finds no room for."""


class ChunkedSpace:
    """A subclass gives the tiles, and the seconds of a round of blocks for one chunk."""

    def __init__(
        self, group: Group, device: Device, schedule_type: type[Schedule], language: str
    ) -> None:
        assert group.chunked is not None
        self.group, self.device, self.form = group, device, group.chunked
        self.base = schedule_type("chunked", *mapping_of(group))
        self.length, self.width = points([self.form.time]), points([self.form.width])
        self.depth, self.batch = points([self.form.depth]), points(group.axes[: self.base.rows[0]])
        self.choices = {each.name: (each, dtype) for each, dtype in instructions(group, device)}
        self.is_triton = language == "triton"
        self.instruction = next(
            each
            for each, _ in self.choices.values()
            if not (device.is_gpu and each.is_matrix_unit and not self.is_triton)
            and (not each.is_split or builds_splits(device))
        )
        self._traffic = traffic(group)
        self._sources = loaded_bytes(group.reads) * (2 / 3 if self.form.query else 1)

    def tilings(self) -> Iterator[Schedule]:
        raise NotImplementedError

    def chunk_seconds(self, s: Schedule, blocks: int, reads: bool) -> float:
        """For one chunk of each of so many blocks, with the read or only the state."""
        raise NotImplementedError

    def terms(self, s: Schedule, reads: bool) -> int:
        """The multiplications of one chunk, with those of parts."""
        form, instruction = self.form, self.choices[s.instruction][0]
        depth, made = round_up(self.depth, s.k), part_count(self.group, instruction)
        key, value = (part_count(self.group, instruction, each) for each in (form.key, form.value))

        def pairs(left: int, right: int) -> int:
            return len(part_pairs(left, right, made))

        each = depth * s.n * pairs(key, made if form.has_decays else value)
        if reads and form.query:
            query = part_count(self.group, instruction, form.query)
            each += depth * (s.m * pairs(query, key) + s.n * pairs(query, made))
            each += s.m * s.n * pairs(made, value)
        return s.m * each

    def candidates(self) -> list[Schedule]:
        found = [min(self._segmented(each), key=self.estimate) for each in self.tilings()]
        found = sorted(found, key=self.estimate)[:_OFFERED]
        if not all(isinstance(axis.extent, int) for axis in self.group.axes[:-2]):
            found = [replace(each, split=min(self.device.units, _MOST_OPEN)) for each in found]
        return [*found, replace(found[0], split=1)]

    def _segmented(self, s: Schedule) -> Iterator[Schedule]:
        counts = (each for each in _SEGMENTS if each == 1 or 2 * each <= self.length // s.m)
        return (replace(s, split=each) for each in counts)

    def estimate(self, s: Schedule) -> float:
        device, form, itemsize = self.device, self.form, self.form.dtype.itemsize
        s = replace(s, split=hint(segment_count(self.group, s, device)))
        blocks, chunks = (
            self.batch * tiles(self.width, s.n),
            tiles(tiles(self.length, s.m), s.split),
        )
        held = min(self.choices[s.instruction][1].itemsize, itemsize)
        table = self.batch * self.length * s.m * held * bool(form.has_decays and form.query)
        busy = chunks * self.chunk_seconds(s, blocks * s.split, reads=True)
        seconds = _overlapped(busy, (self._traffic + table) / device.bandwidth)
        seconds += table / device.bandwidth + launch_seconds(device) * (1 + form.has_decays)
        if s.split > 1:
            busy = chunks * self.chunk_seconds(s, blocks * (s.split - 1), reads=False)
            seconds += _overlapped(busy, self._sources * (1 - 1 / s.split) / device.bandwidth)
            states = self.batch * self.depth * self.width * itemsize * s.split
            seconds += launch_seconds(device) + states * (1 + s.split / 6) / device.bandwidth
            seconds += s.split * LATENCY * device.is_gpu
        return seconds

    def neighbours(self, s: Schedule) -> list[Schedule]:
        def distance(other: Schedule) -> int:
            return len(other.chosen().items() - s.chosen().items())

        near = [replace(each, split=s.split) for each in self.tilings()]
        near = [each for each in near if distance(each) <= 2]
        near += [each for each in self._segmented(s) if s.split / 2 <= each.split <= s.split * 2]
        return [each for each in near if each != s and self.estimate(each) < 3 * self.estimate(s)]


def _overlapped(first: float, second: float) -> float:
    return max(first, second) + 0.15 * min(first, second)


class _CpuChunks(ChunkedSpace):
    _SHARE_OF_PEAK, _POINTWISE, _CHUNK_CYCLES = 0.7, 40, 500

    def tilings(self) -> Iterator[Schedule]:
        lanes = self.device.vector_bytes // self.form.dtype.itemsize
        widths = {round_up(tiles(self.width, tiles(self.width, most)), lanes) for most in (64, 128)}
        for name, m, n in itertools.product(self.choices, (16, 32, 64), sorted(widths)):
            yield replace(CpuSchedule.of(self.base), m=m, n=n, k=self.depth, instruction=name)

    def chunk_seconds(self, s: Schedule, blocks: int, reads: bool) -> float:
        device, (_, dtype) = self.device, self.choices[s.instruction]
        multiplying = 2 * self.terms(s, reads) / device.peak(dtype.label) / self._SHARE_OF_PEAK
        copied = s.k * s.n * (0.5 if dtype is self.form.dtype else 2) + s.m * (2 * s.k + 4 * s.n)
        other = copied * self._POINTWISE / 2 + self._CHUNK_CYCLES * device.vector_bytes
        each = (multiplying + other / device.peak(self.form.dtype.label)) * device.units
        return tiles(blocks, device.units) * each


class _ThreadChunks(ChunkedSpace):
    """On FMAs, with each product's operands in shared memory."""

    _SHARE_OF_PEAK, _HELD = 0.4, 96

    def tilings(self) -> Iterator[Schedule]:
        device, base = self.device, self.base
        assert isinstance(base, PipelinedSchedule)
        sizes = powers(16, 32, self.length), powers(16, 64, self.width), powers(16, 128, self.depth)
        for m, n, k, threads in itertools.product(*sizes, (64, 128, 256)):
            warps = min(max(threads // device.warp, 1), most_warps(device))
            if tiles(self.depth, k) <= 8 and threads <= m * m:
                yield replace(base, m=m, n=n, k=k, warps=warps, instruction=self.instruction.name)

    def chunk_seconds(self, s: Schedule, blocks: int, reads: bool) -> float:
        assert isinstance(s, PipelinedSchedule)
        device, itemsize = self.device, self.form.dtype.itemsize
        threads, depth = s.warps * device.warp, round_up(self.depth, s.k)
        shapes = ((s.m, s.n, s.k), (s.m, s.n, s.m), (s.k, s.n, s.m), (s.m, s.m, s.k))
        shared = max(
            panel_bytes(a, k, itemsize) + panel_bytes(b, k, itemsize) for a, b, k in shapes
        )
        shared += least_bytes(threads)
        held = (depth * s.n + s.m * (s.m + s.n)) * itemsize / 4 / threads
        if shared > shared_limit(device):
            return _UNFIT * shared
        together = max(resident_blocks(device, s.warps, 64 + 1.5 * held, shared), 1)
        turns = tiles(blocks, device.units)
        rate = device.peak(self.form.dtype.label) / device.units * self._SHARE_OF_PEAK
        multiplying = 2 * self.terms(s, reads) / rate * (1 + threads * 4 / (s.m * s.n))
        waiting = LATENCY * (1 + 2 * reads) * depth / s.k
        seconds = max(turns * multiplying, tiles(turns, together) * (multiplying + waiting))
        return seconds * max(held / self._HELD, 1) ** 2


class _TritonChunks(ChunkedSpace):
    _PRODUCT_CYCLES, _SHARE_OF_PEAK, _POINTWISE = 450, 0.75, 7
    """Fitted to an H200: the wait for a product, and the operations on each element of a tile."""
    _CRAMPED = 2.7
    """For keys in three parts, which spill registers."""

    def tilings(self) -> Iterator[Schedule]:
        device, base, instruction = self.device, self.base, self.instruction
        assert isinstance(base, PipelinedSchedule)
        base = replace(base, instruction=instruction.name, overlap="pdl" in device.features)
        is_fast = instruction.is_matrix_unit
        base = replace(
            TritonSchedule.of(base), tma="loads" * (is_fast and "tma" in device.features)
        )
        depths = [k for k in powers(16, 256, self.depth) if tiles(self.depth, k) <= 4]
        # Shorter chunks were never faster on an H200, but they need less shared memory.
        sizes = powers(16, 64, self.length)[-2:], powers(16, 128, self.width), depths
        stages = (1, 2, 3) if is_fast and device.target == "cuda" else (1,)
        if is_fast and not builds_splits(device):
            # Triton crashes on the test for a finite state, unless no product has 64 rows.
            k = powers(16, 32, self.depth)[-1]
            for n, warps, count in itertools.product(sizes[1], (4, 8), stages):
                yield replace(base, m=32, n=n, k=k, warps=warps, stages=count, tma="")
            return
        if part_count(self.group, instruction, self.form.key) == len(PARTS):
            # Triton holds such an operand in several layouts. Other tiles spill far more.
            k = powers(16, 64, self.depth)[-1]
            for n in powers(16, 64 if self.depth <= 128 else 32, self.width)[-2:]:
                yield replace(base, m=sizes[0][-1], n=n, k=k, warps=8, tma="")
            return
        for m, n, k, warps, count in itertools.product(*sizes, (4, 8), stages):
            for flip in (False, True)[: 1 + (is_fast and n >= 16 * warps)]:
                yield replace(base, m=m, n=n, k=k, warps=warps, stages=count, flip=flip)

    def chunk_seconds(self, s: Schedule, blocks: int, reads: bool) -> float:
        assert isinstance(s, PipelinedSchedule)
        device, form, (instruction, dtype) = self.device, self.form, self.choices[s.instruction]
        reads &= form.query is not None
        threads, depth = s.warps * device.warp, round_up(self.depth, s.k)
        made = part_count(self.group, instruction)
        sides = [(form.key, depth), (form.value, s.n), *[(form.query, depth)] * reads]
        loaded = s.m * sum(size * exact_type(side).itemsize for side, size in sides if side)
        loaded += s.m * s.m * (2 if dtype is DType.BFLOAT16 and made == 1 else 4) * reads
        written = s.m * sum(
            size * dtype.itemsize * part_count(self.group, instruction, side)
            for side, size in sides
            if side and exact_type(side) is not dtype
        )
        written += made * dtype.itemsize * (s.m * s.m if s.flip else (depth + s.m) * s.n)
        shared = (s.stages * loaded + written) * (1 if s.stages > 1 else s.k / depth)
        shared += s.m * s.n * 2
        held = (depth * s.n * (1 + made / 2) + s.m * (s.m + s.n) * made * reads) / threads
        registers = 50 + held * form.dtype.itemsize / 4 * (1 if instruction.is_matrix_unit else 3)
        if not (together := resident_blocks(device, s.warps, registers + 40, shared)):
            return _UNFIT * shared
        waits = (1 + reads * 2) * (1 if s.m == ENTRY_STEPS else 1.5)
        rate = device.peak(instruction.rate if instruction.is_tf32 else dtype.label) / device.units
        multiplying = 2 * self.terms(s, reads) / rate / self._SHARE_OF_PEAK
        rows = min(s.n if s.flip else min(s.m, s.k), 64)
        multiplying *= 2 if rows < instruction.shape[0] or not instruction.is_matrix_unit else 1
        elements = made * (depth * s.n * (0.4 + 0.6 * reads) + s.m * (s.n + s.m * reads))
        vector = (elements * self._POINTWISE + written / 2) / 128 / clock(device)
        vector *= 1.3 if s.warps > 4 and not s.flip else 1
        waiting = self._PRODUCT_CYCLES * waits * math.sqrt(depth / s.k) / clock(device)
        waiting += LATENCY * (2, 0.7, 0)[min(s.stages, 3) - 1]
        turns = tiles(blocks, device.units)
        is_cramped = part_count(self.group, instruction, form.key) == len(PARTS)
        own = (multiplying + vector) * (self._CRAMPED if is_cramped else 1)
        seconds = max(
            turns * own * 0.85 + turns * waiting / 3, tiles(turns, together) * (own + waiting)
        )
        return seconds * min(max(registers / MOST_REGISTERS * 1.08, 1) ** 3, _WORST_SPILLS)


class _PairChunks(ChunkedSpace):
    """A block for each chunk, which goes through the states in slices."""

    _SHARE_OF_PEAK = 0.4

    def tilings(self) -> Iterator[Schedule]:
        device = self.device
        base = replace(self.base, m=ENTRY_STEPS, instruction=self.instruction.name)
        if not isinstance(base, PipelinedSchedule):
            lanes = device.vector_bytes // self.form.dtype.itemsize
            yield replace(base, n=round_up(min(self.width, 128), lanes), k=min(self.depth, 128))
            return
        is_narrow = self.form.narrow and self.instruction.is_matrix_unit
        sides = (64, 32, 128) if is_narrow else (32, 16, 64) if self.is_triton else (32, 16)
        threads = (128, 256) if is_narrow else (256, 128)
        stages = (2, 3, 1) if is_narrow and device.target == "cuda" else (1,)
        base = replace(base, overlap=self.is_triton and "pdl" in device.features)
        for n, k, count, own in itertools.product((64, *sides), sides, threads, stages):
            n, k = powers(16, n, self.width)[-1], powers(16, k, self.depth)[-1]
            warps = min(max(count // device.warp, 1), most_warps(device))
            yield replace(base, n=n, k=k, warps=warps, stages=own)

    def candidates(self) -> list[Schedule]:
        return list(dict.fromkeys(self.tilings()))[:_OFFERED]

    def estimate(self, s: Schedule) -> float:
        """The same for all, so that the first is the default."""
        device, dtype = self.device, self.choices[s.instruction][1]
        if self.is_triton and not builds_splits(device):
            return _UNFIT  # it crashes on products of 64 rows
        each = 2 * self.depth * self.width + s.m * (self.depth + self.width + s.m)
        each *= len(PAIRS) if self.choices[s.instruction][0].is_split else 1
        busy = 2 * self.batch * self.length * each / device.peak(dtype.label) / self._SHARE_OF_PEAK
        return busy + self._traffic / device.bandwidth + 2 * launch_seconds(device)

    def neighbours(self, s: Schedule) -> list[Schedule]:
        return [
            each for each in self.tilings() if len(each.chosen().items() - s.chosen().items()) == 1
        ]


def chunked_space(
    group: Group, device: Device, schedule_type: type[Schedule], language: str
) -> ChunkedSpace:
    kind: type[ChunkedSpace] = _TritonChunks if language == "triton" else _ThreadChunks
    kind = kind if device.is_gpu else _CpuChunks
    kind = _PairChunks if group.chunked and group.chunked.opposite else kind
    return kind(group, device, schedule_type, language)
