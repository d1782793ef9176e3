"""Random programs with arguments for them. A seed always gives the same case."""

import math
import random
from dataclasses import dataclass, field

import numpy as np

import einsmith as es
from einsmith.ir.dtypes import DTYPES
from einsmith.language.parse import parse
from tests.programs.case import Case

SIZES = (1, 2, 3, 4, 5, 7, 8, 13, 16, 17, 24, 32, 33, 48, 64, 70, 96, 130, 257, 1030, 4500)
ALIGNED = (3, 16, 24, 32, 48, 64, 64, 70, 80, 128, 136, 144, 200, 272, 528, 2064)
FLOATS = ("float32",) * 5 + ("float16", "bfloat16") * 2 + ("float64",)
INTEGERS = ("int32", "int32", "int64", "int8", "uint8", "int16")
RARE = ("bool", "uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e5m2")
SMOOTH = (
    *("tanh({})", "sigmoid({})", "erf({})", "sin({})", "cos({})", "atan({})", "normcdf({})"),
    *("exp(min({}, 3))", "log(abs({}) + 1)", "sqrt(abs({}) + 1)", "rsqrt(abs({}) + 1)"),
    *("log1p(abs({}))", "expm1(tanh({}))", "asinh({})", "({}) ** 2", "(-{})", "abs({})"),
    "max({}, 0)",
)
SMOOTH_PAIRS = (
    *("({} + {})", "({} - {})", "({} * {})") * 3,
    *("max({}, {})", "min({}, {})", "({} / (abs({}) + 1))", "hypot({}, {})"),
)
ROUGH = ("floor({})", "round({})", "sign({})", "({} % 1.5)", "({} > 0)", "isnan({})")
BITS = ("(~{})", "(-{})", "abs({})", "({} // 3)", "({} % -5)", "({} >> 2)", "({} << 3)")
BIT_PAIRS = tuple(f"({{}} {op} {{}})" for op in ("+", "-", "*", "//", "%", "&", "|", "^", ">>"))


def random_case(seed, points=60_000, smooth=False, writer=None):
    """`smooth` gives differentiable float64 programs."""
    chance = random.Random(seed)
    while True:
        try:
            return (writer or Writer)(chance, points, smooth).case()
        except es.ProgramError:
            continue  # two of its types do not mix


@dataclass
class Writer:
    chance: random.Random
    points: int
    smooth: bool
    lines: list = field(default_factory=list)
    shapes: dict = field(default_factory=dict)
    made: list = field(default_factory=list)
    arguments: dict = field(default_factory=dict)
    axes: dict = field(default_factory=dict)
    needs_tf32: bool = False

    def __post_init__(self):
        self.data = np.random.default_rng(self.chance.getrandbits(32))
        self.dtype = self.pick(self.pick((FLOATS,) * 15 + (INTEGERS,) * 4 + (RARE,)))
        self.dtype = self.pick(FLOATS[5:-1]) if self.maybe(0.15) else self.dtype
        self.dtype = "float64" if self.smooth else self.dtype
        self.is_float = DTYPES[self.dtype].is_float
        # A product of several tiles, mostly in the sizes and layouts that vector loads need.
        self.is_large = self.maybe(0.3)
        self.sizes = ALIGNED if self.is_large else SIZES
        self.points *= 30 if self.is_large else 1
        self.has_specials = not self.smooth and self.maybe(0.06)

    def pick(self, choices):
        return self.chance.choice(list(choices))

    def maybe(self, probability):
        return self.chance.random() < probability

    def some(self, names, least=0):
        names = list(names)
        return self.chance.sample(names, self.chance.randint(min(least, len(names)), len(names)))

    def statements(self):
        forms = [self.pointwise, self.reduction, self.contraction] * 3
        forms += [self.normalisation, self.scatter, self.scan, self.attention]
        steps = [self.pick(forms) for _ in range(self.pick((1, 1, 2, 2, 3, 4)))]
        if self.is_large:
            steps = [self.pick((self.contraction, self.contraction, self.attention)), *steps[1:2]]
        for step in steps:
            step()

    def case(self):
        self.statements()
        extra = [name for name in self.made[:-1] if self.maybe(0.15)]
        outputs = list(dict.fromkeys([*extra, self.made[-1]]))
        text = "\n".join(self.lines)
        arguments = {name: self.arguments[name] for name in parse(text).arguments}
        options = {"dynamic": True} if self.maybe(0.2) else {}
        options |= {"deterministic": True} if self.maybe(0.1) else {}
        options |= {"precision": "tf32"} if self.maybe(0.05) or self.needs_tf32 else {}
        case = Case(text, outputs, arguments, {}, options)
        for tensor in case.program().outputs:
            if tensor.name not in arguments and not self.smooth and self.maybe(0.2):
                case.out[tensor.name] = self.array(tensor.dtype.label, tensor.shape, written=True)
        return case

    def array(self, dtype, shape, limit=None, written=False):
        kind = DTYPES[dtype]
        if limit is not None:
            values = self.data.integers(0, limit, shape)
        elif kind.is_float:
            values = self.data.standard_normal(shape)
            if self.has_specials:
                specials = self.data.choice([np.nan, np.inf, -np.inf, 0.0], shape)
                values = np.where(self.data.random(shape) < 2 / (values.size + 1), specials, values)
        else:
            values = self.data.integers(
                max(kind.limits[0], -100), min(kind.limits[1], 100) + 1, shape
            )
        values = np.asarray(values).astype(kind.numpy)
        if not shape or self.maybe(0.8 if self.is_large else 0.55):
            return values
        order = self.chance.sample(range(len(shape)), len(shape))
        steps = [self.pick((1, 1, 1, 1, 2, 1 if self.smooth else -1)) for _ in shape]
        starts = [self.pick((0, 0, 1, 8)) if size > 8 else 0 for size in shape]
        room = [n * abs(step) + start for n, step, start in zip(shape, steps, starts, strict=True)]
        base = np.ones([room[dim] for dim in order], values.dtype).transpose(np.argsort(order))
        view = base[tuple(slice(start, None) for start in starts)]
        view = view[tuple(slice(None, None, step) for step in steps)]
        view[...] = values
        if not written and not self.smooth and self.maybe(0.1):
            return np.broadcast_to(view[:1], shape)
        return view

    def new_input(self, shape, dtype=None, **options):
        name = f"x{len(self.arguments)}"
        if dtype is None:
            mixed = not self.smooth and self.maybe(0.08)
            dtype = self.pick((*FLOATS, *INTEGERS, "bool")) if mixed else self.dtype
        self.arguments[name] = self.array(dtype, tuple(shape), **options)
        self.shapes[name] = tuple(shape)
        return name

    def start(self, count):
        """Begins a statement of at least `count` axes, perhaps with a read of an earlier one."""
        self.axes = {}
        read = None
        if self.made and self.maybe(0.9):
            name = self.made[-1] if self.maybe(0.7) else self.pick(self.made)
            read = f"{name}[{', '.join(self.axis(size) for size in self.shapes[name])}]"
        for left in reversed(range(count - len(self.axes))):
            room = (
                self.points
                / max(math.prod(self.axes.values()), 1)
                / (12 if self.is_large else 3) ** left
            )
            empty = self.maybe(0.01)
            self.axis(0 if empty else self.pick([1] + [n for n in self.sizes if n <= room] * 3))
        return read

    def axis(self, extent):
        name = "IJKLMNPQRSTUVW"[len(self.axes)]
        self.axes[name] = extent
        return name

    def finish(self, kept, operator, value, ranges=True):
        name, extents = f"t{len(self.lines)}", dict(self.axes)
        self.write(f"{name}[{', '.join(kept)}] {operator} {value}", ranges)
        self.shapes[name] = tuple(extents[axis] for axis in kept)
        self.made.append(name)
        return f"{name}[{', '.join(kept)}]"

    def write(self, statement, ranges):
        """Most axes that lone uses decide go without a clause, so that they can be dynamic."""
        every = ", ".join(f"{axis} in 1" for axis in self.axes)
        lone = parse(f"{statement} where {every}" if every else statement).statements[0].lone
        clauses = []
        for axis, extent in self.axes.items():
            sizes = {self.shapes[use.element.tensor][use.dim] for use in lone.get(axis, ())}
            if ranges and extent > 2 and self.maybe(0.04) and f"{axis}.val" not in statement:
                extent = f"range({self.pick((0, 1, 2))}, {extent}, {self.pick((1, 1, 2, 3))})"
            if sizes != {extent} or self.maybe(0.1):
                clauses.append(f"{axis} in {extent}")
        self.lines.append(f"{statement} where {', '.join(clauses)}" if clauses else statement)

    def index(self, axes):
        """An index that uses up some of `axes`, a size for it, and whether it may leave that."""
        axis = axes.pop()
        extent, form = self.axes[axis], self.chance.randrange(48 if self.is_large else 24)
        if form < 3 and axes:
            other = axes.pop()
            step, offset = self.pick((1, 1, 2, 3)), self.pick((0, 1))
            size = max(extent * step + self.axes[other] - 1 - 2 * offset, 0)
            return f"{axis} * {step} + {other} - {offset}", size, bool(offset)
        if form == 3 and axes:
            other = axes.pop()
            return f"{axis} * {self.axes[other]} + {other}", extent * self.axes[other], False
        if form == 4 and extent:
            ids = self.new_input([extent], self.pick(("int64", "int32", "uint8")), limit=9)
            pads = self.maybe(0.3)
            return f"{ids}[{axis}]", 7 if pads else 9, pads
        return {
            5: (f"{axis} + 2", extent + 3, False),
            6: (f"{axis} - 1", extent, True),
            7: (f"{axis} // 2", (extent + 1) // 2, False),
            8: (f"({axis} - 2) % 3", 3, False),
            9: (f"{extent - 1} - {axis}", extent, False),
            10: (f"{axis} * 2 + 1", extent * 2, False),
        }.get(form, (axis, extent, False))

    def read(self, axes, every=False):
        axes = self.chance.sample(sorted(axes), len(axes)) if every else self.some(axes, 1)
        if self.maybe(0.5):
            axes.sort(reverse=True)
        if not every and self.shapes and self.maybe(0.35):
            name = self.pick(self.shapes)
            fitting = [[a for a in axes if self.axes[a] <= size] for size in self.shapes[name]]
            if all(fitting):
                return f"{name}[{', '.join(map(self.pick, fitting))}]"
        parts = []
        while axes:
            parts.append(self.index(axes))
        if self.maybe(0.05):
            parts.insert(self.chance.randint(0, len(parts)), ("1", 2, False))
        name = self.new_input([size for _, size, _ in parts])
        padding = f".pad({self.pick((0, 0, 0, 1))})" if any(pads for *_, pads in parts) else ""
        return f"{name}[{', '.join(index for index, *_ in parts)}]{padding}"

    def condition(self, axes):
        if not axes or self.maybe(0.3):
            return f"{self.read(axes)} {self.pick(('<', '>='))} 0"
        a, b = self.pick(axes), self.pick(axes)
        return self.pick(
            (f"{a} <= {b}", f"{a} % 3 != 1", f"1 < {a} < 20", f"{a} - {b} < 5 or {b} == 0")
        )

    def leaf(self, axes):
        if axes and self.maybe(0.06):
            return self.pick((self.pick(axes), f"{self.pick(axes)}.val()"))
        if self.maybe(0.06):
            name = f"s{len(self.arguments)}"
            self.arguments[name] = self.pick((0.75, -1.5, 2) if self.is_float else (3, -2))
            return name
        if self.maybe(0.08):
            return self.pick(("0.5", "3", "(-1.25)") if self.is_float else ("3", "(-7)"))
        return self.read(axes)

    def value(self, axes, depth, base=None):
        """An expression over `axes` with `base` in it."""
        if depth == 0:
            return base or self.leaf(axes)
        inner, form = self.value(axes, depth - 1, base), self.chance.random()
        if form < 0.3:
            return self.pick(SMOOTH if self.is_float else BITS).format(inner)
        if form < 0.35 and not self.smooth:
            return self.pick(ROUGH).format(inner)
        if form < 0.4 and not self.smooth:
            return f"({inner}).cast('{self.pick((self.dtype, *FLOATS, 'int32', 'int64'))}')"
        other = self.value(axes, self.chance.randrange(depth))
        if form < 0.5:
            return f"({inner}).when({self.condition(axes)}, {self.pick((other, '0'))})"
        pair = self.pick(SMOOTH_PAIRS if self.is_float else BIT_PAIRS)
        return pair.format(*self.chance.sample([inner, other], 2))

    def term(self, base, depth=2):
        axes = list(self.axes)
        return self.value(axes, self.chance.randint(0, depth), base or self.read(axes, every=True))

    def shuffled(self, axes):
        return self.chance.sample(sorted(axes), len(axes)) if self.maybe(0.3) else sorted(axes)

    def pointwise(self):
        value = self.term(self.start(self.pick((0, 1, 2, 2, 3, 4))), depth=3)
        self.finish(self.shuffled(self.axes), "=", value)

    def reduction(self):
        value = self.term(self.start(self.pick((1, 2, 2, 3, 4))))
        operator = self.pick(
            ("+=!",) * 5 + (">=!", "<=!") * 2 + ("*=!", "&=!", "|=!", "arg", "arg")
        )
        if self.smooth and operator in ("&=!", "|=!", "arg"):
            operator = "+=!"
        folded = self.some(self.axes, 1)
        if operator == "arg":
            folded = folded[:1]
            operator = self.pick(("argmax=!", "argmin=!")) if self.axes[folded[0]] else "+=!"
        if operator == "*=!" and self.is_float:
            value = f"1 + tanh({value}) / 64"
        self.finish(self.shuffled(set(self.axes) - set(folded)), operator, value)

    def contraction(self):
        left = self.start(self.pick((2, 3, 3, 3, 4, 5)))
        axes = list(self.axes)
        own = [axis for axis in axes if left and axis in left]
        own = own or self.chance.sample(axes, max(len(axes) - self.pick((1, 1, 2)), 1))
        folded = self.chance.sample(own, self.pick((1, 1, 1, min(2, len(own)))))
        others = [a for a in axes if a not in own or a in folded or self.maybe(0.15)]
        left = self.value(own, self.pick((0, 0, 0, 1, 2)), left or self.read(own, every=True))
        right = self.value(others, self.pick((0, 0, 0, 1)), self.read(others, every=True))
        form = self.pick(("+=! {} * {}",) * 8 + ("<=! {} + {}", "+=! abs({} - {})"))
        self.finish(self.shuffled(set(axes) - set(folded)), *form.format(left, right).split(" ", 1))

    def normalisation(self):
        x = self.term(self.start(self.pick((1, 2, 2, 3))), depth=1)
        every = list(self.axes)
        folded = self.some(every, 1)[: self.pick((1, 1, 2))]
        kept = [axis for axis in every if axis not in folded]
        if self.maybe(0.5):
            top = self.finish(kept, ">=!", x, False)
            total = self.finish(kept, "+=!", f"exp({x} - {top})", False)
            if self.maybe(0.3):
                self.finish(kept, "=", f"log({total}) + {top} + 0 * {self.read(kept)}", False)
            else:
                self.finish(every, "=", f"exp({x} - {top}) / {total}")
        else:
            count = " / ".join(f"{axis}.val()" for axis in folded)
            mean = self.finish(kept, "+=!", f"{x} / {count}", False)
            spread = self.finish(kept, "+=!", f"({x} - {mean}) ** 2 / {count}", False)
            self.finish(every, "=", f"({x} - {mean}) * rsqrt({spread} + 0.01)")

    def attention(self):
        if not self.is_float:
            return self.contraction()
        self.axes = {}
        small = [n for n in self.sizes if n**3 <= self.points * 20]
        sizes = (
            self.pick((1, 2)),
            self.pick(small),
            self.pick(small),
            self.pick([n for n in small if n <= 64]),
        )
        b, i, j, d = map(self.axis, sizes)
        whole = dict(self.axes)
        q, k, v = (
            f"{self.new_input([whole[a] for a in axes], self.dtype)}[{', '.join(axes)}]"
            for axes in ((b, i, d), (b, j, d), (b, j, d))
        )
        score = self.finish([b, i, j], "+=!", f"{q} * {k}", False)
        del self.axes[d]
        score = self.value([b, i, j], self.pick((0, 0, 1)), f"({score} * 0.25)")
        mask = self.pick((None, None, f"{j} <= {i}", f"{j} == 0 or {i} - 9 < {j} <= {i}"))
        score = self.finish(
            [b, i, j], "=", f"({score}).when({mask}, -inf)" if mask else score, False
        )
        top = self.finish([b, i], ">=!", score, False)
        total = self.finish([b, i], "+=!", f"exp({score} - {top})", False)
        self.axes = whole
        return self.finish([b, i, d], "+=!", f"exp({score} - {top}) / {total} * {v}", False)

    def scan(self):
        value = self.term(self.start(self.pick((1, 2))), depth=1)
        folded = self.pick(self.axes)
        if math.prod(self.axes.values()) * self.axes[folded] > 20 * self.points:
            return self.finish(sorted(set(self.axes) - {folded}), "+=!", value)
        along = self.axis(self.axes[folded])
        relation = self.pick(("<=", "<=", "<", ">="))
        operator, fill = self.pick((("+=!", "0"), ("+=!", "0"), (">=!", "-9")))
        kept = [along if axis == folded else axis for axis in self.axes if axis != along]
        return self.finish(kept, operator, f"({value}).when({folded} {relation} {along}, {fill})")

    def scatter(self):
        value = self.term(self.start(self.pick((1, 2, 2, 3))), depth=1)
        operator = self.pick(("+=.", "+=.", ">=.", "<=.", "+=." if self.smooth else "=."))
        axes = self.some(self.axes, 1)
        scattered = axes[: self.pick((1, 1, 2))]
        size = self.pick((1, 5, 40))
        ids = self.new_input([self.axes[a] for a in scattered], "int64", limit=size)
        parts = [(f"{ids}[{', '.join(scattered)}]", size)]
        parts += [(axis, self.axes[axis]) for axis in axes[len(scattered) :]]
        self.chance.shuffle(parts)
        dtype = "float32" if self.dtype.startswith("float8") else self.dtype
        name = self.new_input([size for _, size in parts], dtype, written=True)
        self.write(f"{name}[{', '.join(index for index, _ in parts)}] {operator} {value}", False)
        self.made.append(name)
