"""The launch plan: a list of launches of built artifacts over numbered buffers.

An op's call, an eager operator, a compiled graph and an export are each one. It is plain data, and
needs no device. `bind_plan` makes it a function, and `export` a C library.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from einsmith.errors import ShapeError
from einsmith.ir.build import TRUE
from einsmith.ir.expr import Expr, Param, Size, Sym, Tensor, as_expr
from einsmith.ir.program import Limit
from einsmith.ir.walk import find, substitute, value_of
from einsmith.runtime.artifact import Artifact
from einsmith.runtime.formulas import float_of
from einsmith.runtime.layout import Sizes, concrete, known, span, symbols_of

ParamValue: TypeAlias = Param | bool | int | float
"""One of the plan's parameters, or a fixed number."""


class BufferKind(Enum):
    INPUT = "input"
    """The caller's array. A launch may write it in place."""
    OUTPUT = "output"
    """Allocated by each call, and returned."""
    CONSTANT = "constant"
    STATE = "state"
    """As a constant, but launches write it, and the next call finds what they wrote."""
    TEMPORARY = "temporary"
    """A part of the call's arena."""


@dataclass(frozen=True, eq=False)
class PlanBuffer:
    kind: BufferKind
    tensor: Tensor
    data: bytes | memoryview = field(default=b"", repr=False)
    """A constant's bytes, or a state's first ones, laid out as `tensor` says."""


class BufferRef(NamedTuple):
    buffer: int
    offset: Size = 0
    """In bytes, from the buffer's element at index zero."""


@dataclass(frozen=True, eq=False)
class PlanLaunch:
    artifact: Artifact
    arguments: tuple[BufferRef | None, ...]
    """For each of the artifact's `arguments`. None stands for one that no kernel touches."""
    params: tuple[ParamValue, ...] = ()
    sizes: Mapping[str, Size] = field(default_factory=dict)
    """The artifact's symbols, over the plan's. Any other is the plan's symbol of the same name."""

    def sizes_at(self, sizes: Sizes) -> Sizes:
        """The values of the artifact's symbols, given those of the plan's."""
        return {**sizes, **{name: value_of(size, sizes) for name, size in self.sizes.items()}}

    def operands(self) -> Iterator[tuple[Tensor, BufferRef]]:
        pairs = zip(self.artifact.arguments, self.arguments, strict=True)
        return ((tensor, ref) for tensor, ref in pairs if ref is not None)

    def in_plan(self, size: Size) -> Size:
        """A size or a condition of the artifact, over the plan's symbols and parameters."""
        if isinstance(size, int):
            return size
        values: dict[Expr, Size] = {
            symbol: self.sizes[symbol.name]
            for symbol in find(Sym, size)
            if symbol.name in self.sizes
        }
        for param, value in zip(self.artifact.params, self.params, strict=True):
            if not isinstance(value, float):
                values[param] = value
        return substitute(size, values)


@dataclass(frozen=True, eq=False)
class LaunchPlan:
    buffers: tuple[PlanBuffer, ...]
    params: tuple[Param, ...]
    launches: tuple[PlanLaunch, ...]
    guards: tuple[Expr, ...] = ()
    """What the plan requires of its symbols, beside what its kernels do."""
    formulas: Mapping[Param, Expr] = field(default_factory=dict)
    """Parameters of its launches that follow from its symbols. Only `at` makes it fit to bind."""

    @staticmethod
    def of(artifact: Artifact) -> LaunchPlan:
        """The plan of one artifact, with its symbols and parameters."""
        count = len(artifact.inputs)
        buffers = tuple(
            PlanBuffer(BufferKind.INPUT if number < count else BufferKind.OUTPUT, tensor)
            for number, tensor in enumerate(artifact.arguments)
        )
        arguments = tuple(map(BufferRef, range(len(buffers))))
        launch = PlanLaunch(artifact, arguments, artifact.params)
        return LaunchPlan(buffers, artifact.params, (launch,))

    @property
    def is_of_one_artifact(self) -> bool:
        """Whether `of` would make it, so that its artifact says all that it does."""
        if len(self.launches) != 1:
            return False
        plain = LaunchPlan.of(self.launches[0].artifact)
        pairs = zip(
            (*self.buffers, *self.launches), (*plain.buffers, *plain.launches), strict=False
        )
        return self.params == plain.params and all(vars(a) == vars(b) for a, b in pairs)

    def supplying(self, names: Collection[str]) -> LaunchPlan:
        """With the named outputs given by the caller, as with `out=`."""
        if not names:
            return self
        buffers = tuple(
            replace(each, kind=BufferKind.INPUT)
            if each.kind is BufferKind.OUTPUT and each.tensor.name in names
            else each
            for each in self.buffers
        )
        return replace(self, buffers=buffers)

    def deriving(self, formulas: Mapping[Param, Expr]) -> LaunchPlan:
        """With these parameters no longer given by the caller."""
        params = tuple(param for param in self.params if param not in formulas)
        return replace(self, params=params, formulas=formulas)

    def at(self, sizes: Sizes) -> LaunchPlan:
        """With the values of its formulas as fixed numbers."""
        if not self.formulas:
            return self
        numbers: dict[ParamValue, float] = {p: float_of(f, sizes) for p, f in self.formulas.items()}
        launches = tuple(
            replace(each, params=tuple(numbers.get(param, param) for param in each.params))
            for each in self.launches
        )
        return replace(self, launches=launches, formulas={})

    def numbers(self, *kinds: BufferKind) -> list[int]:
        return [number for number, each in enumerate(self.buffers) if each.kind in kinds]

    def tensors(self, *kinds: BufferKind) -> tuple[Tensor, ...]:
        return tuple(each.tensor for each in self.buffers if each.kind in kinds)

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.tensors(BufferKind.INPUT)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self.tensors(BufferKind.OUTPUT)

    @property
    def arguments(self) -> tuple[Tensor, ...]:
        """The inputs and outputs, in the order of their numbers."""
        return self.tensors(BufferKind.INPUT, BufferKind.OUTPUT)

    @cached_property
    def artifacts(self) -> tuple[Artifact, ...]:
        """Each once, however often it is launched."""
        return tuple({id(each.artifact): each.artifact for each in self.launches}.values())

    @cached_property
    def symbols(self) -> list[Sym]:
        return symbols_of(self.arguments)

    @cached_property
    def written(self) -> frozenset[int]:
        """The buffers that a launch writes."""
        return frozenset(
            ref.buffer
            for launch in self.launches
            for tensor, ref in launch.operands()
            if tensor.name in launch.artifact.written
        )

    @cached_property
    def assumptions(self) -> tuple[Expr, ...]:
        """All that is required of the plan's symbols."""
        found = (
            as_expr(each.in_plan(condition))
            for each in self.launches
            for condition in each.artifact.assumptions
        )
        return tuple(each for each in dict.fromkeys((*self.guards, *found)) if each is not TRUE)

    @cached_property
    def limits(self) -> tuple[Limit, ...]:
        """What they require of its parameters."""
        return tuple(
            replace(limit, condition=as_expr(each.in_plan(limit.condition)))
            for each in self.launches
            for limit in each.artifact.limits
        )

    def allows(self, sizes: Sizes) -> bool:
        return all(value_of(condition, sizes) for condition in self.assumptions)

    def validate(self) -> None:
        """Raises unless each launch stays inside its buffers, at the hints of the symbols."""
        hints = {symbol.name: symbol.hint for symbol in self.symbols}
        for launch in self.launches:
            sizes = launch.sizes_at(hints)
            if missing := [s.name for s in launch.artifact.symbols if s.name not in sizes]:
                raise ShapeError(f"a launch gives no value for the size {missing[0]}")
            if not launch.artifact.allows(sizes):
                raise ShapeError(f"a launch's kernels do not hold for the sizes {sizes}")
            touched = {tensor.name for tensor in launch.artifact.touched}
            for tensor, ref in zip(launch.artifact.arguments, launch.arguments, strict=True):
                if ref is None and tensor.name in touched:
                    raise ShapeError(f"a launch gives no buffer for {tensor.name}")
            for tensor, (number, place) in launch.operands():
                if not 0 <= number < len(self.buffers):
                    raise ShapeError(f"a launch names buffer {number}, which the plan lacks")
                whole, offset = self.buffers[number].tensor, value_of(place, hints)
                low, high = span(concrete(tensor, sizes))
                start, stop = span(concrete(whole, hints))
                if low < high and not start <= offset + low < offset + high <= stop:
                    raise ShapeError(f"a launch's {tensor.name} reaches outside {whole.name}")
                if offset % tensor.alignment or whole.alignment % tensor.alignment:
                    raise ShapeError(
                        f"a launch's {tensor.name} must lie at a multiple of {tensor.alignment}"
                        f" bytes, which byte {offset} of {whole.name} may not"
                    )
        for number in self.written.intersection(self.numbers(BufferKind.CONSTANT)):
            raise ShapeError(f"a launch writes the constant {self.buffers[number].tensor.name}")


class LaunchPlanBuilder:
    """Each method that adds a buffer gives its number."""

    def __init__(self) -> None:
        self._buffers: list[PlanBuffer] = []
        self._params: dict[Param, None] = {}
        self._launches: list[PlanLaunch] = []

    def add(self, buffer: PlanBuffer) -> int:
        self._buffers.append(buffer)
        return len(self._buffers) - 1

    def input(self, tensor: Tensor) -> int:
        return self.add(PlanBuffer(BufferKind.INPUT, tensor))

    def output(self, tensor: Tensor) -> int:
        return self.add(PlanBuffer(BufferKind.OUTPUT, tensor))

    def temporary(self, tensor: Tensor) -> int:
        return self.add(PlanBuffer(BufferKind.TEMPORARY, tensor))

    def constant(self, tensor: Tensor, values: np.ndarray[Any, Any]) -> int:
        """Keeps a copy of `values`, in the layout of `tensor`, whose strides are not negative."""
        shape, dtype = known(tensor.shape), tensor.dtype.numpy
        if (values.shape, values.dtype) != (shape, dtype):
            raise ShapeError(
                f"the constant {tensor.name} is {tensor.dtype}{list(shape)},"
                f" but its values are {values.dtype}{list(values.shape)}"
            )
        data = bytearray(span(tensor)[1])
        if data:
            strides = [step * dtype.itemsize for step in known(tensor.strides)]
            np.ndarray(shape, dtype, data, 0, strides)[...] = values
        return self.add(PlanBuffer(BufferKind.CONSTANT, tensor, bytes(data)))

    def param(self, param: Param) -> Param:
        """Adds a scalar that each call gives, after those that were added before."""
        self._params[param] = None
        return param

    def launch(
        self,
        artifact: Artifact,
        arguments: Sequence[int | BufferRef | None],
        params: Sequence[ParamValue] = (),
        sizes: Mapping[str, Size] | None = None,
    ) -> None:
        """`arguments` and `params` follow the artifact's own."""
        if (len(arguments), len(params)) != (len(artifact.arguments), len(artifact.params)):
            raise ShapeError(
                f"the artifact takes {len(artifact.arguments)} tensor(s) and"
                f" {len(artifact.params)} scalar(s), not {len(arguments)} and {len(params)}"
            )
        refs = tuple(BufferRef(each) if isinstance(each, int) else each for each in arguments)
        self._params.update((each, None) for each in params if isinstance(each, Param))
        self._launches.append(PlanLaunch(artifact, refs, tuple(params), sizes or {}))

    def finish(self) -> LaunchPlan:
        return LaunchPlan(tuple(self._buffers), tuple(self._params), tuple(self._launches))
