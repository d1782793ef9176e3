"""The tuning records of one program, for one set of types on one device."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

from einsmith.api.variant import OpContext
from einsmith.errors import Error
from einsmith.kernel_cache.records import Verdict, check, checked, distance, family_of, new_record
from einsmith.language.canonical import outline
from einsmith.runtime.layout import is_dense, known
from einsmith.runtime.signature import Signature
from einsmith.store.records import Record
from einsmith.store.store import default_store

if TYPE_CHECKING:
    from einsmith.tune.report import TuningReport

Samples: TypeAlias = Callable[[Signature], Mapping[str, Any]]
"""Gives the tuner what it needs of a call's own values, to run a signature at its hints."""


class TuningRecords:
    """Records are shared by programs that differ in their names; here they are in ours."""

    def __init__(self, context: OpContext, call: Signature) -> None:
        self._context = context
        ranks = {tensor.name: len(tensor.shape) for tensor in call.inputs}
        self._outline, order = outline(context.parsed.for_ranks(ranks))
        # An output that is also an argument keeps its place among the arguments.
        self._order = {name: place for place, name in enumerate((*order, *context.parsed.outputs))}
        self._order.update((name, place) for place, name in enumerate(order))
        self._model = self._outlined(call)
        self.family = family_of(context, self._outline, self._model)

    @cached_property
    def entries(self) -> list[tuple[Signature, Record]]:
        """Each record with its signature in our names and order, and without its outputs."""
        context, model = self._context, self._model
        position = context.parsed.arguments.index
        entries = []
        for record in default_store().records(self.family):
            theirs = replace(record.signature, given=())
            names = dict(zip(_names(theirs), _names(model), strict=True))
            inputs = sorted(theirs.inputs, key=lambda tensor: position(names[tensor.name]))
            scalars = sorted(theirs.scalars, key=lambda scalar: position(names[scalar[0]]))
            entries.append((Signature(tuple(inputs), (), tuple(scalars)).renamed(names), record))
        return entries

    def refresh(self) -> None:
        vars(self).pop("entries", None)

    def fitting(self, call: Signature) -> list[tuple[Signature, Record]]:
        """The records whose kernels can take the call's inputs, the nearest first."""
        if not self.entries:
            return []
        inputs, layouts = replace(call, given=()), _layouts(self._outlined(call))

        def rank(entry: tuple[Signature, Record]) -> tuple[object, ...]:
            signature, record = entry
            ragged = sum(symbol.multiple == 1 for symbol in signature.symbols)
            other_outputs = _layouts(record.signature) != layouts
            return distance(signature, call), ragged, other_outputs, -record.created

        return sorted((e for e in self.entries if e[0].match(inputs) is not None), key=rank)

    def nearest(self, call: Signature) -> Record | None:
        """The record to start from: the nearest in size of those with the same order in memory."""
        order = _memory_order(call)
        alike = [
            (distance(signature, call), -record.created, position)
            for position, (signature, record) in enumerate(self.entries)
            if not record.problem and _memory_order(signature.at_hints()) == order
        ]
        return self.entries[min(alike)[2]][1] if alike else None

    def record_of(self, signature: Signature, report: TuningReport, is_checked: bool) -> Record:
        text, outlined = self._context.parsed.text, self._outlined(signature)
        return new_record(self._context, self._outline, text, outlined, report, is_checked)

    def sound(self, signature: Signature, record: Record, samples: Samples) -> Record | None:
        """The record or else its reserve, checked against the reference under this compiler."""
        context = self._context

        def run_check(config: str) -> Verdict:
            self.refresh()
            try:
                program, values = context.bind(signature), samples(signature)
            except Error as error:
                return Verdict(str(error))
            return check(program, config, context.target, context.index, values)

        return checked(context, record, str(record.signature), run_check)

    def _outlined(self, signature: Signature) -> Signature:
        """In the outline's order, and without the outputs that are laid out as fresh ones are."""
        inputs = sorted(signature.inputs, key=lambda tensor: self._order[tensor.name])
        scalars = sorted(signature.scalars, key=lambda scalar: self._order[scalar[0]])
        given = (tensor for tensor in signature.given if not is_dense(tensor))
        return Signature(tuple(inputs), tuple(given), tuple(scalars))


def _names(signature: Signature) -> list[str]:
    return [*(tensor.name for tensor in signature.inputs), *dict(signature.scalars)]


def _layouts(signature: Signature) -> list[object]:
    return [(tensor.strides, tensor.alignment) for tensor in signature.at_hints().given]


def _memory_order(signature: Signature) -> list[list[int]]:
    def order(strides: tuple[int, ...]) -> list[int]:
        return sorted(range(len(strides)), key=lambda dim: -abs(strides[dim]))

    return [order(known(tensor.strides)) for tensor in signature.inputs]
