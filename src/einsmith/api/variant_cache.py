"""Which variant serves a call, among all those of one program, one set of types and one device."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from einsmith.api.dynamic import (
    Freedom,
    History,
    Ties,
    dimensions,
    magnitudes,
    pinned_symbols,
    probe,
    ragged_symbols,
)
from einsmith.api.tuning_records import Samples, TuningRecords
from einsmith.api.variant import OpContext, Variant
from einsmith.errors import ProgramError, ShapeError
from einsmith.ir.program import Program
from einsmith.ir.walk import hint
from einsmith.kernel_cache.recent import RecentlyUsed
from einsmith.kernel_cache.records import distance
from einsmith.language.ranks import RANKINGS
from einsmith.runtime.layout import Sizes, known
from einsmith.runtime.signature import Signature, symbol_name
from einsmith.store.records import Record

_MOST_VARIANTS = 128
_STAND_IN_HINT = 16
"""Schedules are chosen for this where a dynamic size is first seen empty or as 1."""

_LARGE = 1 << 20
_OUTGROWN = 32
"""A call of `_LARGE` elements, and this many times a kernel's hints, gets a kernel of its own."""


class VariantCache:
    """In order of preference: a tuned kernel, one that is built already, and a new one."""

    def __init__(self, context: OpContext, call: Signature) -> None:
        self.context = context
        self.tuning_records = TuningRecords(context, call)
        self._history = History()
        self._kept: RecentlyUsed[Variant] = RecentlyUsed(_MOST_VARIANTS)

    def choose(
        self, call: Signature, samples: Samples, opens_scalars: bool = True
    ) -> tuple[Variant, Sizes]:
        """Changes nothing that a later choice depends on; `keep` does."""
        opens_scalars = opens_scalars and self.context.options.dynamic != ()
        general = self._general(call, self._history.moved(call) if opens_scalars else frozenset())
        for source in (self._tuned(call, samples), self._existing(call), general):
            for variant in source:
                if (sizes := variant.sizes(call)) is None:
                    continue
                if not variant.signature.scalar_symbols or (
                    opens_scalars and self._serves_scalars(variant, call, sizes)
                ):
                    return variant, sizes
        return self._starting(call, call), {}

    def keep(self, variant: Variant, call: Signature) -> None:
        self._history.note(call)
        self._kept.use(variant, lambda: variant)

    def declared(self, call: Signature) -> Signature:
        """The call with the symbols that `dynamic=` asks for, and its own sizes as their hints."""
        freedom = Freedom(self._declared_dims(call), vectors=self.context.device.is_gpu)
        return self._ties(call).generalised(freedom) if freedom else call

    def fixed(self, call: Signature) -> Variant:
        """A variant for this call alone, whatever sizes earlier calls have had."""
        return self._starting(call, call)

    def _tuned(self, call: Signature, samples: Samples) -> Iterator[Variant]:
        if self.context.options.config is not None:
            return
        wanted = self._declared_dims(call)
        for signature, stored in self.tuning_records.fitting(call):
            fixed = {
                name for name, size in dimensions(signature.inputs).items() if isinstance(size, int)
            }
            if wanted & fixed or (signature.symbols and not wanted and distance(signature, call)):
                continue
            if record := self.tuning_records.sound(signature, stored, samples):
                yield from (each for each in self._kept.values() if _is_tuned_as(each, record))
                if signature.symbols and call.given:
                    freedom = Freedom(wanted, vectors=self.context.device.is_gpu)
                    signature = self._ties(call).generalised(freedom, signature.inputs)
                else:
                    signature = replace(signature, given=call.given)
                yield Variant(self.context, signature, record)

    def _existing(self, call: Signature) -> Iterator[Variant]:
        def rank(variant: Variant) -> tuple[int, float]:
            signature = variant.signature
            return len(ragged_symbols([signature])), distance(signature, call)

        untuned = (each for each in self._kept.values() if each.borrowed or not each.record)
        yield from sorted((each for each in untuned if not self._outgrows(call, each)), key=rank)

    def _outgrows(self, call: Signature, variant: Variant) -> bool:
        """A schedule for a tiny size can be very slow on a large one. Nobody asked to keep it."""
        operators = {scope.assignment.operator for scope in self.context.parsed.statements}
        # A top-k that was planned for short rows would take quadratic time or memory.
        if self.context.options.dynamic is not None and operators.isdisjoint(RANKINGS):
            return False
        return _is_outgrown(_volume(call), _volume(variant.signature.at_hints()))

    def _serves_scalars(self, variant: Variant, call: Signature, sizes: Sizes) -> bool:
        """Whether a variant with run-time scalars does what one for the call's own would.

        Typing the call's own also refuses an index that they put out of bounds, before any launch.
        """
        from einsmith.language.equivalence import is_alike

        exact, general = self.context.bind(call), variant.program
        if variant in self._kept.values() and _is_outgrown(_points(exact), _points(general)):
            return False
        return is_alike(self.context.parsed, general, exact, sizes)

    def _general(self, call: Signature, scalars: frozenset[str]) -> Iterator[Variant]:
        """New variants with run-time sizes, where the user or the calls so far ask for them.

        `scalars` names the magnitudes that are to vary too, as far as the program lets them.
        """
        context, sizes = self.context, dimensions(call.tensors) | magnitudes(call)
        freedom = Freedom(
            self._declared_dims(call),
            vectors=context.device.is_gpu,
            ragged=ragged_symbols([each.signature for each in self._kept.values()]),
        )
        if context.options.dynamic is None:
            dims, strided = self._history.changes(call)
            freedom = replace(freedom, dims=dims, strided=strided)
        freedom = replace(freedom, dims=freedom.dims | scalars)
        if not freedom:
            return
        ties, pinned = self._ties(call, scalars), frozenset[str]()
        poor = (0,) if context.options.dynamic is True else (0, 1)
        hints = {name: _STAND_IN_HINT for name in freedom.dims if sizes[name] in poor}
        for each in (hints, {}) if hints else ({},):
            variant = self._starting(ties.generalised(replace(freedom, hints=each)), call)
            with suppress(ProgramError, ShapeError):
                if variant.sizes(call) is not None:
                    if scalars and (pinned := scalars & pinned_symbols(variant.program)):
                        break
                    if context.options.config is not None and (
                        scalars or not context.options.dynamic
                    ):
                        _ = variant.plan  # a pinned config may fit fixed sizes alone
                    yield variant
        if scalars:
            yield from self._general(call, scalars - (pinned or scalars))

    def _starting(self, signature: Signature, call: Signature) -> Variant:
        record = self.tuning_records.nearest(call) if self.context.options.config is None else None
        return Variant(self.context, signature, record, borrowed=record is not None)

    def _ties(self, call: Signature, scalars: frozenset[str] = frozenset()) -> Ties:
        try:
            return Ties(call, self.context.bind(probe(call, scalars)))
        except (ProgramError, ShapeError):
            return Ties(call, self.context.bind(call))  # it raises with the user's sizes, if at all

    def _declared_dims(self, call: Signature) -> frozenset[str]:
        dynamic = self.context.options.dynamic
        if dynamic is True:
            return frozenset(dimensions(call.tensors))
        ranks = {tensor.name: len(tensor.shape) for tensor in call.inputs}
        for name, dim in dynamic or ():
            if not -ranks[name] <= dim < ranks[name]:
                raise ShapeError(
                    f"dynamic names dimension {dim} of {name}, which has {ranks[name]} dimension(s)"
                )
        return frozenset(symbol_name(name, dim % ranks[name]) for name, dim in dynamic or ())


def _is_tuned_as(variant: Variant, record: Record) -> bool:
    own = variant.record
    if own is None or variant.borrowed:
        return False
    return (own.signature, own.config) == (record.signature, record.config)


def _is_outgrown(now: int, then: int) -> bool:
    return now >= _LARGE and now > _OUTGROWN * then


def _points(program: Program) -> int:
    """How many the statements visit, at the hints."""
    domains = ((*each.axes, *each.reduced) for each in program.statements)
    return sum(math.prod(hint(axis.extent) for axis in axes) for axes in domains)


def _volume(signature: Signature) -> int:
    return sum(math.prod(known(tensor.shape)) for tensor in signature.tensors)
