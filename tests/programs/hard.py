"""Random programs on hard data: long, offset, constant or huge, and integers near their limits."""

import numpy as np

from tests.programs.generator import Writer

_LENGTHS = (65, 777, 2049, 20_011, 131_073)


class HardWriter(Writer):
    def __post_init__(self):
        super().__post_init__()
        self.dtype = self.pick(("float32",) * 4 + ("float64", "bfloat16"))
        self.is_float, self.is_large, self.has_specials = True, False, False

    def statements(self):
        forms = (self.long_sum, self.long_sum, self.long_scan, self.moments, self.scaled_sum)
        self.pick((*forms, self.narrow_integers))()

    def rows(self, scale=1.0, most=_LENGTHS[-1]):
        """Begins a statement over I, which is short, and J, with a read of a new input."""
        length = self.pick(n for n in _LENGTHS if n <= min(most, self.points * 3))
        self.axes = {"I": self.pick((1, 3, 17)), "J": length}
        order = self.chance.sample("IJ", 2)
        shape = [self.axes[axis] for axis in order]
        name = self.new_input(shape, self.dtype, written=True)
        offset, noise = self.pick(((0.1, 0), (254.3, 0), (1000, 1), (0, 1), (-3e4, 0.01)))
        self.arguments[name][...] = (offset + noise * self.data.standard_normal(shape)) * scale
        return f"{name}[{', '.join(order)}]"

    def long_sum(self):
        term = self.pick(("{}", "{} / J.val()", "{0} * {0}", "abs({}) * 0.3")).format(self.rows())
        self.finish(self.some("I"), "+=!", term)

    def long_scan(self):
        term = self.rows(most=2049)  # the reference takes quadratic time
        self.axes["K"] = self.axes["J"]
        self.finish("IK", "+=!", f"{term}.when(J {self.pick(('<=', '>'))} K, 0)")

    def moments(self):
        x = self.rows()
        mean = self.finish("I", "+=!", f"{x} / J.val()", False)
        spread = self.finish("I", "+=!", f"({x} - {mean}) ** 2 / J.val()", False)
        if self.maybe(0.5):
            self.finish("IJ", "=", f"({x} - {mean}) * rsqrt({spread} + 1e-3)", False)

    def scaled_sum(self):
        """Terms that are in range only once they have been scaled."""
        x = self.rows(self.pick((1e20, 1e-22, 1e33)), most=2049)
        top = self.finish("I", ">=!", f"abs({x})", False)
        form = self.pick(("({0} / {1}) ** 2", "{0} / {1} * ({0} / {1})", "abs({0}) / 4096"))
        self.finish("I", "+=!", form.format(x, top), False)

    def narrow_integers(self):
        dtype = self.pick(("uint8", "int8", "int16", "int32"))
        self.axes = {"I": self.pick((5, 300, 70_000))}
        name = self.new_input([self.axes["I"]], dtype, written=True)
        most = np.iinfo(dtype).max
        self.arguments[name][...] = self.data.integers(most - 20, most, self.axes["I"])
        table = self.new_input([97], "int64")
        forms = ("{x}", "{x} * I", "min({x}, 2 ** 33)", "{table}[({x} * 3 + I) % 97]")
        value = self.pick(forms).format(x=f"{name}[I]", table=table)
        self.finish([], self.pick(("+=!", ">=!")), value, False)
