"""From one call's signature to a signature with run-time sizes."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from einsmith.ir.expr import Apply, Expr, Size, Sym, Tensor, as_size
from einsmith.ir.program import Program
from einsmith.ir.walk import find
from einsmith.runtime.layout import ALIGNMENT, is_dense, known
from einsmith.runtime.signature import Signature, substituted, symbol_name


def dimensions(tensors: Iterable[Tensor]) -> dict[str, Size]:
    """Each dimension's size, under the name that a symbol for it would have."""
    return {
        symbol_name(tensor.name, dim): size
        for tensor in tensors
        for dim, size in enumerate(tensor.shape)
    }


def magnitudes(call: Signature) -> dict[str, int]:
    """The same for the scalars that set an extent. They vary as dimensions do, but for a sign."""
    return {_magnitude(name): abs(value) for name, value in call.scalars if isinstance(value, int)}


def _magnitude(scalar: str) -> str:
    return f"abs({scalar})"


def _with_magnitudes(
    call: Signature, sizes: Mapping[str, Size]
) -> tuple[tuple[str, str | Size], ...]:
    def signed(name: str, value: int) -> Size:
        size = sizes.get(_magnitude(name), abs(value))
        return size if value >= 0 else -size

    return tuple(
        (n, signed(n, kind) if isinstance(kind, int) else kind) for n, kind in call.scalars
    )


def probe(call: Signature, moving: Collection[str] = ()) -> Signature:
    """With a symbol of its own for each dimension, and for the magnitudes among `moving`.

    Binding it shows which of them the program ties.
    """

    def opened(tensor: Tensor) -> Tensor:
        sizes = enumerate(known(tensor.shape))
        shape = tuple(Sym(symbol_name(tensor.name, dim), size) for dim, size in sizes)
        return Tensor.dense(tensor.name, tensor.dtype, shape)

    symbols = {n: Sym(n, size) for n, size in magnitudes(call).items() if n in moving}
    inputs, given = (tuple(map(opened, tensors)) for tensors in (call.inputs, call.given))
    return Signature(inputs, given, _with_magnitudes(call, symbols))


@dataclass(frozen=True)
class Freedom:
    """What is to vary at run time. Each size and stride goes by its symbol's name."""

    dims: frozenset[str] = frozenset()
    strided: frozenset[str] = frozenset()
    """The tensors whose strides vary, even though their sizes may not."""
    vectors: bool = False
    """Whether to rely on the sizes and strides that are multiples of 16 bytes staying so."""
    ragged: frozenset[str] = frozenset()
    """The symbols that have been seen not to."""
    hints: dict[str, int] = field(default_factory=dict)
    """For dimensions whose size in this call is no guide to later ones."""

    def __bool__(self) -> bool:
        return bool(self.dims or self.strided)


class Ties:
    """The dimensions that a program ties together, read from its binding of `probe(call)`."""

    def __init__(self, call: Signature, program: Program) -> None:
        self._call = call
        self._program = program
        self._first = {name: name for name in dimensions(call.tensors) | magnitudes(call)}
        self._equations: list[tuple[Expr, Expr]] = []
        for condition in program.assumptions:
            match condition:
                case Apply("eq", (Sym(left), Sym(right))):
                    self._join(left, right)
                case Apply("eq", (left_side, right_side)):
                    self._equations += [(left_side, right_side), (right_side, left_side)]

    def generalised(self, freedom: Freedom, inputs: tuple[Tensor, ...] | None = None) -> Signature:
        """The call with symbols. Where `inputs` are decided already, the outputs follow them."""
        call, first = self._call, self._first
        moving = self._followers({first[name] for name in freedom.dims})
        sizes = dimensions(call.tensors) | magnitudes(call)
        for name in moving:
            members = [each for each in first if first[each] == name]
            hint = next((freedom.hints[m] for m in members if m in freedom.hints), sizes[name])
            assert isinstance(hint, int)
            sizes[name] = Sym(name, hint, self._multiple(name, hint, freedom))
        sizes.update(dimensions(inputs or ()))
        free = {first[name] for name in dimensions(call.given)} - set(dimensions(call.inputs))
        for lone, formula in self._equations:
            if isinstance(lone, Sym) and first[lone.name] in free and not self._in(formula) & free:
                values = {symbol: sizes[first[symbol.name]] for symbol in find(Sym, formula)}
                sizes[first[lone.name]] = as_size(substituted(formula, values))

        def opened(tensor: Tensor) -> Tensor:
            shape = tuple(sizes[first[name]] for name in dimensions([tensor]))
            return _laid_out(tensor, shape, freedom)

        inputs = tuple(map(opened, call.inputs)) if inputs is None else inputs
        scalars = _with_magnitudes(call, {name: sizes[first[name]] for name in magnitudes(call)})
        return Signature(inputs, tuple(map(opened, call.given)), scalars)

    def _join(self, left: str, right: str) -> None:
        kept, dropped = self._first[left], self._first[right]
        order = list(self._first)
        if order.index(dropped) < order.index(kept):
            kept, dropped = dropped, kept
        self._first.update({name: kept for name in order if self._first[name] == dropped})

    def _in(self, size: Size) -> set[str]:
        symbols = find(Sym, size) if isinstance(size, Expr) else []
        return {self._first[symbol.name] for symbol in symbols}

    def _followers(self, moving: set[str]) -> set[str]:
        """Where one side of an equation varies, the other must be free to."""
        count = -1
        while count != len(moving):
            count = len(moving)
            for cause, effect in self._equations:
                if self._in(cause) & moving and not self._in(effect) & moving:
                    moving = moving | self._in(effect)
        return moving

    def _multiple(self, name: str, hint: int, freedom: Freedom) -> int:
        """A size is held to whole vectors where rows follow from it, or it is always innermost."""
        if not freedom.vectors or name in freedom.ragged:
            return 1
        supplied = {tensor.name for tensor in self._call.tensors}
        fresh = [tensor for tensor in self._program.outputs if tensor.name not in supplied]
        uses = [
            (tensor, known(tensor.strides)[dim] == 1 and hint > 1)
            for tensor in self._call.tensors
            for dim, each in enumerate(dimensions([tensor]))
            if self._first[each] == name
        ] + [
            (tensor, dim == len(tensor.shape) - 1)
            for tensor in fresh
            for dim, size in enumerate(tensor.shape)
            if isinstance(size, Sym) and self._first[size.name] == name
        ]
        always = all(innermost for _, innermost in uses)
        lanes = [
            ALIGNMENT // tensor.dtype.itemsize
            for tensor, innermost in uses
            if innermost and (always or _has_rows(tensor))
        ]
        return max((count for count in lanes if hint % count == 0), default=1)


def _has_rows(tensor: Tensor) -> bool:
    return sum((size.hint if isinstance(size, Sym) else size) != 1 for size in tensor.shape) > 1


def _laid_out(actual: Tensor, shape: tuple[Size, ...], freedom: Freedom) -> Tensor:
    """Strides that follow from the sizes do so still. The other leading ones become symbols."""
    if shape == actual.shape and actual.name not in freedom.strided:
        return actual
    if is_dense(replace(actual, alignment=ALIGNMENT)):
        return replace(Tensor.dense(actual.name, actual.dtype, shape), alignment=actual.alignment)
    sizes, steps = known(actual.shape), known(actual.strides)
    strides: list[Size] = list(steps)
    packed, formula = 1, as_size(1)
    for dim in sorted(range(len(shape)), key=lambda dim: (abs(steps[dim]), -dim)):
        step = steps[dim]
        if step == 0 or shape[dim] == 1:
            continue
        if abs(step) != packed:
            formula = abs(step)
            if step > 1:
                name = symbol_name(actual.name, dim, "strides")
                formula = Sym(name, step, _stride_multiple(name, step, actual, freedom))
        strides[dim] = formula if step > 0 else -formula
        packed, formula = abs(step) * sizes[dim], formula * shape[dim]
    for dim in reversed(range(len(shape))):
        if shape[dim] == 1:
            strides[dim] = strides[dim + 1] * shape[dim + 1] if dim + 1 < len(shape) else 1
    return replace(actual, shape=shape, strides=tuple(strides))


def _stride_multiple(name: str, step: int, tensor: Tensor, freedom: Freedom) -> int:
    lanes = ALIGNMENT // tensor.dtype.itemsize
    return lanes if freedom.vectors and name not in freedom.ragged and step % lanes == 0 else 1


class History:
    """The first layout of each tensor, the first scalars, and what has differed since."""

    def __init__(self) -> None:
        self._first: dict[str, Tensor] = {}
        self._scalars: dict[str, str | Size] = {}
        self._dims: frozenset[str] = frozenset()
        self._moved: frozenset[str] = frozenset()
        self._strided: frozenset[str] = frozenset()

    def changes(self, call: Signature) -> tuple[frozenset[str], frozenset[str]]:
        """The dimensions and the tensors' strides that have varied, counting `call` in."""
        firsts = [self._first.get(tensor.name, tensor) for tensor in call.tensors]
        now, before = dimensions(call.tensors), dimensions(firsts)
        dims = {name for name, size in now.items() if size != before.get(name, size)}
        pairs = zip(call.tensors, firsts, strict=True)
        strided = {tensor.name for tensor, first in pairs if tensor.strides != first.strides}
        return (self._dims | dims) & frozenset(now), self._strided | strided

    def moved(self, call: Signature) -> frozenset[str]:
        """The magnitudes of the scalars that have varied, counting `call` in."""
        changed = (n for n, value in call.scalars if value != self._scalars.get(n, value))
        return self._moved.union(map(_magnitude, changed))

    def note(self, call: Signature) -> None:
        self._moved, self._scalars = self.moved(call), self._scalars or dict(call.scalars)
        dims, self._strided = self.changes(call)
        self._dims |= dims
        for tensor in call.tensors:
            self._first.setdefault(tensor.name, tensor)


def pinned_symbols(program: Program) -> frozenset[str]:
    """Those that the program was typed for one value of."""
    equations = (c for c in program.assumptions if isinstance(c, Apply) and c.name == "eq")
    return frozenset(found[0].name for c in equations if len(found := find(Sym, c)) == 1)


def ragged_symbols(signatures: Collection[Signature]) -> frozenset[str]:
    return frozenset(s.name for each in signatures for s in each.symbols if s.multiple == 1)
