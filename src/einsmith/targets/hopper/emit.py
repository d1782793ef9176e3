"""A kernel as persistent blocks: a producer warp fills rings, and warp groups empty them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from einsmith.devices.device import Device
from einsmith.ir.build import minimum
from einsmith.ir.expr import Axis
from einsmith.lower.tile import Bind, Kernel
from einsmith.targets.hopper.budget import BARRIER_BYTES, GROUP_WARPS, REGISTERS, SLAB, STAGING
from einsmith.targets.hopper.consumer import Consumer
from einsmith.targets.hopper.instructions import Copy, Wgmma
from einsmith.targets.hopper.panels import corner
from einsmith.targets.hopper.pipeline import (
    Fetch,
    Hold,
    Multiply,
    Part,
    Pipeline,
    Repeat,
)
from einsmith.targets.hopper.turns import each_tile
from einsmith.targets.hopper.writer import Writer, header
from einsmith.targets.source import Descriptor, Source

_OWN_NAMES = """memory base warp lane team group row column stagings staging staged words both bits
    parts r c pair slab strip turn share in_use is_owed"""


def emit(kernel: Kernel, device: Device) -> Source:
    pipeline, out = Pipeline(kernel, device), Writer(kernel, device, _OWN_NAMES.split())
    block = _Block(pipeline, out)
    roles = block.roles()
    out.lines = [*block.opening(), *roles]
    helpers = [header("pipeline"), *[header("stream")] * kernel.schedule.stream]
    helpers += (each.definition(name) for each, name in block.instructions.items())
    warps, blocks = (
        GROUP_WARPS * (pipeline.consumers + 1),
        minimum(kernel.block.extent, pipeline.grid),
    )
    return out.source(helpers, warps, blocks, pipeline.shared_bytes)


class _Block:
    def __init__(self, pipeline: Pipeline, out: Writer) -> None:
        self.pipeline, self.out, self.schedule = pipeline, out, pipeline.schedule
        self.instructions: dict[Copy | Wgmma, str] = {}
        self._registers = REGISTERS[pipeline.consumers]
        self._consumer = Consumer(pipeline, out, self._call, self._registers[1])

    def _call(self, instruction: Copy | Wgmma) -> str:
        stem = f"es_{instruction.kind}" if isinstance(instruction, Copy) else "es_wgmma"
        return self.instructions.setdefault(instruction, f"{stem}_{len(self.instructions)}")

    def opening(self) -> list[str]:
        """The lines before the roles, which are known only after them."""
        out, pipeline = self.out, self.pipeline
        out.lines = []
        out.line(
            "extern __shared__ __align__(1024) char memory[];",
            "const unsigned base = __cvta_generic_to_shared(memory);",
            "const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);",
        )
        data, barriers = 0, pipeline.shared_bytes - BARRIER_BYTES
        for ring in pipeline.rings.values():
            kind, name = f"es_ring<{ring.slots}, {ring.bytes}>", self._consumer.ring(ring)
            out.line(f"{kind} {name}{{base + {data}, base + {barriers}}};")
            data, barriers = data + ring.slots * ring.bytes, barriers + 16 * ring.slots
        with out.block("if (warp == 1 && es_elect())"):
            for ring in pipeline.rings.values():
                readers = self.schedule.warps * (2 if ring.is_shared else 1)
                out.line(f"{self._consumer.ring(ring)}.prepare({readers});")
            out.line('asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");')
        with out.block("if (warp == 0 && es_elect())"):
            for descriptor in [each for each in out.parameters if isinstance(each, Descriptor)]:
                out.line(f"es_prefetch({out.map(descriptor)});")
        out.line("__syncthreads();")
        if self.schedule.cluster > 1:
            meeting = "barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;"
            out.line(f'asm volatile("{meeting}" ::: "memory");')
        if self.schedule.overlap:
            out.line('asm volatile("griddepcontrol.launch_dependents;");')
        return out.lines

    def roles(self) -> list[str]:
        with self._role("if (warp < 4)", "dec", 0), self.out.block("if (warp == 0 && es_elect())"):
            with each_tile(self.pipeline, self.out, 1):
                self._produce(self.pipeline.body)
            for ring in self.pipeline.rings.values():
                if ring.is_shared:
                    self.out.line(f"{self._consumer.ring(ring)}.drain();")
        with self._role("else", "inc", 1):
            self._consume()
        return self.out.lines

    @contextmanager
    def _role(self, heading: str, change: str, which: int) -> Iterator[None]:
        with self.out.block(heading):
            if self.pipeline.consumers > 1:
                count = self._registers[which]
                self.out.line(f'asm volatile("setmaxnreg.{change}.sync.aligned.u32 {count};");')
            if self.schedule.overlap:
                self.out.line('asm volatile("griddepcontrol.wait;" ::: "memory");')
            yield

    def _produce(self, parts: tuple[Part, ...]) -> None:
        for part in parts:
            match part:
                case Bind():
                    self.out.bind(part)
                case Hold(fetch=fetch) | Multiply(fetch=fetch):
                    self._fill(fetch)
                case Repeat(loop, body):
                    with self.out.counting(loop.axis, *self.pipeline.ends(loop)):
                        self._produce(body)

    def _fill(self, fetch: Fetch) -> None:
        out, ring, rank = self.out, self._consumer.ring(fetch.ring), Axis("rank", 2)
        out.spellings[rank] = "((int)blockIdx.x % 2)"
        out.line(f"{ring}.reserve({sum(each.bytes for each in fetch.operands.values())});")
        for operand in fetch.operands.values():
            descriptor, is_shared = operand.descriptor, operand.sharers > 1
            assert descriptor is not None
            copy = self._call(Copy(len(descriptor.block), "multicast" if is_shared else "load"))
            row = rank * (operand.rows // 2) if is_shared else 0
            for panel in range(operand.panels):
                offset = out.index(operand.offset + (panel * operand.rows + row) * operand.width)
                at = out.narrow_indices(corner(operand.box, row, panel * operand.columns))
                place = f"{ring}.address() + {offset}, {ring}.full()"
                out.line(f"{copy}({out.map(descriptor)}, {place}, {at});")
        out.line(f"{ring}.advance();")

    def _consume(self) -> None:
        out, pipeline = self.out, self.pipeline
        groups, rows = pipeline.groups, pipeline.slabs * SLAB
        out.line(
            f"const int team = (warp / 4 - 1) / {groups}, group = (warp / 4 - 1) % {groups};",
            "const int lane = threadIdx.x % 32, column = lane % 4 * 2;",
            f"const int row = group * {rows} + warp % 4 * 16 + lane / 4;",
        )
        if pipeline.stagings:
            first = f"base + {pipeline.ring_bytes} + (warp - 4) * {pipeline.stagings * STAGING}"
            out.line(f"const unsigned stagings = {first};", "unsigned staging = 0;")
        if self.schedule.alternate and pipeline.consumers > 1:
            out.line(f"if (warp / 4 == {pipeline.consumers}) es_give_turn(0, 256);")
        if pipeline.teams > 1:
            with out.block("if (team)"):
                self._skip_tile()
        with each_tile(pipeline, out, pipeline.teams):
            self._consumer.tile()
            if pipeline.teams > 1:
                self._skip_tile()
        if pipeline.stagings:
            out.line("es_await_stores<0>();")

    def _skip_tile(self) -> None:
        """Passes over the slots that the other team empties."""
        (ring,) = self.pipeline.rings.values()
        loops = [part.loop for part in self.pipeline.body if isinstance(part, Repeat)]
        steps = loops[0].stop - loops[0].start if loops else 1
        self.out.line(f"{self._consumer.ring(ring)}.skip({self.out.index(steps)});")
