"""The persistent tile scheduler: the order in which a block takes its tiles, and stream-K."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from einsmith.codegen.hopper.parts import PipelineLoop
from einsmith.codegen.hopper.pipeline import Pipeline
from einsmith.codegen.hopper.writer import Writer
from einsmith.ir.dtypes import FLOAT32, INT32, INT64
from einsmith.ir.expr import Tensor, as_expr
from einsmith.ir.linear import bounds
from einsmith.ir.walk import hint


@contextmanager
def each_tile(pipeline: Pipeline, out: Writer, teams: int) -> Iterator[None]:
    """The block's tiles, or every other one of them for one of two teams."""
    block, grid = pipeline.kernel.block, pipeline.grid
    dtype = INT32 if bounds(block.extent)[1] < 2**30 else INT64
    kind, total = out.cuda.type_name(dtype), out.value(as_expr(block.extent), dtype)
    # Mirrored turns could leave one block of a cluster with a tile more than the other.
    is_mirrored = pipeline.is_chain and pipeline.is_uneven and pipeline.schedule.cluster == 1
    if pipeline.schedule.stream:
        (loop,) = (part.loop for part in pipeline.body if isinstance(part, PipelineLoop))
        shares = f"es_shares<{grid}, {pipeline.schedule.cluster}>"
        heading = f"for ({shares} share({total}, {out.index(loop.stop)}); share.next();)"
        place = "share.tile"
    elif is_mirrored and hint(block.extent) > grid:
        # Work that grows along the grid evens out when each tile is followed by its mirror.
        onward = f"turn += turn % 2 ? {2 * grid - 1} : 1"
        heading = f"for ({kind} turn = 2 * blockIdx.x; turn < {total}; {onward})"
        place = f"(turn % 2 ? {total} - 1 - turn / 2 : turn / 2)"
    else:
        first = "blockIdx.x" + f" + team * {grid}" * (teams > 1)
        heading = f"for ({kind} turn = {first}; turn < {total}; turn += {teams * grid})"
        place = "turn"
    out.line("#pragma unroll 1")
    with out.block(heading):
        out.bind_block(place)
        yield


def join_shares(pipeline: Pipeline, out: Writer, totals: list[str]) -> None:
    """The block with a tile's first steps hands its sums to the next, which finishes the tile."""
    kernel, s, device = pipeline.kernel, pipeline.schedule, pipeline.device
    sums = Tensor.dense(f"{kernel.name} shares", FLOAT32, (device.units, len(totals), s.m * s.n))
    data, flags = (out.scratch(each) for each in (sums, s.stream_flags(kernel.name, device)))
    each = s.m * s.n // s.warps

    def slot(block: str) -> str:
        return f"{block} * {s.warps} + warp"

    def places(block: str) -> Iterator[tuple[str, str]]:
        for at, total in enumerate(totals):
            yield total, f"{data} + (({slot(block)}) * {len(totals)} + {at}) * {each}"

    with out.block("if (share.is_unfinished())"):
        out.line(*(f"es_hand_over({total}, {place});" for total, place in places("blockIdx.x")))
        out.line(f"es_raise({flags} + {slot('blockIdx.x')});", "continue;")
    with out.block("if (share.start)"):
        before = f"(blockIdx.x - {s.cluster})"
        out.line(f"es_await_flag({flags} + {slot(before)});")
        out.line(*(f"es_take_over({total}, {place});" for total, place in places(before)))
