"""Random programs with ranges from data: sorted or not, overlapping, empty, nested and long."""

from dataclasses import dataclass, field

import numpy as np

from tests.programs.generator import Writer

_FOLDS = ("+=!",) * 5 + (">=!", "<=!", "*=!", "argmax=!", "argmin=!", "|=!", "&=!")
_INDEX_TYPES = ("int32", "int32", "int64", "int64", "int16")


@dataclass
class RangeWriter(Writer):
    varying: list = field(default_factory=list)
    """The clauses that the next statements get."""

    def __post_init__(self):
        super().__post_init__()
        self.is_large = False
        self.points = min(self.points, 60_000)
        self.has_specials = not self.smooth and self.maybe(0.15)

    def statements(self):
        forms = [self.segments] * 4 + [self.spread, self.ragged_scatter, self.sparse_product] * 2
        forms += [self.nested, self.grouped, self.segment_softmax, self.packed, self.counted]
        for _ in range(self.pick((1, 1, 1, 2))):
            self.axes = {}
            self.pick(forms)()
            self.varying = []
        if self.maybe(0.3):
            self.pick((self.pointwise, self.reduction))()

    def write(self, statement, ranges):
        super().write(statement, ranges and not self.varying)
        if self.varying:
            joint = "," if " where " in self.lines[-1] else " where"
            self.lines[-1] += f"{joint} {', '.join(self.varying)}"

    def integers(self, values):
        values = np.asarray(values)
        is_small = np.abs(values).max(initial=0) < 10_000
        dtype = self.pick(_INDEX_TYPES if is_small else ("int32", "int64"))
        name = self.new_input(values.shape, dtype, written=True)
        self.arguments[name][...] = values
        return name

    def rows_and_members(self):
        """Two new axes. Sometimes the second is long enough to be cut into pieces."""
        is_long = self.points >= 60_000 and not self.smooth and self.maybe(0.15)
        rows = self.pick((1, 2, 5) if self.smooth else (1, 2, 3, 7, 33, 100, 0))
        members = self.pick((2, 9, 17) if self.smooth else (0, 1, 2, 9, 40, 130, 700))
        if is_long:
            rows, members = self.pick((1, 5, 70, 2500)), self.pick((5000, 20_000, 40_001))
        self.is_long = is_long
        return self.axis(rows), self.axis(members)

    def offsets(self, rows, members):
        sizes = self.data.dirichlet(np.full(rows + 2, self.pick((0.05, 0.5, 4.0))))
        sizes[[0, -1]] *= self.maybe(0.4)
        ends = np.floor(sizes.cumsum() / max(sizes.sum(), 1e-9) * members + 1e-6)
        return np.minimum(ends[:-1], members).astype(np.int64)

    def ends(self, owner, axis, is_disjoint=False):
        """A `range(...)` for `axis` that varies with `owner`, and stays in its extent."""
        rows, members = self.axes[owner], self.axes[axis]
        cuts = self.offsets(rows, members)
        form = self.pick(("offsets", "offsets", "stops", "counts", "pairs", "other"))
        if form == "other" and not is_disjoint and not self.is_long:
            return self.other_ends(owner, rows, members)
        if form == "stops":
            name = self.integers(cuts[1:])
            return f"range({name}[{owner} - 1].pad(0), {name}[{owner}])"
        if form in ("offsets", "other"):
            if not is_disjoint and not self.is_long and self.maybe(0.2):
                self.data.shuffle(cuts)
            name = self.integers(cuts)
            return f"range({name}[{owner}], {name}[{owner} + 1])"
        order = self.data.permutation(rows)
        starts, stops = cuts[:-1][order], cuts[1:][order]
        stops = np.maximum(stops - self.data.integers(0, 2, rows), starts)
        if not is_disjoint:
            stops = np.minimum(stops + self.data.integers(0, self.pick((1, 30)), rows), members)
        is_empty = self.data.random(rows) < 0.15  # an empty range may lie anywhere
        starts = np.where(is_empty, self.data.integers(-900, members + 900, rows), starts)
        stops = np.where(is_empty, starts - self.data.integers(0, 5, rows), stops)
        first = f"{self.integers(starts)}[{owner}]"
        if form == "counts":
            return f"range({first}, {first} + {self.integers(stops - starts)}[{owner}])"
        step = f", {self.pick((2, 3))}" * self.maybe(0.15)
        return f"range({first}, {self.integers(stops)}[{owner}]{step})"

    def other_ends(self, owner, rows, members):
        form = self.chance.randrange(5)
        if form == 0:
            return f"range({self.integers(self.data.integers(-1, members + 1, rows))}[{owner}])"
        if form == 1:
            return f"range(min({owner} + 1, {members}))"
        if form == 2:
            return f"range(max({owner} * 2 - 3, 0), min({owner} * 2 + 2, {members}))"
        if form == 3:
            start = self.integers(self.data.integers(-5, members + 5, rows))
            return f"range(max({start}[{owner}], 0), min({start}[{owner}] + {owner}, {members}))"
        cuts, picks = self.integers(self.offsets(4, members)), self.data.integers(0, 4, rows)
        pick = f"{self.integers(picks)}[{owner}]"
        return f"range({cuts}[{pick}], {cuts}[{pick} + 1])"

    def further_axes(self):
        count = self.pick((0, 0, 1) if self.is_long or self.smooth else (0, 0, 1, 1, 2))
        sizes = (1, 3) if self.is_long or self.smooth else (1, 3, 8, 20)
        return [self.axis(self.pick(sizes)) for _ in range(count)]

    def member_term(self, owner, axis, others):
        """A term that stores nothing of the size of rows times members, where that is large."""
        own = self.value([axis, *others], self.pick((0, 1)), self.read([axis, *others], every=True))
        if not self.is_long and self.maybe(0.3):
            return self.term(own, depth=1)
        return self.pick(("{}", "{} * {}", "({} - {})")).format(own, self.read([owner, *others]))

    def fold(self, kept, term, choices=1):
        operator = self.pick(_FOLDS[:8] if self.smooth else _FOLDS)
        if operator.startswith("arg") and choices != 1:
            operator = ">=!"
        if operator == "*=!" and self.is_float:
            term = f"1 + tanh({term}) / 64"
        return self.finish(self.shuffled(kept), operator, term)

    def segments(self):
        owner, axis = self.rows_and_members()
        others = self.further_axes()
        self.varying = [f"{axis} in {self.ends(owner, axis)}"]
        kept = [each for each in (owner, *others) if self.maybe(0.85)]
        self.fold(kept, self.member_term(owner, axis, others), len(self.axes) - len(kept))

    def sparse_product(self):
        owner, axis = self.rows_and_members()
        members, size = self.axes[axis], self.pick((1, 7, 50))
        width = self.pick((0, 0, 3) if self.is_long or self.smooth else (0, 0, 5, 16, 64, 130))
        columns = [self.axis(width)] if width else []
        places = [f"{self.integers(self.data.integers(0, size, members))}[{axis}]", *columns]
        dense = f"{self.new_input([size, width][: len(places)])}[{', '.join(places)}]"
        self.varying = [f"{axis} in {self.ends(owner, axis)}"]
        self.finish([owner, *columns], "+=!", f"{self.new_input([members])}[{axis}] * {dense}")

    def counted(self):
        """The axis indexes nothing alone, so its members may be negative or far apart."""
        rows, size = self.pick((1, 4, 40)), self.pick((9, 50))
        owner, data = self.axis(rows), self.new_input([size])
        starts = self.data.integers(0, size, rows)
        start, count = (
            self.integers(starts),
            self.integers(self.data.integers(-2, size - starts + 1)),
        )
        term, ends = self.pick(
            (
                (f"{data}[{start}[{owner}] + Z]", f"{count}[{owner}]"),
                (f"{data}[{owner} + Z].pad(1)", f"-{count}[{owner}], {count}[{owner}] + 1"),
                (f"{data}[Z]", f"{start}[{owner}], -1, -2"),
                (f"{data}[Z % {size}] * Z", f"{start}[{owner}], {start}[{owner}] + 3"),
            )
        )
        self.varying = [f"Z in range({ends})"]
        self.fold([owner], term)

    def nested(self):
        sizes = ((2, 3), (4, 6), (9, 12)) if self.smooth else ((1, 6), (5, 40), (30, 300))
        owner, middle, axis = (self.axis(self.pick(each)) for each in sizes)
        self.is_long, is_output = False, self.maybe(0.3)
        self.varying = [f"{middle} in {self.ends(owner, middle, is_output)}"]
        self.varying += [f"{axis} in {self.ends(middle, axis, is_output)}"]
        self.chance.shuffle(self.varying)
        term = f"{self.member_term(middle, axis, [])} * {self.read([owner])}"
        if is_output:
            self.finish([axis], self.pick(("=", "+=!")), term)
        else:
            self.fold([owner], term, 2)

    def spread(self):
        """A range on an output axis."""
        owner, axis = self.rows_and_members()
        others = self.further_axes()
        kept = [axis, *(each for each in others if self.maybe(0.7))]
        kept += [owner] * (not self.is_long and self.maybe(0.2))
        folded = len(self.axes) - len(kept)
        is_plain = len(kept) - (owner in kept) == 1 + len(others) and self.maybe(0.4)
        is_disjoint = owner not in kept and (is_plain or folded > 1)
        self.varying = [f"{axis} in {self.ends(owner, axis, is_disjoint)}"]
        term = self.member_term(owner, axis, others)
        if is_plain:
            self.finish(self.shuffled(kept), "=", term)
        else:
            self.fold(kept, term, folded)

    def grouped(self):
        sizes = (
            ((2, 3), (11,), (8,), (8,))
            if self.smooth
            else ((1, 3, 9), (5, 70, 300), (8, 40), (16, 48))
        )
        group, row, column, depth = (self.axis(self.pick(each)) for each in sizes)
        self.is_long, is_along = False, self.maybe(0.3)
        self.varying = [f"{row} in {self.ends(group, row, not is_along)}"]
        sides = ([row, depth], [row, column] if is_along else self.shuffled([group, column, depth]))
        reads = (
            f"{self.new_input([self.axes[a] for a in own])}[{', '.join(own)}]" for own in sides
        )
        kept = [group, column, depth] if is_along else [row, column]
        product = self.finish(kept, "+=!", " * ".join(reads))
        if self.maybe(0.4):
            self.axes, self.varying = {axis: self.axes[axis] for axis in kept}, []
            self.finish(kept, "=", self.term(product, depth=1))

    def segment_softmax(self):
        if not self.is_float:
            return self.segments()
        owner, axis = self.rows_and_members()
        others = self.further_axes()[:1]
        self.axes = {each: self.axes[each] for each in (owner, axis, *others)}
        x = f"{self.new_input([self.axes[a] for a in (axis, *others)], self.dtype)}"
        x += f"[{', '.join([axis, *others])}]"
        self.varying = [f"{axis} in {self.ends(owner, axis, True)}"]
        top = self.finish([owner, *others], ">=!", x)
        total = self.finish([owner, *others], "+=!", f"exp({x} - {top})")
        return self.finish([axis, *others], "=", f"exp({x} - {top}) / {total}")

    def packed(self):
        """Attention within each sequence, by offsets or by each token's own ends."""
        if not self.is_float:
            return self.grouped()
        tokens, size = (12, 8) if self.smooth else (self.pick((20, 70, 200)), self.pick((16, 24)))
        h, i, j, d = map(self.axis, (self.pick((1, 2)), tokens, tokens, size))
        whole, self.is_long = dict(self.axes), False
        q, k, v = (
            f"{self.new_input([tokens, whole[h], size], self.dtype)}[{t}, {h}, {d}]"
            for t in (i, j, j)
        )
        cuts = self.offsets(self.pick((1, 3, 6)), tokens)
        if self.maybe(0.5):
            name = self.integers(cuts)
            stop = self.pick((f"{name}[Z + 1]", f"{i} + 1"))
            ranges = [f"{i} in range({name}[Z], {name}[Z + 1])", f"{j} in range({name}[Z], {stop})"]
        else:
            own = np.clip(np.searchsorted(cuts, np.arange(tokens), "right"), 1, len(cuts) - 1)
            stop = self.pick((f"{self.integers(cuts[own])}[{i}]", f"{i} + 1"))
            ranges = [f"{j} in range({self.integers(cuts[own - 1])}[{i}], {stop})"]
        self.varying = ranges * self.maybe(0.3)
        score = f"({self.finish([h, i, j], '+=!', f'{q} * {k}', False)} * 0.25)"
        self.varying = ranges
        del self.axes[d]
        top = self.finish([h, i], ">=!", score)
        total = self.finish([h, i], "+=!", f"exp({score} - {top})")
        weight = f"exp({score} - {top}) / {total}"
        weight = self.finish([h, i, j], "=", weight) if self.maybe(0.4) else weight
        self.axes = whole
        return self.finish([i, h, d], "+=!", f"{weight} * {v}")

    def ragged_scatter(self):
        owner, axis = self.rows_and_members()
        others, size = self.further_axes(), self.pick((1, 5, 40))
        operator = self.pick(("+=.", "+=.", ">=.", "<=.", "+=." if self.smooth else "=."))
        places = self.integers(self.data.integers(0, size, self.axes[axis]))
        parts = [self.pick(((f"{places}[{axis}]", size), (axis, self.axes[axis])))]
        kept = [each for each in others if self.maybe(0.7)] + [owner] * (
            self.maybe(0.3) and not self.is_long
        )
        parts += [(each, self.axes[each]) for each in kept]
        self.chance.shuffle(parts)
        dtype = "float32" if self.dtype.startswith("float8") else self.dtype
        name = self.new_input([size for _, size in parts], dtype, written=True)
        self.varying = [f"{axis} in {self.ends(owner, axis)}"]
        term = self.member_term(owner, axis, others)
        self.write(f"{name}[{', '.join(index for index, _ in parts)}] {operator} {term}", False)
        self.made.append(name)
