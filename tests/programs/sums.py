"""Random sums down long columns, beside a kernel that makes or reads their terms."""

from tests.programs.layers import LayerWriter


class SumWriter(LayerWriter):
    def __post_init__(self):
        super().__post_init__()
        self.dtype, self.is_long = self.pick(("bfloat16", "float16", "float32", "float32")), False

    def statements(self):
        hosts = (self.mapped, self.rows, self.linear, self.image, self.given)
        made, kept = self.pick(hosts)()
        for _ in range(self.pick((1, 1, 2))):
            self.pick((self.total, self.total, self.weighted, self.moments))(made, kept)

    def case(self):
        case = super().case()
        if "dynamic" not in case.options or self.maybe(0.5):
            case.outputs, case.out = list(self.made), {}
        return case

    def long_axes(self):
        """Sets the axes that are summed, and the columns C."""
        length = self.pick((256, 300, 1031, 2304, 4500))
        batch = self.pick((1, 1, 3, 4))
        self.axes = {"B": batch, "R": -(-length // batch), "C": self.size(self.pick((24, 200)))}
        return ["B", "R"]

    def offset(self, axes):
        read = self.operand(axes)
        array = self.arguments[read.partition("[")[0]]
        if array.flags.writeable and self.dtype == "float32":
            array += self.pick((0, 0, 1000, -3e4))
        return read

    def given(self):
        order = self.pick(("BRC", "BRC", "BCR"))
        self.long_axes()
        return self.offset(order), "C"

    def mapped(self):
        self.long_axes()
        order = self.pick(("BRC", "BRC", "BCR", "CBR"))
        value = f"max({self.offset(order)}, {self.operand('C')}) * {self.operand(order)}"
        return self.finish(order, "=", value, False), self.pick(("C", "C", "C", "BC", ""))

    def rows(self):
        self.long_axes()
        x, grad = self.operand("BRC"), self.operand("BRC")
        mean = self.finish("BR", "+=!", f"{x} * {grad} / C.val()", False)
        made = self.finish("BRC", "=", f"{grad} * {self.operand('C')} - {x} * {mean}", False)
        return self.pick((made, grad)), "C"

    def linear(self):
        self.long_axes()
        self.axes["K"] = self.size(72)
        term = f"{self.operand('BRK')} * {self.operand(self.turned('C', 'K', 0.4))}"
        made = self.finish("BRC", "+=!", term, False)
        del self.axes["K"]
        if self.maybe(0.6):
            value = f"({made} + {self.offset('C')}).when({self.operand('BRC')} > 0, 0)"
            made = self.finish("BRC", "=", value, False)
        return made, "C"

    def image(self):
        side, taps = self.pick((9, 14, 28)), self.pick((1, 3))
        self.axes = {"B": self.pick((4, 7)), "P": side, "Q": side, "C": self.pick((16, 40, 64))}
        self.axes |= {"K": self.pick((16, 32)), "U": taps, "V": taps}
        places = [("P + U", side + taps - 1), ("Q + V", side + taps - 1)]
        term = f"{self.operand(['B', *places, 'K'])} * {self.operand('CUVK')}"
        made = self.finish("BPQC", "+=!", term, False)
        self.axes = {axis: self.axes[axis] for axis in "BPQC"}
        return made, "C"

    def total(self, made, kept):
        fold, term = self.pick((("+=!", "{} / 64"),) * 3 + ((">=!", "abs({})"),))
        self.finish(kept, fold, term.format(made), False)

    def weighted(self, made, kept):
        other = f"({self.operand(list(self.axes))} - {self.operand('C')})"
        self.finish(kept, "+=!", f"{made} * {other} / 64", False)

    def moments(self, made, kept):
        count = " * ".join(f"{axis}.val()" for axis in self.axes if axis not in kept)
        wide = f"{made}.cast(float32)"
        mean = self.finish(kept, "+=!", f"{wide} / ({count})", False)
        self.finish(kept, "+=!", f"({wide} - {mean}) ** 2 / ({count})", False)
