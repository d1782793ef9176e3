"""Run-time sizes in place of the numbers that one call happens to have."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from einsmith.ir.build import apply
from einsmith.ir.dtypes import INT64, DType
from einsmith.ir.expr import Apply, Const, Expr, Size, Sym, Tensor, as_expr
from einsmith.ir.linear import Linear
from einsmith.runtime.layout import ALIGNMENT

STRUCTURAL = 16
"""In a large call, a window, step or divisor up to this is part of what the kernel is."""

KEPT, REDUCED, STRIDE, NUMBER = "n", "r", "s", "k"
"""A symbol's name starts with its kind: an axis's extent, a stride, or a number in an index."""

_OFFSET, _DIVISOR = -1, -2
"""The places of an index's numbers that are no term's factor."""
_GPU_HINT = 8
"""It keeps a small kernel's tiles small, and so its build quick."""
_LIMIT = Sym("", 1).limit
USUAL_HINT = 32
"""Long enough that the planner computes no reduction over it twice."""


@dataclass(frozen=True)
class Dimension:
    extent: Size
    length: int
    stride: int
    index: Expr


class Symbols:
    """Makes one program's symbols, and keeps the `values` that they have in this call."""

    def __init__(
        self, is_small: bool, gpu: bool, hints: Mapping[str, int], is_staged: bool
    ) -> None:
        self.is_small, self._is_staged = is_small, is_staged
        self.vectors = gpu and not is_small
        """Whether kernels gain from knowing that rows start on whole vectors."""
        self.values: dict[str, int] = {}
        self._hints, self._usual = hints, _GPU_HINT if gpu else USUAL_HINT
        self._constants: dict[tuple[Expr, int], Size] = {}

    def new(self, kind: str, value: int, lanes: int = 1) -> Sym:
        name = f"{kind}{len(self.values)}"
        self.values[name] = value
        multiple = lanes if self.vectors and value % lanes == 0 else 1
        hint = self._hints.get(name, self._usual) if value <= _LIMIT else 2 * _LIMIT
        return Sym(name, -(-hint // multiple) * multiple, multiple)

    def signed(self, kind: str, value: int, lanes: int = 1) -> Size:
        """A symbol is never negative. A small kernel takes two, and so serves either sign."""
        if self.is_small:
            return self.new(kind, max(value, 0)) - self.new(kind, max(-value, 0))
        return value and self.new(kind, abs(value), lanes) * (1 if value > 0 else -1)

    def tensor(self, name: str, dtype: DType, dims: Sequence[Dimension], aligned: bool) -> Tensor:
        """`dims` go from the widest stride down, unless the call is small."""
        strides: list[Size] = []
        if self.is_small:
            stride = self.signed if any(dim.stride < 0 for dim in dims) else self.new
            strides = [stride(STRIDE, dim.stride) for dim in dims]
        else:
            # A dimension that follows the one inside it with no gap needs no symbol of its own.
            packed = 1
            formula: Size = 1
            for dim in reversed(dims):
                if abs(dim.stride) != packed:
                    formula = self.signed(STRIDE, abs(dim.stride), ALIGNMENT // dtype.itemsize)
                strides.insert(0, formula if dim.stride > 0 else -formula)
                packed, formula = abs(dim.stride) * dim.length or -1, formula * dim.extent
        alignment = ALIGNMENT if aligned and self.vectors else dtype.itemsize
        return Tensor(name, dtype, tuple(dim.extent for dim in dims), tuple(strides), alignment)

    def index(self, index: Expr, opened: Callable[[Expr], Expr]) -> Expr:
        """An index with symbols for its offset, and for any factor that is not structural."""
        form = Linear.of(index)
        total: Size = 0
        for place, (term, factor) in enumerate(form.ordered()):
            total = total + self._term(term, opened) * self._factor(index, place, factor)
        if len(index.free) > 1 and not self.is_small and abs(form.constant) <= STRUCTURAL:
            return as_expr(total + form.constant)  # a padded window, or the mask of a scan
        return as_expr(total + self._offset(index, form.constant))

    def comparison(self, node: Apply, opened: Callable[[Expr], Expr]) -> Expr:
        left, right = node.args
        return apply(node.name, 0, self.index(as_expr(right - left), opened))

    def _term(self, term: Expr, opened: Callable[[Expr], Expr]) -> Expr:
        match term:
            case Apply("floordiv" | "mod" as name, (value, Const(int(divisor)))) if divisor > 0:
                return apply(name, self.index(value, opened), self._factor(term, _DIVISOR, divisor))
            case Apply("max" | "min" as name, args) if term.dtype is INT64:
                return apply(name, *(self.index(arg, opened) for arg in args))
        return opened(term)

    def _factor(self, owner: Expr, place: int, value: int) -> Size:
        """`place` is a term's number within `owner`, or `_DIVISOR`."""
        if self.is_small:
            is_structural = value == 0 or (abs(value) == 1 and place != _DIVISOR)
        else:
            is_structural = self._is_staged or abs(value) <= STRUCTURAL
        if is_structural:
            return value
        if (owner, place) not in self._constants:
            self._constants[owner, place] = self.new(NUMBER, abs(value)) * (1 if value > 0 else -1)
        return self._constants[owner, place]

    def _offset(self, owner: Expr, value: int) -> Size:
        if self._is_staged or abs(value) > _LIMIT:
            return value
        if (owner, _OFFSET) not in self._constants:
            self._constants[owner, _OFFSET] = self.signed(NUMBER, value)
        return self._constants[owner, _OFFSET]
