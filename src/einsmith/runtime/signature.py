"""Signatures: all that a build may assume of its arguments, and the guards that test a call."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from einsmith.ir.expr import Expr, Size, Sym, Tensor, as_size
from einsmith.ir.walk import find, substitute, value_of
from einsmith.runtime.layout import ALIGNMENT, concrete, is_dense, known, symbols_of

SCALAR_KINDS: dict[str, type] = {"bool": bool, "int": int, "float": float}


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Tensor, ...]
    given: tuple[Tensor, ...] = ()
    """The outputs that the caller supplies."""
    scalars: tuple[tuple[str, str | Size], ...] = ()
    """Each scalar argument's kind, or its value where that sets an extent. A value that is left to
    run time is a symbol, or minus one; no record or export has such a scalar."""

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.inputs + self.given

    @cached_property
    def symbols(self) -> list[Sym]:
        return [*dict.fromkeys([*symbols_of(self.tensors), *self.scalar_symbols])]

    @cached_property
    def scalar_symbols(self) -> list[Sym]:
        return find(Sym, *(kind for _, kind in self.scalars if isinstance(kind, Expr)))

    @property
    def hints(self) -> dict[str, int]:
        return {symbol.name: symbol.hint for symbol in self.symbols}

    def at_hints(self) -> Signature:
        hints = self.hints
        inputs, given = (tuple(concrete(t, hints) for t in p) for p in (self.inputs, self.given))
        scalars = tuple(
            (name, kind if isinstance(kind, str) else value_of(kind, hints))
            for name, kind in self.scalars
        )
        return Signature(inputs, given, scalars)

    def match(self, call: Signature) -> dict[str, int] | None:
        """The symbols' values for a call, or None where it does not fit."""
        if _kinds(self.tensors) != _kinds(call.tensors) or len(self.scalars) != len(call.scalars):
            return None
        demands: list[tuple[Size, int]] = []
        for ours, theirs in zip(self.scalars, call.scalars, strict=True):
            (name, pattern), (other, value) = ours, theirs
            if name == other and isinstance(pattern, Expr) and isinstance(value, int):
                demands.append((pattern, value) if isinstance(pattern, Sym) else (-pattern, -value))
            elif ours != theirs:
                return None
        return match_tensors(zip(self.tensors, call.tensors, strict=True), self.symbols, demands)

    def renamed(self, names: Mapping[str, str]) -> Signature:
        """Over other arguments, with each symbol named after the place that it first has."""
        symbols: dict[Sym, Size] = {}
        for field in ("shape", "strides"):
            for tensor in self.tensors:
                for dim, extent in enumerate(getattr(tensor, field)):
                    if isinstance(extent, Sym) and extent not in symbols:
                        name = symbol_name(names[tensor.name], dim, field)
                        symbols[extent] = Sym(name, extent.hint, extent.multiple)

        def rename(tensor: Tensor) -> Tensor:
            shape, strides = (
                tuple(substituted(extent, symbols) for extent in extents)
                for extents in (tensor.shape, tensor.strides)
            )
            return replace(tensor, name=names[tensor.name], shape=shape, strides=strides)

        scalars = tuple((names[name], kind) for name, kind in self.scalars)
        return Signature(tuple(map(rename, self.inputs)), tuple(map(rename, self.given)), scalars)

    def __str__(self) -> str:
        scalars = (
            f"{name}={kind if isinstance(kind, str) else _shown(kind, self.hints)}"
            for name, kind in self.scalars
        )
        return " ".join([*(_show(tensor, self.hints) for tensor in self.tensors), *scalars])


def symbol_name(tensor: str, dim: int, field: str = "shape") -> str:
    return f"{tensor}.{field}[{dim}]"


def substituted(size: Size, values: Mapping[Sym, Size]) -> Size:
    return as_size(substitute(size, values)) if isinstance(size, Expr) else size


def match_tensors(
    pairs: Iterable[tuple[Tensor, Tensor]],
    symbols: Iterable[Sym],
    others: Iterable[tuple[Size, int]] = (),
) -> dict[str, int] | None:
    """Fits each concrete tensor to its pattern, and gives the values that `symbols` then have.

    `others` are more sizes, each with the value that it must have.
    """
    demands = list(others)
    for pattern, actual in pairs:
        if actual.alignment < pattern.alignment:
            return None
        shape = known(actual.shape)
        demands += zip(pattern.shape, shape, strict=True)
        if 0 not in shape:
            steps = zip(pattern.strides, known(actual.strides), shape, strict=True)
            demands += [(wanted, stride) for wanted, stride, size in steps if size > 1]
    found = {wanted.name: value for wanted, value in demands if isinstance(wanted, Sym)}
    sizes = {}
    for symbol in symbols:
        value = sizes[symbol.name] = found.get(symbol.name, symbol.hint)
        if value % symbol.multiple or not 0 <= value <= symbol.limit:
            return None
    return sizes if all(value_of(wanted, sizes) == value for wanted, value in demands) else None


def _kinds(tensors: Iterable[Tensor]) -> list[tuple[object, ...]]:
    return [(tensor.name, tensor.dtype, len(tensor.shape)) for tensor in tensors]


def _shown(size: Size, hints: Mapping[str, int]) -> str:
    return "~" * isinstance(size, Expr) + str(value_of(size, hints))


def _show(tensor: Tensor, hints: Mapping[str, int]) -> str:
    """As `a=float32[~64,32]`, where a tilde marks a run-time size by its hint."""

    def listed(extents: tuple[Size, ...]) -> str:
        return ",".join(_shown(extent, hints) for extent in extents)

    text = f"{tensor.name}={tensor.dtype}[{listed(tensor.shape)}]"
    if not is_dense(replace(concrete(tensor, hints), alignment=ALIGNMENT)):
        text += f":strides({listed(tensor.strides)})"
    return text if tensor.alignment >= ALIGNMENT else f"{text}:align({tensor.alignment})"
