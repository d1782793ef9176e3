"""The front end of `es.model` for PyTorch: exported programs, their files, and modules."""

from __future__ import annotations

import ast
import copy
import inspect
import math
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from einsmith.api.pytorch import PYTORCH, from_numpy, torch_type
from einsmith.api.spec import Spec
from einsmith.errors import Error, ProgramError, ShapeError
from einsmith.graph.builder import GraphBuilder
from einsmith.graph.folding import Elements
from einsmith.graph.sizes import Values, value_at
from einsmith.graph.source import Port
from einsmith.graph.values import View
from einsmith.ir.dtypes import DTYPES
from einsmith.torch.compile.editing import hint_of
from einsmith.torch.compile.program_import import WholeGraph, refuse
from einsmith.torch.compile.program_trace import StandIn, number_type, sizes_from_one, trace
from einsmith.torch.compile.program_weights import ProgramWeights, undoing_writes, weight_of
from einsmith.torch.compile.tensors import dim_of, is_strided

_VARYING = (torch.Tensor, torch.SymInt)
"""The arguments that a program takes. It holds any other as it was given."""


def read(
    given: Any, examples: Sequence[Any] = (), named: Mapping[str, Any] | None = None
) -> ProgramSource:
    if isinstance(given, torch.nn.Module):
        return ModuleSource(given, examples, named or {})
    if not isinstance(given, Path):
        return ProgramSource(given)
    with _failing(ProgramError, f"{given} is truncated, or is not from torch.export.save"):
        zipfile.ZipFile(given).close()
        program = torch.export.load(given)
    return ProgramSource(program)


@contextmanager
def _failing(kind: type[Error], context: str) -> Iterator[None]:
    """PyTorch has no one class for what goes wrong in a user's program."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n\n")[0]
        raise kind(f"{context}: {cause or type(error).__name__}") from error


class ProgramSource:
    """It copies the weights, so that later changes to them do not reach the model."""

    resizes = False

    def __init__(self, program: ExportedProgram) -> None:
        self.defaults: Mapping[str, Elements] = {}
        self._weights = ProgramWeights()
        self._program = program = _plain(program)
        self._arguments = _user_inputs(program)
        self.inputs = tuple(
            _port(name, value) for name, value in self._arguments if isinstance(value, _VARYING)
        )
        self.outputs = tuple(_output_ports(program))
        lacking = [
            f"the type {port.dtype}, of the {role} {port.name}"
            for role, ports in (("input", self.inputs), ("output", self.outputs))
            for port in ports
            if port.dtype not in DTYPES
        ]
        stand_ins = [_at_hints(x) for _, x in self._arguments if isinstance(x, _VARYING)]
        pairs = zip(self.inputs, stand_ins, strict=True)
        self.example_shapes = {port.name: getattr(x, "shape", ()) for port, x in pairs}
        with _failing(ProgramError, "PyTorch cannot trace the program"):
            whole = self._import(program, stand_ins, {}, False, lacking)
        self._last = (program, stand_ins, False), whole
        for spec in program.graph_signature.input_specs:
            if spec.kind is not InputKind.USER_INPUT and _label(weight_of(program, spec)) in DTYPES:
                self._weights.values(program, spec)
        self._states = self._changed(program, whole)

    def flatten(self, args: Sequence[Any], named: Mapping[str, Any]) -> Sequence[Any] | None:
        spec, signature = (
            self._program.call_spec.in_spec,
            self._program.module_call_graph[0].signature,
        )
        by_place, by_name = spec.child(0), spec.child(1)
        names = [*((signature and signature.forward_arg_names) or ())][: by_place.num_children]
        names = [*names, *map(str, range(len(names), by_place.num_children)), *by_name.context]
        given = dict(zip(names, args, strict=False))
        if len(args) > len(names) or not named.keys() <= {*names[len(args) :]}:
            return None
        given, traced, values = {**given, **named}, iter(self._arguments), []
        for name, part in zip(names, [*by_place.children(), *by_name.children()], strict=True):
            own = [next(traced) for _ in range(part.num_leaves)]
            if name not in given and not any(isinstance(x, _VARYING) for _, x in own):
                continue
            try:
                leaves = part.flatten_up_to(given[name])
            except (KeyError, ValueError):
                return None
            for (leaf, held), value in zip(own, leaves, strict=True):
                if isinstance(value, Mapping):
                    return None
                if isinstance(held, _VARYING):
                    values.append(value)
                elif hasattr(value, "shape"):
                    return None
                elif value != held and repr(value) != repr(held):
                    raise ShapeError(f"{leaf} was traced as {held!r}, so it cannot be {value!r}")
        return values

    def build(self, b: GraphBuilder, inputs: Mapping[str, View]) -> Sequence[View]:
        views, hints = [inputs[port.name] for port in self.inputs], b.sizes.hints
        kinds = [value for _, value in self._arguments if isinstance(value, _VARYING)]
        stand_ins = [
            StandIn(torch_type(view.buffer.dtype), view.shape)
            if isinstance(kind, torch.Tensor)
            else int(b.values(view))
            for kind, view in zip(kinds, views, strict=True)
        ]
        shapes = ", ".join(f"{n}={[*map(b.hint, view.shape)]}" for n, view in inputs.items())
        with _failing(ShapeError, f"the model cannot take {shapes}"):
            program, for_gpu = self._program_for(stand_ins, hints), b.context.device != "cpu"
            if hints or self._last[0] != (program, stand_ins, for_gpu):
                whole = self._import(program, stand_ins, hints, for_gpu)
                self._last = (program, stand_ins, for_gpu), whole
        whole, specs = self._last[1], _tensor_specs(program)
        for name in self._changed(program, whole) - self._states:
            raise ProgramError(
                f"the model changes {name} for these sizes, but not for its example's"
            )
        tensors = (view for view, x in zip(views, stand_ins, strict=True) if isinstance(x, StandIn))
        found = {at: next(tensors) for at, s in enumerate(specs) if s.kind is InputKind.USER_INPUT}

        def given(place: int) -> View:
            if place not in found:
                spec, weights = specs[place], self._weights
                name, values = weights.name(program, spec), weights.values(program, spec)
                found[place] = b.state(name, values) if name in self._states else b.constant(values)
            return found[place]

        return whole.copy_to(b, given, lambda tensor: b.constant(self._weights.copy(tensor)))

    def _program_for(self, inputs: Sequence[Any], hints: Values) -> ExportedProgram:
        return self._program

    def _import(
        self,
        program: ExportedProgram,
        inputs: Sequence[Any],
        hints: Values,
        for_gpu: bool,
        problems: Sequence[str] = (),
    ) -> WholeGraph:
        specs, given = program.graph_signature.input_specs, iter(inputs)
        held = (next(given) if isinstance(x, _VARYING) else x for _, x in _user_inputs(program))
        values = [
            next(held) if spec.kind is InputKind.USER_INPUT else _at_hints(weight_of(program, spec))
            for spec in specs
        ]

        def check(fakes: Sequence[Any]) -> None:
            pairs = zip(specs, fakes, strict=True)
            _check_sizes(program, [x for spec, x in pairs if spec.kind is InputKind.USER_INPUT])

        return WholeGraph(trace(program, values, hints, check, for_gpu=for_gpu), hints, problems)

    def _changed(self, program: ExportedProgram, whole: WholeGraph) -> set[str]:
        """The names of the weights that it writes, which are the model's state."""
        facts = zip(_tensor_specs(program), whole.changed, whole.used, strict=True)
        held = [(s, changed) for s, changed, used in facts if used and s.target]
        sharing: dict[int, list[InputSpec]] = {}
        for spec, _ in held:
            storage = weight_of(program, spec).untyped_storage()
            sharing.setdefault(storage.data_ptr() or id(spec), []).append(spec)
        changed = {spec.target: spec for spec, is_changed in held if is_changed}
        for specs in sharing.values():
            if specs[1:] and any(spec.target in changed for spec in specs):
                names = " and ".join(str(spec.target) for spec in specs)
                raise ProgramError(f"{names} share memory, and the model changes it")
        return {self._weights.name(program, spec) for spec in changed.values()}


class ModuleSource(ProgramSource):
    """It exports the module again for each build."""

    resizes = True

    def __init__(
        self, module: torch.nn.Module, examples: Sequence[Any], named: Mapping[str, Any]
    ) -> None:
        parameters = inspect.signature(module.forward).parameters
        if len(examples) == 1 and isinstance(given := examples[0], Mapping) and not named:
            examples, named = ((), given) if given.keys() <= parameters.keys() else (examples, {})
        leaves, self._layout = pytree.tree_flatten((tuple(examples), dict(named)))
        first = next(module.parameters(), torch.empty(0))
        leaves = [_as_tensor(leaf, first.device) for leaf in leaves]
        if not any(isinstance(leaf, torch.Tensor) for leaf in leaves):
            raise ProgramError("a module needs examples of its tensors, as in es.model(module, x)")
        self._module = module
        self._exported: tuple[list[tuple[int, bool]], ExportedProgram] | None = None
        self._modes = [(part, part.training) for part in module.modules()]
        self._leaves = [x.new_empty(0) if isinstance(x, torch.Tensor) else x for x in leaves]
        stand_ins = [_at_hints(x) for x in leaves if isinstance(x, torch.Tensor)]
        with _failing(ProgramError, f"torch.export cannot trace {type(module).__name__}"):
            program = self._program_for(stand_ins, {})
        super().__init__(program)

    def _program_for(self, inputs: Sequence[Any], hints: Values) -> ExportedProgram:
        shapes = [[(value_at(n, hints), not isinstance(n, int)) for n in x.shape] for x in inputs]
        sizes = [size for shape in shapes for size in shape]
        if self._exported:  # one with more run-time sizes serves too
            earlier, program = self._exported
            if all(
                a == b and was >= now for (a, was), (b, now) in zip(earlier, sizes, strict=True)
            ):
                return program
        if any(part.training != was_training for part, was_training in self._modes):
            raise ProgramError("train() or eval() has changed the module since es.model read it")
        self._exported = sizes, _plain(self._export(shapes))
        return self._exported[1]

    def _export(self, shapes: Sequence[Sequence[tuple[int, bool]]]) -> ExportedProgram:
        varying: Any = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
        leaves, waiting = [], iter(shapes)
        for leaf in self._leaves:
            if isinstance(leaf, torch.Tensor):
                shape = next(waiting)
                leaf = leaf.new_zeros([size for size, _ in shape])
                varying[leaf] = {d: torch.export.Dim.AUTO for d, (_, v) in enumerate(shape) if v}
            leaves.append(leaf)
        args, kwargs = pytree.tree_unflatten(leaves, self._layout)
        is_dynamic = any(varies for shape in shapes for _, varies in shape)
        with sizes_from_one(), torch.no_grad(), undoing_writes():
            return torch.export.export(
                self._module, args, kwargs, dynamic_shapes=varying if is_dynamic else None
            )


def _as_tensor(leaf: Any, device: torch.device) -> Any:
    if isinstance(leaf, Spec):
        return torch.empty(leaf.shape, dtype=torch_type(DTYPES[leaf.dtype]), device=device)
    return from_numpy(np.array(leaf)).to(device) if isinstance(leaf, np.ndarray) else leaf


def _plain(program: ExportedProgram) -> ExportedProgram:
    """With the tensors inside each subclass, such as a quantised one, as weights of their own."""
    if any(map(is_traceable_wrapper_subclass, program.state_dict.values())):
        with _failing(ProgramError, "PyTorch cannot unwrap the program's weights"):
            program = program.run_decompositions({})
    problems = []
    for spec in program.graph_signature.input_specs:
        if spec.kind in (InputKind.CUSTOM_OBJ, InputKind.TOKEN):
            problems.append(f"{spec.target or spec.arg.name}: it is an object, and no tensor")
        elif spec.kind is not InputKind.USER_INPUT:
            if not is_strided(weight := weight_of(program, spec)) or weight.is_quantized:
                problems.append(f"{spec.target}: it is not a dense tensor of plain numbers")
            elif not PYTORCH.has_data(weight):
                raise ProgramError(f"the weight {spec.target} has no data: it is a meta tensor")
    refuse(problems)
    return program


def _placeholders(program: ExportedProgram) -> Iterator[tuple[Any, Any]]:
    nodes = program.graph.find_nodes(op="placeholder")
    for spec, node in zip(program.graph_signature.input_specs, nodes, strict=True):
        yield spec, getattr(spec.arg, "value", node.meta.get("val"))


def _user_inputs(program: ExportedProgram) -> list[tuple[str, Any]]:
    pairs = _placeholders(program)
    return [(spec.arg.name, x) for spec, x in pairs if spec.kind is InputKind.USER_INPUT]


def _tensor_specs(program: ExportedProgram) -> list[Any]:
    return [spec for spec, value in _placeholders(program) if isinstance(value, torch.Tensor)]


def _at_hints(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return StandIn(value.dtype, tuple(map(hint_of, value.shape)))
    return hint_of(value)


def _label(value: Any) -> str:
    dtype = value.dtype if isinstance(value, torch.Tensor) else number_type(value)
    return str(dtype).removeprefix("torch.")


def _port(name: str, value: Any) -> Port:
    dims = map(dim_of, getattr(value, "shape", ()))
    shape = tuple(n if isinstance(n, int) else n.name if n.is_Symbol else None for n in dims)
    return Port(name, _label(value), shape)


def _output_ports(program: ExportedProgram) -> Iterator[Port]:
    """Named by the keys of a mapping or a named tuple, and else by their places."""
    results: Any = program.graph.output_node().args[0]
    pairs = zip(program.graph_signature.output_specs, results, strict=True)
    values = [result for spec, result in pairs if spec.kind is OutputKind.USER_OUTPUT]
    layout = program.call_spec.out_spec
    keys = getattr(layout.context, "_fields", layout.context)
    is_named = isinstance(keys, list | tuple) and all(isinstance(key, str) for key in keys)
    if is_named and len(keys) == layout.num_children:
        counts = [child.num_leaves for child in layout.children()]
        names = [
            key + f"_{at}" * (n > 1) for key, n in zip(keys, counts, strict=True) for at in range(n)
        ]
    else:
        names = ["output" + f"_{at}" * (len(values) > 1) for at in range(len(values))]
    for name, result in zip(names, values, strict=True):
        if result is not None:
            yield _port(
                name, result.meta.get("val") if isinstance(result, torch.fx.Node) else result
            )


def _check_sizes(program: ExportedProgram, given: Sequence[Any]) -> None:
    """What the program itself requires. Each test of a size that varies becomes a guard."""
    for (name, traced), value in zip(_user_inputs(program), given, strict=True):
        if not isinstance(traced, torch.Tensor):
            continue
        for dim, (wanted, size) in enumerate(zip(traced.shape, value.shape, strict=True)):
            own = dim_of(wanted)
            limits = program.range_constraints.get(own)
            low, high = (limits.lower, limits.upper) if limits else (0, math.inf)
            low = low if low > 2 else 0  # PyTorch lets 0 and 1 pass too
            if isinstance(own, int):
                fits, allowed = size == own, str(own)
            elif isinstance(high, sympy.Integer):
                fits, allowed = int(low) <= size <= int(high), f"{low} to {high}"
            else:
                fits, allowed = size >= int(low), f"{low} or more"
            if not fits:
                raise ShapeError(
                    f"dimension {dim} of {name} is {hint_of(size)}, but the program was exported"
                    f" for {allowed}"
                )
    if check := _guards(program):
        check(*given)


def _guards(program: ExportedProgram) -> Callable[..., None] | None:
    """PyTorch's test of how the sizes relate, which it makes only with a program's module."""
    if not any(isinstance(key, sympy.Expr) for key in program.range_constraints):
        return None
    program = copy.copy(program)
    program._guards_code = [
        ast.unparse(_SymbolicExtrema().visit(ast.parse(code))) for code in program._guards_code
    ]
    return getattr(program.module(), "_guards_fn", None)


class _SymbolicExtrema(ast.NodeTransformer):
    """Python's `min` would guard on which operand is less, and exclude the size where they tie."""

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        if not isinstance(node.func, ast.Name) or node.func.id not in ("min", "max"):
            return node
        function = ast.Attribute(ast.Name("torch"), f"sym_{node.func.id}")
        return reduce(lambda left, right: ast.Call(function, [left, right], []), node.args)
