"""What a window's schedule takes of shared memory, and how long it is expected to run."""

from __future__ import annotations

import math

from einsmith.codegen.gpu.machine import LATENCY, LAUNCH, clock, tiles
from einsmith.codegen.hopper.budget import (
    BARRIER_BYTES,
    GATHER_REGISTERS,
    GATHER_WARPS,
    GROUP_WARPS,
    SLAB,
    aligned,
    slowest,
    staging_bytes,
    tap_batch,
    window_registers,
)
from einsmith.codegen.hopper.instructions import DEPTH_BYTES
from einsmith.codegen.hopper.line_layout import PIECE_BYTES, most_pitch
from einsmith.codegen.hopper.patch import POINT_BYTES
from einsmith.codegen.hopper.schedule import HopperSchedule
from einsmith.codegen.hopper.window import crew_count
from einsmith.codegen.hopper.window_shapes import ATOM_BYTES, WindowShape
from einsmith.devices.device import Device
from einsmith.ir.constants import is_constant
from einsmith.ir.expr import Read
from einsmith.plan.cost import point_operations, size_in_bytes, traffic
from einsmith.plan.group import Group, points

# Fitted to an H200. A multiprocessor's cycles for a wgmma at the least and for each of its columns,
# for a slab's left operand, for a step, and for a lone group's wait between batches of taps.
DOT = 15.1
COLUMN = 0.476
LEFT = 20.8
STEP = 183.0
BATCH = 37.7
# Its cycles for a gather's read, for one whose address needs a division, and for a byte that
# is gathered, copied by TMA or stored.
READ = 0.0748
DIVIDING_READ = 0.515
GATHERED_BYTE = 0.0824
COPIED_BYTE = 0.032
STORED_BYTE = 0.0213
# Its cycles for a result's operation, for each way of storing one, and for an element of a tile
# that the epilogue reads.
OPERATION = 0.00871
BOXED_STORE = 0.0358
RAGGED_STORE = 0.5
STAGED_STORE = 0.109
THREAD_STORE = 0.03
STAGED_READ = 0.185
PAIRED_READ = 0.212
SINGLE_READ = 0.4
# Its cycles for a line that TMA stores, for a line's ends, and for the rest of a tile's epilogue.
LINE = 5.71
LINE_ENDS = 16.4
ENDING = 157.0
# Loads' latencies.
ROUND = 0.4
START = 0.534
COPYING = 1.74
# Bytes that could be moved while a line's ends are written, behind TMA's copy or threads' stores.
MENDING = 268.0
THREAD_MENDING = 421.0
# Ratios: a lone group's epilogue to that of two, the share of its waits that the other team does
# not hide, a tile's time to one team's, and memory's time to the least.
LONE_ENDING = 2.01
EXPOSED = 1.4
SHARING = 0.44
MOVING = 1.12


class WindowCost:
    def __init__(self, group: Group, device: Device, filters: Read, itemsize: int) -> None:
        self.group, self.device, self.itemsize = group, device, itemsize
        self.bytes, self.epilogue = traffic(group), point_operations(group)
        self.filter_bytes = size_in_bytes(filters.tensor)
        self._is_packed_once = is_constant(filters)
        self.stores = len(group.plain_writes)
        self.tile_reads = sum(read.free == set(group.axes) for read in group.reads)

    def steps(self, s: HopperSchedule, shape: WindowShape) -> float:
        return tiles(points(shape.depth), s.k) * shape.outer_steps

    def slots(self, s: HopperSchedule, shape: WindowShape) -> int:
        """The most that shared memory has room for."""
        room = self.device.local_bytes - BARRIER_BYTES
        room -= staging_bytes(2) * (not s.lines or self.group.partials is not None)
        if s.lines:
            store, size = shape.store(_box(s), s.n), shape.result.dtype.itemsize
            line = most_pitch(
                store.length * size, min(store.grain * size, PIECE_BYTES), PIECE_BYTES
            )
            buffers = self.stores + max(self.tile_reads - 1, 0)
            whole = s.m * s.n * shape.results * size * bool(self.tile_reads)
            room -= aligned((1 + s.alternate) * buffers * (max(store.count * line, whole) + 1024))
        patch = aligned((shape.patch(_box(s)).points * 33 // 32 + 16) * s.k * self.itemsize)
        filters = aligned(shape.dots * s.n * s.k * self.itemsize)
        if s.stationary:
            return int(room - self.steps(s, shape) * filters) // patch
        return room // (patch + filters)

    def seconds(self, s: HopperSchedule, shape: WindowShape) -> float:
        device, groups = self.device, max(s.warps // GROUP_WARPS, 1)
        slabs = tiles(s.m, SLAB * groups)
        registers = window_registers(slabs, s.n * shape.sums)
        if registers is None or s.stages > self.slots(s, shape):
            return math.inf
        boxes = math.prod(map(tiles, shape.extents, s.row_box))
        boxes = boxes if s.row_box else tiles(math.prod(shape.extents), s.m)
        count = shape.batch * boxes * tiles(points(shape.cols), s.n)
        turns = tiles(count, device.units)
        steps, depths = self.steps(s, shape), min(s.k, points(shape.depth)) * self.itemsize
        each = shape.dots * slowest(DOT, COLUMN * s.n) + shape.lefts * LEFT
        products = steps * slabs * groups * tiles(depths, DEPTH_BYTES) * each
        batches = tiles(
            shape.lefts * tiles(depths, DEPTH_BYTES), tap_batch(slabs, s.n * shape.sums)
        )
        waits = steps * (STEP + batches * BATCH * s.alternate)
        ending, gathering = self._ending(s, shape), self._gathering(s, shape, registers[0])
        if s.alternate:
            whole = products + waits + LONE_ENDING * ending
            working = slowest(products + waits * EXPOSED, SHARING * whole)
        else:
            working = whole = products + waits + ending
        tile = slowest(working, steps * gathering, self._fetching(s, shape))
        first = max(whole, steps * gathering, tile if not s.alternate else 0) + gathering
        busy = (first + (turns - 1) * tile) / clock(device)
        copying = COPYING * LATENCY + 2 * self.filter_bytes / device.bandwidth
        start = LAUNCH + START * LATENCY + copying * (any(s.staged) and not self._is_packed_once)
        moving = MOVING * self.bytes + count * self._mending(s, shape)
        return slowest(busy, moving / device.bandwidth) + start

    def _mending(self, s: HopperSchedule, shape: WindowShape) -> float:
        """As bytes moved: a tile's writes to parts of atoms, where the cache does not hold them."""
        store, size = shape.store(_box(s), s.n), shape.result.dtype.itemsize
        missing = max(1 - self.device.cache_bytes / size_in_bytes(shape.result.tensor) / 2, 0)
        each = MENDING if s.lines and s.stores_boxes else THREAD_MENDING
        return each * store.count * self.stores * missing * (1 - store.grain * size / ATOM_BYTES)

    def _gathering(self, s: HopperSchedule, shape: WindowShape, registers: int) -> float:
        """The cycles of one step's patch."""
        patch, depth = shape.patch(_box(s)), points(shape.depth)
        reads = patch.points * min(s.k, depth) / patch.width
        held = reads * tiles(patch.width * self.itemsize, 4)
        spare, warps = registers - GATHER_REGISTERS, GATHER_WARPS + s.stationary
        crews = crew_count(s.stages, warps, math.ceil(held / spare))
        rounds = tiles(math.ceil(held), spare * 32 * (warps // crews)) / crews
        is_narrow = shape.groups > 1 and points(shape.depth[-1:]) * self.itemsize <= POINT_BYTES
        if is_narrow and not shape.is_across and self.itemsize == 2 and patch.width >= 4:
            rounds = 1 / s.stages  # no thread waits for its copies
        each = DIVIDING_READ if len(shape.depth) > 1 and depth > s.k else READ
        puts = patch.points * s.k * self.itemsize / POINT_BYTES
        return rounds * ROUND * LATENCY * clock(self.device) + (reads + 2 * puts) * each

    def _fetching(self, s: HopperSchedule, shape: WindowShape) -> float:
        """The cycles of what passes between a tile and the second-level cache."""
        patch, depth = shape.patch(_box(s)), min(s.k, points(shape.depth))
        filters = shape.dots * s.n * s.k * (not s.stationary) / s.cluster
        step = patch.points * depth / patch.share * GATHERED_BYTE + filters * COPIED_BYTE
        results = s.m * s.n * shape.results * shape.result.dtype.itemsize
        ending = results * (self.stores + self.tile_reads) * STORED_BYTE
        return self.steps(s, shape) * step * self.itemsize + ending

    def _ending(self, s: HopperSchedule, shape: WindowShape) -> float:
        """The cycles of a tile's epilogue."""
        store, groups = shape.store(_box(s), s.n), max(s.warps // GROUP_WARPS, 1)
        results = tiles(s.m, SLAB * groups) * SLAB * groups * s.n * shape.results
        results //= 1 + (s.lines and points(shape.cols) <= 8)  # the other columns' work is dropped
        is_aligned = store.grain * shape.result.dtype.itemsize >= PIECE_BYTES
        if s.lines:
            storing, reading = STAGED_STORE + THREAD_STORE * (not s.stores_boxes), STAGED_READ
            lines = store.count * (LINE * s.stores_boxes + LINE_ENDS * (not is_aligned))
        else:
            storing, lines = BOXED_STORE if shape.is_boxed(s) else RAGGED_STORE, 0
            reading = SINGLE_READ if store.is_along_rows else PAIRED_READ
        each = self.epilogue * OPERATION + storing * self.stores + reading * self.tile_reads
        return results * each + lines * self.stores + ENDING


def _box(s: HopperSchedule) -> tuple[int, ...]:
    return s.row_box or (s.m,)
