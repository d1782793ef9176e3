"""Which axes of a program are one loop, and which loops may be merged or added to."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from math import prod

from einsmith.ir.build import TRUE, in_range
from einsmith.ir.expr import Apply, Axis, Combine, Const, Expr, Read, Size, Tensor
from einsmith.ir.factors import factors_of
from einsmith.ir.linear import Linear
from einsmith.ir.program import Program, Statement, live
from einsmith.ir.walk import walk
from einsmith.ops.builder import FEW_POINTS
from einsmith.runtime.layout import known

_FEW_ELEMENTS = 512
"""As `FEW_POINTS`, for a lone map, which ATen runs quickly."""


@dataclass(eq=False)
class SharedLoop:
    """The axes, of any statements, that run along one dimension of some tensor."""

    extent: int
    is_pinned: bool = False
    """Whether its index is used for more than finding an element by strides."""
    is_window: bool = False
    roles: dict[Hashable, str] = field(default_factory=dict)
    """What it is to each statement, by number, and to each written tensor, by name."""
    strides: dict[Hashable, int] = field(default_factory=dict)
    """Its step through each access to memory whose layout is the caller's."""


@dataclass(frozen=True)
class Access:
    """A read of an input, as strides over axes and the dimensions that strides cannot express."""

    offset: int
    steps: dict[Axis, int]
    opaque: tuple[int, ...]


class Loops:
    def __init__(self, program: Program) -> None:
        self.statements = live(program.statements, (each.name for each in program.outputs))
        self.written = {each.tensor.name: each.tensor for each in self.statements}
        self.visible = {tensor.name for tensor in program.outputs}
        self.points = max(
            prod(max(_extent(axis), 1) for axis in (*each.axes, *each.reduced))
            for each in self.statements
        )
        is_map = len(self.statements) == 1 and not self.statements[0].combine
        self.is_small = self.points <= (_FEW_ELEMENTS if is_map else FEW_POINTS)
        self.is_staged = not self.is_small and any(each.is_stored for each in self.statements)
        """Whether its lowering has sized stages of its own. Only the caller's sizes then vary."""
        self.chain = [] if self.is_small else _softmax_chain(self.statements)
        self.accesses: dict[Read, Access] = {}
        self._parents: dict[Hashable, Hashable] = {}
        self._pinned: set[Hashable] = set()
        self._windows: set[Hashable] = set()
        self._strides: list[tuple[int, Hashable, dict[Hashable, int]]] = []
        for number, statement in enumerate(self.statements):
            self._visit(number, statement)
        self._loops: dict[Hashable, SharedLoop] = {}
        self._describe()

    @property
    def all(self) -> list[SharedLoop]:
        return list(self._loops.values())

    @property
    def layouts(self) -> list[Hashable]:
        """The keys of `SharedLoop.strides`, those that reach the most elements first."""
        return [key for _, key, _ in sorted(self._strides, key=lambda each: -each[0])]

    def of_axis(self, statement: int, axis: Axis) -> SharedLoop:
        return self._loops[self._root((statement, axis))]

    def of_dimension(self, tensor: Tensor, dim: int) -> SharedLoop:
        return self._loops[self._root((tensor.name, dim))]

    def _root(self, member: Hashable) -> Hashable:
        while member in self._parents:
            member = self._parents[member]
        return member

    def _join(self, left: Hashable, right: Hashable) -> None:
        if self._root(left) != self._root(right):
            self._parents[self._root(left)] = self._root(right)

    def _visit(self, number: int, statement: Statement) -> None:
        if statement.combine and statement.combine.gives_index:
            self._pinned.update((number, axis) for axis in statement.reduced)
        places = statement.axes if statement.indices is None else statement.indices
        pending = [statement.value, statement.guard, *self._tie(number, statement.tensor, places)]
        seen: set[Expr] = set()
        while pending:
            for node in walk(pending.pop(), stop=lambda n: isinstance(n, Read) or n in seen):
                if isinstance(node, Axis):
                    self._pinned.add((number, node))
                elif isinstance(node, Read) and node not in seen:
                    pending += self._read(number, node)
                seen.add(node)

    def _tie(self, number: int, tensor: Tensor, indices: Sequence[Expr]) -> Iterator[Expr]:
        """Joins the dimensions of a written tensor to their axes, and gives the other indices."""
        for dim, (index, size) in enumerate(zip(indices, tensor.shape, strict=True)):
            if isinstance(index, Axis) and index.extent == size:
                self._join((number, index), (tensor.name, dim))
            elif size != 1 or not isinstance(index, Const) or index.value:
                self._pinned.add((tensor.name, dim))
                yield index

    def _read(self, number: int, read: Read) -> list[Expr]:
        if read.tensor.name in self.written:
            return list(self._tie(number, read.tensor, read.indices))
        if read not in self.accesses:
            self.accesses[read] = _access(read, self.is_small)
        access = self.accesses[read]
        steps: dict[Hashable, int] = {(number, axis): step for axis, step in access.steps.items()}
        self._strides.append((prod(map(_extent, access.steps)), (number, read), steps))
        for axis, step in access.steps.items():
            self._join((number, axis), (read.tensor.name, step, axis.extent))
        indices = [read.indices[dim] for dim in access.opaque]
        reduced = self.statements[number].reduced
        for index in filter(_is_window, indices):
            taps = min(index.free, key=lambda a: (_extent(a), a not in reduced, a.name))
            self._windows.add((number, taps))
        return indices

    def _describe(self) -> None:
        def note(member: Hashable, extent: int, user: Hashable, role: str) -> None:
            loop = self._loops.setdefault(self._root(member), SharedLoop(extent))
            loop.is_pinned |= member in self._pinned or user in loop.roles
            loop.is_window |= member in self._windows
            loop.roles[user] = role

        for number, statement in enumerate(self.statements):
            for role, axes in (("kept", statement.axes), ("reduced", statement.reduced)):
                for axis in axes:
                    note((number, axis), _extent(axis), number, role)
        for name, tensor in self.written.items():
            shape = known(tensor.shape)
            for dim, size in enumerate(shape):
                note((name, dim), size, name, "kept")
            if name in self.visible:
                steps: dict[Hashable, int] = {
                    (name, dim): step for dim, step in enumerate(known(tensor.strides))
                }
                self._strides.insert(0, (prod(shape), name, steps))
        for _, key, steps in self._strides:
            for member, step in steps.items():
                self._loops[self._root(member)].strides[key] = step


def _softmax_chain(statements: Sequence[Statement]) -> list[int]:
    """The numbers of a sum of products, a maximum and a second such sum, if they come in turn."""
    found: list[int] = []
    for number, each in enumerate(statements):
        is_maximum = each.combine is Combine.MAX
        is_product = each.combine is Combine.SUM and len(factors_of(each.value)) > 1
        if each.reduced and len(found) < 3 and (is_maximum if len(found) == 1 else is_product):
            found.append(number)
    return found if len(found) == 3 else []


def _extent(axis: Axis) -> int:
    assert isinstance(axis.extent, int)
    return axis.extent


def _is_affine(size: Size) -> bool:
    return all(isinstance(term, Axis) for term in Linear.of(size).terms)


def _is_window(index: Expr) -> bool:
    """Whether two points reach one element, as in `P + R`. The digits of a reshape do not."""
    terms = Linear.of(index).terms.items()
    if any(
        isinstance(t, Apply) and t.name == "floordiv" and _is_window(t.args[0]) for t, _ in terms
    ):
        return True
    reach = 0
    for step, extent in sorted((abs(f), _extent(t)) for t, f in terms if isinstance(t, Axis)):
        if step <= reach:
            return True
        reach += step * (extent - 1)
    return False


def _access(read: Read, is_small: bool) -> Access:
    """An index that may leave its dimension stays opaque, so that the load keeps its mask."""
    tensor, indices = read.tensor, read.indices

    def is_plain(index: Expr, size: Size) -> bool:
        if isinstance(index, Axis) and index.extent == size:
            return True
        is_inside = index.is_index and in_range(index, size) is TRUE
        return is_inside and (is_small or not _is_window(index))

    def offset(dims: Sequence[int]) -> Size:
        return tensor.offset(tuple(at if dim in dims else 0 for dim, at in enumerate(indices)))

    plain = [dim for dim, size in enumerate(tensor.shape) if is_plain(indices[dim], size)]
    if not _is_affine(flat := offset(plain)):
        plain = [dim for dim in plain if _is_affine(indices[dim])]
        flat = offset(plain)
    form = Linear.of(flat)
    steps = {term: step for term, step in form.terms.items() if isinstance(term, Axis)}
    opaque = tuple(dim for dim in range(len(indices)) if dim not in plain)
    return Access(form.constant, steps, opaque)
