"""Pattern matching on the tile IR: whole contractions, and tiles that can share storage."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from einsmith.ir.dtypes import BOOL
from einsmith.ir.expr import Const, Expr
from einsmith.ir.walk import find, walk
from einsmith.lower.tile import (
    Assign,
    Check,
    Dot,
    If,
    Loop,
    Reduce,
    Scan,
    Step,
    Store,
    Tile,
    expressions,
    steps,
)
from einsmith.plan.cost import node_cost

_LEAST_SHARED = 16
"""In operations: fewer cost less than a trip through the cache."""


@dataclass(frozen=True)
class DotLoop:
    """Sums that start at zero, take products in `loop` or just once, and are then only stored."""

    dots: tuple[Dot, ...]
    loop: Loop | None
    epilogue: tuple[Store | Check, ...]


def contraction_at(body: tuple[Step, ...]) -> DotLoop | None:
    """The contraction that all of `body` is."""
    zeroed = []
    for step in body:
        match step:
            case Assign(tile, Const(0)):
                zeroed.append(tile)
            case _:
                break
    rest = body[len(zeroed) :]
    epilogue = tuple(step for step in rest if isinstance(step, Store | Check))
    middle = rest[: len(rest) - len(epilogue)]
    loop = middle[0] if len(middle) == 1 and isinstance(middle[0], Loop) else None
    inner = loop.body if loop else middle
    dots = tuple(step for step in inner if isinstance(step, Dot))
    if not dots or dots != inner or [dot.tile for dot in dots] != zeroed:
        return None
    is_alike = all((d.tile.dims, d.rows) == (dots[0].tile.dims, dots[0].rows) for d in dots)
    is_tiled = all(set(step.dims) == set(dots[0].tile.dims) for step in epilogue)
    is_plain = not find(Tile, *expressions(dots)) and (loop is None or loop.step == 1)
    is_whole = bool(epilogue) and is_alike and is_tiled and is_plain
    return DotLoop(dots, loop, epilogue) if is_whole else None


def shared_by_stores(epilogue: tuple[Store | Check, ...]) -> list[Expr]:
    """The long computations that an epilogue's stores would each repeat, in a loop of its own."""
    stores = [step for step in epilogue if isinstance(step, Store)]
    is_alike = len({(step.dims, step.mask) for step in stores}) == 1
    if len(stores) < max(len(epilogue), 2) or not is_alike:
        return []
    users = Counter(node for step in stores for node in walk(step.value))

    def is_shared(node: Expr) -> bool:
        is_whole = node.free.issuperset(stores[0].dims) and not node.is_index
        return users[node] > 1 and is_whole and node.dtype is not BOOL

    def operations(node: Expr) -> int:
        return sum(map(node_cost, walk(node, stop=lambda each: each.is_index)))

    outermost = filter(is_shared, walk(*(step.value for step in stores), stop=is_shared))
    return [node for node in outermost if operations(node) >= _LEAST_SHARED]


def sibling_folds(body: tuple[Step, ...]) -> list[Reduce]:
    """The folds that `body` starts with, as far as they can share one loop over their dim."""
    found: list[Reduce] = []
    for step in body:
        if not isinstance(step, Reduce):
            break
        first, used = (found or [step])[0], find(Tile, step.value)
        is_alike = (step.dim, step.tile.dims) == (first.dim, first.tile.dims)
        if not is_alike or any(each.tile in used for each in found):
            break
        found.append(step)
    return found


def successors(body: tuple[Step, ...], declared: frozenset[Tile] = frozenset()) -> dict[Tile, Tile]:
    """Tiles that may overwrite the one that they are computed from, which keeps them in cache."""
    found: dict[Tile, Tile] = {}
    own: list[Tile] = []
    last = {tile: at for at, step in enumerate(body) for tile in _mentioned(step)}
    for at, step in enumerate(body):
        if isinstance(step, Loop | If):
            found |= successors(step.body, declared.union(own))
        elif isinstance(step, Assign | Reduce | Scan | Dot) and step.tile not in {*declared, *own}:
            own.append(step.tile)
            for source in find(Tile, step.value) if isinstance(step, Assign) else ():
                is_alike = (source.dims, source.dtype) == (step.tile.dims, step.tile.dtype)
                if is_alike and source in own and last[source] == at:
                    found[step.tile] = found.get(source, source)
    return found


def _mentioned(step: Step) -> list[Tile]:
    assigned = (s.tile for s in steps((step,)) if isinstance(s, Assign | Reduce | Scan | Dot))
    return [*assigned, *find(Tile, *expressions((step,)))]
