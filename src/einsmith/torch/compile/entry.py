"""What `torch.compile` calls: AOTAutograd traces forward and backward graphs, and we run each."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import sympy
import torch
from torch._decomp import core_aten_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch.autograd import forward_ad
from torch.fx import Graph, GraphModule, Node

from einsmith.api.library import HOST
from einsmith.api.pytorch import place_of
from einsmith.backends.registry import driver_for, split_target
from einsmith.errors import TargetError
from einsmith.graph.precision import CONVOLUTIONS
from einsmith.graph.sizes import Values
from einsmith.kernel_cache.context import BuildContext
from einsmith.runtime.layout import alignment_of
from einsmith.runtime.locks import Lock
from einsmith.torch.aten.table import table
from einsmith.torch.compile.absent import is_meta, meta_results, move_to_cpu
from einsmith.torch.compile.aliasing import (
    SharingGuard,
    changed_inputs,
    drop_idle_dropout,
    may_overlap,
    writes_over_itself,
)
from einsmith.torch.compile.attention import route_attention
from einsmith.torch.compile.dropout import draw_seeds_together, dropout_decompositions
from einsmith.torch.compile.foreach import foreach_decompositions
from einsmith.torch.compile.grouped_products import route_grouped_products
from einsmith.torch.compile.interpolation import keep_interpolation_exact
from einsmith.torch.compile.lengths import Lengths, open_lengths
from einsmith.torch.compile.masks import add_block_masks
from einsmith.torch.compile.options import CompileOptions, read_options
from einsmith.torch.compile.regions import main_device
from einsmith.torch.compile.reinplace import reinplace
from einsmith.torch.compile.rounding import mark_tested
from einsmith.torch.compile.routing import rewrite_routing
from einsmith.torch.compile.runner import Runner
from einsmith.torch.compile.simplify import simplify
from einsmith.torch.compile.softmax_spellings import restate_softmaxes
from einsmith.torch.compile.specialization import GraphSpecialization
from einsmith.torch.compile.strides import keep_eager_strides
from einsmith.torch.compile.training import partition
from einsmith.torch.compile.updates import sink_updates
from einsmith.torch.compile.written_inference import streamline_attention
from einsmith.torch.precision import convolutions_allow_tf32

_MOST_BINDINGS = 256
_INLINED = ("wrap_body", "fwd_body", "bwd_body", "score_mod", "mask_fn")
_UNCHECKED = {torch.ops.aten.max_unpool2d.default, torch.ops.aten.max_unpool3d.default}
"""Their decompositions wrap the negative indices that ATen refuses."""
_DECOMPOSED = {
    "aminmax",
    "logspace",
    "pixel_shuffle",
    "pixel_unshuffle",
    "trace",
    "unfold_backward",
}
"""Their parts fuse as well as their lowerings, and stored tuning records are of the parts."""

_Reader = Callable[[Sequence[Any]], int]
_Bound = tuple[GraphSpecialization, list[Runner]]


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """The back end that `torch.compile(model, backend="einsmith")` finds by its entry point."""
    on_gpu = any(isinstance(each, torch.Tensor) and each.is_cuda for each in example_inputs)
    checked = read_options(options, mode, on_gpu)
    if any(map(writes_over_itself, module.graph.nodes)):
        return module.forward  # ATen raises its error, where the traced graph would give a result
    has_data = not is_meta(example_inputs)
    lengths = open_lengths(module) if has_data else None
    _prepare(module, has_data)
    changed: list[bool] = []

    def compile_graph(graph: GraphModule, _: Sequence[Any], *, trains: bool = True) -> Any:
        made = CompiledGraph(graph, checked, trains=trains, has_data=has_data, lengths=lengths)
        return made.boxed()

    def compile_forward(graph: GraphModule, inputs: Sequence[Any], *, trains: bool = True) -> Any:
        changed[:] = changed_inputs()
        return compile_graph(graph, inputs, trains=trains)

    trace = aot_autograd(
        fw_compiler=compile_forward,
        bw_compiler=compile_graph,
        inference_compiler=partial(compile_forward, trains=False),
        decompositions=decompositions() | (dropout_decompositions() if _is_flat(module) else {}),
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )
    with torch._functorch.config.patch(_tangent_settings(module)):
        compiled = trace(
            module, example_inputs if has_data else move_to_cpu(module, example_inputs)
        )
    guard = SharingGuard(example_inputs, changed, module) if any(changed) else None

    def run(*inputs: Any) -> Any:
        # Kernels would drop the tangents of forward-mode gradients.
        is_sound = forward_ad._current_level < 0 and (guard is None or guard.holds(inputs))
        return (compiled if is_sound else module)(*inputs)

    return run


def _prepare(module: GraphModule, has_data: bool) -> None:
    """Rewrites the calls in TorchDynamo's graph that tracing would take otherwise than ATen."""
    for name, part in module.named_modules():
        if not isinstance(part, GraphModule):
            continue
        # Control flow needs bodies that agree in strides and alias nothing. A checkpoint does not.
        if part is module or name.startswith("wrap_body"):
            drop_idle_dropout(part)
            if has_data:
                keep_eager_strides(part)
        keep_interpolation_exact(part)
        if _is_inlined(name):
            restate_softmaxes(part.graph)
            route_grouped_products(part.graph)
        route_attention(part, is_lowered=_is_inlined(name))
        part.recompile()


def _is_inlined(name: str) -> bool:
    """Whether a body becomes part of the graph, as a checkpoint's does. A branch's runs in ATen."""
    return all(part.startswith(_INLINED) for part in name.split(".") if part)


def _is_flat(module: GraphModule) -> bool:
    bodies = (name for name, part in module.named_modules() if isinstance(part, GraphModule))
    return all(map(_is_inlined, bodies))


def _tangent_settings(module: GraphModule) -> dict[str, bool]:
    """A gradient is copied to its result's strides, which loses terms where elements overlap."""
    results = [
        node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes
    ]
    is_safe = not any(map(may_overlap, results))
    return {} if is_safe else {"guess_tangent_strides_as_outputs": False}


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """PyTorch's own, for the operators that the table has no program for."""
    from torch._inductor.inductor_prims import fma  # TorchDynamo's `add_` with a tensor `alpha`

    own = {op for op, entry in table().items() if not entry.is_procedure}
    own = {op for op in own if op.overloadpacket.__name__ not in _DECOMPOSED} | _UNCHECKED
    ours = {fma: lambda x, y, z: x * y + z, **foreach_decompositions()}
    return ours | {
        op: function
        for op, function in dict(core_aten_decompositions()).items()
        if op not in own and not getattr(op, "is_view", False)
    }


def rewrite(graph: Graph, *, trains: bool) -> None:
    """What a graph of ATen's operators goes through before it is imported."""
    rewrite_routing(graph)
    if not trains:
        streamline_attention(graph)
    add_block_masks(graph)
    simplify(graph)
    mark_tested(graph)
    reinplace(graph, saves_outputs=trains, placed=sink_updates(graph, main_device(graph)))


class CompiledGraph:
    """It builds at its first call, which shows how its inputs are aligned."""

    def __init__(
        self,
        module: GraphModule,
        options: CompileOptions,
        *,
        trains: bool = False,
        has_data: bool = True,
        lengths: Lengths | None = None,
    ) -> None:
        draw_seeds_together(module.graph)
        rewrite(module.graph, trains=trains)
        device = main_device(module.graph)
        self._module, self._options = module, options
        self._trains, self._has_data, self._lengths = trains, has_data, lengths
        self._is_absent = not has_data or _is_absent(device, options)
        if self._is_absent:
            if options.tune:
                raise TargetError("tuning needs the device, and a model with data on it")
            module.recompile()
        self._context = _context(device, options)
        self._inputs = module.graph.find_nodes(op="placeholder")
        self._readers = _size_readers([node.meta.get("val") for node in self._inputs])
        self._follows_cudnn = options.follows_cudnn and any(
            map(_is_float32_convolution, module.graph.nodes)
        )
        self._specializations: dict[bool, list[GraphSpecialization]] = {False: [], True: []}
        """By whether their convolutions may use TF32."""
        self._bindings: dict[tuple[tuple[int, ...], bool], _Bound] = {}
        self._lock = Lock()

    def boxed(self) -> Callable[[list[Any]], Any]:
        """`run` for AOTAutograd, which hands over its list so that saved tensors can be freed."""

        def run(inputs: list[Any]) -> Any:
            return self.run(inputs)

        vars(run)["_boxed_call"] = True
        return run

    def run(self, inputs: list[Any]) -> Any:
        """It empties the list."""
        sizes = tuple([read(inputs) for read in self._readers.values()])
        # TorchDynamo guards the setting for products, but not this one.
        tf32 = convolutions_allow_tf32() if self._follows_cudnn else self._context.tf32
        bound = self._bindings.get((sizes, tf32))
        specialization, runners = bound or self._bind(sizes, tf32, inputs)
        if self._is_absent:
            values = dict(zip(self._readers, sizes, strict=True))
            return self._module(*inputs) if self._has_data else meta_results(self._module, values)
        return specialization.forward(runners, inputs)

    def _bind(self, sizes: tuple[int, ...], tf32: bool, inputs: Sequence[Any]) -> _Bound:
        values = dict(zip(self._readers, sizes, strict=True))
        with self._lock:
            for specialization in reversed(self._specializations[tf32]):
                if (runners := specialization.bind(values)) is not None:
                    break
            else:
                specialization, runners = self._specialize(values, tf32, inputs)
                self._specializations[tf32].append(specialization)
            if len(self._bindings) >= _MOST_BINDINGS:
                del self._bindings[next(iter(self._bindings))]
            self._bindings[sizes, tf32] = specialization, runners
        return specialization, runners

    def _specialize(self, values: Values, tf32: bool, inputs: Sequence[Any]) -> _Bound:
        alignments = {
            node: alignment_of(value.data_ptr())
            for node, value in zip(self._inputs, inputs, strict=True)
            if isinstance(value, torch.Tensor) and value.layout is torch.strided
        }
        # Kernels for the usual lengths may assume something that these lengths lack.
        for hints in (self._lengths.hints(values) if self._lengths else values, values):
            specialization = GraphSpecialization(
                self._module,
                hints,
                alignments,
                self._context,
                self._options,
                is_absent=self._is_absent,
                trains=self._trains,
                tf32_convolutions=tf32,
            )
            if (runners := specialization.bind(values)) is not None:
                return specialization, runners
        raise AssertionError("kernels hold for the sizes that they were made for")


def _is_float32_convolution(node: Node) -> bool:
    name = getattr(node.target, "__name__", "").partition(".")[0]
    return name in CONVOLUTIONS and node.all_input_nodes[0].meta["val"].dtype is torch.float32


def _is_absent(device: torch.device, options: CompileOptions) -> bool:
    """Whether the target cannot run on the model's tensors, which only a report has a use for."""
    place, target = place_of(device), options.kernels.target
    try:
        if target and driver_for(target, place.index).uses_host_memory != (place == HOST):
            raise TargetError(
                f"the model is on {device}, where {target!r} cannot reach its tensors"
            )
    except TargetError as error:
        if options.report and target and split_target(target)[1]:
            return True
        advice = "To see its kernels without running them, name an architecture and pass a report"
        raise TargetError(f"{str(error).rstrip('.')}. {advice}") from None
    return False


def _context(device: torch.device, options: CompileOptions) -> BuildContext:
    place, target = place_of(device), options.kernels.target
    given = options.kernels
    return BuildContext.on(
        target or place.kind,
        place.index,
        providers=given.providers,
        tf32=given.tf32,
        deterministic=given.deterministic,
    )


def _size_readers(examples: Sequence[Any]) -> dict[sympy.Symbol, _Reader]:
    """For each size symbol, how to read its value from a call's inputs."""
    readers: dict[sympy.Symbol, _Reader] = {}
    for at, example in enumerate(examples):
        places: list[tuple[Any, _Reader]] = [(example, partial(_read, at, None, 0))]
        if isinstance(example, torch.Tensor) and example.layout is torch.strided:
            for query in () if example.is_nested else (torch.Tensor.size, torch.Tensor.stride):
                places += [(n, partial(_read, at, query, d)) for d, n in enumerate(query(example))]
        for size, reader in places:
            is_backed = isinstance(size, torch.SymInt) and size.node.hint is not None
            if is_backed and isinstance(size.node.expr, sympy.Symbol):
                readers.setdefault(size.node.expr, reader)
    return readers


def _read(at: int, query: Callable[..., Any] | None, dim: int, inputs: Sequence[Any]) -> int:
    return int(inputs[at] if query is None else query(inputs[at], dim))
