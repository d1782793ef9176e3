"""Bundles: skinny products share one launch with each other, and with the small work round them.

    n = rms_norm(x);  q = rotate(n @ wq);  cache[at] = rotate(n @ wk)   ->   one launch

Such a product takes a few microseconds, so a launch beside it costs as much as it does. Every block
computes the *prologue* for itself. The products take blocks in turn. An *epilogue* runs on each
tile of its product, where one tile holds all that it reads. The groups keep their own schedules,
for when the bundle is not used.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from einsmith.devices.device import Device
from einsmith.ir.build import TRUE
from einsmith.ir.expr import Axis, Expr, Read, Size, as_expr
from einsmith.ir.linear import bounds, is_injective
from einsmith.ir.walk import find
from einsmith.plan.contraction import Contraction
from einsmith.plan.cost import loaded_bytes
from einsmith.plan.group import Group, Write, folds_in, points
from einsmith.plan.skinny import skinny_product
from einsmith.plan.stencil_tails import find_stencil_tails
from einsmith.plan.tails import Tail, find_tails
from einsmith.plan.tile_locality import TensorTiling, first_tile, tile_size

_MOST_POINTS = 1 << 14
"""Of a prologue, or of an epilogue on one tile."""
_MOST_PRODUCTS, _MOST_GROUPS, _MOST_PROLOGUES = 6, 20, 3
_IMAGE_RANK = 3
_REACH = 40
"""How far after its leader a group may stand."""
_TILE_ROWS = range(16, 257, 16)
_ONE_TILE = Axis("one tile", 1)
"""Stands for the axis of an epilogue that has none left, as with a single head."""
_LEAST_BYTES = 1 << 14
"""A smaller product is no reason to form a bundle."""


@dataclass(frozen=True)
class TileEpilogue:
    """At each value of `axis`, the group runs on its product's tile `first + axis`."""

    group: Group
    axis: Axis
    first: int


@dataclass(frozen=True)
class Member:
    product: Group
    epilogues: tuple[TileEpilogue, ...] = ()


@dataclass(frozen=True)
class Bundle:
    span: tuple[int, ...]
    """The plan's groups that it stands for."""
    leader: int
    """The first product among them, whose schedule is the bundle's."""
    prologues: tuple[Group, ...]
    members: tuple[Member, ...]
    checks: tuple[Group, ...]
    """The index checks of its scatters, which one block runs."""
    rows: int
    """Of each tile, if epilogues decide that; else 0."""
    tilings: tuple[tuple[str, TensorTiling], ...] = ()
    """The tensors that epilogues read tile by tile."""
    kept: frozenset[str] = frozenset()
    """The tensors that must also reach memory."""
    tail: Tail | None = None
    """If set, the bundle is just one large product with the group that reads it."""

    @property
    def groups(self) -> list[Group]:
        epilogues = (each.group for member in self.members for each in member.epilogues)
        products = (member.product for member in self.members)
        tails = [self.tail.reader] if self.tail else []
        return [*self.prologues, *products, *epilogues, *tails, *self.checks]


def find_bundles(groups: Sequence[Group], results: Collection[str], device: Device) -> list[Bundle]:
    """A bundle runs where its leader stands, so a later group joins only if it can move up."""
    if not device.is_gpu:
        return [_with_tail(*each) for each in find_stencil_tails(groups, results).items()]
    if "wgmma" not in device.features:
        return []
    found: list[Bundle] = []
    free = dict(enumerate(groups))
    for span, tail in find_tails(groups, results, device).items():
        is_skinny = _is_product(tail.product) and len(tail.product.axes) < _IMAGE_RANK
        if not is_skinny and all(at in free for at in span):
            found.append(_with_tail(span, tail))
            free = {at: each for at, each in free.items() if at not in span}
    for at, group in enumerate(groups):
        if at not in free or not _is_product(group):
            continue
        run = _Run(at, free)
        for later in range(at + 1, min(at + _REACH, len(groups))):
            run.offer(later)
        if len(run.taken) > 1:
            rest = (each for place, each in enumerate(groups) if place not in run.taken)
            found.append(run.finish({*results, *_names_read(rest)}))
            free = {place: each for place, each in free.items() if place not in run.taken}
    return found


def _with_tail(span: tuple[int, int], tail: Tail) -> Bundle:
    kept = frozenset(_names_written([tail.reader]))
    return Bundle(span, span[0], (), (Member(tail.product),), (), 0, (), kept, tail)


class _Run:
    """A bundle while it grows. Groups are known by their positions in the plan."""

    def __init__(self, leader: int, free: Mapping[int, Group]) -> None:
        self.leader, self.free = leader, free
        self.prologues = [*self._prologues()][::-1]
        self.taken = set(range(leader - len(self.prologues), leader + 1))
        self.members: list[Member] = []
        self.checks: list[Group] = []
        self.rows = 0
        self.tilings: dict[str, TensorTiling] = {}
        self.owners: dict[str, int] = {}
        """For each tensor that a product or its epilogue writes, that member's position."""
        self._add_product(free[leader])
        own = [free[at] for at in self.taken]
        self._fixed = _names_read(own) | _names_written(own)
        """What a further group may not write: all that the groups before it touch."""
        self._late: set[str] = set()
        """What it may not read: all that is written by those that it would pass."""

    def _prologues(self) -> Iterator[Group]:
        """The small groups before the leader that feed it, the nearest first."""
        later = [self.free[self.leader]]
        long = _side_names(later[0])[0]
        for at in range(self.leader - 1, self.leader - 1 - _MOST_PROLOGUES, -1):
            if (group := self.free.get(at)) is None or not _is_prologue(group):
                return
            written = _names_written([group])
            is_overwritten = _names_read([group]) & _names_written([group, *later])
            if is_overwritten or written & long or not written & _names_read(later):
                return
            later.append(group)
            yield group

    def offer(self, at: int) -> None:
        if (group := self.free.get(at)) is None:
            return
        read, written = _names_read([group]), _names_written([group])
        may_move = written.isdisjoint(self._fixed) and read.isdisjoint(self._late)
        if may_move and len(self.taken) < _MOST_GROUPS and self._add(group):
            self.taken.add(at)
            self._add_checks_before(at)
        else:
            self._late |= written
        self._fixed |= read | written

    def _add(self, group: Group) -> bool:
        if _names_read([group]) & self.owners.keys():
            return self._add_epilogues(group)
        if is_sibling := self._is_sibling(group):
            self._add_product(group)
        return is_sibling

    def _add_epilogues(self, group: Group) -> bool:
        """Each of its writes follows the one member that it reads, or none does."""
        shares: dict[frozenset[int], list[Write]] = {}
        for write in group.writes:
            names = {read.tensor.name for read in find(Read, *write.expressions)}
            owners = frozenset(self.owners[name] for name in names & self.owners.keys())
            shares.setdefault(owners, []).append(write)
        ownerless = shares.pop(frozenset(), [])
        is_in_place = not _names_read([group]).isdisjoint(_names_written([group]))
        if any(len(owners) > 1 for owners in shares) or (is_in_place and len(shares) > 1):
            return False
        before = [*self.members], self.rows, {**self.tilings}, {**self.owners}
        for (owner,), writes in shares.items():
            if not self._add_epilogue(replace(group, writes=(*ownerless, *writes)), owner):
                self.members, self.rows, self.tilings, self.owners = before
                return False
            ownerless = []
        return True

    def _add_checks_before(self, at: int) -> None:
        """A scatter's index checks stand just before it."""
        while (at := at - 1) not in self.taken and (group := self.free.get(at)):
            is_check = all(each.fault for each in group.writes) and _is_small(group, group.axes)
            if not is_check or _names_read([group]) & {*self._late, *self.owners}:
                return
            self.taken.add(at)
            self.checks.append(group)

    def finish(self, needed: Collection[str]) -> Bundle:
        parts = tuple(self.prologues), tuple(self.members), tuple(self.checks)
        bundle = Bundle(tuple(sorted(self.taken)), self.leader, *parts, self.rows)
        read, written = _names_read(bundle.groups), _names_written(bundle.groups)
        tilings = {name: each for name, each in self.tilings.items() if name in read}
        local = {*tilings, *(_names_written(self.prologues) & read)}
        kept = frozenset(name for name in written if name in needed or name not in local)
        return replace(bundle, tilings=tuple(tilings.items()), kept=kept)

    def _is_sibling(self, group: Group) -> bool:
        """Whether it is a further product of the same short side."""
        if not _is_product(group) or len(self.members) >= _MOST_PRODUCTS:
            return False
        first = self.members[0].product
        long, short = _side_names(group)
        is_alike = points(_product(first).cols) == points(_product(group).cols)
        shares = not short.isdisjoint(_side_names(first)[1])
        return shares and is_alike and long.isdisjoint(_names_written(self.prologues))

    def _add_product(self, group: Group) -> None:
        for product in _separated(group):
            self.owners |= dict.fromkeys(_names_written([product]), len(self.members))
            self.members.append(Member(product))

    def _add_epilogue(self, group: Group, owner: int) -> bool:
        member = self.members[owner]
        dims = _row_dims(member.product)
        names = _names_read([group]) & self.owners.keys()
        if not names <= {*dims, *self.tilings}:
            return False
        products = [read for read in group.reads if read.tensor.name in dims]
        for axis in (*group.axes, _ONE_TILE):
            sizes = (tile_size(read, dims[read.tensor.name], axis) for read in products)
            whole = points(_product(member.product).rows)
            rows = self.rows or (whole if axis is _ONE_TILE else max(sizes, default=0))
            if rows not in _TILE_ROWS or not _is_small(group, {*group.axes} - {axis}):
                continue
            tilings = self.tilings | {name: TensorTiling(own, rows) for name, own in dims.items()}
            if (first := first_tile(group, axis, tilings)) is None or first < 0:
                continue
            self.rows, self.tilings = rows, tilings
            for write in filter(_is_whole, group.writes):
                along = tuple(dim for dim, index in enumerate(write.indices) if index is axis)
                if (along or axis is _ONE_TILE) and write.tensor.name not in _names_read([group]):
                    self.tilings[write.tensor.name] = TensorTiling(along, 1, first)
            self.owners |= dict.fromkeys(_names_written([group]), owner)
            epilogues = (*member.epilogues, TileEpilogue(group, axis, first))
            self.members[owner] = replace(member, epilogues=epilogues)
            return True
        return False


def _is_product(group: Group) -> bool:
    """A skinny one of fixed width, with no axes but its rows and its columns."""
    found = None if group.partials else skinny_product(group)
    if found is None or len(found.rows) + len(found.cols) < len(group.axes):
        return False
    is_plain = _is_fixed(group.axes) and not any(write.fault for write in group.writes)
    return is_plain and loaded_bytes(group.reads) >= _LEAST_BYTES


def _product(group: Group) -> Contraction:
    found = skinny_product(group)
    assert found is not None
    return found


def _side_names(group: Group) -> tuple[set[str], set[str]]:
    """The tensors of a product's long side, and of its short one."""
    sides = zip(*((each.a, each.b) for each in _product(group).products), strict=True)
    long, short = ({read.tensor.name for read in find(Read, *side)} for side in sides)
    return long, short


def _is_fixed(axes: Iterable[Axis]) -> bool:
    return all(isinstance(axis.extent, int) and axis.extent > 0 for axis in axes)


def _is_small(group: Group, inner: Iterable[Axis]) -> bool:
    """Whether one block can run it over the `inner` axes, as a single tile."""
    axes = (*group.axes, *group.reduced)
    is_plain = group.kind == "reduce" or (group.kind == "map" and not group.reduced)
    is_plain &= not group.partials and not any(write.combine for write in group.writes)
    return is_plain and _is_fixed(axes) and points((*inner, *group.reduced)) <= _MOST_POINTS


def _is_prologue(group: Group) -> bool:
    writes = [write for write in group.writes if not write.fault]
    return _is_small(group, group.axes) and all(map(_is_whole, writes))


def _is_whole(write: Write) -> bool:
    """Whether it writes every element of its tensor, each once."""
    pairs = zip(write.indices, write.tensor.shape, strict=True)
    spans = all(size == 1 or _is_digits(index, size) for index, size in pairs)
    axes = [axis for index in write.indices for axis in index.free]
    return spans and len(set(axes)) == len(axes) and not write.fault and write.guard is TRUE


def _is_digits(index: Expr, size: Size) -> bool:
    """Whether it takes each value below `size` once: as an axis, or as a split one's digits."""
    if isinstance(index, Axis):
        return index.extent == size
    is_dense = points(index.free) == size and bounds(index) == (0, points(index.free) - 1)
    return is_dense and _is_fixed(index.free) and is_injective((index,))


def _row_dims(product: Group) -> dict[str, tuple[int, ...]]:
    """For each tensor that the product writes whole, the dimensions that are its rows."""
    rows, found = _product(product).rows, {}
    flat = reduce(lambda high, axis: as_expr(high * axis.extent + axis), rows, as_expr(0))
    for write in filter(_is_whole, product.writes):
        places = (dim for axis in rows for dim, i in enumerate(write.indices) if axis in i.free)
        dims = tuple(dict.fromkeys(places))
        if TensorTiling(dims, 1).position(write.tensor, write.indices) is flat:
            found[write.tensor.name] = dims
    return found


def _separated(group: Group) -> Iterator[Group]:
    """Sibling products that no result combines get their own blocks, so that all are as long."""
    by_fold: dict[object, list[Write]] = {}
    for write in group.writes:
        by_fold.setdefault(frozenset(folds_in(*write.expressions)), []).append(write)
    parts = [replace(group, writes=tuple(writes)) for writes in by_fold.values()]
    is_apart = all(len(part.folds) == 1 and _is_product(part) for part in parts)
    yield from parts if is_apart else [group]


def _names_read(groups: Iterable[Group]) -> set[str]:
    return {read.tensor.name for group in groups for read in group.reads}


def _names_written(groups: Iterable[Group]) -> set[str]:
    return {write.tensor.name for group in groups for write in group.stores}
