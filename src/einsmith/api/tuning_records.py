"""The tuning records of one program, for one set of types on one device."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

from einsmith.api.variant import Site, distance
from einsmith.backends.registry import driver_for
from einsmith.errors import Error, TargetError
from einsmith.language.canonical import outline
from einsmith.runtime.layout import is_dense, known
from einsmith.runtime.signature import Signature
from einsmith.store.records import Record, family_key

if TYPE_CHECKING:
    from einsmith.tune.report import TuningReport

Samples: TypeAlias = Callable[[Signature], Mapping[str, Any]]
"""Gives the tuner what it needs of a call's own values, to run a signature at its hints."""


class TuningRecords:
    """Records are shared by programs that differ in their names; here they are in ours."""

    def __init__(self, site: Site, call: Signature) -> None:
        self._site = site
        self._outline, order = outline(site.parsed)
        # An output that is also an argument keeps its place among the arguments.
        self._order = {name: place for place, name in enumerate((*order, *site.parsed.outputs))}
        self._order.update((name, place) for place, name in enumerate(order))
        self._model = self._outlined(call)
        options, device = site.options.recorded, site.device
        self.family = family_key(self._outline, self._model, options, device.name, device.units)

    @cached_property
    def entries(self) -> list[tuple[Signature, Record]]:
        """Each record with its signature in our names and order, and without its outputs."""
        site, model = self._site, self._model
        position = site.parsed.arguments.index
        entries = []
        for record in site.store.records(self.family):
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

    def add(self, signature: Signature, report: TuningReport, is_checked: bool = True) -> Record:
        """Records a winner, unless its search ended before it met a faster one on record.

        One that has not had its last check on this machine is checked before its first use.
        """
        record = self.record_of(signature, report, is_checked)
        self._site.store.offer_record(record, report._measured)
        return record

    def record_of(self, signature: Signature, report: TuningReport, is_checked: bool) -> Record:
        site = self._site
        return Record(
            outline=self._outline,
            program=site.parsed.text,
            signature=self._outlined(signature),
            options=site.options.recorded,
            device=site.device.name,
            threads=site.device.units,
            config=report.config,
            seconds=report.seconds,
            created=time.time(),
            stamp=site.stamp if is_checked else "",
            providers=dict(report.providers),
        )

    def sound(self, signature: Signature, record: Record, samples: Samples) -> Record | None:
        """The record or else its reserve, checked against the reference under this compiler."""
        site = self._site
        if record.stamp != site.stamp:
            try:
                driver_for(site.target, site.index)
            except TargetError:  # nothing can run here, so source is all that it gives
                return None if record.problem else record
            from einsmith.tune.audit import Unchecked, verify

            try:
                program, values = site.bind(signature), samples(signature)
                problem = verify(program, record.config, site.target, site.index, values)
            except Unchecked as error:
                site.store.pass_over(str(record.signature), str(error), is_for_good=False)
                return None
            except Error as error:
                problem = str(error)
            if problem and record.reserve:
                site.store.warn(
                    f"the tuning record for {record.signature} gives way to a slower one: {problem}"
                )
                return self.sound(signature, self._succeed(record, record.reserve), samples)
            checked = replace(record, stamp=site.stamp, problem=problem or "", reserve=None)
            record = self._succeed(record, checked)
        if record.problem:
            site.store.pass_over(str(record.signature), record.problem, is_for_good=True)
        return None if record.problem else record

    def _succeed(self, old: Record, new: Record) -> Record:
        """Stores `new`, unless another process has tuned again since `old` was read."""
        store = self._site.store
        if store.record_like(old) in (old, None):
            store.put_record(new)
        self.refresh()
        return new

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
