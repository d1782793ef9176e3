"""Random linear attention, in the many spellings that have a chunked form, and some that do not."""

import numpy as np

from tests.programs.generator import DTYPES
from tests.programs.recurrences import RecurrenceWriter

LENGTHS = (8, 9, 16, 31, 64, 65, 100, 128, 130, 200, 257)
SIDES = (8, 13, 16, 16, 17, 20, 24, 32, 32, 33, 64, 64, 70)
TYPES = ("bfloat16", "bfloat16", "float16", "float32", "float32", "float64")
GATES = {0: 0.02, -1: 0.1, 1.1: 0.3, 1: 0.3, 0.9: 0.27, 1e-4: 0.01}


class ChunkedWriter(RecurrenceWriter):
    def statements(self):
        self.dtype, self.is_float = "float64" if self.smooth else self.pick(TYPES), True
        self.has_specials = not self.smooth and self.maybe(0.15)
        self.is_large, self.axes = self.maybe(0.7), {}
        self.time = self.axis(self.pick(LENGTHS))
        sides = [self.pick(SIDES), self.pick(SIDES)]
        if self.maybe(0.08):
            sides = [self.pick((128, 130, 256, 300)), self.pick(SIDES[:5])]
        self.sides = [self.axis(size) for size in sides]
        self.batch = [self.axis(self.pick((1, 2, 3))) for _ in range(self.pick((0, 1, 1, 2)))]
        self.whole, self.rows = dict(self.axes), [*self.batch, self.time]
        sign = self.pick("---+")
        state = self.state(sign)
        forms = [self.product] * 5 + [self.last, self.gate_gradient, self.gate_gradient]
        results = [self.pick(forms)(*state) for _ in range(self.pick((1, 1, 1, 2)))]
        self.made[:] = results
        if self.maybe(0.3):
            self.pick((self.pointwise, self.reduction, self.scatter))()
        self.extra = results

    def case(self):
        case = super().case()
        case.outputs[:] = dict.fromkeys([*self.extra, *case.outputs])
        return case

    def statement(self, kept, operator, value, folded=()):
        self.axes = {axis: self.whole[axis] for axis in (*kept, *folded)}
        read = self.finish(list(kept), operator, value, False)
        self.axes = dict(self.whole)
        return read

    def shuffled(self, axes):
        return self.chance.sample(list(axes), len(axes)) if self.maybe(0.4) else list(axes)

    def plain(self, axes):
        order = self.shuffled(axes)
        return f"{self.new_input([self.whole[axis] for axis in order])}[{', '.join(order)}]"

    def side(self, axis):
        axes = [*(self.batch if self.maybe(0.8) else self.batch[1:]), self.time, axis]
        read = self.plain(axes) if self.maybe(0.8) else self.read(axes, every=True)
        value = self.pick((*[read] * 6, f"tanh({read})", f"{read} / 4", f"max({read}, 0)"))
        return self.statement(axes, "=", value) if self.maybe(0.15) else value

    def decay(self):
        axes = self.rows if self.maybe(0.8) else self.some(self.rows, 1)
        read = self.plain(axes)
        if self.maybe(0.3):
            name = read.partition("[")[0]
            values = self.data.choice([*GATES], self.shapes[name], p=[*GATES.values()])
            self.arguments[name] = np.asarray(values).astype(DTYPES[self.dtype].numpy)
            return read
        value = self.pick((f"exp(-abs({read}) / 8)", f"sigmoid({read} + 2)", "0.95", "1"))
        return self.statement(axes, "=", value) if "x" in value and self.maybe(0.2) else value

    def update(self):
        factors = [self.side(axis) for axis in self.sides]
        factors += [self.plain(self.rows)] * self.maybe(0.3)
        value = " * ".join(self.shuffled(factors))
        return f"({value}).when({self.condition(self.rows)}, 0)" if self.maybe(0.1) else value

    def state(self, sign):
        self.kept, self.sign = self.shuffled([*self.rows, *self.sides]), sign
        gate, new = self.decay(), self.update()
        # Two updates are read apart, and an infinite query would then subtract infinities.
        new = f"{new} - {self.update()}" if self.maybe(0.1) and not self.has_specials else new
        first = self.pick(("0", "0", "0", "1", self.plain([*self.batch, *self.sides])))
        reset = self.condition(self.rows)
        (name,) = self.names(1)
        old = f"{self.at(name, 1)}.pad({first})"
        value = self.pick(
            (
                *[f"{gate} * {old} + {new}"] * 4,
                f"{new} + {old} * {gate}",
                f"{gate} * ({old} + {new})",
                f"({gate} * {old}).when({reset}, 0) + {new}",
            )
        )
        self.define([(self.kept, "=", value)])
        return name, self.kept, sign

    def step(self, name, kept, sign, lag=0):
        self.kept, self.sign = kept, sign
        return f"{self.at(name, lag)}.pad({self.pick('001')})" if lag else self.at(name)

    def product(self, *state):
        depth, width = self.chance.sample(self.sides, 2)
        factors = [self.side(depth), self.step(*state, lag=self.pick((0, 0, 0, 0, 1, 1, 2)))]
        factors += [self.pick(("0.25", self.plain([self.time, width])))] * self.maybe(0.3)
        kept = self.shuffled([*self.rows, width])
        kept = kept[1:] if self.maybe(0.1) else kept
        folded = [axis for axis in self.whole if axis not in kept]
        read = self.statement(kept, "+=!", " * ".join(self.shuffled(factors)), folded)
        if self.maybe(0.3):
            self.statement(self.shuffled(kept), "=", f"{read} * 2 + {self.plain(kept)}")
        return self.made[-1]

    def last(self, name, kept, sign):
        end = str(self.whole[self.time] - 1 if sign == "-" else 0)
        read = f"{name}[{', '.join(end if axis == self.time else axis for axis in kept)}]"
        self.statement(self.shuffled([*self.batch, *self.sides]), "=", read)
        return self.made[-1]

    def gate_gradient(self, *state):
        other = self.state("+" if state[2] == "-" else "-")
        value = f"{self.step(*other)} * {self.step(*state, lag=1)}"
        kept = self.rows if self.maybe(0.8) else self.batch
        self.statement(kept, "+=!", value, [axis for axis in self.whole if axis not in kept])
        return self.made[-1]
