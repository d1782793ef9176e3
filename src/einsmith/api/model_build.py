"""One build of a model: its graph, kernels and launch plan, and the calls that it serves."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from einsmith.devices.instructions import instructions_for
from einsmith.errors import ProgramError
from einsmith.graph.builder import GraphBuilder
from einsmith.graph.compile import GraphCompiler
from einsmith.graph.folding import Elements, fold_constants, laid_out
from einsmith.graph.graph import Graph, LoweringContext
from einsmith.graph.launches import Binder, plan_launches, tensor_of
from einsmith.graph.packing import mark_constants, pack_constants
from einsmith.graph.scales import fold_scales
from einsmith.graph.sizes import Dim, Formula, Values, expanded, symbols_in
from einsmith.graph.source import ModelSource
from einsmith.graph.symbols import SizeTable
from einsmith.graph.values import Buffer
from einsmith.ir.build import TRUE, apply
from einsmith.ir.dtypes import DType
from einsmith.ir.expr import Apply, Expr, Sym, Tensor
from einsmith.ir.walk import value_of
from einsmith.kernel_cache.context import BuildContext
from einsmith.ops.array import Declined
from einsmith.runtime.launch_plan import BufferKind, LaunchPlan, PlanBuffer
from einsmith.runtime.layout import Sizes, symbols_of
from einsmith.runtime.signature import match_tensors


def _optimise(graph: Graph, context: BuildContext) -> None:
    """The passes that only a model has, since only its weights are constants."""
    fold_constants(graph)
    fold_scales(graph)
    mark_constants(graph)


@dataclass(frozen=True)
class BuildRequest:
    """The inputs that a build is for."""

    inputs: Mapping[str, tuple[DType, tuple[Dim, ...]]]
    hints: Values
    read: Callable[[str], Elements]
    """Gives an input's values, should a shape depend on them."""

    def given(self, equalities: Iterable[tuple[Dim, Dim]]) -> BuildRequest:
        """With each symbol replaced by its equal, unless either side has been replaced by then."""
        request = self
        for symbol, value in equalities:
            if symbols_in([symbol, value]) <= request.hints.keys():
                request = request._substituted(symbol, value)
        return request

    def _substituted(self, symbol: Dim, value: Dim) -> BuildRequest:
        def changed(size: Dim) -> Dim:
            return size if isinstance(size, int) else expanded(size.subs(symbol, value))

        inputs = {name: (t, tuple(map(changed, s))) for name, (t, s) in self.inputs.items()}
        hints = {each: hint for each, hint in self.hints.items() if each != symbol}
        return replace(self, inputs=inputs, hints=hints)


@dataclass
class SharedBuffers:
    """The weights and the state of a model, which all of its builds use."""

    states: dict[str, PlanBuffer] = field(default_factory=dict)
    constants: weakref.WeakValueDictionary[object, PlanBuffer] = field(
        default_factory=weakref.WeakValueDictionary
    )

    def constant(self, tensor: Tensor, values: Elements) -> PlanBuffer:
        """The caller keeps `values`, whose address is part of the key, as long as the result."""
        key = values.ctypes.data, values.strides, replace(tensor, name="")
        if (found := self.constants.get(key)) is None:
            found = PlanBuffer(BufferKind.CONSTANT, tensor, laid_out(values, tensor).data)
            self.constants[key] = found
        return found

    def state(self, tensor: Tensor, values: Elements) -> PlanBuffer:
        if tensor.name not in self.states:
            data = laid_out(values, tensor).data
            self.states[tensor.name] = PlanBuffer(BufferKind.STATE, tensor, data)
        return self.states[tensor.name]


class ModelBuild:
    """Its kernels are built when its plan is first asked for."""

    def __init__(
        self,
        source: ModelSource,
        request: BuildRequest,
        outputs: Sequence[str],
        context: BuildContext,
        shared: SharedBuffers,
    ) -> None:
        self.context, self._shared = context, shared
        while True:
            builder, graph = _import(source, request, context)
            if (tied := request.given(_equalities(builder.sizes))) is request:
                break
            request = tied
        if len(graph.outputs) != len(outputs):
            raise ProgramError(
                f"for these inputs the model gives {len(graph.outputs)} outputs, not {len(outputs)}"
            )
        _optimise(graph, context)
        self._graph, self._sizes, self._states = graph, builder.sizes, builder.states
        self._compiler = GraphCompiler(context, request.hints)
        self._uses = self._compiler.add(graph)
        self._compiler.require_all()
        self.kernels = [*self._compiler.kernels]
        given = dict(zip(graph.inputs, request.inputs, strict=False))
        self._inputs = {buffer: self._tensor(name, buffer) for buffer, name in given.items()}
        self._outputs = {
            buffer: self._tensor(name, graph.returned[buffer])
            for buffer, name in zip(graph.outputs, outputs, strict=True)
        }
        self.inputs, self.outputs = (*self._inputs.values(),), (*self._outputs.values(),)
        self.symbols = symbols_of(self.inputs)
        self.updated = frozenset(name for buffer, name in given.items() if buffer in graph.updated)
        self.pinned = {given[b]: request.read(given[b]) for b in given if b in builder.pinned}
        """The inputs whose values it was built for."""
        self._distinct = {
            (use.kernel, *use.placed.symbols, *use.placed.passed): use for use in self._uses
        }.values()
        self.guards = self._guards()

    @property
    def hints(self) -> Sizes:
        return {symbol.name: symbol.hint for symbol in self.symbols}

    @property
    def output_kinds(self) -> list[object]:
        """Their ranks may depend on the sizes, as after a squeeze."""
        return [*map(_kind, self.outputs)]

    @property
    def weight_bytes(self) -> int:
        return sum(values.nbytes for values in self._graph.constants.values())

    @property
    def states(self) -> list[Tensor]:
        return [self._tensor(name, buffer) for buffer, (name, _) in self._states.items()]

    def sizes_of(self, inputs: Sequence[Tensor]) -> Sizes | None:
        """The run-time sizes, if its results are right for such inputs, however slow it may be."""
        if [_kind(each) for each in inputs] != [_kind(each) for each in self.inputs]:
            return None
        sizes = match_tensors(zip(self.inputs, inputs, strict=True), self.symbols)
        if sizes is None or not all(value_of(guard, sizes) for guard in self.guards):
            return None
        binder = self._binder(sizes)
        assumed = (
            value_of(condition, binder.symbols(use.placed))
            for use in self._distinct
            for condition in use.kernel.program.assumptions
        )
        return sizes if all(assumed) else None

    def sizes_for(self, inputs: Sequence[Tensor], read: Callable[[str], Elements]) -> Sizes | None:
        """The run-time sizes of a call, or None where it needs another build."""
        if (sizes := self.sizes_of(inputs)) is None:
            return None
        if any(read(name).tobytes() != values.tobytes() for name, values in self.pinned.items()):
            return None
        binder = self._binder(sizes)
        try:
            for use in self._distinct:
                if not use.kernel.holds_at(binder.symbols(use.placed)):
                    return None
                use.kernel.lowered.require_of(use.placed.passed, binder.values)
        except Declined:
            return None
        return sizes

    def compile(self) -> None:
        """Gives each kernel an artifact, from the store or by building it."""
        self._compiler.build()

    def forget_plan(self) -> None:
        """After its kernels have new records."""
        vars(self).pop("plan", None)

    def exported_plan(self, *, packs: bool = True) -> LaunchPlan:
        """C cannot ask a lowering about a float, so the sizes behind such a float are fixed."""
        fixed: list[Expr] = []
        for use in self._distinct:
            for position, _ in use.kernel.lowered.conditions:
                if isinstance(formula := use.placed.passed[position], Formula):
                    symbols = (s for s in self._sizes.hints if s in formula.expr.free_symbols)
                    fixed += [
                        apply("eq", self._sizes.size(s), self._sizes.hints[s]) for s in symbols
                    ]
        return replace(self.plan if packs else self._unpacked(), guards=(*self.guards, *fixed))

    @cached_property
    def plan(self) -> LaunchPlan:
        return pack_constants(self._unpacked(), self.kernels)

    def _unpacked(self) -> LaunchPlan:
        """Its kernels pack their weights at each call."""
        self.compile()
        shared, constants = self._shared, self._graph.constants
        members = (placed for use in self._uses for placed in use.members)
        loaded = dict.fromkeys(view.buffer for placed in members for view in placed.inputs)
        kept = {
            buffer: shared.constant(self._tensor(f"weight{at}", buffer), constants[buffer])
            for at, buffer in enumerate(each for each in loaded if each in constants)
        }
        for buffer, (name, values) in self._states.items():
            kept[buffer] = shared.state(self._tensor(name, buffer), values)
        inputs = self._inputs | {buffer: each.tensor for buffer, each in kept.items()}
        plan, sources = plan_launches(inputs, self._outputs, self._uses, self._sizes.size, {})
        buffers = [*plan.buffers]
        buffers[len(self._inputs) : len(inputs)] = kept.values()
        plan = replace(plan, buffers=tuple(buffers))
        formulas = {
            param: self._sizes.formula(source.expr)
            for param, source in zip(plan.params, sources, strict=True)
            if isinstance(source, Formula)
        }
        return replace(plan, guards=self.guards).deriving(formulas)

    def _tensor(self, name: str, buffer: Buffer) -> Tensor:
        return tensor_of(name, buffer, self._sizes.size)

    def _binder(self, sizes: Sizes) -> Binder:
        return Binder({symbol: sizes[symbol.name] for symbol in self._sizes.hints})

    def _guards(self) -> tuple[Expr, ...]:
        """Those of the front end, and that each kernel's own sizes are within their range."""
        size, ranges = self._sizes.size, list[Expr]()
        for use in self._distinct:
            for dim, symbol in use.placed.symbols.items():
                if not isinstance(own := size(dim), Sym):
                    ranges += [apply("le", 0, own), apply("le", own, symbol.limit)]
        for use in self._uses:
            for view in (view for placed in use.members for view in placed.inputs):
                size(view.offset)  # which may add a guard, as a formula may
            for formula in (each for each in use.placed.passed if isinstance(each, Formula)):
                self._sizes.formula(formula.expr)
        found = dict.fromkeys([*self._sizes.guards, *ranges])
        return tuple(guard for guard in found if guard is not TRUE)


def _import(
    source: ModelSource, request: BuildRequest, context: BuildContext
) -> tuple[GraphBuilder, Graph]:
    # ATen's CPU kernels widen some sums to float64, which a GPU has little of, or none.
    builder = GraphBuilder(
        request.hints, LoweringContext("cuda" if context.device.is_gpu else "cpu")
    )
    builder.matrix_types = {t for each in instructions_for(context.device) for t in each.operands}
    views = {
        name: builder.input(dtype, shape, lambda name=name: request.read(name))  # type: ignore[misc]
        for name, (dtype, shape) in request.inputs.items()
    }
    for name, values in source.defaults.items():
        if name not in views:
            views[name] = builder.constant(np.asarray(values))
    return builder, builder.finish(*source.build(builder, views))


def _equalities(sizes: SizeTable) -> Iterator[tuple[Dim, Dim]]:
    """The symbols that the guards tie to a number or to other sizes, the largest first."""
    for guard in [*sizes.guards]:
        if isinstance(guard, Apply) and guard.name == "eq" and guard.args[0].dtype is DType.INT64:
            left, right = map(sizes.dim, guard.args)
            difference = expanded(left - right)
            symbols = symbols_in([difference])
            order = [*sizes.hints]
            for symbol in sorted(symbols, key=lambda s: (-sizes.hints[s], -order.index(s))):
                factor = difference.coeff(symbol)
                rest = expanded(difference - factor * symbol)
                if isinstance(rest, int) and factor.is_Integer:
                    yield symbol, sizes.hints[symbol]
                elif factor in (1, -1) and not isinstance(rest, int) and not rest.has(symbol):
                    yield symbol, expanded(-factor * rest)


def _kind(tensor: Tensor) -> tuple[object, ...]:
    return tensor.name, tensor.dtype, len(tensor.shape)
