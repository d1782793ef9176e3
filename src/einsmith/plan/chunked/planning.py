"""The chunked form of linear attention and of Mamba-2 (state space duality).

    s[T, K, V] = a[T] * s[T - 1, K, V] + k[T, K] * v[T, V];  o[T, V] +=! q[T, K] * s[T, K, V]
    ->   one kernel of matrix products over chunks of T, which stores o and never s

A state is chunked only if all its readers can do without it. The rest of the program is cut round
the kernels, and planned as usual. docs/internals/chunked-recurrences.md has the algebra.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from itertools import takewhile

from einsmith.devices.device import Device
from einsmith.ir.build import TRUE, promote
from einsmith.ir.expr import Axis, Combine, Expr, Read, Tensor
from einsmith.ir.program import Program, Statement, live
from einsmith.ir.ragged import is_ragged
from einsmith.ir.recurrences import Recurrence, ordered, recurrences, recurrent_names
from einsmith.ir.walk import find, rewrite_each, substitute
from einsmith.plan.chunked.kernels import ChunkedKernel, Replacement, operand_type
from einsmith.plan.chunked.reads import StateReads
from einsmith.plan.chunked.states import OuterState, PointwiseInliner, outer_states
from einsmith.plan.chunked.terms import NotChunkable
from einsmith.plan.cost import operations
from einsmith.plan.faults import separate_checks
from einsmith.plan.group import Write
from einsmith.plan.prepare import original_name
from einsmith.plan.result import Plan

_LONGEST_EPILOGUE = 60


def plan_chunked(program: Program, device: Device, rest: Callable[[Program], Plan]) -> Plan | None:
    """None where no state has the structure. `rest` plans the statements between the kernels."""
    visible = {tensor.name for tensor in (*program.inputs, *program.outputs)}
    checked, faults = separate_checks(live(program.statements, visible))
    statements = ordered([replace(s, fault=faults.get(s.tensor.name, "")) for s in checked])
    if (found := _replacement(statements, visible)) is None:
        return None
    graph = _KernelGraph(found, visible)
    graph.fuse_epilogues()
    graph.share_states()
    if device.max_buffers and any(each.buffers > device.max_buffers for each in graph.kernels):
        return None
    whole = Plan((), (), {})
    for part in graph.cut(program):
        if isinstance(part, Program):
            whole = whole.then(rest(part))
        else:
            members = tuple(dict.fromkeys(part.members))
            whole = whole.then(Plan((part.group(program.tf32),), (members,), {}))
    return whole


def _is_pointwise(statement: Statement) -> bool:
    is_fixed = statement.fault or statement.is_stored or statement.guard is not TRUE
    return not (statement.combine or statement.is_scatter or is_fixed)


def _replacement(statements: list[Statement], visible: set[str]) -> Replacement | None:
    """Tries each cycle's ways to be a state in turn, until all readers agree with those taken."""
    # Kernels move ahead of other statements, which none may do across a scatter.
    early = list(takewhile(lambda each: not each.is_scatter, statements))
    fixed = visible | {each.tensor.name for each in statements if each.is_scatter}
    recurrent = recurrent_names(early)
    pointwise = [each for each in early if _is_pointwise(each) and each.tensor.name not in fixed]
    plain = [each for each in pointwise if each.tensor.name not in recurrent]
    counts = Counter(
        r.tensor.name for s in early for r in s.reads if s.tensor.name not in recurrent
    )
    sums = {
        each.tensor.name: each
        for each in early
        if each.combine is Combine.SUM
        and not is_ragged(each)
        and each.tensor.name not in recurrent | fixed
    }
    choices: dict[Recurrence, list[OuterState]] = {}
    for cycle in (each for each in recurrences(early) if fixed.isdisjoint(each.dim_of)):
        found = outer_states(cycle, [*plain, *cycle.statements], sums)
        choices[cycle] = sorted(found, key=lambda each: -counts[each.tensor.name])
    while choices := {cycle: own for cycle, own in choices.items() if own}:
        states = {own[0].tensor.name: own[0] for own in choices.values()}
        inner = [s for cycle in choices for s in cycle.statements if s.tensor.name not in states]
        try:
            return _rewritten(statements, len(early), states, [*plain, *inner], visible)
        except NotChunkable as error:
            next(own for own in choices.values() if own[0].tensor.name in error.args).pop(0)
    return None


def _rewritten(
    statements: list[Statement],
    early: int,
    states: dict[str, OuterState],
    pointwise: list[Statement],
    visible: set[str],
) -> Replacement:
    out, recurrent = Replacement(), recurrent_names(statements)
    reads, inliner = StateReads(states, out), PointwiseInliner(pointwise)
    carriers = PointwiseInliner(_carriers(pointwise, states))
    for at, statement in enumerate(statements):
        name = statement.tensor.name
        if name in states:
            continue
        if name not in carriers.statements:
            inlined = _mapped(statement, carriers) if at < early else statement
            statement = _mapped(inlined, reads.with_finals)
            if at < early and name not in recurrent and reads.found_in(*statement.expressions):
                statement = reads.summed(_mapped(statement, inliner))
        out.statements.append(statement)
    needed, count = {*visible}, 0
    while len(needed) > count:
        count = len(needed)
        kept = live(out.statements, needed)
        needed |= {read.tensor.name for each in kept for read in each.reads}
        kernels = [each for each in out.kernels if each.writes[0].tensor.name in needed]
        needed |= {read.tensor.name for each in kernels for read in each.reads}
    if whole := sorted(needed & states.keys()):
        raise NotChunkable(whole[0])
    return Replacement(kept, kernels)


def _carriers(pointwise: list[Statement], states: dict[str, OuterState]) -> list[Statement]:
    """The statements that pass a state's steps on."""
    found: dict[str, Statement] = {}

    def carries(read: Read) -> bool:
        state = states.get(read.tensor.name)
        return state.places(read)[0] is not state.last_step if state else read.tensor.name in found

    while fresh := [
        s for s in pointwise if s.tensor.name not in found and any(map(carries, s.reads))
    ]:
        found |= {each.tensor.name: each for each in fresh}
    return list(found.values())


def _mapped(statement: Statement, change: Callable[[Expr], Expr]) -> Statement:
    value, guard, *indices = map(change, statement.expressions)
    places = tuple(indices) if statement.is_scatter else None
    return replace(statement, value=value, guard=guard, indices=places)


class _KernelGraph:
    def __init__(self, found: Replacement, visible: set[str]) -> None:
        self.statements, self.kernels = ordered(found.statements), found.kernels
        self.fixed = visible | {each.tensor.name for each in self.statements if each.is_scatter}

    def _sources(self, reads: Iterable[Read]) -> set[str]:
        """Every tensor that these reads depend on."""
        makers: dict[str, Statement | ChunkedKernel] = {
            each.tensor.name: each for each in self.statements if not each.is_scatter
        }
        makers |= {write.tensor.name: each for each in self.kernels for write in each.writes}
        pending, found = [read.tensor.name for read in reads], set[str]()
        while pending:
            if (name := pending.pop()) not in found:
                found.add(name)
                pending += [r.tensor.name for r in makers[name].reads] if name in makers else []
        return found

    def fuse_epilogues(self) -> None:
        for kernel in self.kernels:
            while fused := self._with_reader(kernel.writes[0]):
                kernel.writes[0], reader = fused
                kernel.members.append(original_name(reader.tensor.name))
                self.statements.remove(reader)

    def _with_reader(self, write: Write) -> tuple[Write, Statement] | None:
        """The write of its only reader, if that is pointwise and takes each element once."""
        tensor, early = write.tensor, [*takewhile(lambda s: not s.is_scatter, self.statements)]
        readers = [s for s in self.statements if any(r.tensor == tensor for r in s.reads)]
        is_operand = any(r.tensor == tensor for each in self.kernels for r in each.reads)
        if tensor.name in self.fixed or is_operand or len(readers) != 1:
            return None
        (reader,) = readers
        if not _is_pointwise(reader) or reader not in early:
            return None
        read, *others = (each for each in reader.reads if each.tensor == tensor)
        places = {
            index: own
            for index, own, size in zip(read.indices, write.indices, tensor.shape, strict=True)
            if size != 1 and isinstance(index, Axis) and index.extent == size
        }
        is_each_once = len(places) == sum(size != 1 for size in tensor.shape) and all(
            axis in places or axis.extent == 1 for axis in reader.axes
        )
        if others or not is_each_once or reader.tensor.name in recurrent_names(early):
            return None
        values = {axis: places.get(axis, 0) for axis in reader.axes}
        own = promote(write.value, tensor.dtype)
        value = rewrite_each(
            Read, substitute(reader.value, values), lambda r: own if r.tensor == tensor else None
        )
        if operations(reader.value) > _LONGEST_EPILOGUE or value.depth > _LONGEST_EPILOGUE:
            return None
        indices = tuple(substitute(axis, values) for axis in reader.axes)
        return Write(reader.tensor, indices, value), reader

    def share_states(self) -> None:
        """A kernel that only stores states joins one that holds the same."""
        for guest in [each for each in self.kernels if not (each.form.query or each.form.opposite)]:
            for host in (each for each in self.kernels if each is not guest):
                form, bare = guest.form, replace(host.form, query=None)
                is_same = bare in (form, form.transposed()) and {*host.batch} == {*guest.batch}
                is_as_wide = operand_type(host.form) in (None, operand_type(form))
                if is_same and is_as_wide and self._are_independent(host, guest):
                    moved = {form.final: bare.final, form.entry: bare.entry}
                    host.writes += [
                        replace(w, value=substitute(w.value, moved)) for w in guest.writes
                    ]
                    host.members += guest.members
                    self.kernels.remove(guest)
                    break

    def _are_independent(self, *kernels: ChunkedKernel) -> bool:
        written = {write.tensor.name for each in kernels for write in each.writes}
        return written.isdisjoint(self._sources(read for each in kernels for read in each.reads))

    def cut(self, program: Program) -> Iterator[Program | ChunkedKernel]:
        """Each kernel, after the statements that it needs."""
        statements, kernels = self.statements, list(self.kernels)
        while kernels:
            unready = {write.tensor.name for each in kernels for write in each.writes}
            kernel = next(each for each in kernels if unready.isdisjoint(self._sources(each.reads)))
            sources = self._sources(kernel.reads)
            run = [
                each for each in statements if each.tensor.name in sources and not each.is_scatter
            ]
            statements = [each for each in statements if each not in run]
            later: list[Statement | ChunkedKernel] = [*statements, *kernels]
            if run:
                wanted = {read.tensor.name for each in later for read in each.reads}
                yield _part(program, run, wanted | self.fixed)
            kernels.remove(kernel)
            yield kernel
        if statements:
            yield _part(program, statements, self.fixed)


def _part(program: Program, statements: list[Statement], wanted: Collection[str]) -> Program:
    written: dict[Tensor, None] = dict.fromkeys(each.tensor for each in statements)
    defined = {each.tensor for each in statements if not each.is_scatter}
    used = [*(r.tensor for each in statements for r in find(Read, *each.expressions)), *written]
    return replace(
        program,
        inputs=tuple(tensor for tensor in dict.fromkeys(used) if tensor not in defined),
        statements=tuple(statements),
        outputs=tuple(tensor for tensor in written if tensor.name in wanted),
    )
