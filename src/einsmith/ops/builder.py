"""Collects the statements that arrays need stored, and makes a program of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from einsmith.ir.build import apply, cast, identity, promote, select
from einsmith.ir.dtypes import BOOL, FLOAT32, INT32, INT64, DType
from einsmith.ir.expr import Axis, Combine, Expr, Param, Read, Size, Sym, Tensor
from einsmith.ir.program import Program, Statement
from einsmith.ir.walk import find, hint
from einsmith.language.source import fresh_name
from einsmith.language.values import Value, parameter, sum_type
from einsmith.ops.array import (
    Array,
    Number,
    Operand,
    Scalar,
    as_array,
    axes_of,
    broadcast_shape,
    elementwise,
    require,
)
from einsmith.ops.generators import Generator, SeededGenerator
from einsmith.ops.outputs import with_outputs
from einsmith.ops.views import dimensions, replaced, unsqueeze

Dims = int | Iterable[int] | None

FEW_POINTS = 8192
"""Up to here an eager call's time is its overhead, so a kernel with run-time strides serves all."""

_OVER_BOOL = {Combine.SUM: Combine.MAX, Combine.PRODUCT: Combine.MIN}


class Builder:
    def __init__(self, device: str, *, size_dynamic: bool = False) -> None:
        self.device = device
        """`cpu` or `cuda`, for the few operators whose results differ between them."""
        self.index = 0
        """Which device of that kind, for the operators that use its random generator."""
        self.default_float = FLOAT32
        """The type of a float result that no tensor gives a type, as of `1 / int_tensor`."""
        self.generator: Generator = SeededGenerator()
        """For the random operators that are not passed one."""
        self.size_dynamic = size_dynamic
        """Whether the program's sizes will become symbols, so that it serves other shapes."""
        self.inputs: list[Tensor] = []
        self.statements: list[Statement] = []
        self.assumptions: list[Expr] = []
        self.suppliers: dict[str, Callable[[], Number]] = {}
        """What to ask, at each call, for the value of a parameter."""
        self.constants: dict[str, Number] = {}
        """The parameters that are the same in every call of these sizes."""
        self.updates: dict[Tensor, Array] = {}
        """The new values of the inputs that a lowering changes."""
        self._names: set[str] = set()

    def name(self, wanted: str) -> str:
        return fresh_name(wanted, self._names)

    def input(self, tensor: Tensor) -> Array:
        """The tensor may be renamed: the result's `tensor` is the program's."""
        self.inputs.append(replace(tensor, name=self.name(tensor.name)))
        return Array.of(self.inputs[-1])

    def supplied(self, supplier: Callable[[], Number], kind: type, name: str = "number") -> Array:
        """A bool, int or float that is asked for once in each call, in the order of these calls."""
        name = self.name(name)
        self.suppliers[name] = supplier
        value = parameter(name, kind)
        return Array((), lambda _: value)

    def number(self, value: Number | Size) -> Array:
        """A number that follows from the sizes, as a mean's divisor does. No kernel keeps it."""
        if isinstance(value, Expr):
            return as_array(value)
        if not self.size_dynamic:
            return Scalar(as_array(value).at(()), value)
        name = self.name("number")
        self.constants[name] = value
        return Scalar(parameter(name, type(value)), value)

    def holds(self, relation: str, left: Size, right: Size) -> bool:
        """Compares sizes by lt, le, eq or ne. The program is then assumed to keep that answer."""
        condition = apply(relation, left, right)
        answer = bool(hint(condition))
        if find(Sym, condition):
            self.assumptions.append(condition if answer else apply("not", condition))
        return answer

    def stored(self, x: Array, name: str = "t") -> Array:
        """`x` as a statement of its own. The planner still decides whether it reaches memory."""
        return x if x.tensor else self._copy(x, name)

    def materialized(self, x: Array, name: str = "t") -> Array:
        """`x` in memory, whatever the planner would choose."""
        result = self._copy(x, name)
        self.statements[-1] = replace(self.statements[-1], is_stored=True)
        return result

    def reduce(self, combine: Combine, x: Array, dims: Dims = None, keepdim: bool = False) -> Array:
        """Keeps the type of `x`, but that a sum has the language's. An argmax folds one dim."""
        folded, axes = dimensions(dims, x.ndim), axes_of(x.shape)
        term = x.at(axes)
        value = term.widened(sum_type(term.dtype)) if combine is Combine.SUM else term.expr
        if value.dtype is BOOL and combine.gives_index:
            value = promote(value, INT32)
        elif value.dtype is BOOL:
            combine = _OVER_BOOL.get(combine, combine)
        kept = tuple(axis for dim, axis in enumerate(axes) if dim not in folded)
        dtype = INT64 if combine.gives_index else value.dtype
        tensor = self._tensor(combine.name.lower(), dtype, [axis.extent for axis in kept])
        reduced = tuple(axes[dim] for dim in folded) or (Axis("K", 1),)
        self.statements.append(Statement(tensor, kept, value, combine, reduced))
        return unsqueeze(Array.of(tensor), *folded) if keepdim and folded else Array.of(tensor)

    def sum(self, x: Array, dims: Dims = None, keepdim: bool = False) -> Array:
        return self.reduce(Combine.SUM, x, dims, keepdim)

    def max(self, x: Array, dims: Dims = None, keepdim: bool = False) -> Array:
        return self.reduce(Combine.MAX, x, dims, keepdim)

    def mean(self, x: Array, dims: Dims = None, keepdim: bool = False) -> Array:
        return self.sum(x, dims, keepdim) / self.count(x, dims)

    def count(self, x: Array, dims: Dims = None) -> Array:
        """How many elements a reduction over `dims` folds into each result."""
        total: Size = 1
        for dim in dimensions(dims, x.ndim):
            total = total * x.shape[dim]
        return self.number(total)

    def scan(self, combine: Combine, x: Array, dim: int) -> Array:
        """The running fold along `dim`, which is counted from the front."""

        def term(at: tuple[Expr, ...]) -> Value:
            value = x.at(replaced(at[:-1], dim, at[-1])).expr
            idle = identity(combine, value.dtype)
            return Value(select(apply("le", at[-1], at[dim]), value, idle))

        return self.reduce(combine, Array((*x.shape, x.shape[dim]), term), -1)

    def gather(self, x: Array, indices: Sequence[Operand]) -> Array:
        """As `x[indices]`, for indices from data: one out of bounds raises `IndexError`."""
        tensor = self.stored(x).tensor
        assert tensor is not None
        return elementwise(
            lambda *at: Value(Read(tensor, tuple(cast(i.expr, INT64) for i in at), checked=True)),
            *indices,
        )

    def scatter(
        self,
        x: Array,
        indices: Sequence[Operand],
        values: Operand,
        combine: Combine | None = None,
        *,
        only: Operand = True,
        checked: bool = True,
        unique: bool = False,
    ) -> Array:
        """A copy of `x` with `values` merged in at `indices`, where `only` holds. All broadcast.

        No copy is made where the result goes back into `x`, as it does for an in-place operator.
        With `unique`, the caller knows that no two values go to one element.
        """
        arrays = [as_array(each) for each in (as_array(values).cast(x.dtype), only, *indices)]
        shape = broadcast_shape(*(array.shape for array in arrays))
        axes = axes_of(shape)
        value, guard, *at = (array.expand(shape).at(axes) for array in arrays)
        result = self._copy(x, "scattered")
        assert result.tensor is not None
        if combine and x.dtype is BOOL:
            combine = _OVER_BOOL.get(combine, combine)
        places = tuple(cast(index.expr, INT64) for index in at)
        statement = Statement(result.tensor, axes, value.expr, combine, (), places, checked)
        self.statements.append(replace(statement, guard=guard.truth, is_unique=unique))
        return result

    def check(self, is_valid: Array, cause: str) -> None:
        """An element that is not valid fails the call at run time, as a bad index does."""
        axes, tensor = axes_of(is_valid.shape), self._tensor("invalid", BOOL, is_valid.shape)
        failed = apply("not", is_valid.at(axes).expr)
        self.statements.append(Statement(tensor, axes, failed, fault=cause))

    def update(self, x: Array, values: Array) -> None:
        """Gives an input new values once the program has run, as for running statistics."""
        require(x.tensor in self.inputs, "it changes a tensor that is not an input")
        assert x.tensor is not None
        self.updates[x.tensor] = values

    def finish(
        self, results: Mapping[Tensor, Array], *, tf32: bool = False, deterministic: bool = False
    ) -> Program:
        """The program that writes each array to its tensor: an input, or one named by `name`."""
        writes = {**results, **self.updates}
        values = {t: x.cast(t.dtype).expand(t.shape) for t, x in writes.items()}
        statements = with_outputs(self.statements, self.inputs, values, self.name)
        params = find(Param, *(expr for each in statements for expr in each.expressions))
        return Program(
            inputs=tuple(self.inputs),
            params=tuple(params),
            statements=tuple(statements),
            outputs=tuple(writes),
            assumptions=tuple(dict.fromkeys(self.assumptions)),
            tf32=tf32,
            deterministic=deterministic,
        )

    def _tensor(self, name: str, dtype: DType, shape: Sequence[Size]) -> Tensor:
        return Tensor.dense(self.name(name), dtype, tuple(shape))

    def _copy(self, x: Array, name: str) -> Array:
        axes, tensor = axes_of(x.shape), self._tensor(name, x.dtype, x.shape)
        self.statements.append(Statement(tensor, axes, x.at(axes).expr))
        return Array.of(tensor)
