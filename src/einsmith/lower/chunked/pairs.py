"""The inner product of two states that run opposite ways, which is a gate's gradient.

    G[T] +=! behind[T, K, V] * ahead[T - 1, K, V]

Within a chunk, `ahead` is its entry state F plus the outer products k[J] v[J] before T, and
`behind` is its entry state R plus the outer products q[I] d[I] from T on. So G has four kinds of
term, each times the gates between its steps and T:

    <F, R>        q[I] F d[I]        k[J] R v[J]        (k[J] . q[I]) (v[J] . d[I])

Nothing is divided, and nothing is a difference of long sums, so no error grows with the length.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from einsmith.ir.build import all_of, apply, const, is_finite, select
from einsmith.ir.expr import Apply, Axis, Combine, Expr, Read, Size, ceil_div
from einsmith.ir.walk import find, substitute
from einsmith.lower.accumulate import fold_dim
from einsmith.lower.chunked.decays import Decays
from einsmith.lower.chunked.products import ChunkProducts
from einsmith.lower.chunked.steps import ChunkSteps, total_of
from einsmith.lower.span import IndexEnv
from einsmith.lower.tile import Assign, Tile, TileDim
from einsmith.plan.chunked.terms import product_of, sum_of
from einsmith.plan.group import label


class PairBlock:
    """One chunk of one head. Each dim is a row of its tiles or a column, and never both."""

    def __init__(
        self,
        products: ChunkProducts,
        steps: ChunkSteps,
        decays: tuple[Decays, Decays],
        grid: IndexEnv,
    ) -> None:
        self.builder, self.products, self.steps = products.builder, products, steps
        self.decays, self.grid, self.ahead = decays, grid, steps.form
        assert steps.form.opposite is not None
        self.behind, self.chunk = steps.form.opposite, grid.values[steps.form.entries]
        name, schedule = label(self.ahead.time), self.builder.schedule
        roles = ("later", "earlier", "own")
        self.i, self.j, self.t = (TileDim(f"{name}_{role}", steps.size) for role in roles)
        self.k = TileDim(f"{label(self.ahead.depth)}_slice", schedule.k)
        self.v = TileDim(f"{label(self.ahead.width)}_slice", schedule.n)
        self.zero = const(0, self.ahead.dtype)

    @contextmanager
    def _slices(self, axis: Axis, dim: TileDim) -> Iterator[IndexEnv]:
        with self.builder.loop(label(axis), ceil_div(axis.extent, dim.extent)) as turn:
            at = turn * dim.extent + dim
            yield self.grid & IndexEnv({axis: at}, apply("lt", at, axis.extent))

    def _value(self, expr: Expr, env: IndexEnv, step: Size | None = None) -> Expr:
        expr = expr if step is None else self.steps.at(expr, self.chunk * self.steps.size + step)
        return self.builder.value(select(env.valid, expr, self.zero), env)

    def _side(self, expr: Expr, env: IndexEnv, step: Size | None = None) -> tuple[Expr, ...]:
        return self.products.operand(self._value(expr, env, step), expr)

    def _add_sums(self, total: Tile, terms: Expr, dims: tuple[TileDim, ...], dim: TileDim) -> None:
        sums = fold_dim(self.builder, Combine.SUM, terms, dims, dim)
        self.builder.emit(Assign(total, apply("add", total, sums)))

    def _through_entries(self) -> tuple[Expr, Tile, Tile]:
        """<F, R>, and q F d and k R v for each step."""
        builder, ahead, behind = self.builder, self.ahead, self.behind
        i, k, v = self.i, self.k, self.v
        both = builder.let("entries", self.zero, (v, k))
        sums = [builder.let(name, self.zero, (i,)) for name in ("from_ahead", "from_behind")]
        pairs = ((ahead, behind), (behind, ahead))
        with self._slices(ahead.width, v) as across:
            halves = [builder.let("half", self.zero, (v, i)) for _ in pairs]
            with self._slices(ahead.depth, k) as down:
                entries = (self._value(each.initial, across & down) for each in (ahead, behind))
                builder.emit(Assign(both, apply("fma", *entries, both)))
                for half, (own, other) in zip(halves, pairs, strict=True):
                    state = self._side(own.initial, across & down)
                    self.products.add(half, state, self._side(other.key, down, i), k)
            for total, half, (_, other) in zip(sums, halves, pairs, strict=True):
                terms = apply("mul", half, self._value(other.value, across, i))
                self._add_sums(total, terms, half.dims, v)
        return total_of(builder, both), sums[0], sums[1]

    def _between_steps(self) -> Tile:
        """(k . q) (v . d) for each two steps."""
        ahead, behind, found = self.ahead, self.behind, []
        for axis, dim, left, right in (
            (ahead.depth, self.k, ahead.key, behind.key),
            (ahead.width, self.v, ahead.value, behind.value),
        ):
            found.append(self.builder.let("scores", self.zero, (self.j, self.i)))
            with self._slices(axis, dim) as at:
                sides = self._side(left, at, self.j), self._side(right, at, self.i)
                self.products.add(found[-1], *sides, dim)
        return self.builder.let("pairs", apply("mul", *found), (self.j, self.i))

    def _before(self, table: Read, t: Size, step: Size = 0, fill: int = 0) -> Expr:
        """The forward state's gates up to the step before `t`."""
        own = self.decays[0]
        value = select(
            apply("lt", 0, t), substitute(table, {own.row: t - 1}), const(fill, table.dtype)
        )
        return self.builder.value(
            value, self.grid & IndexEnv({own.chunk: self.chunk, own.column: step})
        )

    def _after(self, table: Read, t: Size, step: Size = 0) -> Expr:
        """The backward state's gates from `t` on."""
        own, last = self.decays[1], self.steps.size - 1
        chunk = self.steps.count - 1 - self.chunk
        at = IndexEnv({own.chunk: chunk, own.row: last - t, own.column: last - step})
        return self.builder.value(table, self.grid & at)

    def _store(self, value: Expr, t: Size, dims: tuple[TileDim, ...]) -> None:
        step = self.chunk * self.steps.size + t
        at = IndexEnv({self.ahead.time: step, self.ahead.read: value}, self.steps.is_real(step))
        for write in self.builder.group.writes:
            self.builder.write(write, self.grid & at, dims)

    def run(self) -> None:
        builder, i, j, t, dtype = self.builder, self.i, self.j, self.t, self.ahead.dtype
        both, from_ahead, from_behind = self._through_entries()
        terms = both, from_ahead, from_behind, (pairs := self._between_steps())
        if builder.device.is_gpu and not self.products.instruction.is_matrix_unit:
            self._by_steps(*terms)  # its shared memory might not hold the operands
            return
        ahead, behind = self.decays
        near = builder.tile("near", (t, i), dtype)
        sides = map(self.products.operand, (self._before(ahead.within, t, j), pairs))
        self.products.add(near, next(sides), next(sides), j, fresh=True)
        start, end = self._before(ahead.from_start, t, fill=1), self._after(behind.from_start, t)
        inside = apply(
            "mul", self._after(behind.within, t, i), apply("fma", start, from_ahead, near)
        )
        beyond = product_of([end, self._before(ahead.within, t, i), from_behind], dtype)
        sums = fold_dim(builder, Combine.SUM, apply("add", inside, beyond), near.dims, i)
        result = builder.let("result", apply("fma", apply("mul", start, end), both, sums), (t,))
        self._store(result, t, (t,))
        with builder.branch(apply("not", is_finite(total_of(builder, result)))):
            self._by_steps(*terms)

    def _by_steps(self, both: Expr, from_ahead: Tile, from_behind: Tile, pairs: Tile) -> None:
        """With conditions in place of the tables' zeros, which would not hide a NaN."""
        builder, i, j, (ahead, behind) = self.builder, self.i, self.j, self.decays
        gates = (self.ahead.gate, self.behind.gate)
        resets = any(op.name == "select" and self.zero in op.args for op in find(Apply, *gates))

        def term(value: Expr, before: Expr, after: Expr, *tests: Expr) -> Expr:
            kept = [apply("ne", each, self.zero) for each in (before, after)] * resets
            product = product_of([value, before, after], value.dtype)
            return select(all_of([*tests, *kept]), product, self.zero)

        with builder.loop("step", self.steps.size) as t:
            start = self._before(ahead.from_start, t, fill=1)
            end, later = self._after(behind.from_start, t), self._after(behind.within, t, i)
            counts = apply("le", t, i), self.steps.is_real(self.chunk * self.steps.size + i)
            near = term(pairs, self._before(ahead.within, t, j), later, apply("lt", j, t), *counts)
            terms = (
                fold_dim(builder, Combine.SUM, near, pairs.dims, j),
                term(from_ahead, start, later, *counts),
                term(from_behind, self._before(ahead.within, t, i), end, apply("lt", i, t)),
            )
            total = fold_dim(builder, Combine.SUM, sum_of(terms, both.dtype), (i,), i)
            self._store(apply("add", total, term(both, start, end)), t, ())
