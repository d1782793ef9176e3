"""Compiles a step of generation for every length at once.

TorchDynamo fixes each size until it has seen a second value, and then traces again. The lengths of
a prompt and a cache are sure to change, so a model would be compiled four times where two will do.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._dynamo import pgo
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx import GraphModule, Node

from einsmith.graph.sizes import Values
from einsmith.torch.compile.tensors import is_strided

_USUAL_QUERIES, _USUAL_KEYS = 128, 1024
"""Schedules are chosen for lengths of at least these, however short the first prompt is."""
_ATTENTIONS = frozenset({"scaled_dot_product_attention", "flex_attention"})


@dataclass(frozen=True)
class _Step:
    """A graph that attends to keys which it also keeps, and has results for one position only."""

    counts: frozenset[tuple[int, int]]
    """Of the queries and the keys in each attention."""
    lengths: frozenset[int]
    """Of the queries, the keys, those before this step's, and the caches, in the first call."""
    writes_in_place: bool

    def dims_of(self, x: Tensor) -> list[int]:
        """Tokens, positions and masks end with a length. Keys and states have one more size."""
        is_mask = not x.is_floating_point() or (x.ndim == 4 and _hint(x.size(1)) == 1)
        dims = [x.ndim - 2] * (x.ndim > 2) + [x.ndim - 1] * (is_mask and x.ndim > 0)
        return [dim for dim in dims if _hint(x.size(dim)) in self.lengths]


@dataclass(frozen=True)
class Lengths:
    """The symbols of a step's lengths, each with the least value to choose schedules for."""

    least: Mapping[sympy.Symbol, int]
    shape_env: Any

    def hints(self, values: Values) -> Values:
        """Powers of two, so that prompts of other lengths find the same kernels in the store."""
        env, hints = self.shape_env, dict(values)
        for symbol in self.least.keys() & values.keys():
            usual = max(self.least[symbol], 1 << (values[symbol] - 1).bit_length())
            hints[symbol] = int(min(usual, env.var_to_range[symbol].upper))
        numbers = {symbol: sympy.Integer(hint) for symbol, hint in hints.items()}
        guards = (env.replace(guard.expr) for guard in env.guards)
        own = (guard for guard in guards if not guard.free_symbols.isdisjoint(self.least))
        return hints if all(guard.xreplace(numbers) is sympy.true for guard in own) else values


def open_lengths(module: GraphModule) -> Lengths | None:
    """Has TorchDynamo trace a step again if it has fixed its lengths, unless `dynamic=False`."""
    step = _as_step(module)
    if step is None:
        return None
    inputs = module.graph.find_nodes(op="placeholder")
    config = torch._dynamo.config
    may_vary = config.automatic_dynamic_shapes and config.assume_static_by_default
    if may_vary and _mark_as_varying(step, inputs):
        InstructionTranslator.current_tx().speculation_log.clear()  # the new trace may differ
        # The one request for a new trace that TorchDynamo takes from a back end.
        raise TensorifyScalarRestartAnalysis(restart_reason="the lengths in generation vary")
    tied = _tie(step, [*_symbolic_lengths(step, [*map(_example, inputs)])])
    queries = {count for count, _ in step.counts}
    least = {n.node.expr: _USUAL_QUERIES if _hint(n) in queries else _USUAL_KEYS for n in tied}
    return Lengths(least, tied[0].node.shape_env) if tied else None


def _as_step(module: GraphModule) -> _Step | None:
    found = {*_attended(module)}
    queries, keys, widths = ({each[at] for each in found} for at in range(3))
    results = [*filter(is_strided, map(_example, module.graph.output_node().all_input_nodes))]
    inputs = filter(is_strided, map(_example, module.graph.find_nodes(op="placeholder")))
    written = [x for x in inputs if not x.is_inference() and x._version > 0]

    def is_cache(x: Tensor) -> bool:
        is_heads = x.ndim == 4 and x.is_floating_point()
        return is_heads and (_hint(x.size(2)) in keys or _hint(x.size(3)) in widths - {0})

    spans = {_hint(size) for x in results if x.ndim < 4 for size in x.shape[1:]}
    caches = [*filter(is_cache, [*results, *written])]
    if not caches or spans & (queries - {1}):
        return None
    if any(x.requires_grad for x in results) or all(x.ndim == 4 for x in results):
        return None
    lengths = {n for q, k, _ in found for n in (q, k, k - q)}
    lengths |= {_hint(x.size(2)) for x in caches if _hint(x.size(2)) > max(keys)}
    counts = frozenset((q, k) for q, k, _ in found)
    return _Step(counts, frozenset(lengths - {0, 1}), any(map(is_cache, written)))


def _attended(module: GraphModule) -> Iterator[tuple[int, int, int]]:
    """Each attention's counts of queries and keys, and its keys' width: 0 if it is spelled out."""
    for node in module.graph.nodes:
        name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
        if name not in _ATTENTIONS and name != "softmax":
            continue
        given = [*node.args, *map(node.kwargs.get, ("query", "key", "input"))]
        tensors = [x for x in map(_example, given) if is_strided(x) and x.ndim == 4]
        if name == "softmax" and tensors:
            yield _hint(tensors[0].size(2)), _hint(tensors[0].size(3)), 0
        elif len(tensors) > 1:
            yield _hint(tensors[0].size(2)), _hint(tensors[1].size(2)), _hint(tensors[1].size(3))


def _mark_as_varying(step: _Step, inputs: Sequence[Node]) -> bool:
    """Records the lengths as if they had been seen to change. Says whether that was news."""
    seen = _seen_so_far()
    sizes = (entry.size for entry in seen.values() if isinstance(entry.size, tuple))
    if step.writes_in_place and not any(pgo.auto_dynamic in size for size in sizes):
        return False  # a cache of the caller's own, in a function that takes no prompts
    is_news = False
    for node in inputs:
        source, x = getattr(node, "_dynamo_source", None), _example(node)
        entry = seen.get(source.name) if source else None
        if entry and is_strided(x) and isinstance(entry.size, tuple) and not _is_weight(node):
            dims, before = step.dims_of(x), entry.size
            entry.size = tuple(pgo.auto_dynamic if d in dims else n for d, n in enumerate(before))
            is_news |= entry.size != before
    for entry in seen.values():  # such as the size of a cache that the graph allocates
        if entry.scalar in step.lengths:
            entry.scalar, is_news = pgo.auto_dynamic, True
    return is_news


def _seen_so_far() -> Mapping[str, pgo.FrameStateSizeEntry]:
    """What TorchDynamo knows of the sizes and integers that this function has been called with."""
    try:
        frame = InstructionTranslator.current_tx()
    except AttributeError:  # the back end was called by hand
        return {}
    # A function's key differs between releases, so an entry of ours shows which record is its.
    ours = pgo.process_automatic_dynamic(frame, __name__, pgo.FrameStateSizeEntry())
    records = (state.automatic_dynamic for state in pgo.get_code_state().values())
    return next((each for each in records if each.pop(__name__, None) is ours), {})


def _is_weight(node: Node) -> bool:
    """Or a module's buffer. TorchDynamo keeps their sizes fixed."""
    source = vars(node)["_dynamo_source"]
    return bool(torch._dynamo.utils.tensor_always_has_static_shape(_example(node), True, source)[0])


def _symbolic_lengths(step: _Step, inputs: Sequence[Any]) -> Iterator[Any]:
    tensors = [*filter(is_strided, inputs)]
    layouts = (n for x in tensors for n in (*x.shape, *x.stride(), x.storage_offset()))
    taken = {n.node.expr for n in layouts if isinstance(n, torch.SymInt)}
    numbers = (n for n in inputs if isinstance(n, torch.SymInt) and n.node.expr not in taken)
    for size in (*(x.size(dim) for x in tensors for dim in step.dims_of(x)), *numbers):
        if _is_symbol(size) and _hint(size) in step.lengths:
            yield size


def _tie(step: _Step, lengths: Sequence[Any]) -> list[Any]:
    """Each layer's cache and each mask has a symbol of its own. This leaves few, and gives them.

    TorchDynamo guards each comparison from now on.
    """
    first: dict[int, Any] = {}
    for length in lengths:
        bool(length == first.setdefault(_hint(length), length))
    for queries, keys in () if step.writes_in_place else step.counts:
        if keys in first and keys - queries in first:
            bool(first[keys] == first[keys - queries] + first.get(queries, queries))
    return [*filter(_is_symbol, first.values())]


def _is_symbol(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and isinstance(size.node.expr, sympy.Symbol)


def _hint(size: Any) -> int:
    """0 for a size that depends on data."""
    return int(size.node.hint or 0) if isinstance(size, torch.SymInt) else int(size)


def _example(argument: object) -> Any:
    return argument.meta.get("example_value") if isinstance(argument, Node) else None
