"""Operator fusion: decides which tensors are stored, and so where kernels are cut.

    p = x @ w;  y = relu(p + b);  z = y @ v   ->   kernel 1 stores y, with p fused;  kernel 2, z

Everything is fused at first. Each reduction and each result is then tried as a group, in order, and
whatever stands in the way of a good skeleton is stored. A group never holds more than a few
reductions, so the time is linear in the length of the program.
"""

from __future__ import annotations

from dataclasses import replace

from einsmith.devices.device import Device
from einsmith.ir.build import TRUE
from einsmith.ir.dtypes import BOOL
from einsmith.ir.expr import Apply, Axis, Const, Expr, Fold, Tensor
from einsmith.ir.linear import is_injective
from einsmith.ir.program import Program
from einsmith.ir.ragged import is_ragged
from einsmith.ir.recurrences import has_recurrence
from einsmith.ir.walk import find
from einsmith.plan.bundles import find_bundles
from einsmith.plan.chain import is_row_statistic, recomputable_scores
from einsmith.plan.chunked.planning import plan_chunked
from einsmith.plan.contraction import contraction
from einsmith.plan.cost import addressing, launch_seconds, operations, scalar_rate, size_in_bytes
from einsmith.plan.cuts import CutPoints
from einsmith.plan.group import Group, Write, elements, points
from einsmith.plan.inline import Copies, DefUseGraph, Expansion, TooManyCopies, whole_value
from einsmith.plan.limits import require_types, takes_all
from einsmith.plan.merge import Draft, merge
from einsmith.plan.operands import is_term_worth_storing, is_worth_storing
from einsmith.plan.partial_sums import fuse_partial_sums
from einsmith.plan.prepare import prepare
from einsmith.plan.ragged_group import ragged_draft
from einsmith.plan.result import Plan
from einsmith.plan.scan import running_fold
from einsmith.plan.scatter import colliding, is_serial, reads_in_step
from einsmith.plan.sorts import sort_group
from einsmith.plan.staged import plan_stages
from einsmith.plan.structure import Objection, recognise, unprofitable
from einsmith.plan.updates import join_updates, joint_updates

__all__ = ["FUSION_LEVELS", "Plan", "plan"]

FUSION_LEVELS = ("full", "rows", "none")
"""Everything; all but chains and joined groups; a kernel for each statement."""

_MOST_NODES = 400
_DEEPEST = 120
_MOST_FUSED = 48
_MOST_REPEATS = 1.25
"""How many times over a fused reduction may be computed: enough for a small halo."""
_MANY_SCORES, _MOST_SKEW = 1 << 22, 4
"""A sum along diagonals spans more points than a product has, but repeats none."""
_FEW_PREFIXES = 4
_TILE_REUSE = 32
_CHEAP_OPERATIONS = 2
"""A value that takes no more than a load and one operation is never worth storing."""
_LONGEST_MASK = 16
_STORING_MARGIN = 2
"""Recomputing must cost this many times what storing does, before a value is stored."""


def plan(program: Program, device: Device, fusion: str = "full") -> Plan:
    """The order of passes: prepare, cut, recognise, merge, partial sums, bundles."""
    require_types(program, device)

    def plain(own: Program) -> Plan:
        return _Planner(DefUseGraph.of(prepare(own, device)), device, fusion).run()

    def staged(own: Program) -> Plan:
        is_plain = not has_recurrence(own.statements)
        return plain(own) if is_plain else plan_stages(own, device, fusion, plain)

    if has_recurrence(program.statements):
        chunked = plan_chunked(program, device, staged) if fusion == "full" else None
        return chunked or staged(program)
    return plain(program)


class _Planner:
    """Statements are known by their positions. `stored` only ever grows, so planning ends."""

    def __init__(self, graph: DefUseGraph, device: Device, fusion: str) -> None:
        self.graph, self.device, self.fusion = graph, device, fusion
        self.stored: set[int] = set()
        self.reasons: dict[int, str] = {}
        self.costly: set[int] = set()
        self.drafts: dict[int, Draft] = {}
        self.recognised: dict[tuple[tuple[Axis, ...], tuple[Write, ...]], Group | Objection] = {}
        self.cuts = CutPoints(graph, device, self.stored)
        self.joint = joint_updates(graph) if fusion == "full" and not device.max_buffers else {}

    def run(self) -> Plan:
        self._store_required()
        for at, statement in enumerate(self.graph.statements):
            self._bound_size(at)
            if at in self.stored or statement.reduced:
                self._settle(at)
        while True:
            count = len(self.stored)
            drafts = [self._settle(at) for at in sorted(self.stored)]
            if len(self.stored) == count:
                if self.fusion == "full":
                    drafts = join_updates(drafts, self.joint)
                    drafts = merge(drafts, self._try, self.graph.prepared.assumptions)
                if not self._store_shared(drafts):
                    return self._finish(drafts)

    def _store_required(self) -> None:
        graph, prepared = self.graph, self.graph.prepared
        next_scatter: dict[Tensor, int] = {}
        sink: dict[int, int] = {}  # the scatter that alone needs a statement, element for element
        latest: dict[int, int] = {}  # the last statement that one might be fused into
        for at, statement in reversed(list(enumerate(graph.statements))):
            name = statement.tensor.name
            readers = graph.consumers[at]
            latest[at] = max((r if r in self.stored else latest[r] for r in readers), default=at)
            sinks = {sink.get(reader) for reader in readers}
            only = sinks.pop() if len(sinks) == 1 else None
            in_step = (reads_in_step(graph.statements[r], statement.tensor) for r in readers)
            if only is not None and all(in_step):
                sink[at] = only
            changed = {read.tensor for read in statement.reads} & next_scatter.keys()
            if statement.is_scatter or name in prepared.results or statement.guard is not TRUE:
                self.stored.add(at)
            elif is_ragged(statement):
                self._store(at, "its ranges have a kernel of their own")
            elif statement.is_stored:
                self._store(at, "its operator asks for that")
                self.costly.add(at)
            elif name in prepared.scattered:
                self._store(at, "a scatter updates it")
            elif any(
                sink.get(at) != next_scatter[tensor] or not reads_in_step(statement, tensor)
                for tensor in changed
                if latest[at] >= next_scatter[tensor]
            ):
                self._store(at, "it reads a tensor that a later scatter changes")
            elif self.fusion == "none":
                self._store(at, "fusion is switched off")
            if statement.is_scatter:
                next_scatter[statement.tensor] = sink[at] = self.joint.get(at, at)

    def _store(self, at: int, reason: str) -> None:
        self.stored.add(at)
        self.reasons[at] = reason

    def _bound_size(self, at: int) -> None:
        """Stores a statement's deepest producers until its kernel is of a size to compile."""
        graph = self.graph
        while cone := self.cuts.cone(at):
            depths: dict[int, int] = {}
            for each in (*cone, at):
                below = max((depths.get(p, 0) for p in graph.producers[each]), default=0)
                depths[each] = graph.statements[each].value.depth + below
            nodes = sum(graph.sizes[each] for each in (*cone, at))
            is_small = nodes <= _MOST_NODES and depths[at] <= _DEEPEST and len(cone) <= _MOST_FUSED
            if is_small and takes_all(self.device, self.cuts.operands(at, cone)):
                return
            deepest = max((p for p in graph.producers[at] if p in depths), key=depths.__getitem__)
            self._store(deepest, "its consumer's kernel would grow too large")
            self._settle(deepest)

    def _settle(self, at: int) -> Draft:
        """The group of one statement, after storing whatever keeps it from being a good one."""
        known = self.drafts.get(at)
        while known is None or not self.stored.isdisjoint(known.inlined):
            outcome = self._draft(at)
            if isinstance(outcome, Draft):
                known = outcome
                if at in self.stored:
                    self.drafts[at] = outcome
            else:
                self._store(*outcome)
                self._settle(outcome[0])
        return replace(known, stays=at in self.costly)

    def _draft(self, at: int) -> Draft | tuple[int, str]:
        """The group, or a statement to store first and the reason."""
        graph, statement = self.graph, self.graph.statements[at]
        expansion = Expansion(graph, self.stored)
        try:
            axes, write = expansion.write(at)
        except TooManyCopies as error:
            pool = self.cuts.first_pool(error.statement, at)
            reason = "it is read at too many places"
            return (error.statement if pool is None else self.cuts.narrowed(pool, at)), reason
        if is_ragged(statement):
            return ragged_draft(graph, at, expansion, self.device)
        copies = expansion.copies
        for each in sorted(copies, reverse=True):
            if graph.statements[each].reduced and (reason := self._misplaced(each, at, copies)):
                return self.cuts.lifted(self._enclosing(each, at, copies), at), reason
        if (operand := self._reused_operand(at, copies)) is not None:
            self.costly.add(operand)
            return operand, "each tile of a product would compute it again"
        is_whole = at in self.stored and not is_row_statistic(graph, at, copies)
        if statement.is_scatter:
            serial = is_serial(statement, self.device.is_gpu, graph.prepared.deterministic)
            racing = colliding(statement)
            write = replace(write, shared=bool(racing) and not serial)
            parallel = tuple(axis for axis in axes if not (serial and axis in racing))
            group = Group("map", parallel, (write,), racing if serial else ())
        elif statement.rank is not None:
            group = sort_group(statement, write)
        elif isinstance(found := self._recognise(axes, (write,), is_whole), Group):
            group = found
        elif others := [each for each in found.statements if each != at]:
            return self.cuts.lifted(others[0], at) if found.with_epilogue else others[
                0
            ], found.reason
        else:
            group = Group("reduce", axes, (write,), statement.reduced)
        if group.folds and (pool := self.cuts.pool_to_store(group, copies)) is not None:
            self.costly.add(pool := self.cuts.narrowed(pool, at))
            return pool, "it is much smaller than what it reads"
        if (wasteful := self._recomputed(group, copies)) is not None:
            self.costly.add(wasteful)
            return wasteful, "computing it again for each use would cost more than storing it"
        inlined = {each: list(places) for each, places in copies.items()}
        is_fixed = statement.is_scatter or statement.guard is not TRUE or group.kind == "sort"
        has_pool = self.device.is_gpu and not graph.pools.isdisjoint([at, *copies])
        return Draft(group, axes, (write,), (at,), inlined, is_fixed, has_pool=has_pool)

    def _misplaced(self, at: int, root: int, copies: Copies) -> str:
        """Why the reduction `at` should not be fused into `root`; empty if it may be."""
        if self.graph.statements[root].is_scatter:
            return "a scatter reads it"
        if self.graph.statements[root].rank is not None:
            return "a sort reads it"
        size = elements(self.graph.statements[at].tensor)
        is_large = at in self.graph.products and size >= _MANY_SCORES
        for indices in copies[at]:
            if not all(index.is_index for index in indices):
                return "it is read at indices that come from data"
            uses = points(frozenset().union(*(index.free for index in indices)))
            if at not in self.graph.products and not self.graph.statements[root].reduced:
                uses //= _run_length(indices)
            is_skewed = is_large and self.graph.statements[root].reduced and is_injective(indices)
            if uses > size * (_MOST_SKEW if is_skewed else _MOST_REPEATS):
                return "it would be computed again for each use"
        if self._stops_running(at, copies):
            return "fused at these indices, the scan would take quadratic time"
        return ""

    def _stops_running(self, at: int, copies: Copies) -> bool:
        """Whether it is a scan, but is read at many places that no scan visits in order."""
        whole = whole_value(self.graph.statements[at])
        if not isinstance(whole, Fold) or (found := running_fold(whole)) is None:
            return False
        place = self.graph.statements[at].axes.index(found.axis)
        return any(
            points(indices[place].free) > _FEW_PREFIXES
            and not (isinstance(value, Fold) and running_fold(value))
            for indices, value in copies[at].items()
        )

    def _enclosing(self, at: int, root: int, copies: Copies) -> int:
        """The last reduction that all of `root`'s uses of `at` flow through, or else `at`.

        That one made a good group with `at` in it, so storing it leaves more fused.
        """
        found, pending = at, {at}
        while (each := min(pending)) < root:
            if len(pending) == 1 and self.graph.statements[each].reduced:
                found = each
            pending.remove(each)
            pending.update({root, *copies}.intersection(self.graph.consumers[each]))
        return found

    def _reused_operand(self, root: int, copies: Copies) -> int | None:
        statements = self.graph.statements
        for product in sorted(self.graph.products.intersection([root, *copies])):
            for at in self.graph.producers[product]:
                values = copies.get(at, {}).values()
                is_shared = len(self.graph.products.intersection(self.graph.consumers[at])) > 1
                own, reader = statements[at], statements[product]
                if any(is_worth_storing(own, value, reader, is_shared) for value in values):
                    return at
        return None

    def _recomputed(self, group: Group, copies: Copies) -> int | None:
        """A pointwise statement that costs the group more to compute than to load, if any."""
        if group.kind == "chain":
            return self._repeated_term(group, copies)
        if contraction(group):
            return None  # there, a pre-pass that stores an operand is a choice of the schedule
        visits = points(group.axes) * (1 if group.kind == "scan" else points(group.reduced))
        for at in sorted(copies, reverse=True):
            values, tensor = list(copies[at].values()), self.graph.statements[at].tensor
            if find(Fold, *values):
                continue
            values = values[:1] if not group.is_single_pass else values
            # A tile computes a value once for all of its elements that share it.
            times = max(points(values[0].free), visits // _TILE_REUSE)
            extra = operations(*values) * times - operations(values[0]) * elements(tensor)
            storing = 2 * size_in_bytes(tensor) / self.device.bandwidth
            storing += launch_seconds(self.device)
            is_cheap = operations(*values) <= _CHEAP_OPERATIONS * len(values)
            if not is_cheap and extra / scalar_rate(self.device) > _STORING_MARGIN * storing:
                return at
        return None

    def _repeated_term(self, group: Group, copies: Copies) -> int | None:
        """A term of a chain's scores, such as a bias from a table, that is better stored."""
        graph, operands = self.graph, set[int]()
        for product in graph.products.intersection(copies):
            operands.update(self.cuts.cone(product))
        scores = points(group.axes) // points(group.wide) * points(group.reduced)
        for at in sorted(copies.keys() - operands, reverse=True):
            statement = graph.statements[at]
            if any(is_term_worth_storing(statement, each, scores) for each in copies[at].values()):
                return at
        return None

    def _recognise(
        self, axes: tuple[Axis, ...], writes: tuple[Write, ...], is_whole: bool = True
    ) -> Group | Objection:
        if (axes, writes) not in self.recognised:
            tf32 = self.graph.prepared.tf32
            found = recognise(axes, writes, self.device, chains=self.fusion == "full", tf32=tf32)
            if tf32 and isinstance(found, Group):
                found = replace(found, tf32=True)
            self.recognised[axes, writes] = found
        found = self.recognised[axes, writes]
        if is_whole and isinstance(found, Group):
            return unprofitable(found, writes, self.device) or found
        return found

    def _try(self, axes: tuple[Axis, ...], writes: tuple[Write, ...]) -> Group | None:
        found = self._recognise(axes, writes)
        if not isinstance(found, Group):
            return None
        tensors = [*(write.tensor for write in writes), *(read.tensor for read in found.reads)]
        return found if takes_all(self.device, tensors) else None

    def _store_shared(self, drafts: list[Draft]) -> bool:
        """Stores what several groups would each compute, where that costs more."""
        owners: dict[int, list[int]] = {}
        for draft in drafts:
            for at in draft.inlined:
                owners.setdefault(at, []).append(min(draft.roots))
        count, covered = len(self.stored), set[int]()
        for draft in (draft for draft in drafts if draft.group.kind == "chain"):
            covered.update(each for at in draft.inlined for each in self._mask_logic(at))
            covered.update(recomputable_scores(draft.group, self.device))
        for at in sorted((at for at, own in owners.items() if len(own) > 1), reverse=True):
            is_reduction = bool(self.graph.statements[at].reduced)
            if at not in covered and (is_reduction or self._is_expensive(at, len(owners[at]))):
                at = self.cuts.lifted(at, len(self.graph.statements)) if is_reduction else at
                covered.update(self.cuts.cone(at))
                self._store(at, "several kernels read it")
        return len(self.stored) > count

    def _mask_logic(self, at: int) -> list[int]:
        """A short condition with its producers. Inside a chain it may skip tiles; stored, none."""
        statements = self.graph.statements
        if statements[at].tensor.dtype is not BOOL:
            return []
        cone = [*self.cuts.cone(at), at]
        is_logic = not any(
            statements[i].reduced or statements[i].tensor.dtype.is_float for i in cone
        )
        return cone if is_logic and len(cone) <= _LONGEST_MASK else []

    def _is_expensive(self, at: int, uses: int) -> bool:
        """Whether computing a pointwise statement in `uses` kernels costs more than storing it."""
        graph = self.graph
        cone = [at, *self.cuts.cone(at)]
        if any(graph.statements[each].reduced for each in cone):
            return False  # decided when the reduction's own turn comes
        fused = {graph.statements[each].tensor.name for each in cone}
        reads = (read.tensor for each in cone for read in graph.statements[each].reads)
        inputs = sum(size_in_bytes(tensor) for tensor in set(reads) if tensor.name not in fused)
        tensor, bandwidth = graph.statements[at].tensor, self.device.bandwidth
        values = [graph.statements[each].value for each in cone]
        work = elements(tensor) * sum(operations(each) + addressing(each) for each in values)
        once = max(inputs / bandwidth, work / scalar_rate(self.device))
        storing = (1 + uses) * size_in_bytes(tensor) / bandwidth + launch_seconds(self.device)
        return (uses - 1) * once > storing

    def _finish(self, drafts: list[Draft]) -> Plan:
        """The plan, without the writes that nothing reads since their groups were joined."""
        prepared, statements = self.graph.prepared, self.graph.statements
        needed, groups, members = set(prepared.results), [], []
        for draft in reversed(drafts):
            writes = tuple(write for write in draft.writes if write.tensor.name in needed)
            group = draft.group
            if writes and writes != draft.writes:
                group = self._try(draft.axes, writes) or group
            if writes:
                needed.update(read.tensor.name for read in group.reads)
                groups.append(
                    replace(group, approx_division=prepared.approx_division, tf32=prepared.tf32)
                )
                names = (
                    statements[at].tensor.name for at in sorted({*draft.roots, *draft.inlined})
                )
                members.append(tuple(dict.fromkeys(names)))
        written = {write.tensor.name for group in groups for write in group.writes}
        named = {statements[at].tensor.name: why for at, why in sorted(self.reasons.items())}
        reasons = {name: why for name, why in named.items() if name in written}
        groups, members = groups[::-1], members[::-1]
        if self.fusion != "full":
            return Plan(tuple(groups), tuple(members), reasons)
        groups, members = fuse_partial_sums(groups, members, prepared.results, self.device)
        written = {write.tensor.name for group in groups for write in group.stores}
        reasons = {name: why for name, why in reasons.items() if name in written}
        bundles = find_bundles(groups, prepared.results, self.device)
        return Plan(tuple(groups), tuple(members), reasons, tuple(bundles))


def _run_length(indices: tuple[Expr, ...]) -> int:
    """How many neighbours read the same element, as the channels of a norm's group do.

    Splitting their axis makes them a row of the reduction's kernel.
    """
    length = 1
    for index in indices:
        match index:
            case Apply("floordiv", (Axis(extent=int(extent)) as axis, Const(int(run)))):
                is_only = sum(axis in other.free for other in indices) == 1
                length *= run if is_only and run > 0 and extent % run == 0 else 1
    return length
