"""Epilogues that a library can apply: a statement that scales a contraction and adds a bias."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from einsmith.ir.expr import Apply, Axis, Expr, Read, Size, Tensor
from einsmith.ir.program import Statement
from einsmith.ir.walk import find, substitute
from einsmith.providers.aten.terms import factors, is_plain, unconverted


@dataclass(frozen=True)
class Epilogue:
    """`result = sum * product(scales) + product(addend)`, in the contraction's own axes."""

    result: Read
    scales: tuple[Expr, ...] = ()
    addend: tuple[Expr, ...] = ()

    @staticmethod
    def of(statement: Statement, contraction: Statement) -> Epilogue | None:
        if not is_plain(statement, None):
            return None
        value = statement.value
        if isinstance(value, Apply) and value.name == "cast":  # the store rounds it
            value = value.args[0]
        terms = value.args if isinstance(value, Apply) and value.name == "add" else (value,)
        products = [factors(term) for term in terms]
        reads = [read for read in statement.reads if read.tensor == contraction.tensor]
        places = [(each, f) for each in products for f in each if unconverted(f) in reads]
        if len(reads) != 1 or len(places) != 1 or not _covers(reads[0], statement.axes):
            return None
        places[0][0].remove(places[0][1])
        products.sort(key=lambda each: each is not places[0][0])
        if any(_mentions(f, contraction.tensor) for each in products for f in each):
            return None
        epilogue = Epilogue(Read(statement.tensor, statement.axes), *map(tuple, products))
        return epilogue.renamed(dict(zip(reads[0].indices, contraction.axes, strict=True)))

    def renamed(self, renaming: Mapping[Expr, Size] | Mapping[Axis, Size]) -> Epilogue:
        values: dict[Expr, Size] = dict(renaming.items())
        result = substitute(self.result, values)
        assert isinstance(result, Read)
        parts = (tuple(substitute(f, values) for f in part) for part in (self.scales, self.addend))
        return Epilogue(result, *parts)


def _covers(read: Read, axes: tuple[Axis, ...]) -> bool:
    """Whether it reads each element once."""
    is_permutation = len(read.indices) == len(axes) and set(read.indices) == set(axes)
    sizes = zip(read.indices, read.tensor.shape, strict=True)
    return is_permutation and all(isinstance(i, Axis) and i.extent == size for i, size in sizes)


def _mentions(value: Expr, tensor: Tensor) -> bool:
    return any(read.tensor == tensor for read in find(Read, value))
