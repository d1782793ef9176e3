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
    numbers: frozenset[int]
    """The lengths that the function may also take as integers."""
    writes_in_place: bool

    def dims_of(self, x: Tensor) -> list[int]:
        """Tokens, positions and masks end with a length. Keys and states have one more size."""
        is_mask = not x.is_floating_point() or (x.ndim == 4 and _hint(x.size(1)) == 1)
        dims = [x.ndim - 2] * (x.ndim > 2) + [x.ndim - 1] * (is_mask and x.ndim > 0)
        return [dim for dim in dims if _hint(x.size(dim)) in self.lengths]


@dataclass(frozen=True)
class Lengths:
    """The symbols of a step's lengths."""

    queries: frozenset[sympy.Symbol]
    keys: frozenset[sympy.Symbol]
    shape_env: Any

    def hints(self, values: Values) -> Values:
        """Powers of two, so that prompts of other lengths find the same kernels in the store."""
        env, hints = self.shape_env, dict(values)
        for symbols, least in ((self.queries, _USUAL_QUERIES), (self.keys, _USUAL_KEYS)):
            own = {symbol: values[symbol] for symbol in symbols & values.keys()}
            longest = max(own.values(), default=1)
            room = (env.var_to_range[symbol].upper - n for symbol, n in own.items())
            # All move alike, since an operator may rely on a difference that no guard states.
            shift = int(min([max(least, 1 << (longest - 1).bit_length()) - longest, *room]))
            hints |= {symbol: n + shift for symbol, n in own.items()}
        numbers = {symbol: sympy.Integer(hint) for symbol, hint in hints.items()}
        guards = (env.replace(guard.expr) for guard in env.guards)
        touched = (guard for guard in guards if guard.free_symbols & (self.queries | self.keys))
        return hints if all(each.xreplace(numbers) is sympy.true for each in touched) else values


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
    for _, operands in _attentions(module):
        for values in operands[2:3]:  # PyTorch does not note that they are as many as the keys
            bool(values.size(2) == operands[1].size(2))
    tied = _tie(step, [*_symbolic_lengths(step, [*map(_example, inputs)])])
    if not tied:
        return None
    counts = {count for count, _ in step.counts}
    queries = frozenset(each.node.expr for each in tied if _hint(each) in counts)
    return Lengths(queries, frozenset(n.node.expr for n in tied) - queries, tied[0].node.shape_env)


def _as_step(module: GraphModule) -> _Step | None:
    found = {*_attended(module)}
    queries, keys, widths = ({each[at] for each in found} for at in range(3))
    results = [*filter(is_strided, map(_example, module.graph.output_node().all_input_nodes))]
    inputs = [*filter(is_strided, map(_example, module.graph.find_nodes(op="placeholder")))]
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
    if any(map(is_cache, inputs)):
        numbers = {k - q for q, k in counts}
    else:  # the graph allocates the cache
        numbers = {_hint(x.size(2)) for x in caches} - queries
    lengths -= {0, 1}
    is_in_place = any(map(is_cache, written))
    return _Step(counts, frozenset(lengths), frozenset(numbers & lengths), is_in_place)


def _attentions(module: GraphModule) -> Iterator[tuple[bool, list[Tensor]]]:
    """Whether each is spelled out, and then its scores, or else its queries, keys and values."""
    for node in module.graph.nodes:
        name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
        if name in _ATTENTIONS or name == "softmax":
            given = [*node.args[:3], *map(node.kwargs.get, ("query", "key", "value", "input"))]
            tensors = [x for x in map(_example, given) if is_strided(x) and x.ndim == 4]
            if len(tensors) == (1 if name == "softmax" else 3):
                yield name == "softmax", tensors


def _attended(module: GraphModule) -> Iterator[tuple[int, int, int]]:
    """Each attention's counts of queries and keys, and its keys' width: 0 if it is spelled out."""
    for is_spelled, (x, *others) in _attentions(module):
        keys, width = (x.size(3), 0) if is_spelled else others[0].shape[2:]
        yield _hint(x.size(2)), _hint(keys), _hint(width)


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
    for entry in seen.values():
        if entry.scalar in step.numbers:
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

    TorchDynamo guards each comparison from now on. A length with bounds of its own, as a sliding
    window's has, may equal another only for the moment.
    """
    first: dict[tuple[int, object], Any] = {}
    for length in (each for each in lengths if _is_symbol(each)):
        bounds = length.node.shape_env.var_to_range[length.node.expr]
        is_free = bounds.lower <= 3 and not bounds.upper.is_Integer  # after 0, 1 and a first token
        bool(length == first.setdefault((_hint(length), None if is_free else bounds), length))
    free = {hint: length for (hint, bounds), length in first.items() if bounds is None}
    if step.counts and not step.writes_in_place:
        queries, keys = max(step.counts, key=lambda pair: pair[1])
        if keys in free and keys - queries in free:
            bool(free[keys] == free[keys - queries] + free.get(queries, queries))
    return [*filter(_is_symbol, first.values())]


def _is_symbol(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and isinstance(size.node.expr, sympy.Symbol)


def _hint(size: Any) -> int:
    """0 for a size that depends on data."""
    return int(size.node.hint or 0) if isinstance(size, torch.SymInt) else int(size)


def _example(argument: object) -> Any:
    return argument.meta.get("example_value") if isinstance(argument, Node) else None
