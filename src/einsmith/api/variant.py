"""An op's program for one signature on one device."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from einsmith.api.options import Options
from einsmith.devices.device import Device
from einsmith.ir.program import Program
from einsmith.ir.walk import value_of
from einsmith.kernel_cache.context import BuildContext
from einsmith.kernel_cache.kernel import CachedKernel
from einsmith.language.parse import Parsed
from einsmith.runtime.codec import dump_signature
from einsmith.runtime.layout import ALIGNMENT, Sizes
from einsmith.runtime.signature import SCALAR_KINDS, Signature
from einsmith.store.records import Record


@dataclass(frozen=True, kw_only=True)
class OpContext(BuildContext):
    """An op's text and options, on one device."""

    parsed: Parsed
    options: Options
    front_ends = ()

    @staticmethod
    def of(parsed: Parsed, options: Options, target: str, index: int, device: Device) -> OpContext:
        built_with = options.providers, options.tf32, options.deterministic
        return OpContext(target, index, device, *built_with, parsed=parsed, options=options)

    def bind(self, signature: Signature) -> Program:
        from einsmith.language.bind import bind
        from einsmith.plan.recurrent.axes import with_bounded_states

        program = bind(
            self.parsed,
            {tensor.name: tensor for tensor in signature.inputs},
            {
                n: SCALAR_KINDS[kind] if isinstance(kind, str) else kind
                for n, kind in signature.scalars
            },
            {tensor.name: tensor for tensor in signature.given},
            tf32=self.tf32,
            deterministic=self.deterministic,
        )
        return with_bounded_states(program)


class Variant(CachedKernel):
    """It is named by its text, so one that the store holds is never even typed."""

    context: OpContext

    def __init__(
        self,
        context: OpContext,
        signature: Signature,
        record: Record | None = None,
        borrowed: bool = False,
    ) -> None:
        super().__init__(context, record, borrowed, context.options.config)
        self.signature = signature

    @cached_property
    def program(self) -> Program:
        return self.context.bind(self.signature)

    @property
    def identity(self) -> object:
        parsed = self.context.parsed
        written = [parsed.text, parsed.dialect, parsed.listed, parsed.outputs]
        return written, dump_signature(self.signature)

    def sizes(self, call: Signature) -> Sizes | None:
        """The symbols' values where this variant can serve `call`."""
        sizes = self.signature.match(call)
        if sizes is None:
            return None
        for ours, theirs in zip(self.signature.tensors, call.tensors, strict=True):
            if ours.alignment < ALIGNMENT == theirs.alignment and 0 not in theirs.shape:
                return None  # it would run, but an aligned array deserves better
        assumptions = (self.built or self.program).assumptions
        return sizes if all(value_of(condition, sizes) for condition in assumptions) else None
