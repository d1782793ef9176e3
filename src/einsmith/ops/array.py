"""Symbolic tensors. An array is a shape, and its element as a function of indices.

Operators broadcast, and mix types as the language does: Python numbers, indices and scalar
arguments are weak. Nothing is stored until a builder is asked to, so a view costs nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any, TypeAlias

from einsmith.ir.build import cast
from einsmith.ir.dtypes import INT64, DType
from einsmith.ir.expr import Axis, Expr, Read, Size, Tensor, as_expr, product
from einsmith.ir.walk import hint
from einsmith.language import functions
from einsmith.language.values import Value, converted, literal

Shape: TypeAlias = tuple[Size, ...]
Indices: TypeAlias = tuple[Expr, ...]
Number: TypeAlias = bool | int | float
Operand: TypeAlias = "Array | Number | Expr"
"""An `Expr` is a size that is known only at run time."""


Condition: TypeAlias = tuple[Callable[[Any], object], str]
"""A test of a number, and the reason to decline a call that fails it."""


class Declined(Exception):
    """Raised by a lowering, with the reason, for a call that it does not serve."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Declined(reason)


def _operator(symbol: str, reflected: bool = False) -> Callable[[Array, Operand], Array]:
    return lambda x, y: call(symbol, y, x) if reflected else call(symbol, x, y)


def _comparison(symbol: str) -> Callable[[Array, Any], Array]:
    return lambda x, y: elementwise(partial(functions.compare, symbol), x, y)


class Array:
    def __init__(
        self,
        shape: Sequence[Size],
        element: Callable[[Indices], Value],
        tensor: Tensor | None = None,
    ) -> None:
        self.shape: Shape = tuple(shape)
        self.tensor = tensor
        """The input or the statement's result that this is the whole of, if any."""
        self._element = element
        self._elements: dict[Indices, Value] = {}

    @staticmethod
    def of(tensor: Tensor) -> Array:
        return Array(tensor.shape, lambda at: Value(Read(tensor, at)), tensor)

    def at(self, indices: Sequence[Size]) -> Value:
        key = tuple(map(as_expr, indices))
        assert len(key) == len(self.shape), (key, self.shape)
        if key not in self._elements:
            self._elements[key] = self._element(key)
        return self._elements[key]

    @cached_property
    def dtype(self) -> DType:
        return self.tensor.dtype if self.tensor else self.at(axes_of(self.shape)).dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return product(self.shape)

    def __getitem__(self, indices: Operand | Sequence[Operand]) -> Array:
        """One index for each dimension, in bounds wherever it counts. Arrays of them broadcast."""
        given = indices if isinstance(indices, Sequence) else (indices,)
        return elementwise(lambda *at: self.at([cast(each.expr, INT64) for each in at]), *given)

    def to(self, dtype: DType) -> Array:
        """As an operand of a type at least as wide. A narrow float need not be rounded."""
        return elementwise(lambda value: Value(value.to(dtype)), self)

    def cast(self, dtype: DType) -> Array:
        """Converted as by `Tensor.to`, which rounds or truncates unless the type is its own."""
        if dtype is self.dtype:
            return self if self.tensor else self.to(dtype)
        return elementwise(lambda value: converted(value, dtype), self)

    def rounded(self) -> Array:
        """As it would be stored. A narrow float that is fused into its reader may be wider."""
        dtype = self.dtype
        return elementwise(lambda v: converted(v, dtype), self) if dtype.is_narrow_float else self

    def view(self, shape: Sequence[Size], source: Callable[..., Sequence[Size]]) -> Array:
        """`source` takes the indices of the view, as sizes, and gives those of this array."""
        return Array(shape, lambda at: self.at(source(*at)))

    def expand(self, shape: Sequence[Size]) -> Array:
        if tuple(shape) == self.shape:
            return self
        pairs = zip(self.shape[::-1], shape[::-1], strict=False)
        fits = self.ndim <= len(shape) and all(own == 1 or same(own, size) for own, size in pairs)
        require(fits, "the shapes do not broadcast")
        return Array(shape, self._broadcast_at)

    def _broadcast_at(self, at: Indices) -> Value:
        own = zip(at[len(at) - self.ndim :], self.shape, strict=True)
        return self.at([0 if size == 1 else index for index, size in own])

    def __bool__(self) -> bool:
        raise TypeError("an array has no truth value: use `where`, or `known` for a scalar")

    def __neg__(self) -> Array:
        return call("-", self)

    def __invert__(self) -> Array:
        return call("~", self)

    def __abs__(self) -> Array:
        return call("abs", self)

    __add__, __radd__ = _operator("+"), _operator("+", True)
    __sub__, __rsub__ = _operator("-"), _operator("-", True)
    __mul__, __rmul__ = _operator("*"), _operator("*", True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", True)
    __mod__, __rmod__ = _operator("%"), _operator("%", True)
    __pow__, __rpow__ = _operator("**"), _operator("**", True)
    __and__, __rand__ = _operator("&"), _operator("&", True)
    __or__, __ror__ = _operator("|"), _operator("|", True)
    __xor__, __rxor__ = _operator("^"), _operator("^", True)
    __lshift__, __rshift__ = _operator("<<"), _operator(">>")
    __lt__, __le__ = _comparison("<"), _comparison("<=")
    __gt__, __ge__ = _comparison(">"), _comparison(">=")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")  # type: ignore[assignment]
    __hash__ = object.__hash__


class Scalar(Array):
    """A number that may differ from call to call with no new kernel, until `known` asks for it."""

    def __init__(self, value: Value, number: Number) -> None:
        super().__init__((), lambda _: value)
        self.number = number
        self.is_pinned = False
        self.conditions: list[Condition] = []
        """What a later call's number must meet too."""


def known(value: Operand) -> Any:
    """The Python number behind a scalar argument. The program then holds for that value alone."""
    if isinstance(value, Scalar):
        value.is_pinned = True
        return value.number
    require(not isinstance(value, Array | Expr), "a number is not known until run time")
    return value


def require_of(value: Array | Number, test: Callable[[Any], object], reason: str) -> None:
    """As `require`, for a scalar argument, whose value the program need not be tied to."""
    if isinstance(value, Scalar) and test(value.number):
        value.conditions.append((test, reason))
    else:
        require(test(known(value)), reason)


def is_tensor(value: object) -> bool:
    """False for a number, which PyTorch lets stand for a tensor in `x + 1`."""
    return isinstance(value, Array) and not isinstance(value, Scalar)


def as_array(operand: Operand) -> Array:
    if isinstance(operand, Array):
        return operand
    value = Value(operand, weak=True) if isinstance(operand, Expr) else literal(operand)
    return Array((), lambda _: value)


def axes_of(shape: Sequence[Size], prefix: str = "I") -> tuple[Axis, ...]:
    return tuple(Axis(f"{prefix}{dim}", size) for dim, size in enumerate(shape))


_equal_sizes: ContextVar[list[tuple[Size, Size]] | None] = ContextVar("equal_sizes", default=None)


def same(left: Size, right: Size) -> bool:
    """Whether sizes that PyTorch requires to be equal are so, however they are spelt."""
    if left == right or hint(left) != hint(right):
        return left == right
    if (noted := _equal_sizes.get()) is not None:
        noted.append((left, right))
    return True


@contextmanager
def noting_equal_sizes() -> Iterator[list[tuple[Size, Size]]]:
    """The pairs that `same` takes as equal by their hints, for a front end that must check them."""
    pairs: list[tuple[Size, Size]] = []
    token = _equal_sizes.set(pairs)
    try:
        yield pairs
    finally:
        _equal_sizes.reset(token)


def broadcast_shape(*shapes: Shape) -> Shape:
    result: list[Size] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            if size != 1:
                require(result[dim] == 1 or same(result[dim], size), "the shapes do not broadcast")
                result[dim] = size if result[dim] == 1 else result[dim]
    return tuple(result)


def elementwise(function: Callable[..., Value], *operands: Operand) -> Array:
    """`function` takes and gives the language's typed values, and so reaches the whole IR."""
    arrays = [as_array(operand) for operand in operands]
    shape = broadcast_shape(*(array.shape for array in arrays))
    return Array(shape, lambda at: function(*[array._broadcast_at(at) for array in arrays]))


def call(name: str, *operands: Operand) -> Array:
    """A function or an operator of the language, as in `call("exp", x)`."""
    return elementwise(partial(functions.call, name), *operands)


def where(condition: Operand, chosen: Operand, otherwise: Operand) -> Array:
    """The condition guards the reads in both branches."""
    return elementwise(
        lambda test, a, b: functions.choose(test.truth, a, b), condition, chosen, otherwise
    )


def define(shape: Sequence[Size], element: Callable[..., Operand]) -> Array:
    """`element` takes an index for each dimension, as in `lambda i, j: x[j, i] * (i <= j)`."""
    return Array(shape, lambda at: as_array(element(*map(as_array, at))).at(()))


def full(shape: Sequence[Size], value: Operand, dtype: DType) -> Array:
    return as_array(value).cast(dtype).expand(shape)


def coordinates(shape: Sequence[Size]) -> list[Array]:
    """For each dimension, the array of every element's index along it."""

    def along(dim: int) -> Array:
        return define(shape, lambda *at: at[dim])

    return [along(dim) for dim in range(len(shape))]
