"""Rewrites the statements that read a state, so that none needs it at every step."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from einsmith.ir.build import TRUE, all_of, apply, cast, promote
from einsmith.ir.dtypes import DType
from einsmith.ir.expr import Axis, Combine, Expr, Read, Size, Tensor
from einsmith.ir.linear import Linear
from einsmith.ir.program import Statement
from einsmith.ir.ragged import is_ragged
from einsmith.ir.walk import find, rewrite_each, substitute
from einsmith.plan.chunked.form import ChunkedForm
from einsmith.plan.chunked.kernels import Replacement, depth_tiles
from einsmith.plan.chunked.states import OuterState
from einsmith.plan.chunked.terms import (
    GuardedProduct,
    NotChunkable,
    expanded,
    sum_of,
    where,
)
from einsmith.plan.cost import operations
from einsmith.plan.group import points
from einsmith.plan.mapping import exact_type
from einsmith.plan.prepare import original_name

_COSTLY_OPERAND, _SHARED_OPERAND = 24, 8
"""The operations from which an operand is stored, and those if several heads use it."""


class StateReads:
    def __init__(self, states: Mapping[str, OuterState], out: Replacement) -> None:
        self.states, self.out = states, out
        self._stored: dict[tuple[str, int, DType | None], Read] = {}
        self._operands: dict[Expr, Read] = {}
        self._open: set[str] = set()

    def found_in(self, *roots: Expr) -> list[Read]:
        return [read for read in find(Read, *roots) if read.tensor.name in self.states]

    def with_finals(self, value: Expr) -> Expr:
        """Reads of a last step come from tensors of their own."""

        def moved(read: Read) -> Expr | None:
            state = self.states.get(read.tensor.name)
            if state is None or state.places(read)[0] is not state.last_step:
                return None
            finals = (self._state(state, at) for at in range(len(state.parts)))
            total = promote(sum_of(finals, read.dtype.computed), read.dtype)
            return substitute(total, dict(zip(state.statement.axes, read.indices, strict=True)))

        return rewrite_each(Read, value, moved)

    def _form(self, state: OuterState, part: int) -> ChunkedForm:
        """With its costly operands stored, since each tile of the width would compute them."""
        if (name := state.tensor.name) in self._open:
            raise NotChunkable(name)
        self._open.add(name)
        form = state.parts[part].mapped(self.with_finals)
        self._open.remove(name)
        axes = (*form.copies, *state.statement.axes)
        key = self._operand(name, form.key, axes, form.width, form.narrow)
        value = self._operand(name, form.value, axes, form.depth, form.narrow)
        return replace(form, key=key, value=value)

    def _operand(
        self, stem: str, value: Expr, axes: tuple[Axis, ...], other: Axis, narrow: DType | None
    ) -> Expr:
        """`other` is the side of the state that it lacks."""
        own = tuple(axis for axis in axes if axis in value.free)
        is_shared = points(axes) > points((*own, other))
        if operations(value) < (_SHARED_OPERAND if is_shared else _COSTLY_OPERAND):
            return value
        if value not in self._operands:
            source = promote(value, narrow) if narrow and exact_type(value) is narrow else value
            self._operands[value] = self.out.define(stem, "operand", own, source)
        return cast(self._operands[value], value.dtype)

    def _state(self, state: OuterState, part: int, entry_type: DType | None = None) -> Read:
        """One part's last state or, given their type, its entry states."""
        name, is_final = state.tensor.name, entry_type is None
        if (name, part, entry_type) not in self._stored:
            form = self._form(state, part)
            sides = (form.time, form.depth, form.width)
            batch = (*form.copies, *(axis for axis in state.statement.axes if axis not in sides))
            if entry_type is None:
                axes = tuple(axis for axis in state.statement.axes if axis is not form.time)
                read = self.out.tensor(name, "last", (*form.copies, *axes), form.dtype)
            else:
                axes = (*batch, form.entries, *sides[1:])
                read = self.out.tensor(name, "entries", axes, entry_type)
            self.out.launch(form, batch, read, form.final if is_final else form.entry)
            self.out.kernels[-1].members.append(original_name(name))
            if is_final and form.copies:
                read = self.out.define(name, "last", axes, read, form.copies)
            self._stored[name, part, entry_type] = read
        return self._stored[name, part, entry_type]

    def summed(self, statement: Statement) -> Statement:
        """A sum over states, as a pointwise statement of what the kernels and new sums give."""
        dtype, terms = statement.tensor.dtype, list[Expr]()
        with _blaming(self.found_in(*statement.expressions)[0]):
            if (
                statement.combine is not Combine.SUM
                or statement.guard is not TRUE
                or is_ragged(statement)
            ):
                raise NotChunkable
            products = expanded(statement.value, lambda node: bool(self.found_in(node)))
        for term in products:
            terms += self._term(statement, term)
        value = promote(sum_of(terms, dtype.computed), dtype)
        return replace(statement, value=value, combine=None, reduced=())

    def _term(self, statement: Statement, term: GuardedProduct) -> Iterator[Expr]:
        dtype, stem = statement.tensor.dtype.computed, statement.tensor.name
        reduced, outside = list(statement.reduced), []
        for axis in (*statement.axes, *statement.reduced):
            if (end := term.only_step(axis)) is not None:
                term, is_summed = term.at({axis: end}), axis in reduced
                outside.append(apply("lt", 0, axis.extent) if is_summed else apply("eq", axis, end))
                reduced = [each for each in reduced if each is not axis]
        term = replace(term, factors=tuple(map(self.with_finals, term.factors)))
        reads = self.found_in(*term.factors, *term.conditions)
        rest = replace(term, factors=tuple(each for each in term.factors if each not in reads))
        found = [(rest, reduced)]
        if reads:
            with _blaming(reads[0]):
                is_linear = len(rest.factors) + len(reads) == len(term.factors)
                if (
                    not is_linear
                    or len(reads) > 2
                    or self.found_in(*rest.factors, *rest.conditions)
                ):
                    raise NotChunkable
                order = (*statement.axes, *reduced)
                split = self._read if len(reads) == 1 else self._pair
                found = list(split(statement.tensor, rest, order, reduced, *reads))
        for own, over in found:
            value = own.value(dtype)
            axes = tuple(axis for axis in statement.axes if axis in value.free)
            value = self.out.define(stem, "sum", axes, value, tuple(over)) if over else value
            yield where(outside, value)

    def _axes(self, read: Read) -> tuple[Axis, Axis, Axis]:
        """The reader's axes along the state's time, depth and width."""
        state = self.states[read.tensor.name]
        form, (step, depth, width) = state.parts[0], state.places(read)
        steps = Linear.of(step).terms
        time = next(iter(steps), None)
        if not (isinstance(time, Axis) and isinstance(depth, Axis) and isinstance(width, Axis)):
            raise NotChunkable
        axes = {time, depth, width}
        is_whole = (depth.extent, width.extent) == (form.depth.extent, form.width.extent)
        is_tangled = any(index.free & axes for index in state.batch(read).values())
        if steps != {time: 1} or len(axes) < 3 or not is_whole or is_tangled:
            raise NotChunkable
        return time, depth, width

    def _renaming(self, read: Read, order: Collection[Axis]) -> dict[Axis, Axis]:
        """The reader's axes under the state's own names, so that equal kernels can be found."""
        state = self.states[read.tensor.name]
        form = state.parts[0]
        names = dict(zip(self._axes(read), (form.time, form.depth, form.width), strict=True))
        for axis, index in state.batch(read).items():
            if isinstance(index, Axis) and index.extent == axis.extent:
                names.setdefault(index, axis)
        return {a: names.get(a) or Axis(f"{a.name} of the reader", a.extent) for a in order}

    def _read(
        self,
        reader: Tensor,
        term: GuardedProduct,
        order: tuple[Axis, ...],
        reduced: list[Axis],
        read: Read,
    ) -> Iterator[tuple[GuardedProduct, list[Axis]]]:
        """For each part of the state: the term with a kernel's result, and what is left to sum."""
        state, (time, depth, width) = self.states[read.tensor.name], self._axes(read)
        stem, is_transposed = reader.name, depth not in reduced
        depth, width = (width, depth) if is_transposed else (depth, width)
        inner = GuardedProduct(tuple(each for each in term.factors if depth in each.free))
        term = replace(term, factors=tuple(each for each in term.factors if depth not in each.free))
        query = inner.value(state.parts[0].dtype)
        is_wider = any(each.dtype.bits > query.dtype.bits for each in inner.factors)
        if depth not in reduced or width in query.free or depth in all_of(term.conditions).free:
            raise NotChunkable
        if is_wider or time not in query.free:
            raise NotChunkable
        names, step = self._renaming(read, order), state.places(read)[0]
        places = {axis: substitute(index, names) for axis, index in state.batch(read).items()}
        used = {*query.free, *read.free} - {depth}
        axes = tuple(names[axis] for axis in order if axis in used)
        batch = tuple(axis for axis in axes if axis not in (names[time], names[width]))
        shifted: dict[Axis, Size] = {**names, time: names[time] - Linear.of(step).constant}
        query, narrow = substitute(query, shifted), state.parts[0].narrow
        query = self._operand(stem, query, (*axes, names[depth]), names[width], narrow)
        back: dict[Axis, Size] = {new: old for old, new in names.items()} | {names[time]: step}
        for part in range(len(state.parts)):
            form = self._form(state, part).at(places)
            form = replace(form.transposed() if is_transposed else form, query=query)
            tiles = (*(depth_tiles(form) or ())[:1], *form.copies)
            # float16 may lack the range for a sum that is yet to be scaled.
            is_narrow = reader.dtype is form.narrow is DType.BFLOAT16
            dtype = reader.dtype if is_narrow else form.dtype
            result = self.out.tensor(stem, "read", (*tiles, *axes), dtype)
            self.out.launch(form, (*batch, *form.copies), result, form.read)
            self.out.kernels[-1].members += map(original_name, (state.tensor.name, stem))
            own = term.times(GuardedProduct((substitute(result, back),)))
            yield own, [*tiles, *(axis for axis in reduced if axis is not depth)]

    def _pair(
        self,
        reader: Tensor,
        term: GuardedProduct,
        order: tuple[Axis, ...],
        reduced: list[Axis],
        *reads: Read,
    ) -> Iterator[tuple[GuardedProduct, list[Axis]]]:
        """As `_read`, for the inner product of a state with one that runs the other way."""
        reads = tuple(sorted(reads, key=lambda r: self.states[r.tensor.name].parts[0].is_reversed))
        states = [self.states[read.tensor.name] for read in reads]
        first, second = (state.parts[0] for state in states)
        steps = [state.places(read)[0] for state, read in zip(states, reads, strict=True)]
        (_, *sides), (_, *others) = map(self._axes, reads)
        is_alike = (first.time.extent, first.dtype) == (second.time.extent, second.dtype)
        meet = second.is_reversed and not first.is_reversed and steps[1] - steps[0] == 1
        is_whole = {*sides} == {*others} <= {*reduced} - term.value(first.dtype).free
        if not (is_alike and meet and is_whole):
            raise NotChunkable
        names = self._renaming(reads[0], order)
        used = {*reads[0].free, *reads[1].free} - {*sides}
        axes = tuple(names[axis] for axis in order if axis in used)
        batch = tuple(axis for axis in axes if axis is not first.time)
        back: dict[Axis, Size] = {new: old for old, new in names.items()} | {first.time: steps[1]}

        # float16 lacks the range for a stored state.
        is_narrow = any(all(p.narrow is DType.BFLOAT16 for p in each.parts) for each in states)
        narrow = DType.BFLOAT16 if is_narrow else None

        def parts(state: OuterState, read: Read) -> Iterator[ChunkedForm]:
            own = state.parts[0]
            _, depth, width = (names[axis] for axis in self._axes(read))
            places = {axis: substitute(index, names) for axis, index in state.batch(read).items()}
            places |= {own.time: first.time, own.entries: first.entries}
            places |= {own.depth: depth, own.width: width}
            for part in range(len(state.parts)):
                form = self._form(state, part).at(places)
                entry = substitute(self._state(state, part, narrow or own.dtype), places)
                form = replace(form, time=first.time, depth=depth, width=width)
                form = replace(form, initial=cast(entry, form.dtype))
                yield form if depth is first.depth else form.transposed()

        both = (list(parts(*each)) for each in zip(states, reads, strict=True))
        for ahead, behind in itertools.product(*both):
            copies = (*ahead.copies, *behind.copies)
            if len({*copies}) < len(copies):
                raise NotChunkable
            form = replace(ahead, opposite=behind, narrow=narrow)
            result = self.out.tensor(reader.name, "pair", (*copies, *axes), form.dtype)
            self.out.launch(form, (*copies, *batch), result, form.read)
            self.out.kernels[-1].members.append(original_name(reader.name))
            own = term.times(GuardedProduct((substitute(result, back),)))
            yield own, [*copies, *(axis for axis in reduced if axis not in sides)]


@contextmanager
def _blaming(read: Read) -> Iterator[None]:
    """Names the state whose form does not suit its reader."""
    try:
        yield
    except NotChunkable as error:
        raise NotChunkable(*error.args or (read.tensor.name,)) from None
