"""Skeleton selection: classifies fused writes as a map, reduce, scan or chain, or objects.

y[I, K] = x[I, K] / sum(x[I, J] for J)   ->   reduce over K, with a write along the row
y[I] = x[argmax(x[K] for K)]             ->   objection: store the argmax, an index
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

from einsmith.devices.device import Device
from einsmith.ir.data_ranges import DataRanges, data_ranges
from einsmith.ir.expr import Apply, Axis, Combine, Expr, Fold, Read
from einsmith.ir.factors import has_reuse
from einsmith.ir.linear import bounds
from einsmith.ir.walk import find, rewrite_each, slope_hint, substitute
from einsmith.plan.algebra import support
from einsmith.plan.chain import (
    Chain,
    chain,
    gains_a_matrix_unit,
    has_costly_scores,
    is_faster_stored,
    is_poor_layer,
    wastes_its_tiles,
)
from einsmith.plan.contraction import Contraction, contraction
from einsmith.plan.cost import gpu_operations, loaded_bytes
from einsmith.plan.factoring import factor_out
from einsmith.plan.group import Group, Write, expressions_of, folds_in, origin, points
from einsmith.plan.moments import centred_value
from einsmith.plan.packed_chains import gains_packed_weights
from einsmith.plan.range_tiling import tile_by_ranges
from einsmith.plan.rescale import passes, rescaled, weight_of
from einsmith.plan.resident_rows import SHORT_ROW, fits_a_cluster
from einsmith.plan.scan import running_fold
from einsmith.plan.split import split_axes, split_transposed
from einsmith.plan.states import state_of
from einsmith.plan.windows import is_convolution

_MOST_FOLDS = 8
_MOST_PRODUCTS = 3
_MOST_SECOND_PRODUCTS = 2
_MOST_PASSES = 2
_LEAST_TILE = 16
_FEW_TERMS = 16
"""A fold this short is cheap enough to compute again."""
_MANY_REPEATS = 8192
_MANY_STEPS = 1024
"""Past this, a chain with few rows and no split is slower than storing its scores."""
_MOST_STORED_SCORES = 1 << 26
_CHEAPLY_STORED_DEPTH, _STORED_FOR_EACH_TERM = 64, 1 << 15
_LARGE_SIDE, _DEEP = 512, 2048
_LONGEST_EPILOGUE = 80
"""In operations. A random number takes more, and an activation with its gradient fewer."""
_SHORT_COLUMN = 1 << 11
_SECTOR_PAIR = 64
"""The fewest adjacent bytes that a GPU reads at full speed."""
_WHOLE_LINE, _LEAST_PARTS = 128, 256
_LARGE_WEIGHTS, _MANY_ROWS = 1 << 16, 128
_RECOMPUTED_DEPTH = 128
_HELD_DEPTH = 512
"""A chain keeps its rows' operand near, which a deeper one leaves no room for."""
_HELD_BY_A_BLOCK = 1 << 13
_ONE_PASS = "blocks that take parts of its rows find the mean and the variance in one pass"
_WIDEST_PRODUCT = 256
_WIDEST_WEIGHTED_PRODUCT = 1024


@dataclass(frozen=True)
class Objection:
    """The first of `statements` that is not the group's own should be stored, for `reason`."""

    statements: tuple[int, ...]
    reason: str
    with_epilogue: bool = True
    """Whether its epilogue may be stored in its place."""


def recognise(
    axes: tuple[Axis, ...],
    writes: tuple[Write, ...],
    device: Device,
    chains: bool,
    tf32: bool = False,
) -> Group | Objection:
    """An *outer* fold depends only on `axes`; an *inner* one on another fold's axes too."""
    if not folds_in(*expressions_of(writes)):
        return Group("map", *(split_transposed(axes, writes) if device.is_gpu else (axes, writes)))
    if ranges := data_ranges(*expressions_of(writes)):
        return _grouped(axes, writes, ranges, device)
    axes, writes = split_axes(axes, writes, not _has_phase_tiles(axes, writes, device, tf32))
    roots = expressions_of(writes)
    folds = sorted(find(Fold, *roots), key=origin)
    if not folds:
        return Group("map", axes, writes)
    indices = [index for read in find(Read, *roots) for index in read.indices]
    inner = [fold for fold in folds if not fold.free <= set(axes)]
    outer = [fold for fold in folds if fold not in inner]

    def against(suspects: list[Fold], reason: str) -> Objection:
        return Objection(tuple(origin(fold) for fold in [*suspects, *folds]), reason)

    if indexing := folds_in(*indices):
        return against(indexing, "it is used as an index")
    if len(folds) > 1 and (scans := [fold for fold in folds if running_fold(fold)]):
        return against(scans, "a scan runs in a kernel of its own")
    spans = [fold.free & set(axes) for fold in inner]
    if shared_by_rows := [
        f for f, own in zip(inner, spans, strict=True) if any(own < s for s in spans)
    ]:
        return against(shared_by_rows[::-1], "it would be computed again for each use")
    if nested := [deep for fold in inner for deep in folds_in(fold.body)]:
        # Storing the later one leaves it free to fuse with what it holds.
        held = {*inner, *(fold for fold in outer if folds_in(fold.body))}
        holders = [
            fold
            for fold in inner
            if any(f in held and f.free <= fold.free for f in folds_in(fold.body))
        ]
        # A softmax's own scores stay in its chain, or they would take quadratic memory.
        tops = (fold.body for fold in outer if fold.combine is Combine.MAX)
        scores = set(map(origin, folds_in(*tops)))
        holders = holders or [f for f in inner if _folds_scores(f) and origin(f) not in scores]
        return against(holders[::-1] or nested, "reductions would nest three deep")
    # This covers a copy inside another fold too: renamed below, its axes would capture that one's.
    pairs = ((f, g) for f in outer for g in folds if g is not f and origin(g) == origin(f))
    if twice := [f for f, g in pairs if inner or not _are_disjoint_parts(f, g)]:
        return against(twice, "it is read at several places, and would be computed for each")
    if len(outer) > _MOST_FOLDS:
        return against([], "too many reductions would share one kernel")
    reduced = outer[-1].axes
    if unlike := [fold for fold in outer if _matching(fold.axes, reduced) is None]:
        return against(unlike, "it reduces over other extents than its consumer")
    tags = set(map(origin, outer))
    shared = _changed(writes, lambda fold: _over(fold, reduced) if origin(fold) in tags else fold)
    products = [fold for fold in outer if has_reuse(fold)]
    if not inner and all(fold.free == outer[-1].free for fold in outer):
        found = _rows(axes, shared, outer, reduced, device)
        if isinstance(found, str):
            return against(products, found)
        is_long = device.is_gpu and gpu_operations(*found.expressions) > _LONGEST_EPILOGUE
        if is_long and contraction(found):
            reason = "its epilogue is too long for the few threads of a product's kernel"
            return replace(against(products, reason), with_epilogue=False)
        return found
    if not chains:
        return against(inner, "chains are switched off")
    strays = [fold for fold in inner if not _is_score(fold, axes, outer)]
    if strays:
        return against(strays[::-1], "it would be computed again for each use")
    apart = _independent(outer, inner)
    if apart and (len(inner) > _MOST_PRODUCTS or _has_own_mask(apart[0], outer[-1])):
        return against(apart, "it shares no scores with the chain that reads it")
    found = _chain(axes, shared, outer, inner, device)
    return against(inner, found) if isinstance(found, str) else found


def _grouped(
    axes: tuple[Axis, ...], writes: tuple[Write, ...], ranges: list[DataRanges], device: Device
) -> Group | Objection:
    """Products over ranges from data, which share a kernel only with their epilogue."""
    tiled = tile_by_ranges(axes, writes, ranges)
    found = recognise(*tiled, device, chains=False) if tiled else None
    if isinstance(found, Objection) or (found and contraction(found)):
        return found
    folds = sorted(find(Fold, *expressions_of(writes)), key=origin)
    folds.sort(key=lambda fold: not data_ranges(fold.body))
    return Objection(tuple(map(origin, folds)), "its tiles follow ranges that come from data")


def _are_disjoint_parts(first: Fold, second: Fold) -> bool:
    """Whether two copies of a product share no element, as the halves of a gated layer's do."""
    reads = zip(find(Read, first), find(Read, second), strict=False)
    alike = ((a, b) for a, b in reads if a.tensor == b.tensor and a.free == b.free)
    ranges = (
        sorted(map(bounds, p)) for a, b in alike for p in zip(a.indices, b.indices, strict=True)
    )
    is_product = first.combine is Combine.SUM and len(find(Read, first)) > 1
    return is_product and any(low[1] < high[0] for low, high in ranges)


def _independent(outer: list[Fold], inner: list[Fold]) -> list[Fold]:
    """The folds that hold none of the last one's scores, as in a sum of two layers' gradients."""
    scores = {fold: {origin(f) for f in find(Fold, fold.body) if f in inner} for fold in outer}
    return [fold for fold in outer[::-1] if scores[fold] and not scores[fold] & scores[outer[-1]]]


def _has_own_mask(fold: Fold, last: Fold) -> bool:
    """A chain skips only the tiles that all its folds can do without."""
    return support(_over(fold, last.axes)) != support(last)


def _folds_scores(fold: Fold) -> bool:
    """Whether it is a chain by itself, whose result is far smaller than the products in it."""
    held = folds_in(fold.body)
    return bool(held) and all(has_reuse(each) and set(fold.axes) <= each.free for each in held)


def _matching(own: tuple[Axis, ...], common: tuple[Axis, ...]) -> dict[Axis, Axis] | None:
    """A renaming of `own` to `common` that keeps extents."""
    unused, renaming = list(common), {}
    for axis in own:
        twin = next((other for other in unused if other.extent == axis.extent), None)
        if twin is None:
            return None
        unused.remove(twin)
        renaming[axis] = twin
    return None if unused else renaming


def _over(fold: Fold, common: tuple[Axis, ...]) -> Fold:
    renaming = _matching(fold.axes, common) or {}
    moved = {axis: twin for axis, twin in renaming.items() if axis is not twin}
    return Fold(fold.combine, common, substitute(fold.body, moved))


def _changed(writes: tuple[Write, ...], rule: Callable[[Fold], Expr]) -> tuple[Write, ...]:
    rule = cache(rule)  # writes share their folds
    return tuple(write.mapped(lambda expr: rewrite_each(Fold, expr, rule)) for write in writes)


def _rows(
    axes: tuple[Axis, ...],
    writes: tuple[Write, ...],
    folds: list[Fold],
    reduced: tuple[Axis, ...],
    device: Device,
) -> Group | str:
    """Folds that all give one value for each row, and writes of those or along the row."""
    writes = _changed(writes, factor_out)
    rest = tuple(axis for axis in axes if axis not in folds[-1].free)
    renaming = _matching(rest, reduced) if rest else None
    if renaming:
        writes = tuple(_sweeping(write, renaming) for write in writes)
        axes = tuple(axis for axis in axes if axis not in rest)
    group = Group("reduce", axes, writes, reduced)
    if len(group.folds) == 1 and not group.sweeps and running_fold(group.folds[0]):
        return replace(group, kind="scan")
    is_cheap = points(reduced) <= _FEW_TERMS and (len(folds) == 1 or points(rest) < _MANY_REPEATS)
    if rest and not renaming and (not is_cheap or any(map(has_reuse, folds))):
        return "it is read along other axes, and would be computed again for each"
    if any(map(has_reuse, folds)) and (len(folds) > 1 or group.sweeps):
        found = contraction(group)
        if found is None or len(found.products) > _MOST_PRODUCTS:
            return "a product shares a kernel only with a few sibling products"
        if _gain_nothing_together(found, reduced):
            return "deep products that share no operand need larger tiles than one kernel can give"
    if state_of(group):
        return group  # blocks can share its rows
    few_rows = points(axes) < max(device.units // 2, 2) and device.units > 1
    is_long = points(reduced) > SHORT_ROW and not fits_a_cluster(group, device)
    if not group.is_single_pass and few_rows and is_long:
        return "its rows are too few and too long to keep the device busy"
    if device.is_gpu and not group.is_single_pass and _has_few_columns(group, device):
        return "its columns are too few and too long to keep the device busy"
    if device.is_gpu and _has_variance(group) and (is_long or _has_short_runs(group, 1)):
        return _ONE_PASS
    if group.sweeps and _has_variance(group) and _has_short_runs(group, 2):
        return "its rows lie between each other, so a map writes them faster"
    is_uncached = device.is_gpu and loaded_bytes(group.reads) > device.cache_bytes
    if is_uncached and not group.is_single_pass and (is_long or _has_short_runs(group, 1)):
        return "each pass would read its rows from memory, and their statistics need only one"
    return group


def _has_phase_tiles(
    axes: tuple[Axis, ...], writes: tuple[Write, ...], device: Device, tf32: bool
) -> bool:
    """Whether a transposed convolution's phases can share a patch, wherever their periods start."""

    def has_channels(fold: Fold) -> bool:
        divided = (op.free for op in find(Apply, fold.body) if op.name in ("floordiv", "mod"))
        return has_reuse(fold) and bool(set(fold.axes).difference(*divided))

    if "wgmma" not in device.features or not all(isinstance(a.extent, int) for a in axes):
        return False
    widths, folds = (16, 32) if tf32 else (16,), folds_in(*expressions_of(writes))
    return all(fold.dtype.bits in widths and has_channels(fold) for fold in folds)


def _has_variance(group: Group) -> bool:
    """Whether one of its several passes sums deviations."""
    sums = (fold for fold in group.folds if fold.combine is Combine.SUM)
    rows = frozenset(group.axes)
    return not group.is_single_pass and any(centred_value(fold.body, rows) for fold in sums)


def _has_short_runs(group: Group, least: int) -> bool:
    """Whether rows lie between each other in runs of `least` or more, as a norm's groups do in
    channels-last."""
    read = max(group.reads, key=lambda each: points(each.free), default=None)
    if read is None:
        return False
    address = read.tensor.offset(read.indices)
    run = min((abs(n) for axis in group.axes if (n := slope_hint(address, axis))), default=0)
    is_long = points(group.reduced) > (_SHORT_COLUMN if run == 1 else _LEAST_PARTS)
    return is_long and least <= run < _WHOLE_LINE // read.dtype.itemsize


def _has_few_columns(group: Group, device: Device) -> bool:
    """Where neighbours in memory are folded apart, a block takes several, and so blocks are few."""
    read = max(group.reads, key=lambda each: points(each.free), default=None)
    if read is None or points(group.reduced) <= _SHORT_COLUMN:
        return False
    address = read.tensor.offset(read.indices)
    if not any(slope_hint(address, axis) == 1 for axis in group.axes):
        return False
    return points(group.axes) * read.dtype.itemsize < device.units * _SECTOR_PAIR


def _gain_nothing_together(found: Contraction, reduced: tuple[Axis, ...]) -> bool:
    is_large = min(points(found.rows), points(found.cols)) >= _LARGE_SIDE
    a, b = {each.a for each in found.products}, {each.b for each in found.products}
    return is_large and points(reduced) >= _DEEP and len(a) > 1 and len(b) > 1


def _sweeping(write: Write, renaming: dict[Axis, Axis]) -> Write:
    if all(index.free.isdisjoint(renaming) for index in write.indices):
        # It stores one value for each row, and was guarded to do so once.
        return write.mapped(lambda expr: substitute(expr, dict.fromkeys(renaming, 0)))
    return replace(write.mapped(lambda expr: substitute(expr, renaming)), sweeps=True)


def _row_axes(axes: tuple[Axis, ...], outer: list[Fold], inner: list[Fold]) -> frozenset[Axis]:
    return min((fold.free & set(axes) for fold in inner or outer), key=len)


def _is_score(fold: Fold, axes: tuple[Axis, ...], outer: list[Fold]) -> bool:
    """Whether the fold is needed once for each row and each step of its consumer."""
    rows = min((each.free for each in outer), key=len)
    whole_steps = any(set(each.axes) <= fold.free for each in outer)
    is_nested_only = all(each.free == set(axes) for each in outer)
    own = fold.free & set(axes)
    return whole_steps and (own == rows or is_nested_only)


def _chain(
    axes: tuple[Axis, ...],
    writes: tuple[Write, ...],
    outer: list[Fold],
    inner: list[Fold],
    device: Device,
) -> Group | str:
    """The inner folds as scores that the outer ones consume tile by tile, or why they cannot be."""
    rows, reduced = _row_axes(axes, outer, inner), outer[-1].axes
    wide = tuple(axis for axis in axes if axis not in rows)
    is_regular = all(fold.free in (rows, set(axes)) for fold in outer)
    if not is_regular or any(fold.free & set(axes) != rows for fold in inner):
        return "it would be computed again for each use"
    writes = _changed(writes, lambda f: rescaled(f) if f.axes == reduced else factor_out(f))
    group = Group("chain", axes, writes, reduced, wide)
    found = chain(group)
    if found is None or (wide and not found.wide):
        return "its consumer is neither a product nor a fold of each row"
    if any(folds_in(fold.body) for fold in found.scores):
        return "reductions would nest three deep"
    is_weighted = any(weight_of(fold) for fold in found.wide)
    if not is_weighted and not inner:
        return "it would be computed again for each use"
    if len(found.scores) > _MOST_PRODUCTS or len(found.wide) > _MOST_SECOND_PRODUCTS:
        return "too many products would share one kernel"
    if max(map(passes, [*found.narrow, *found.wide])) > _MOST_PASSES:
        return "it would be computed again in too many passes"
    if points(wide) > (_WIDEST_WEIGHTED_PRODUCT if is_weighted else _WIDEST_PRODUCT):
        return "the second product is too wide to stay in registers"
    return group


def unprofitable(group: Group, writes: tuple[Write, ...], device: Device) -> Objection | None:
    """Why a legal group should be split up, if it should. Ask only of a whole one: the maximum
    of attention's scores is a poor chain alone, but a good part of a longer one."""
    # A cluster pays for holding a row only if a result is written along it.
    is_long = device.is_gpu and points(group.reduced) > _HELD_BY_A_BLOCK and not group.sweeps
    if group.kind == "reduce" and is_long and _has_variance(group):
        return Objection(tuple(sorted(map(origin, find(Fold, *expressions_of(writes))))), _ONE_PASS)
    found = chain(group) if group.kind == "chain" else None
    if found is None:
        return None
    is_weighted = any(map(weight_of, found.wide))
    is_reused = is_weighted or (found.rows and all(map(has_reuse, found.scores)))
    # Where the scores are stored already, storing the row folds leaves a product that can be split.
    folds = found.scores or sorted(find(Fold, *expressions_of(writes)), key=origin)
    parts = tuple(map(origin, folds))
    if found.scores and not is_reused:
        return Objection(parts, "no tile of it would be used twice")
    if device.is_gpu and is_poor_layer(group, device):
        return Objection(parts, "layers of this shape are faster in kernels of their own")
    if _repeats_deep_scores(found):
        return Objection(parts, "its second pass would compute the product again")
    if not is_weighted and (reason := _poor_scores(group, found, device)):
        return Objection(parts, reason)
    if not device.is_gpu and _is_cheap_to_store(group, found):
        return Objection(parts, "a deep product gains more from tiles of its own")
    if not (device.is_gpu or is_weighted) and gains_packed_weights(group, found):
        return Objection(parts, "in a kernel of its own, the product's weights are packed once")
    is_heavy = points(group.reduced) * points(group.wide) >= _LARGE_WEIGHTS
    if not (device.is_gpu or is_weighted) and is_heavy and points(found.rows) < _MANY_ROWS:
        return Objection(parts, "each thread would pack all the weights for its few rows")
    if device.is_gpu and found.wide and not is_weighted and has_costly_scores(found):
        return Objection(parts, "a deep product gains more from tiles of its own")
    if gains_a_matrix_unit(group, device):
        return Objection(parts, "in a kernel of its own, the product runs on the matrix unit")
    if device.is_gpu and is_weighted and is_faster_stored(group, device):
        return Objection(parts, "heads so wide are faster as two products, with stored scores")
    if is_weighted and state_of(group):
        is_wasteful = wastes_its_tiles(group, device)
        reason = "without a matrix unit, a tile for so few rows is mostly wasted"
        return Objection(parts, reason) if is_wasteful else None  # blocks can share its keys
    # Attention with many queries stays whole in any case, so that its memory is linear.
    few = _LEAST_TILE if found.scores else _LEAST_TILE // 2  # one full tile of rows is enough
    may_store = not is_weighted or points(found.rows) <= few
    rows = points(group.axes) // points(group.wide)
    blocks = rows // min(points(found.rows), _LEAST_TILE)
    is_idle = 2 * blocks < device.units and points(group.reduced) > _MANY_STEPS
    if may_store and is_idle and rows * points(group.reduced) <= _MOST_STORED_SCORES:
        return Objection(parts, "its rows are too few to keep the device busy")
    return None


def _is_cheap_to_store(group: Group, found: Chain) -> bool:
    """On a CPU: whether folded products take so long that a trip through the cache is slight."""
    depth = min((points(f.axes) * bool(own) for f, own in found.scores.items()), default=0)
    most = min(depth * _STORED_FOR_EACH_TERM, _MOST_STORED_SCORES)
    is_deep = not found.wide and depth >= _CHEAPLY_STORED_DEPTH
    is_once = depth <= _HELD_DEPTH and all(passes(fold) == 1 for fold in found.narrow)
    if is_once and points(found.rows) >= _LARGE_SIDE:
        return False  # each block then packs its rows once, and makes each score once
    return is_deep and points(group.axes) * points(group.reduced) <= most


def _repeats_deep_scores(found: Chain) -> bool:
    """As a layer after a log-softmax would, where the scores are deeper than attention's."""
    is_deep = all(own and points(f.axes) > _HELD_DEPTH for f, own in found.scores.items())
    is_modest = all(points(fold.free) <= _MOST_STORED_SCORES for fold in found.scores)
    return bool(found.scores) and is_deep and is_modest and any(passes(f) > 1 for f in found.wide)


def _poor_scores(group: Group, found: Chain, device: Device) -> str:
    """Why a product does better in a kernel of its own, which may still take the folds."""
    if any(map(is_convolution, found.scores)):
        return "a convolution needs tiles of its own"
    if found.wide or not found.scores:
        return ""
    if points(found.middle) < _LEAST_TILE // 2 <= min(points(f.axes) for f in found.scores):
        return "so few terms would leave most of a tile idle"
    is_modest = all(points(fold.free) <= _MOST_STORED_SCORES for fold in found.scores)
    is_long = all(own and points(f.axes) >= _RECOMPUTED_DEPTH for f, own in found.scores.items())
    if device.is_gpu and is_modest and is_long and any(passes(fold) > 1 for fold in found.narrow):
        return "its second pass would compute the product again"
    depth = min(points(fold.axes) * bool(own) for fold, own in found.scores.items())
    most = max(map(passes, found.narrow))
    is_plain = most == 1 and not any(fold.combine.gives_index for fold in found.narrow)
    # Any other fold needs the scores stored.
    fits = is_plain or points(group.axes) * points(group.reduced) <= _MOST_STORED_SCORES * 4
    is_deep = device.is_gpu and fits and depth * most > _HELD_DEPTH
    return "a deep product gains more from tiles of its own" * is_deep
