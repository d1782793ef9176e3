"""Scalar expressions. Build them with `ir.build`, which keeps them simplified."""

from __future__ import annotations

import threading
import weakref
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from functools import cached_property, lru_cache
from itertools import count
from numbers import Real
from typing import Any, ClassVar, TypeAlias

from einsmith.ir.dtypes import INT64, DType

Size: TypeAlias = "int | Expr"
"""An extent, stride or index: a Python int where it is known, else an int64 expression."""

_LONGEST_RUN = 32


class _Interned(type):
    """Makes equal nodes one object, so comparing and hashing a shared graph take constant time."""

    _nodes: ClassVar[weakref.WeakValueDictionary[Any, Any]] = weakref.WeakValueDictionary()
    _lock = threading.RLock()

    _bits: ClassVar[Iterator[int]] = (1 << place for place in count())

    def __init__(cls, *args: Any) -> None:
        super().__init__(*args)
        cls.bit: int = next(_Interned._bits)
        cls.lineage: int = cls.bit | getattr(cls, "lineage", 0)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        node = super().__call__(*args, **kwargs)
        with _Interned._lock:
            known = _Interned._nodes.setdefault((cls, node.identity()), node)
            if known is node:
                kinds = cls.lineage
                for child in node.children:
                    kinds |= child.kinds
                vars(node).update(node.summary(), kinds=kinds)
        return known


class Expr(metaclass=_Interned):
    """A node. Python's operators are index arithmetic only, and give an int where they can."""

    dtype: DType
    free: frozenset[Axis]
    """The axes and tile dims that the value depends on."""
    depth: int
    kinds: int
    """The `bit` of each class of node in it, and of its bases, so that a search can skip it."""
    is_index: bool
    """Whether it is made of axes, sizes and constants alone."""

    @property
    def children(self) -> tuple[Expr, ...]:
        return ()

    def rebuilt(self, children: tuple[Expr, ...]) -> Expr:
        """This node over other children, for the kinds that later stages define."""
        raise NotImplementedError(type(self))

    def parts(self) -> tuple[Any, ...]:
        own = vars(self)
        return tuple([own[name] for name in vars(type(self))["__match_args__"]])

    def identity(self) -> tuple[Any, ...]:
        return self.parts()

    def summary(self) -> dict[str, Any]:
        """The derived fields, worked out once so that no query recurses."""
        children = self.children
        return {
            "free": frozenset().union(*(child.free for child in children)),
            "depth": 1 + max((child.depth for child in children), default=0),
            "is_index": False,
        }

    @cached_property
    def fingerprint(self) -> int:
        """An order among nodes that is the same in every process."""
        own = [
            getattr(part, "name", part)
            for part in self.parts()
            if not isinstance(part, tuple | Expr)
        ]
        return zlib.crc32(repr([*own, *(child.fingerprint for child in self.children)]).encode())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.parts()

    def __add__(self, other: Size) -> Size:
        return _arithmetic("add", self, other)

    def __radd__(self, other: Size) -> Size:
        return _arithmetic("add", other, self)

    def __sub__(self, other: Size) -> Size:
        return _arithmetic("sub", self, other)

    def __rsub__(self, other: Size) -> Size:
        return _arithmetic("sub", other, self)

    def __mul__(self, other: Size) -> Size:
        return _arithmetic("mul", self, other)

    def __rmul__(self, other: Size) -> Size:
        return _arithmetic("mul", other, self)

    def __floordiv__(self, other: Size) -> Size:
        return _arithmetic("floordiv", self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _arithmetic("floordiv", other, self)

    def __mod__(self, other: Size) -> Size:
        return _arithmetic("mod", self, other)

    def __rmod__(self, other: Size) -> Size:
        return _arithmetic("mod", other, self)

    def __neg__(self) -> Size:
        return _arithmetic("sub", 0, self)


_SIZES = (Expr, int, Real)


def _arithmetic(name: str, left: Size, right: Size) -> Size:
    from einsmith.ir.build import apply  # the simplifier is itself written over these nodes

    if not isinstance(left, _SIZES) or not isinstance(right, _SIZES):
        return NotImplemented  # the other operand may know how
    return as_size(apply(name, left, right))


@dataclass(frozen=True, eq=False)
class Const(Expr):
    """A constant. One of a narrow float type may hold any float32 value."""

    value: bool | int | float
    dtype: DType

    def identity(self) -> tuple[Any, ...]:
        return repr(self.value), self.dtype  # keeps -0.0 from 0.0, and NaN equal to itself

    def summary(self) -> dict[str, Any]:
        return {**super().summary(), "is_index": not self.dtype.is_float}


@dataclass(frozen=True, eq=False)
class Axis(Expr):
    """A loop variable that takes the values 0 to `extent` - 1."""

    name: str
    extent: Size

    def summary(self) -> dict[str, Any]:
        return {"dtype": INT64, "free": frozenset([self]), "depth": 1, "is_index": True}


@dataclass(frozen=True, eq=False)
class Sym(Expr):
    """A size or stride known only at run time: a multiple of `multiple`, from 0 to `limit`."""

    name: str
    hint: int
    multiple: int = 1

    @property
    def limit(self) -> int:
        # The low limit leaves room to round up to a tile within 32 bits.
        return 2**30 if self.hint <= 2**30 else 2**60

    def summary(self) -> dict[str, Any]:
        return {**super().summary(), "dtype": INT64, "is_index": True}


@dataclass(frozen=True, eq=False)
class Param(Expr):
    """A scalar argument: bool, int64, float32 or float64. One name may stand in several types."""

    name: str
    dtype: DType


@dataclass(frozen=True)
class Tensor:
    """An array in memory. Strides count elements; its address is a multiple of `alignment`."""

    name: str
    dtype: DType
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    alignment: int = 16

    @staticmethod
    def dense(name: str, dtype: DType, shape: tuple[Size, ...]) -> Tensor:
        strides = tuple(product(shape[dim + 1 :]) for dim in range(len(shape)))
        return Tensor(name, dtype, shape, strides)

    def offset(self, indices: tuple[Size, ...]) -> Size:
        total: Size = 0
        for index, stride in zip(indices, self.strides, strict=True):
            total = total + index * stride
        return total


@dataclass(frozen=True, eq=False)
class Read(Expr):
    """An element of a tensor. It counts only where the `select`s above it choose it.

    It is in bounds wherever it counts, unless `checked`: then it is tested at run time.
    """

    tensor: Tensor
    indices: tuple[Expr, ...]
    checked: bool = False

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.indices

    def summary(self) -> dict[str, Any]:
        return {**super().summary(), "dtype": self.tensor.dtype}


@dataclass(frozen=True, eq=False)
class Apply(Expr):
    """A pointwise operation, one of those in `ir.operations`."""

    name: str
    args: tuple[Expr, ...]
    dtype: DType

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.args

    def summary(self) -> dict[str, Any]:
        whole = self.dtype in (INT64, DType.BOOL)
        return {**super().summary(), "is_index": whole and all(arg.is_index for arg in self.args)}


class Combine(Enum):
    """How a reduction or a scatter merges values. Over bool, MAX is any and MIN is all."""

    SUM = "add"
    PRODUCT = "mul"
    MAX = "max"
    MIN = "min"
    ARGMAX = "argmax"
    ARGMIN = "argmin"
    TOP = "top"
    ARGTOP = "argtop"
    """These two give several results: see `Statement.rank`. No plan has them."""

    @property
    def gives_index(self) -> bool:
        return self in (Combine.ARGMAX, Combine.ARGMIN, Combine.ARGTOP)


@dataclass(frozen=True, eq=False)
class Fold(Expr):
    """A reduction inside an expression. Fusion makes these; a source program has none."""

    combine: Combine
    axes: tuple[Axis, ...]
    body: Expr

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.body,)

    def summary(self) -> dict[str, Any]:
        dtype = INT64 if self.combine.gives_index else self.body.dtype
        return {**super().summary(), "dtype": dtype, "free": self.body.free - set(self.axes)}


def joined(name: str, parts: list[Expr]) -> Expr:
    """An associative operation over `parts`, unsimplified. Many are paired off, to stay shallow."""
    dtype = parts[0].dtype
    while len(parts) > _LONGEST_RUN:
        pairs = (tuple(parts[at : at + 2]) for at in range(0, len(parts), 2))
        parts = [Apply(name, pair, dtype) if pair[1:] else pair[0] for pair in pairs]
    total = parts[0]
    for part in parts[1:]:
        total = Apply(name, (total, part), dtype)
    return total


def as_expr(size: Size) -> Expr:
    return size if isinstance(size, Expr) else _integer(int(size))


@lru_cache(maxsize=128)
def _integer(value: int) -> Const:
    return Const(value, INT64)


def as_size(expr: Size) -> Size:
    return int(expr.value) if isinstance(expr, Const) and expr.dtype is INT64 else expr


def product(sizes: tuple[Size, ...] | list[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def ceil_div(size: Size, step: Size) -> Size:
    return (size + step - 1) // step


def ceil_pow2(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()
