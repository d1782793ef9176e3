"""New constants that a pass works out in NumPy. A model's builds share them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from einsmith.backends.host_memory import aligned_empty
from einsmith.graph.folding import Elements, evaluate
from einsmith.graph.graph import Graph
from einsmith.graph.sizes import packed_strides, symbols_in
from einsmith.graph.values import Buffer, View
from einsmith.ir.dtypes import DTYPES

_known = weakref.WeakValueDictionary[Hashable, Elements]()


def constant_values(graph: Graph, view: object) -> Elements | None:
    """Its elements, if it is a view of a constant."""
    if not isinstance(view, View) or view.buffer not in graph.constants or symbols_in(view.sizes):
        return None
    is_whole = view == view.buffer.whole
    return graph.constants[view.buffer] if is_whole else evaluate([view], graph.constants)[0]


def derived(function: Callable[..., Any], *arguments: Any) -> Elements:
    """`function(*arguments)`, in row-major order. Arrays among them must never change."""
    key = function, *map(_identity, arguments)
    if (values := _known.get(key)) is None:
        with np.errstate(all="ignore"):
            made = np.asarray(function(*arguments))
        values = _known[key] = aligned_empty(made.nbytes).view(made.dtype).reshape(made.shape)
        values[...] = made
        weakref.finalize(values, id, arguments)  # or another array could take an argument's address
    return values


def as_constant(graph: Graph, values: Elements) -> View:
    strides = packed_strides(values.shape, reversed(range(values.ndim)))
    buffer = Buffer(DTYPES[values.dtype.name], values.shape, strides)
    graph.constants[buffer] = values
    return buffer.whole


def _identity(argument: Any) -> Hashable:
    if isinstance(argument, np.ndarray):
        return argument.ctypes.data, argument.dtype, argument.shape, argument.strides
    return repr(argument)
