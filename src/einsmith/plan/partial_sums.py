"""Fuses a reduction across blocks into a kernel that makes or reads its terms.

    kernel 1: y[R, C] = f(x[R, C])    kernel 2: s[C] +=! y[R, C]
    ->   kernel 1 also stores each block's part of s, and a small kernel merges the parts

The *host* is a map, a product, or a kernel of rows. Bias gradients, a norm's parameters' gradients
and batch statistics are its usual *guests*. The parts are merged in a fixed order.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from einsmith.devices.device import Device
from einsmith.ir.build import TRUE
from einsmith.ir.expr import Axis, Expr, Read, Tensor
from einsmith.ir.factors import has_reuse
from einsmith.ir.walk import find, rewrite_each, slope_hint, substitute
from einsmith.plan.alignment import align, offset_of, whole_reads, whole_writes
from einsmith.plan.contraction import contraction
from einsmith.plan.cost import loaded_bytes, operations
from einsmith.plan.group import PART, Group, Partials, Write, moment_tensors, points
from einsmith.plan.limits import takes_all
from einsmith.plan.two_stage_sums import Guest, TwoStageSums

_WINDOW = 8
"""How many groups away a host is looked for."""
_MOST_PARTIALS = 4
_LEAST_COLUMN, _LEAST_ROW = 256, 4096
"""The fewest terms of a guest whose results are neighbours in memory, and of any other."""
_LONGEST_HELD_ROW = 8192
_MOST_OPERATIONS = 40


@dataclass(frozen=True)
class _Entry:
    """A group of the plan, and the guests that it has taken."""

    own: Group
    members: tuple[str, ...]
    guests: tuple[Guest, ...] = ()
    joined: Group | None = None

    @property
    def read(self) -> set[str]:
        groups = (self.own, *(guest.group for guest in self.guests))
        return {read.tensor.name for group in groups for read in group.reads}

    @property
    def written(self) -> set[str]:
        return {write.tensor.name for write in (self.joined or self.own).stores}

    def commutes_with(self, other: _Entry) -> bool:
        theirs = other.written
        return self.written.isdisjoint(other.read | theirs) and self.read.isdisjoint(theirs)


def fuse_partial_sums(
    groups: Sequence[Group], members: Sequence[tuple[str, ...]], device: Device
) -> tuple[list[Group], list[tuple[str, ...]]]:
    entries, at = list(map(_Entry, groups, members)), 0
    while at < len(entries):
        is_guest = not entries[at].guests and _is_guest(entries[at].own, device)
        if is_guest and (found := _find_host(entries, at, device)):
            entries[found[0]] = found[1]
            del entries[at]
        else:
            at += 1
    return [each.joined or each.own for each in entries], [each.members for each in entries]


def _find_host(entries: list[_Entry], at: int, device: Device) -> tuple[int, _Entry] | None:
    """Among the groups that the guest can move to, the one that saves the most reading."""
    guest, found = entries[at], []
    for step in (-1, 1):
        for place in range(at + step, at + step * _WINDOW, step):
            if not 0 <= place < len(entries):
                break
            host = entries[place]
            is_free = guest.commutes_with(host)
            may_follow = step < 0 and guest.written.isdisjoint(host.read | host.written)
            if (is_free or may_follow) and (taken := _taken(host, guest, device)):
                found.append((taken[0], place, taken[1]))
            if not is_free:
                break
    return max(found, key=lambda each: each[0])[1:] if found else None


def _is_guest(group: Group, device: Device) -> bool:
    """Whether it is a plain reduction that would run across blocks in any case."""
    if not group.is_splittable or group.kind != "reduce":
        return False
    if any(write.fault or write.guard is not TRUE for write in group.writes):
        return False
    if any(map(has_reuse, group.folds)) or not (read := _main_read(group)):
        return False
    if any(slope_hint(offset_of(read), axis) == 1 for axis in group.axes):
        return points(group.reduced) >= _LEAST_COLUMN
    return points(group.reduced) >= _LEAST_ROW and points(group.axes) < device.units


def _main_read(group: Group) -> Read | None:
    return next(iter(whole_reads(group)), None)


def _is_host(group: Group, device: Device) -> bool:
    written = {write.tensor.name for write in group.writes}
    if any(write.combine or write.shared for write in group.writes):
        return False
    if any(read.tensor.name in written for read in group.reads):
        return False
    if group.sweeps:
        is_fixed = all(isinstance(axis.extent, int) for axis in group.reduced)
        return group.kind == "reduce" and is_fixed and points(group.reduced) <= _LONGEST_HELD_ROW
    # A CPU's products and windows keep their tiles in registers, and have none to spare.
    return (group.kind == "reduce" and device.is_gpu) or (group.kind == "map" and not group.reduced)


def _taken(host: _Entry, guest: _Entry, device: Device) -> tuple[int, _Entry] | None:
    """The bytes that the guest need not read, and the host with it."""
    if not host.guests and _is_guest(host.own, device):
        if guest.read.isdisjoint(host.written):
            return None  # siblings have had their chance to join
        host = _as_own_host(host)
    if not _is_host(host.own, device):
        return None
    known = _accesses(host)
    for places in align(guest.own, known):
        guests = (*host.guests, Guest(guest.own, places))
        if joined := _joined(host.own, guests, device):
            theirs = {access.tensor for access in known}
            saved = loaded_bytes(read for read in guest.own.reads if read.tensor in theirs)
            members = tuple(dict.fromkeys(host.members + guest.members))
            return saved, _Entry(host.own, members, guests, joined)
    return None


def _as_own_host(entry: _Entry) -> _Entry:
    """A reduction as the guest of a map that stores nothing, so that its variance can join it."""
    group, axes = entry.own, (*entry.own.reduced, *entry.own.axes)
    empty = replace(group, kind="map", axes=axes, writes=(), reduced=())
    return _Entry(empty, entry.members, (Guest(group, {axis: axis for axis in axes}),), group)


def _accesses(host: _Entry) -> list[Read]:
    """Those by which it goes once over a whole tensor, for itself or for an earlier guest."""
    is_even = all(write.guard is TRUE for write in host.own.writes)
    placed = (substitute(r, each.places) for each in host.guests for r in whole_reads(each.group))
    theirs = [read for read in placed if isinstance(read, Read)]
    return [*whole_writes(host.own), *whole_reads(host.own) * is_even, *theirs]


def _joined(host: Group, guests: tuple[Guest, ...], device: Device) -> Group | None:
    spaces = {frozenset().union(*(at.free for at in g.places.values())) for g in guests}
    kept_sets = {frozenset(g.places[axis] for axis in g.group.axes) for g in guests}
    if len(spaces) > 1 or len(kept_sets) > 1:
        return None
    (space,), kept = spaces, _kept_axes(guests[0])
    sweeps = not space.isdisjoint(host.reduced)
    summed = tuple(axis for axis in host.axes if axis not in kept)
    if space != {*host.axes, *host.reduced * sweeps} or (sweeps and not host.sweeps):
        return None
    if not set(host.reduced * sweeps) <= set(kept) or not _folds_whole_dims(host, set(summed)):
        return None
    guards = {w.guard for w in host.writes if w.sweeps == sweeps and not w.fault} or {TRUE}
    sums = TwoStageSums(guests, kept, sweeps, guards.pop())
    if guards or not sums.is_possible or len(sums.writes) > _MOST_PARTIALS:
        return None
    fused = [_with_stored_values(write, host) for write in sums.writes]
    terms = [write.value for write in fused]
    own = {write.tensor.name for write in host.writes}
    if any(read.tensor.name in own for read in find(Read, *terms)):
        return None
    if operations(*host.expressions, *terms) - operations(*host.expressions) > _MOST_OPERATIONS:
        return None
    finish = replace(host, kind="reduce", axes=kept, writes=sums.finished, reduced=(PART,))
    alone = replace(
        host,
        kind="map",
        axes=(*host.axes, *host.reduced * sweeps),
        writes=tuple(replace(write, sweeps=False) for write in sums.writes),
        reduced=(),
        partials=Partials(summed, finish, None),
    )
    partials = Partials(summed, finish, alone if host.writes else None)
    joined = replace(host, writes=(*host.writes, *fused), partials=partials)
    return joined if all(takes_all(device, _tensors(each)) for each in (joined, finish)) else None


def _kept_axes(guest: Guest) -> tuple[Axis, ...]:
    """The host's axes that the results lie along, the one of least stride last."""
    read = _main_read(guest.group)
    assert read is not None
    offset = offset_of(read)
    axes = sorted(guest.group.axes, key=lambda axis: -abs(slope_hint(offset, axis) or 0))
    return tuple(place for axis in axes if isinstance(place := guest.places[axis], Axis))


def _folds_whole_dims(host: Group, summed: set[Axis]) -> bool:
    """Whether the sums run along one side of a product's tiles. Any map can be tiled to suit."""
    found = contraction(host)
    if found is None:
        return bool(summed)
    sides = (found.rows, found.cols), (found.cols, found.rows)
    return any(summed >= set(along) and summed.isdisjoint(across) for along, across in sides)


def _tensors(group: Group) -> list[Tensor]:
    moments = (moment_tensors(w.tensor)[1:] for w in group.writes if w.partial == "moments")
    accessed = [*(write.tensor for write in group.writes), *(read.tensor for read in group.reads)]
    return [*accessed, *(tensor for own in moments for tensor in own)]


def _with_stored_values(term: Write, host: Group) -> Write:
    """The term, computing what it read of the host's results at the same point."""
    sources = {(at.tensor, offset_of(at)): write for at, write in whole_writes(host).items()}

    def fused(read: Read) -> Expr | None:
        write = sources.get((read.tensor, offset_of(read)))
        return write.as_read if write else None

    return replace(term, value=rewrite_each(Read, term.value, fused))
