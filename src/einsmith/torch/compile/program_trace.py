"""Traces an exported program again, for one build's sizes, to the graph that torch.compile gets."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import sympy
import torch
import torch.nn.functional as F
from torch._dynamo.source import ConstantSource
from torch._functorch.aot_autograd import aot_export_module
from torch._subclasses import FakeTensorMode
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import GraphModule, Node
from torch.fx.experimental import _config as shape_settings
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.fx.node import map_aggregate, map_arg

from einsmith.graph.sizes import Dim, Values, value_at
from einsmith.torch.compile.attention import route_attention
from einsmith.torch.compile.entry import rewrite
from einsmith.torch.compile.grouped_products import route_grouped_products
from einsmith.torch.compile.interpolation import interpolate
from einsmith.torch.compile.program_decompositions import model_decompositions

aten = torch.ops.aten

_CPU = torch.device("cpu")


def _squeeze(x: torch.Tensor, dim: int | Sequence[int] | None = None) -> torch.Tensor:
    """Tracing would assume, with no guard, that a size which varies is not 1."""
    dims = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    return x.squeeze([each for each in dims if x.ndim and x.size(each) == 1])


def _slice(*args: Any, **kwargs: Any) -> Any:
    """Guards its bounds, where PyTorch 2.11 would make its length depend on data."""
    with shape_settings.patch(backed_size_oblivious=False):  # type: ignore[attr-defined]
        return aten.slice.Tensor(*args, **kwargs)


_RESTATED = {
    **({aten.slice.Tensor: _slice} if torch.__version__ < "2.13" else {}),
    **dict.fromkeys((aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims), _squeeze),
    aten.scaled_dot_product_attention.default: F.scaled_dot_product_attention,
    # The program was traced on its examples' strides, and is now given dense tensors.
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
}
_ASSERTIONS = (
    aten._assert_tensor_metadata,
    aten._assert_async,
    aten._assert_scalar,
    aten.sym_constrain_range,
    aten.sym_constrain_range_for_size,
)
_RESIZE = re.compile(r"_?upsample_(nearest_exact|nearest|[a-z]*linear|bicubic)\dd\.vec")


@dataclass(frozen=True)
class StandIn:
    """A dense tensor that is traced without its values."""

    dtype: torch.dtype
    shape: tuple[Dim, ...]


@dataclass(frozen=True)
class ProgramTrace:
    """Its placeholders are the tensors that it was given, and it writes those that change."""

    module: GraphModule
    sizes: dict[sympy.Symbol, Dim]
    """What each of its symbols stands for."""
    guards: list[Any]
    """Conditions over its symbols."""


@contextmanager
def sizes_from_one() -> Iterator[None]:
    """PyTorch otherwise assumes, with no guard, that a size which varies is at least 2."""
    with shape_settings.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        yield


@contextmanager
def _no_libraries() -> Iterator[None]:
    """A recurrent layer would be traced as one call of oneDNN."""
    set_flags: Any = torch.backends.mkldnn.set_flags
    was_enabled, *_ = set_flags(False, _fp32_precision=None)
    try:
        yield
    finally:
        set_flags(was_enabled, _fp32_precision=None)


def trace(
    program: ExportedProgram, inputs: Sequence[Any], hints: Values, check: Any, *, for_gpu: bool
) -> ProgramTrace:
    """`inputs` has a `StandIn` or a constant for each placeholder. `check` takes what they become.

    It is traced on the CPU for every target, so that the target's device need not be there.
    """
    env = ShapeEnv(duck_shape=False)
    mode = FakeTensorMode(shape_env=env, allow_non_fake_inputs=True)
    made: dict[Dim, Any] = {}
    sizes: dict[sympy.Symbol, Dim] = {}

    def size(dim: Dim) -> Any:
        if not isinstance(dim, int) and dim not in made:
            hint, source = value_at(dim, hints), ConstantSource(f"size{len(made)}")
            symbol = env.create_symbol(
                hint, source, DimDynamic.DYNAMIC, do_not_specialize_zero_one=True
            )
            env.constrain_symbol_range(symbol, 1, 2**60)
            made[dim], sizes[symbol] = env.create_symintnode(symbol, hint=hint), dim
        return made.get(dim, dim)

    with sizes_from_one(), torch.no_grad(), torch._guards.tracing(None), _no_libraries():
        with mode:
            fakes = [
                torch.empty([*map(size, x.shape)], dtype=x.dtype, device=_CPU)
                if isinstance(x, StandIn)
                else x
                for x in inputs
            ]
            check(fakes)
        module, written = _prepared(program, fakes, for_gpu)
        tensors = [x for x in fakes if isinstance(x, torch.Tensor)]
        traced: Any
        traced, signature = aot_export_module(
            module, tensors, decompositions=model_decompositions(), trace_joint=False
        )
        names = [node.name for node in traced.graph.find_nodes(op="placeholder")]
        changed = [names.index(name) for name in signature.user_inputs_to_mutate.values()]
        _write_back(traced, [*changed, *written])
        asserted = _drop_assertions(traced)
        rewrite(traced.graph, trains=False)
    deferred = (each.expr for own in env.deferred_runtime_asserts.values() for each in own)
    guards = [*(guard.expr for guard in env.guards), *deferred, *asserted]
    return ProgramTrace(traced, sizes, [g for g in guards if g.free_symbols <= sizes.keys()])


def _prepared(
    program: ExportedProgram, inputs: Sequence[Any], for_gpu: bool
) -> tuple[GraphModule, list[int]]:
    """As a function of tensors alone, and the places of those that its first results replace."""
    module = _restated(program.graph_module, for_gpu)
    graph, signature = module.graph, program.graph_signature
    places: dict[str, int] = {}
    nodes, counter = graph.find_nodes(op="placeholder"), count()
    for node, spec, value in zip(nodes, signature.input_specs, inputs, strict=True):
        if isinstance(value, torch.Tensor):
            places[spec.target or spec.arg.name] = next(counter)
            continue
        for user in [*node.users]:
            user.args, user.kwargs = map_arg((user.args, user.kwargs), partial(_held, node, value))
        graph.erase_node(node)
    output, results, written = graph.output_node(), [], []
    for result, out in zip(output.args[0], signature.output_specs, strict=True):  # type: ignore[arg-type]
        if out.kind.name.endswith("MUTATION"):
            written.append(places[out.target or ""])
        elif out.kind is not OutputKind.USER_OUTPUT or result is None:
            continue
        value = result.meta.get("val") if isinstance(result, Node) else result
        with graph.inserting_before(output):
            if not isinstance(value, torch.Tensor):
                options: dict[str, Any] = {"dtype": number_type(value), "device": _CPU}
                result = graph.call_function(aten.scalar_tensor.default, (result,), options)
        results.append(result)
    output.args = (tuple(results),)
    module.recompile()
    return module, written


def _held(placeholder: Node, value: Any, argument: Node) -> Any:
    return value if argument is placeholder else argument


def number_type(value: object) -> torch.dtype:
    if isinstance(value, bool | torch.SymBool):
        return torch.bool
    return torch.int64 if isinstance(value, int | torch.SymInt) else torch.float64


def _restated(source: GraphModule, for_gpu: bool) -> GraphModule:
    """A copy on the CPU, whose calls are spelt as the rewrites of TorchDynamo's graphs expect."""
    graph = copy.deepcopy(source.graph)
    graph.set_codegen(torch.fx.graph.CodeGen())
    module = GraphModule(source, graph)
    for name, part in [*module.named_children()]:
        if isinstance(part, GraphModule):
            setattr(module, name, _restated(part, for_gpu))
    for node in [*graph.nodes]:
        node.meta = {"example_value": node.meta.get("val"), "val": node.meta.get("val")}
        node.args, node.kwargs = map_aggregate((node.args, node.kwargs), _on_cpu)
        if node.op != "call_function":
            continue
        name = getattr(node.target, "__name__", "")
        if name == "wrap_with_autocast":
            node.update_arg(0, "cpu")
        elif node.target is aten._assert_tensor_metadata.default:
            graph.erase_node(node)
        elif resize := _RESIZE.fullmatch(name):
            x, size, *corners, factors = node.args
            node.target = interpolate
            node.args = x, size, factors, resize[1].replace("_", "-"), *corners
        node.target = _RESTATED.get(node.target, node.target)
    route_grouped_products(graph)
    route_attention(module, is_lowered=True, for_gpu=for_gpu)
    module.recompile()
    return module


def _on_cpu(value: Any) -> Any:
    return _CPU if isinstance(value, torch.device) else value


def _write_back(module: GraphModule, changed: Sequence[int]) -> None:
    """Its first results are the new values of these inputs, and become writes to them."""
    graph = module.graph
    output, inputs = graph.output_node(), graph.find_nodes(op="placeholder")
    results: Any = output.args[0]
    with graph.inserting_before(output):
        for place, value in zip(changed, results, strict=False):
            write = graph.call_function(aten.copy_.default, (inputs[place], value))
            write.meta["val"] = inputs[place].meta["val"]
    output.args = (tuple(results[len(changed) :]),)


def _drop_assertions(module: GraphModule) -> list[Any]:
    """Gives the conditions of those on sizes. No kernel checks those on values."""
    conditions = []
    for node in [*module.graph.nodes]:
        if getattr(node.target, "overloadpacket", None) in _ASSERTIONS:
            tested = [each.meta.get("val") for each in node.all_input_nodes]
            conditions += [x.node.expr for x in tested if isinstance(x, torch.SymBool)]
            module.graph.erase_node(node)
    module.graph.eliminate_dead_code()
    return conditions
