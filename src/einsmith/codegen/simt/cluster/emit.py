"""Prints a reduction's kernel for a cluster, whose blocks act as one large block.

Tiles are dealt to all the cluster's threads, as `simt` deals them to a block's. In a reduction each
warp writes its total to every block's shared memory, and then folds the totals that it was sent.
"""

from __future__ import annotations

from dataclasses import replace

from einsmith.codegen.gpu.machine import tiles
from einsmith.codegen.simt.c_family import CDialect
from einsmith.codegen.simt.cluster.schedule import WARP, ClusterSchedule
from einsmith.codegen.simt.collective import Exchange, Totals, joined, words_of
from einsmith.codegen.simt.dialect import UINT32, UINT64, BufferParameter
from einsmith.codegen.simt.dialects import cuda
from einsmith.codegen.simt.emit import print_kernel, source_of
from einsmith.codegen.simt.layout import Layout, Spread
from einsmith.codegen.simt.overlap import printer_for
from einsmith.codegen.simt.threads import Cell, LocalAxis, Threads
from einsmith.codegen.source import Source
from einsmith.devices.device import Device
from einsmith.ir.build import apply, identity, select
from einsmith.lower.tile import Kernel, Reduce, steps

_EXPECT = """if (threadIdx.x == 0) {
  const unsigned at = __cvta_generic_to_shared(barrier);
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" :: "r"(at) : "memory");
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
    :: "r"(at), "r"(bytes) : "memory");
}"""
_OPEN = """asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");"""
_MEET = """if (!has_met) asm volatile("barrier.cluster.wait;" ::: "memory");
has_met = true;"""
_SEND = """const unsigned to = __cvta_generic_to_shared(slot);
const unsigned counter = __cvta_generic_to_shared(barrier);
asm volatile("{ .reg .b32 slot, barrier;"
  " mapa.shared::cluster.u32 slot, %0, %2; mapa.shared::cluster.u32 barrier, %1, %2;"
  " st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [slot], %3, [barrier]; }"
  :: "r"(to), "r"(counter), "r"(block), "r"(word) : "memory");"""
_RECEIVE = """const unsigned at = __cvta_generic_to_shared(barrier);
unsigned is_full;
do {
  asm volatile("{ .reg .pred p;"
    " mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], 0;"
    " selp.u32 %0, 1, 0, p; }" : "=r"(is_full) : "r"(at) : "memory");
} while (!is_full);"""
_BARRIER = "unsigned long long* barrier"
DEFINITIONS = {
    "es_expect": (f"void es_expect({_BARRIER}, int bytes)", _EXPECT),
    "es_open": ("void es_open()", _OPEN),
    "es_meet": ("void es_meet(bool& has_met)", _MEET),
    "es_send": (f"void es_send(unsigned* slot, {_BARRIER}, int block, unsigned word)", _SEND),
    "es_receive": (f"void es_receive({_BARRIER})", _RECEIVE),
}


def emit(kernel: Kernel, device: Device) -> Source:
    s = ClusterSchedule.of(kernel.schedule)
    out = printer_for(kernel, device, _dialect(s, device))
    out.count, out.thread = s.all_threads, LocalAxis("thread", s.all_threads)
    reductions = _Reductions(out, s)
    module = print_kernel(out, reductions.reduce)
    module = replace(module, threads=s.warps * WARP)
    source = source_of(module, kernel, device, out.dialect)
    return replace(source, blocks=source.blocks * s.cluster)


def _dialect(s: ClusterSchedule, device: Device) -> CDialect:
    plain, size = cuda(device), s.warps * WARP
    return replace(
        plain,
        thread=f"(blockIdx.x % {s.cluster} * {size} + threadIdx.x % {size})",
        block=f"(blockIdx.x / {s.cluster})",
        heading=f"{plain.heading} __cluster_dims__({s.cluster})",
        definitions={**plain.definitions, **DEFINITIONS},
    )


class _Reductions:
    """Each has its own slots and its own barrier, which counts the bytes that have arrived.

    None is in a loop, so none is used twice. A block receives all that is sent to it before it
    goes on, so no block writes to one that has ended.
    """

    def __init__(self, out: Threads, s: ClusterSchedule) -> None:
        self._blocks, self._warps = s.cluster, s.cluster * s.warps
        folds = [step.tile for step in steps(out.kernel.body) if isinstance(step, Reduce)]
        barriers = out.scratch("barriers", UINT64, len(folds)).name
        self._barriers = {tile: f"{barriers} + {at}" for at, tile in enumerate(folds)}
        for tile, barrier in self._barriers.items():
            out.line(f"es_expect({barrier}, {max(tile.dtype.itemsize, 4) * self._warps});")
        out.line("es_open();", "bool es_has_met = false;")

    def reduce(self, out: Threads, pending: Totals, layout: Layout, spare: int) -> None:
        exchanges = {s: Exchange(out, s.combine, own, None, spare) for s, own in pending.items()}
        slots = {step: self._send(out, step, each) for step, each in exchanges.items()}
        for step, exchange in exchanges.items():
            self._receive(out, step, exchange, slots[step])

    def _send(self, out: Threads, step: Reduce, exchange: Exchange) -> BufferParameter:
        barrier, words = self._barriers[step.tile], words_of(exchange.totals.flat(0))
        lane, warps = out.thread % WARP, self._warps
        slots = out.scratch(f"{step.tile.name}_slots", UINT32, len(words) * warps)
        exchange.run(Spread(WARP, 1, 1, 1))
        # The other blocks must have started. By now this one's loads have hidden that wait.
        out.line("es_meet(es_has_met);")
        with out.when(apply("lt", lane, self._blocks)):
            for at, word in enumerate(words):
                slot = f"{slots.name} + {out.text(at * warps + out.thread // WARP)}"
                out.line(f"es_send({slot}, {barrier}, {out.text(lane)}, {out.text(word)});")
        return slots

    def _receive(
        self, out: Threads, step: Reduce, exchange: Exchange, slots: BufferParameter
    ) -> None:
        total, lane, warps = exchange.totals.flat(0), out.thread % WARP, self._warps
        idle, words = identity(step.combine, total.dtype), words_of(total)
        out.line(f"es_receive({self._barriers[step.tile]});")
        out.set(total, idle)
        with out.counting(tiles(warps, WARP)) as turn:
            sender = turn * WARP + lane
            places = (out.text(at * warps + sender % warps) for at in range(len(words)))
            names = (out.variable("word", UINT32, out.dialect.load(slots, at)) for at in places)
            part = joined([Cell(name, UINT32) for name in names], total.dtype)
            part = select(apply("lt", sender, warps), part, idle)
            out.set(total, apply(step.combine.value, total, part))
        exchange.run(Spread(WARP, 1, 1, 1))
