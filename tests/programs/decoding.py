"""Random steps of decoding: skinny products, with norms before them and heads' work after."""

import numpy as np

from tests.programs.layers import LayerWriter


class DecodingWriter(LayerWriter):
    head_sizes, head_counts = (16, 32, 64, 80), (1, 2, 3, 6)

    def array(self, dtype, shape, **options):
        """Mostly contiguous, since other layouts go to other emitters."""
        found = super().array(dtype, shape, **options)
        return found if self.maybe(0.1) else found.copy()

    def statements(self):
        self.batch, self.head = self.pick((1, 1, 1, 2, 3, 8, 13, 32)), self.pick(self.head_sizes)
        depth = self.pick((256, 320, 512, 1024, 1152, 2304, 300 + self.size(300)))
        self.axes, self.layout = {"M": self.batch, "K": depth}, self.turned("N", "K", 0.25)
        short = self.operand("MK")
        for _ in range(self.pick((0, 1, 1, 1, 2))):
            short = self.norm(short, "MK")
        products = [self.heads(short, depth) for _ in range(self.pick((1, 2, 3, 3)))]
        self.results = [self.tail(*each) for each in products]

    def case(self):
        case = super().case()
        case.outputs = list(dict.fromkeys([*case.outputs, *filter(None, self.results)]))
        return case

    def norm(self, x, axes):
        wide, size = f"{x}.cast(float32)", self.axes[axes[-1]]
        if self.maybe(0.3):
            wide = f"({wide} - {self.finish(axes[:-1], '+=!', f'{wide} / {size}', False)})"
        squares = self.finish(axes[:-1], "+=!", f"{wide} * {wide}", False)
        scaled = f"({wide} * rsqrt({squares} / {size} + 0.001)).cast({self.dtype})"
        residual = f" + {self.operand(axes)}" * self.maybe(0.2)
        return self.finish(axes, "=", f"{scaled} * {self.operand(axes[-1])}{residual}", False)

    def heads(self, short, depth):
        count = self.pick(self.head_counts)
        self.axes = {"M": self.batch, "N": count * self.head, "K": depth}

        def product():
            weights = self.quantised() if self.maybe(0.3) else self.operand(self.layout)
            return self.finish("MN", "+=!", f"{short} * {weights}", False)

        sums = [product() for _ in range(self.pick((1, 1, 1, 2)))]
        del self.axes["K"]
        if len(sums) > 1 or self.maybe(0.3):
            value = " * ".join(f"({each} / 32)" for each in sums)
            self.finish("MN", "=", f"{value} + {self.operand('N')}", False)
        return self.made[-1], count

    def tail(self, name, count):
        """Most read only their own head, and some must not be mistaken for those that do."""
        size, first = self.head, self.pick((0, 0, 0, 1)) % count
        self.axes = {"M": self.batch, "H": count - first, "D": size}
        if self.maybe(0.15):
            return name

        def at(place):
            return f"{name}[M, (H + {first}) * {size} + {place}]"

        if self.maybe(0.3):
            name = self.norm(at("D"), "MHD").partition("[")[0]

            def at(place):
                return f"{name}[M, H, {place}]"

        half = self.pick((size // 2, size // 4))
        other = self.pick(
            (
                f"(-{at(f'D + {half}')}).when(D < {half}, {at(f'D - {half}')})",
                at(f"(D + {size // 2}) % {size}"),
                at("D // 2 * 2 + 1 - D % 2"),
                at("D"),
                f"{at('D + 1')}.pad(0)",
            )
        )
        value = f"{at('D')} * {self.operand('MD')} + {other} * {self.operand('D')}"
        if self.maybe(0.5):
            return self.finish("MHD", "=", value, False).partition("[")[0]
        cache = self.new_input([self.batch, count - first, 5, size], self.dtype, written=True)
        places = self.new_input([self.batch], "int64", limit=5)
        self.arguments[cache] = np.array(self.arguments[cache])
        self.write(f"{cache}[M, H, {places}[M], D] =. {value}", False)
        return None
