"""A skinny kernel: each block finds its product, and runs it between the bundle's phases."""

from __future__ import annotations

from contextlib import nullcontext

from einsmith.codegen.hopper.instructions import PTX_TYPES
from einsmith.codegen.hopper.skinny.parts import USUAL_REGISTERS, SkinnyParts, SkinnyProduct
from einsmith.codegen.hopper.skinny.phases import Phases
from einsmith.codegen.hopper.skinny.product import OWN_NAMES, ProductWriter
from einsmith.codegen.hopper.skinny.sums import SumWriter
from einsmith.codegen.hopper.writer import Writer, header
from einsmith.codegen.source import Settled, Source
from einsmith.devices.device import Device
from einsmith.ir.build import TRUE
from einsmith.ir.walk import find
from einsmith.lower import tile
from einsmith.plan.cost import size_in_bytes

_WAIT = 'asm volatile("griddepcontrol.wait;" ::: "memory");'
_LINE = 128
_SMALL_TENSOR = 1 << 15
_MMA = """\
ES_INLINE void es_mma(float* sums, unsigned* upper, unsigned* lower, unsigned* b) {{
  asm("mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32"
      " {{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1]), "r"(b[0]), "r"(b[1]));
}}"""


def emit(kernel: tile.Kernel, device: Device) -> Source:
    parts, out = SkinnyParts(kernel), Writer(kernel, device, OWN_NAMES)
    s = parts.schedule
    out.restrict = ""  # ptxas moves a load of read-only memory up past the wait for its writer
    phases = Phases(out, device, s.warps)
    _declare(parts, out)
    registers = 0
    for product in parts.products:
        is_whole = product.condition is TRUE
        with nullcontext() if is_whole else out.block(f"if ({out.value(product.condition)})"):
            registers = max(registers, _write(parts, product, out, phases))
    for phase in parts.checks:
        phases.call(phase)
    kind = PTX_TYPES[parts.products[0].dots[0].a.dtype]
    helpers = [header("runs"), header("skinny"), _MMA.format(kind=kind)]
    blocks = kernel.block.extent * s.cluster
    resident = max(device.registers // (32 * s.warps * max(registers, USUAL_REGISTERS)), 1)
    return out.source(helpers, s.warps, blocks, parts.shared_bytes, phases.functions, resident)


def _declare(parts: SkinnyParts, out: Writer) -> None:
    s = parts.schedule
    out.line(
        "extern __shared__ __align__(16) char memory[];",
        f"float* const parts = (float*)(memory + {parts.offsets[None]});",
        "const int warp = threadIdx.x / 32, line = threadIdx.x % 32 / 4, lane = threadIdx.x % 4;",
        f"const int slice = warp % {s.depth_warps}, top = warp / {s.depth_warps} * {16 * s.slabs};",
        f"const int rank = blockIdx.x % {s.cluster};",
    )
    for tensor in parts.kernel.local:
        kind, name = out.cuda.element(tensor.dtype), out.buffer(tensor).name
        out.line(f"{kind}* const {name} = ({kind}*)(memory + {parts.offsets[tensor]});")
    out.bind_block(f"blockIdx.x / {s.cluster}")
    if s.cluster > 1:
        out.line("es_cluster_arrive();")
    if s.overlap:
        weights = find(tile.Load, *(dot.a for each in parts.products for dot in each.dots))
        names = tuple(dict.fromkeys(load.tensor.name for load in weights))
        out.parameters[Settled(names)] = "int settled"
        out.line(f"if (!settled) {_WAIT}")


def _write(parts: SkinnyParts, product: SkinnyProduct, out: Writer, phases: Phases) -> int:
    """Gives the registers that it needs at least."""
    s = parts.schedule
    for step in product.binds:
        out.bind(step)
    loop, sums = ProductWriter(s, product, out), SumWriter(parts, product, out)
    _prefetch_small_tensors(parts, product, out)
    loop.read_first_lefts()
    if s.overlap:
        out.line(_WAIT, 'asm volatile("griddepcontrol.launch_dependents;");')
    for phase in parts.prologues:
        phases.call(phase)
        out.line("__syncthreads();")
    loop.read_first_rights()
    sums.load_early()
    loop.run()
    sums.store(loop.row("j / 2"))
    for phase in product.epilogues:
        out.line("__syncthreads();")
        phases.call(phase)
    return loop.registers


def _prefetch_small_tensors(parts: SkinnyParts, product: SkinnyProduct, out: Writer) -> None:
    """A norm's weights would otherwise come from main memory, while the whole block waits."""
    kernel = parts.kernel
    loads = find(tile.Load, *tile.expressions((*parts.prologues, *product.epilogues)))
    for tensor in dict.fromkeys(load.tensor for load in loads):
        size, is_fixed = size_in_bytes(tensor), all(isinstance(n, int) for n in tensor.shape)
        is_dense = tensor.strides == tensor.dense("", tensor.dtype, tensor.shape).strides
        if tensor not in kernel.local and is_fixed and is_dense and 0 < size <= _SMALL_TENSOR:
            out.line(f"es_prefetch_lines({out.buffer(tensor).name}, {-(-size // _LINE)});")
