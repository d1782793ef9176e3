"""Random recurrences, with producers before them and readers after."""

import math

from tests.programs.generator import BIT_PAIRS, Writer

LENGTHS = (1, 2, 3, 5, 8, 13, 17, 33, 64, 70, 130, 257)
WIDTHS = (1, 2, 3, 4, 7, 16, 16, 24, 32, 33, 64, 70, 130)


class RecurrenceWriter(Writer):
    def statements(self):
        self.points //= 30 if self.is_large else 1
        self.is_large, self.sizes = False, WIDTHS
        if self.maybe(0.25):
            self.pick((self.pointwise, self.contraction))()
        for _ in range(self.pick((1, 1, 1, 2))):
            forms = [self.elementwise] * 3 + [self.mixing, self.two_states]
            self.pick(forms + [self.outer_products] * 2 * self.is_float)()
        for _ in range(self.pick((0, 0, 1, 1, 2))):
            self.pick((self.pointwise, self.reduction, self.last_step, self.scatter))()

    def begin(self, widths, is_alone=False):
        """Names the axes of a state, in its order. Gives a read of what came before, if any."""
        self.axes, read = {}, None
        shape = self.shapes[self.made[-1]] if self.made else ()
        if shape and len(shape) <= 3 and not is_alone and self.maybe(0.8):
            read = f"{self.made[-1]}[{', '.join(map(self.axis, shape))}]"
            self.time = self.pick([a for a in self.axes if self.axes[a] <= 300] or self.axes)
        else:
            lengths = [n for n in LENGTHS if n <= max(self.points // 2**widths // 4, 5)]
            self.time = self.axis(0 if self.maybe(0.01) else self.pick(lengths))
        while len(self.axes) <= widths:
            room = (
                self.points / max(math.prod(self.axes.values()), 1) / 3 ** (widths - len(self.axes))
            )
            self.axis(self.pick([1, 2] + [n for n in WIDTHS if n <= room] * 3))
        self.kept = self.chance.sample(list(self.axes), len(self.axes))
        self.sign = self.pick("---+")
        return read

    def at(self, name, lag=0, **indices):
        indices[self.time] = f"{self.time} {self.sign} {lag}" if lag else self.time
        return f"{name}[{', '.join(indices.get(axis, axis) for axis in self.kept)}]"

    def earlier(self, name, lag=1, **indices):
        """A read of an earlier step, with an initial state."""
        others = [axis for axis in self.kept if axis != self.time and axis not in indices]
        first = self.pick(("0", "0", "1", self.read(others) if others else "2"))
        if self.sign == "-" and not indices and self.maybe(0.15):
            return f"({self.at(name, lag)} if {self.time} >= {lag} else {first})"
        return f"{self.at(name, lag, **indices)}.pad({first})"

    def names(self, count):
        return [f"t{len(self.lines) + at}" for at in range(count)]

    def define(self, statements):
        """Each is its axes, operator and value. Only now may other statements read them."""
        whole = dict(self.axes)
        # Until a tensor is written, its sizes decide no extent.
        self.shapes |= dict.fromkeys(self.names(len(statements)), (None,) * len(whole))
        for kept, operator, value, *folded in statements:
            self.axes = {axis: whole[axis] for axis in (*kept, *folded)}
            self.finish(kept, operator, value, False)
        self.axes = whole

    def gate(self, axes):
        value = self.read(self.some(axes, 1), every=True)
        if not self.is_float:
            return self.pick((value, "3", "1"))
        return self.pick(
            (f"sigmoid({value})", f"exp(-abs({value}) / 8)", f"tanh({value})", "0.9", "1")
        )

    def elementwise(self):
        given = self.begin(self.pick((0, 1, 1, 2)))
        (name,), axes = self.names(1), list(self.kept)
        old, new = self.earlier(name), self.term(given, depth=1)
        forms = [
            *[f"{self.gate(axes)} * {old} + {new}"] * 4,
            f"({self.gate(axes)} * {old}).when({self.condition(axes)}, 0) + {new}",
            f"max({old} - 1, {new})",
            f"{old} if {self.condition(axes)} else {new}",
        ]
        if self.is_float:
            further = self.earlier(name, self.pick((2, 2, 3, 9)))
            forms += [f"tanh({old} / 2 + {new})", f"{new} + {old} / 2 - {further} / 4"]
            forms += [f"{old} + sigmoid({self.read(axes)}) * ({new} - {old})"]
        else:
            forms += [self.pick(BIT_PAIRS).format(old, new)]
        self.define([(self.kept, "=", self.pick(forms))])

    def mixing(self):
        """Each element reads others of the step before."""
        given = self.begin(self.pick((1, 2)))
        wide = self.pick([axis for axis in self.kept if axis != self.time])
        width, new = self.axes[wide], self.term(given, depth=1)
        half = "/ 2" if self.is_float else ""
        if self.maybe(0.4) or width > 130:
            (name,) = self.names(1)
            ids = f"{self.new_input([width], 'int64', limit=max(width, 1))}[{wide}]"
            index = self.pick((f"{wide} - 1", f"({wide} + 1) % {max(width, 1)}", ids))
            mixed = self.earlier(name, **{wide: index})
            return self.define(
                [(self.kept, "=", f"({mixed} + {self.earlier(name)}) {half} + {new}")]
            )
        (summed, name), other = self.names(2), self.axis(width)
        old, matrix = self.earlier(name, **{wide: other}), self.read([wide, other], every=True)
        operator, term = self.pick((("+=!", f"{old} * {matrix}"), (">=!", f"{old} + {matrix}")))
        value = f"tanh({self.at(summed)} / {2 * width} + {new})"
        value = value if self.is_float else f"{self.at(summed)} % 7 + {new}"
        return self.define([(self.kept, operator, term, other), (self.kept, "=", value)])

    def two_states(self):
        given = self.begin(self.pick((0, 1, 2)))
        (first, second), axes = self.names(2), list(self.kept)
        half = "/ 2" if self.is_float else ""
        ahead = f"({self.earlier(first)} - {self.earlier(second)}) {half} + {self.term(given, 1)}"
        behind = (
            f"{self.gate(axes)} * {self.earlier(second)} {half} + {self.at(first)} {half} {half}"
        )
        self.define([(self.kept, "=", ahead), (self.kept, "=", behind)])

    def outer_products(self):
        """Linear attention, a selective scan or the delta rule."""
        self.begin(self.pick((2, 3)), is_alone=True)
        key, value, *batch = (axis for axis in self.axes if axis != self.time)
        rows = [*batch, self.time]
        k, q = (f"{self.read([*rows, key], every=True)}" for _ in "kq")
        v, results = self.read([*rows, value], every=True), [a for a in self.kept if a != key]
        statements = []
        if self.maybe(0.3):
            seen, name = self.names(2)
            k = f"tanh({k}) / {math.sqrt(self.axes[key]):.2f}"
            statements.append((results, "+=!", f"{k} * {self.at(name, 1)}.pad(0)", key))
            v = f"({v} - {seen}[{', '.join(results)}]) / 2"
        else:
            (name,) = self.names(1)
        gate = self.gate(self.pick((rows, rows, [*rows, key], self.kept)))
        self.define([*statements, (self.kept, "=", f"{gate} * {self.earlier(name)} + {k} * {v}")])
        state = self.at(name) if self.maybe(0.8) else f"{self.at(name, 1)}.pad(0)"
        self.finish(results, "+=!", f"{q} * {state}", False)

    def last_step(self):
        name, shape = self.made[-1], self.shapes[self.made[-1]]
        if not shape or 0 in shape:
            return self.pointwise()
        self.axes, dim = {}, self.chance.randrange(len(shape))
        end = str(self.pick((0, shape[dim] - 1, shape[dim] - 1)))
        indices = [end if at == dim else self.axis(size) for at, size in enumerate(shape)]
        return self.finish(list(self.axes), "=", f"{name}[{', '.join(indices)}]")
