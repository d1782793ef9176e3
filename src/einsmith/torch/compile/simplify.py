"""Tidies a graph: idle copies and repeated work go."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterator

import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node

from einsmith.graph.sizes import packed_strides
from einsmith.graph.values import leaves
from einsmith.torch.aten.packed_weights import LIBRARY_LOWERINGS
from einsmith.torch.compile.flex import is_flex, simplify_block_masks
from einsmith.torch.compile.operators import NAMESPACE
from einsmith.torch.compile.tensors import dim_of, dims_of

aten = torch.ops.aten

_PRODUCT = re.compile(r"mm$|mv$|dot$|convolution|attention")
_RESTRIDING = {aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter}
_KEEPING_STORAGE = {
    aten.as_strided_scatter,
    aten.copy,
    aten.diagonal_scatter,
    aten.select_scatter,
    aten.slice_scatter,
}


def simplify(graph: Graph) -> None:
    simplify_block_masks(graph)
    graph.eliminate_dead_code()
    exposed = _exposed(graph)
    seen: dict[str, Node] = {}
    for node in list(graph.nodes):
        if node.target is torch.ops.prims.convert_element_type.default:
            node.target = aten._to_copy.default
            node.args, node.kwargs = node.args[:1], {"dtype": node.args[1]}
        elif node.target is aten.lift_fresh_copy.default:
            node.target = aten.clone.default
        elif node.target is aten.cat.default:
            _drop_empty_slices(node)
        if node in exposed or not _is_repeatable(node):
            continue
        key = repr((node.target, node.args, node.kwargs))
        twin = node.all_input_nodes[0] if _is_idle_copy(node) else seen.setdefault(key, node)
        if twin is not node:
            node.replace_all_uses_with(twin)
            graph.erase_node(node)


def _drop_empty_slices(cat: Node) -> None:
    """An empty view cannot be fused, so it would have its whole base stored."""

    def counts(part: Node) -> bool:
        value = part.meta["val"]
        is_alike = is_view(part) and value.dtype == cat.meta["val"].dtype
        return not is_alike or 0 not in dims_of(value.shape)

    parts = [each for each in leaves(cat.args[0]) if counts(each)]
    cat.update_arg(0, parts or cat.args[0])


def is_view(node: Node) -> bool:
    """Whether it gives its first argument's memory under other sizes and strides."""
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    op = node.target
    return isinstance(op, OpOverload) and (op.is_view or op is aten._unsafe_view.default)


def base_of(node: Node) -> Node:
    """The node whose memory it is a view of, or else itself."""
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def readers_of(node: Node) -> Iterator[Node]:
    """What uses its memory, directly or through views."""
    for user in node.users:
        if is_view(user) and user.all_input_nodes[0] is node and not restrides(user):
            yield from readers_of(user)
        elif is_view(user):
            yield from (user, *readers_of(user))
        elif not _is_size_query(user):
            yield user


def _is_size_query(node: Node) -> bool:
    return getattr(node.target, "overloadpacket", None) in (aten.sym_size, aten.sym_numel)


def restrides(node: Node) -> bool:
    """Whether it heeds where its argument lies in its storage."""
    return getattr(node.target, "overloadpacket", None) in _RESTRIDING


def scatters_into_packed(node: Node) -> bool:
    """Whether it is an `as_strided_scatter` whose tensor's storage is just its row-major elements.

    An input may start anywhere in its storage at a later call, and the other scatters keep that.
    """
    if node.target is not aten.as_strided_scatter.default:
        return False
    source = node.all_input_nodes[0]
    value, is_new = source.meta["val"], is_pure(source) and not is_view(source)
    if getattr(source.target, "overloadpacket", None) in _KEEPING_STORAGE:
        is_new = scatters_into_packed(source)
    shape = dims_of(value.shape)
    packed = packed_strides(shape, reversed(range(len(shape))))
    return is_new and dim_of(value.storage_offset()) == 0 and dims_of(value.stride()) == packed


def is_product(node: Node) -> bool:
    """Whether it is a matrix product, a convolution or attention, forward or backward."""
    name = getattr(node.target, "__name__", "").partition(".")[0]
    return bool(_PRODUCT.search(name))


def is_pure(node: Node) -> bool:
    op = node.target
    if not isinstance(op, OpOverload):
        return is_flex(node)
    is_known = op.namespace in ("aten", NAMESPACE) or op._name in LIBRARY_LOWERINGS
    return is_known and not op._schema.is_mutable


def _is_repeatable(node: Node) -> bool:
    if node.target is operator.getitem:
        return True
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_pure(node) and not is_random and "unbacked_bindings" not in node.meta


def _exposed(graph: Graph) -> set[Node]:
    """The nodes whose memory, and not only its values, is seen by a caller or a mutation."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        for user in node.users:
            passes_on = user.target is operator.getitem or is_view(user)
            if (user in found if passes_on else not is_pure(user)) or restrides(user):
                found.add(node)
    return found


def _is_idle_copy(node: Node) -> bool:
    is_copy = node.target in (aten.clone.default, aten._to_copy.default)
    is_copy |= node.target is aten.constant_pad_nd.default and not any(leaves(node.args[1]))
    if not is_copy or not node.all_input_nodes:
        return False
    return _layout(node.meta.get("val")) == _layout(node.all_input_nodes[0].meta.get("val"))


def _layout(tensor: torch.Tensor | None) -> object:
    if tensor is None or tensor.layout is not torch.strided or tensor.is_conj() or tensor.is_neg():
        return object()
    # Later views of a copy keep the offsets that they were traced with.
    return tensor.dtype, tensor.device, dims_of(tensor.stride()), dim_of(tensor.storage_offset())
