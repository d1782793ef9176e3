"""Random top-k: of any expression, and of products and distances that need not be stored."""

import math

import numpy as np

from tests.programs.generator import Writer

_COUNTS = (1, 2, 3, 5, 8, 10, 17, 40, 100, 1000)
_SCORES = ("{}", "-{}", "-{}", "{} * 0.5", "-sqrt(abs({}))", "floor({})")


class RankWriter(Writer):
    def statements(self):
        if self.maybe(0.25):
            self.pick((self.pointwise, self.reduction, self.contraction))()
        self.pick((self.any_scores, self.any_scores, self.pairs, self.pairs, self.stored_rows))()
        if self.maybe(0.25):
            self.pick((self.pointwise, self.reduction, self.normalisation, self.any_scores))()

    def case(self):
        case = super().case()
        if not self.smooth and self.maybe(0.7):
            ranked = [line.partition("[")[0] for line in self.lines if "top=!" in line]
            case.outputs = list(dict.fromkeys([*ranked, *case.outputs]))
        return case

    def array(self, dtype, shape, limit=None, written=False):
        """Often with many ties, or in order."""
        values = super().array(dtype, shape, limit, written)
        if limit is None and not self.smooth and values.flags.writeable and values.ndim:
            with np.errstate(invalid="ignore"):
                form, wide = self.chance.randrange(12), values.astype(np.float64)
                hard = {0: np.round(wide), 1: np.sort(wide), 2: np.ones_like(wide)}
                values[...] = hard.get(form, values)
        return values

    def any_scores(self):
        value = self.term(self.start(self.pick((1, 2, 2, 3))))
        along = self.pick(self.axes)
        # An axis that the scores do not use could count the results too.
        self.ranked(f"{value} + 0 * ({' + '.join(self.axes)} > 0)", along)

    def stored_rows(self):
        length = self.pick((5, 64, 100, 1025, 4500, 9000))
        self.axes = {"I": self.pick((1, 3, 20) if length > 2000 else (1, 7, 70)), "J": length}
        self.ranked(self.read(self.axes, every=True), "J")

    def pairs(self):
        """Scores that are far more than their operands."""
        rows, length = self.pick(((40, 3000), (70, 2048), (130, 1001), (33, 4100)))
        self.axes = {"B": 2} if self.maybe(0.2) else {}
        self.axes |= {"I": rows, "J": length, "D": self.pick((2, 3, 8, 9, 16, 20))}
        batch = ["B"] * ("B" in self.axes)
        left = self.read([*batch, "I", "D"], every=True)
        right = self.read([*self.some(batch), "J", "D"], every=True)
        term = self.pick(("{} * {}", "{} * {}", "({} - {}) ** 2", "({} - {}) ** 2", "abs({} - {})"))
        kept = self.shuffled([*batch, "I", "J"])
        made = self.finish(kept, "+=!", term.format(left, right), False)
        del self.axes["D"]
        if self.maybe(0.3):
            made = self.finish(kept, "=", f"{made} + {self.read(['J'], every=True)}", False)
        score = self.pick(_SCORES[:4] if self.smooth else _SCORES).format(made)
        if self.maybe(0.2):
            score = f"({score}).when({self.pick(('I != J', 'J % 7 > 0', 'J < 30 * I'))}, -9)"
        self.ranked(score, "J", made)

    def ranked(self, score, along, source=None):
        """The greatest, their places, or both. The `source` may then be read at those places."""
        length, rows = self.axes[along], [axis for axis in self.axes if axis != along]
        counts = [n for n in (*_COUNTS, length) if n <= length]
        counts = [n for n in counts if n <= 10] if source and self.maybe(0.8) else counts
        room = 20 * self.points // max(math.prod(self.axes[axis] for axis in rows), 1)
        self.axes["Z"] = self.pick([n for n in counts if n <= room] or counts[:1])
        kept = self.shuffled([*rows, "Z"])
        forms = (["top=!"], ["argtop=!"], ["argtop=!", "top=!"], ["top=!", "argtop=!"])
        for operator in self.pick(forms[:1] if self.smooth and not source else forms):
            has_room = 3 * self.axes["Z"] + 2 <= length
            made = self.finish(kept, operator, score, has_room and not source)
            places = made if operator == "argtop=!" else None
        del self.axes[along]
        if places and source and (self.smooth or self.maybe(0.6)):
            self.finish(kept, "=", source.replace(along, places), False)
