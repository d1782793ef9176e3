"""Random programs that favour the corners of the language: rare types, forms and indices."""

import numpy as np

from einsmith.ir.dtypes import DTYPES
from tests.programs.generator import FLOATS, INTEGERS, RARE, Writer

_TYPES = (*FLOATS[4:], *INTEGERS, *RARE, "float8_e4m3fnuz", "float8_e5m2fnuz")
_FLOAT_FORMS = (
    *("exp2(min({0}, 4))", "log2(abs({0}) + 1)", "log10(abs({0}) + 1)", "log({0})", "sqrt({0})"),
    *("tan(tanh({0}))", "asin(tanh({0}) / 2)", "acos(tanh({0}) / 2)", "sinh(clamp({0}, -3, 3))"),
    *("cosh(tanh({0}))", "acosh(abs({0}) + 2)", "atanh(tanh({0}) / 2)", "erfc({0})", "relu({0})"),
    *("ceil({0})", "trunc({0})", "fmod({0}, 0.75)", "({0} // 0.5)", "({0}) ** 3", "({0}) ** -1"),
    *("pow(abs({0}) + 1, tanh({1}))", "atan2({0}, abs({1}) + 1)", "copysign({0}, {1})"),
    *("({0} / {1})", "max({0}, {1}, -1)", "({0} if isfinite({1}) else 2)", "({0} * 0 + {1})"),
)
_INTEGER_FORMS = (
    *("({0} << ({1} & 7))", "({0} << {1})", "({0}) ** 2", "({0}) ** ({1} % 4)", "sign({0})"),
    *("clamp({0}, 2, 50)", "min({0}, {1})", "max({0}, {1})", "fmod({0}, 7)", "({0} // -4)"),
    *("({0} % 8)", "({0} * 1000003)", "({0} / 4)", "({0} // 7 * 7 + {0} % 7)", "({0} < 300)"),
)
_ANY_FORMS = (
    *("({0} if {0} > {1} else {1})", "({0} == {1})", "({0} != 0 and not {1} > 1)"),
    *("({0} * ({1} > 0))", "({0}).when([{1} > -1, {1} < 1], 1)", "({0} - {0} + {1})"),
)


class CornerWriter(Writer):
    def __post_init__(self):
        super().__post_init__()
        self.dtype = self.pick(_TYPES)
        self.is_float, self.has_specials = DTYPES[self.dtype].is_float, self.maybe(0.25)

    def statements(self):
        forms = (self.pointwise, self.reduction, self.contraction) * 2
        forms += (self.diagonal, self.folded_scatter, self.folded_scatter, self.joined, self.scan)
        for _ in range(self.pick((1, 1, 2, 2, 3))):
            self.pick(forms)()

    def array(self, dtype, shape, limit=None, written=False):
        array, kind = super().array(dtype, shape, limit, written), DTYPES[dtype]
        if limit is None and array.flags.writeable and array.dtype.kind in "iu" and self.maybe(0.3):
            ends = self.data.choice(np.array([*kind.limits, 0, 1], kind.numpy), shape)
            np.copyto(array, ends, where=self.data.random(shape) < 0.2)
        return array

    def value(self, axes, depth, base=None):
        if depth == 0 or self.maybe(0.4):
            return super().value(axes, depth, base)
        inner = self.value(axes, depth - 1, base)
        if self.maybe(0.2):
            return f"({inner}).cast({self.pick(_TYPES)}).cast({self.dtype})"
        forms = self.pick((_FLOAT_FORMS if self.is_float else _INTEGER_FORMS,) * 2 + (_ANY_FORMS,))
        return self.pick(forms).format(inner, self.leaf(axes))

    def index(self, axes):
        if self.maybe(0.7):
            return super().index(axes)
        axis = axes.pop()
        other = self.pick(self.axes)
        extent, reach, n = self.axes[axis], self.axes[other], self.pick((2, 3, 4, 7, 16))
        if self.maybe(0.15):
            ids = self.new_input([extent], self.pick(INTEGERS))
            return self.pick(
                ((f"{ids}[{axis}] % {n}", n, False), (f"{ids}[{axis}] * {other}", 60, True))
            )
        return self.pick(
            (
                (f"min({axis}, {n})", n + 1, False),
                (f"clamp({axis} - {n}, 0, {extent})", extent + 1, False),
                (f"abs({axis} - {n})", extent + n + 1, False),
                (f"{axis} ^ 1", extent + 1, False),
                (f"{axis} & {n}", n + 1, False),
                (f"{axis} >> 1", extent // 2 + 1, False),
                (f"({axis} - {other}) % {n}", n, False),
                (f"({axis} - {other}) // {n}", extent // n + 1, True),
                (f"{axis} % {n} * {extent // n + 1} + {axis} // {n}", extent + n, False),
                (f"({axis} * 3 + {other}) // {n} % 5", 5, False),
                (f"{axis} * {other}", extent * reach // 2 + 1, True),
                (f"{n} - 2 * {axis}", n + 1, True),
                (f"({axis} if {axis} < {other} else {other})", extent + 1, False),
                (f"{axis}.val() - 1 - {axis}", extent, False),
            )
        )

    def condition(self, axes):
        if not axes or self.maybe(0.4):
            return super().condition(axes)
        a, b = self.pick(axes), self.pick(axes)
        return self.pick(
            (
                *(f"{a} == {b}", f"{a} != {b} + 1", f"not {a} * 2 > {b}", f"{a} // 4 == {b} // 4"),
                *(f"{a} + {b} >= {a}.val()", f"({a} & 1) == 0 and {b} > 2", f"abs({a} - {b}) < 3"),
                f"{self.new_input([self.axes[a]], 'bool')}[{a}]",
                f"{a} < {self.new_input([self.axes[b]], 'int32', limit=20)}[{b}]",
            )
        )

    def diagonal(self):
        value = self.term(self.start(self.pick((1, 2))))
        axes = self.some(self.axes, 1)
        if self.maybe(0.5):
            side = self.axes[axes[0]]
            value = f"{value} * {self.new_input([side, side])}[{axes[0]}, {axes[0]}]"
        operator = "=" if len(axes) == len(self.axes) else "+=!"
        if self.axes[axes[0]] <= 64:
            axes.insert(self.chance.randint(0, len(axes)), axes[0])
        self.finish(axes, operator, value, False)

    def joined(self):
        """A concatenation, whose reads are in bounds only under their guards."""
        read = self.start(self.pick((1, 2, 3)))
        axis = self.pick(self.axes)
        cut = self.chance.randint(0, self.axes[axis])

        def part(size, index):
            name = self.new_input([size if a == axis else n for a, n in self.axes.items()])
            return f"{name}[{', '.join(index if a == axis else a for a in self.axes)}]"

        first, second = part(cut, f"{axis} + 0"), part(self.axes[axis] - cut, f"{axis} - {cut}")
        value = f"({first} if {axis} < {cut} else {second})"
        self.finish(self.shuffled(self.axes), "=", f"{value} + {read}" if read else value)

    def folded_scatter(self):
        """Through a computed index, into an argument or into the statement before."""
        value = self.term(self.start(self.pick((1, 2, 3))), depth=1)
        if self.made and self.maybe(0.4) and all(self.shapes[self.made[-1]]):
            name = self.made[-1]
        else:
            sizes = [self.pick((1, 3, 16, 50)) for _ in range(self.pick((1, 1, 2)))]
            name = self.new_input(sizes, self.dtype, written=True)
        indices = (
            f"({self.pick(self.axes)} {self.pick(('+', '* 2 -', '// 2 +'))} {self.pick(self.axes)})"
            f" % {size}"
            for size in self.shapes[name]
        )
        operator = self.pick(("+=.", "+=.", ">=.", "<=.", "=."))
        self.write(f"{name}[{', '.join(indices)}] {operator} {value}", True)
        self.made.append(name)
