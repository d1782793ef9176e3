"""Whether a schedule fits a group. A pasted or stored one may be for another program."""

from __future__ import annotations

import math
from dataclasses import replace

from einsmith.devices.device import Device
from einsmith.errors import ProgramError
from einsmith.lower.chunked.kernels import chunked_problem
from einsmith.lower.parts import most_turns
from einsmith.lower.phases import MOST_PHASES
from einsmith.lower.ragged import ragged_problem
from einsmith.lower.recurrent.validate import recurrence_problem
from einsmith.lower.schedule import LARGEST_TILE, Schedule, size_problem
from einsmith.lower.split_floats import is_split
from einsmith.lower.staging import MODES, operands, plain_read
from einsmith.lower.winograd import winograd_problem
from einsmith.plan.chain import chain
from einsmith.plan.contraction import oriented
from einsmith.plan.group import Group, points
from einsmith.plan.mapping import usable
from einsmith.plan.recurrent.group import RecurrenceGroup
from einsmith.plan.scan import running_fold
from einsmith.plan.states import state_of

_MOST_COPIES = 1024


def validate(group: Group, schedule: Schedule, device: Device) -> None:
    if schedule.apart and group.partials and group.partials.apart:
        group, schedule = group.without_partials, replace(schedule, apart=False)
    if group.kind == "ragged":
        problem = ragged_problem(group, schedule, device)
    elif isinstance(group, RecurrenceGroup):
        problem = recurrence_problem(group, schedule, device)
    elif group.kind == "chunked":
        problem = chunked_problem(group, schedule, device)
    else:
        problem = _shape_problem(group, schedule, device)
        problem = problem or _skeleton_problem(group, schedule, device)
    if problem := problem or schedule.option_problem() or _packing_problem(group, schedule):
        raise misfit(device, problem)


def misfit(device: Device, problem: str) -> ProgramError:
    return ProgramError(f"the config does not fit this program on {device.target}: {problem}")


def _packing_problem(group: Group, s: Schedule) -> str:
    if s.winograd_side:
        return winograd_problem(group, s)
    if "panels" not in s.staged and not s.panel_shape:
        return ""
    found = oriented(group, tuple(group.axes[at] for at in s.rows))
    if found is None or s.skeleton != "contract" or s.col_box or s.depth_box:
        return "only the plain tiles of a product are packed in panels"
    rights = {plain_read(each.b) or each.b for each in found.products}
    if rights != {
        x for x, mode in zip(operands(group), s.staged, strict=False) if mode == "panels"
    }:
        return "`panel` goes with `panels` for each right operand, and for no other"
    if len(s.panel_shape) != 2 or s.n % s.panel_shape[0] or s.k % s.panel_shape[1]:
        return "`panel` is a count of columns that divides `n`, and one of terms that divides `k`"
    return ""


def _shape_problem(group: Group, s: Schedule, device: Device) -> str:
    for positions, axes in ((s.rows + s.cols + s.phases, group.axes), (s.depth, group.reduced)):
        if len(set(positions)) < len(positions) or not set(positions) <= set(range(len(axes))):
            return "it names axes that the kernel does not have"
    sizes = (s.m, s.n, s.k, s.repeat, s.split, s.unroll, s.swizzle, s.turns)
    if problem := size_problem(*sizes, *s.row_box, *s.col_box, *s.depth_box, s.resident + 1):
        return problem
    has_dots = s.skeleton in ("contract", "chain")
    largest = max(s.m * s.n, s.m * s.k, s.n * s.k) if has_dots else s.m * s.n * s.k
    largest //= 8 if s.skeleton == "contract" and not device.is_gpu else 1  # done in strips
    if largest > LARGEST_TILE or s.repeat * s.unroll > _MOST_COPIES:
        return "its tile is too large"
    extents = [group.axes[at].extent for at in s.phases]
    counts = [extent if isinstance(extent, int) else math.inf for extent in extents]
    if counts and (not s.takes_phases or s.skeleton != "contract" or s.split > 1):
        return "only a product on Hopper that is not split keeps a sum for each phase"
    if s.phase_box:
        pairs = zip(counts, s.phase_box, strict=False)
        if len(s.phase_box) != len(counts) or any(side < 1 or n % side for n, side in pairs):
            return "a box of phases has a side for each axis, which divides it"
        if s.bundled:
            return "a bundle's tiles take all of their phases"
    if math.prod(s.phase_box or counts) > MOST_PHASES:
        return f"a tile has a fixed number of phases, up to {MOST_PHASES}"
    if s.threads or s.buffers or s.shuffled != 1:
        return "only a recurrence has `threads`, `buffers` and `shuffled`"
    if s.depth_box and s.skeleton != "contract":
        return "only a product cuts its depth into boxes"
    dims = (s.row_box, s.rows, s.m), (s.col_box, s.cols, s.n), (s.depth_box, s.depth, s.k)
    for box, axes_on, size in dims:
        if box and (len(box) != len(axes_on) or math.prod(box) != size or s.repeat > 1):
            return "a box must have a side for each axis, and fill its tile dimension"
    if not set(s.staged) <= set(MODES) or len(s.staged) > len(operands(group)):
        return "it stages operands that the kernel does not have"
    if s.split * s.sharers > 1 and not state_of(group):
        return "this reduction cannot be split"
    if s.interleave and (s.skeleton != "reduce" or s.row_box or s.repeat > 1 or group.partials):
        return "only the plain rows of a reduction interleave"
    is_plain = s.repeat == 1 and not (has_dots or s.col_box or group.partials or any(s.staged))
    if s.align != 1 and not (is_plain and 1 < s.align <= LARGEST_TILE):
        return "only the plain tiles of a map, a reduction or a scan are aligned"
    if s.apart:
        return "it has no partial sums to leave to another kernel"
    if s.turns > most_turns(group, s):
        return "its blocks cannot carry partial sums through so many tiles"
    return ""


def _skeleton_problem(group: Group, s: Schedule, device: Device) -> str:
    rows, cols = (tuple(group.axes[at] for at in side) for side in (s.rows, s.cols))
    if s.skeleton != group.kind and (s.skeleton, group.kind) != ("contract", "reduce"):
        return f"the kernel is a {group.kind}, not a {s.skeleton}"
    if s.skeleton in ("map", "reduce"):
        return "a map has no depth" if s.skeleton == "map" and (s.depth or s.k > 1) else ""
    if s.repeat > 1:
        return f"a {s.skeleton} does not repeat its tile"
    if s.skeleton == "sort":
        is_plain = s.is_one_kernel and not (s.cols or s.n > 1 or s.row_box or s.resident or s.peel)
        is_laid_out = s.flip != device.is_gpu and not s.m & (s.m - 1) and s.align == 1
        is_whole = s.depth and s.k >= points(group.reduced)
        is_even = not (device.is_gpu and s.k & (s.k - 1))
        return (
            "" if is_plain and is_laid_out and is_whole and is_even else "a sort takes whole rows"
        )
    if s.skeleton == "scan":
        found = running_fold(group.folds[0])
        return "the scanned axis is no row" if found and found.axis in rows + cols else ""
    if s.skeleton == "contract":
        known = oriented(group, rows)
        if known is None or not set(rows) <= set(known.rows) or not set(cols) <= set(known.cols):
            return "its rows and columns are not those of a product"
        if not (known.cols or s.is_skinny):
            return "only the skinny emitter runs a matrix times a vector as a product"
        if known.scales and not {group.reduced[at] for at in s.depth} <= set(known.depth):
            return "its depth spans blocks that have different scales"
        products = list(known.products)
    else:
        links = chain(group)
        assert links is not None
        depth = {group.reduced[at] for at in s.depth}
        is_own = set(rows) <= set(links.rows) and depth <= set(links.middle)
        if not is_own or cols != group.wide or not depth:
            return "its rows, columns and depth are not the chain's"
        products = [p for p in links.products if usable(p, device, group.tf32)]
    least = 16 if device.is_gpu else 2
    has_cols = s.skeleton == "contract" or bool(cols)
    columns = s.n * (1 + s.is_skinny) if has_cols else least
    is_short = s.k < least and s.skeleton != "contract"  # else the instruction decides
    is_one_row = s.skeleton == "chain" and s.m == 1 and not (s.emitter or s.instruction)
    height = least if is_one_row and device.is_gpu else s.m
    if min(height, columns) < least or is_short or (not has_cols and s.n > 1):
        return f"a product's tile must be at least {least} each way"
    choices = [usable(product, device, group.tf32) for product in products]
    if not all(choices):
        return "no matrix instruction takes these types"
    depths = [own[0][0].shape[2] for own in choices if s.skeleton == "contract" and device.is_gpu]
    if s.k < max(depths, default=least):
        return f"the instruction needs a depth of at least {max(depths, default=least)}"
    names = {instruction.name for own in choices for instruction, _ in own}
    if s.instruction and s.instruction not in names:
        return f"the instruction {s.instruction!r} cannot compute this product here"
    if is_split(s, device):
        if s.skeleton == "chain" and not s.takes_split_dots:
            return "only Hopper's pipeline splits a chain's products"
        are_float32 = all(own[-1][0].is_split for own in choices)
        if not are_float32 or any(product.scale for product in products):
            return "only float32 products without block scales are split"
    return ""
