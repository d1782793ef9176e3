"""Writers of random nodes. Only `Draws.size` and the data differ between a model's calls."""

from dataclasses import dataclass
from random import Random

import numpy as np

WRITERS = {}
FLOATS = ("float32", "float32", "float64", "float16")
NUMBERS = (*FLOATS, "int32", "int64")


@dataclass
class Given:
    """A model's input. Any other array is an initializer."""

    values: np.ndarray

    def __repr__(self):
        return f"{self.values.dtype}{list(self.values.shape)}"


class Node:
    def __init__(self, op, *inputs, outputs=1, opset=21, levels=0, **attributes):
        self.op, self.inputs, self.outputs = op, inputs, outputs
        self.opset, self.levels = opset, levels
        self.attributes = {name: x for name, x in attributes.items() if x not in (None, [])}

    def __repr__(self):
        def shown(x):
            return Given(x) if np.size(x) > 10 else x.tolist() if hasattr(x, "tolist") else x

        return f"{self.op}-{self.opset}({[*map(shown, self.inputs)]}, {self.attributes})"


class Draws(Random):
    def __new__(cls, seed, turn):
        return super().__new__(cls)

    def __init__(self, seed, turn):
        super().__init__(seed + 1)
        self._sizes, self._weights = Random(seed * 2 + turn), np.random.default_rng(seed)
        self.data = np.random.default_rng([seed, turn, 1])

    def size(self, low=1, high=9):
        return self._sizes.randint(low, high)

    def shape(self, least=1, most=4, low=1):
        return [self.size(low, low + 5) for _ in range(self.randint(least, most))]

    def one(self, *choices):
        return self.choice(choices)

    def some(self, count, low, high):
        return [self.randint(low, high) for _ in range(count)]

    def maybe(self, value):
        return self.one(value, None)

    def axis(self, rank):
        return self.randrange(-rank, rank)

    def axes(self, rank, least=1):
        return [
            a - rank * self.one(0, 1) for a in self.sample(range(rank), self.randint(least, rank))
        ]

    def weights(self, shape, dtype="float32", generator=None):
        generator, kind = generator or self._weights, np.dtype(dtype)
        if kind.kind == "f":
            return np.asarray(generator.standard_normal(shape), dtype)
        if kind.kind == "b":
            return np.asarray(generator.random(shape) < 0.5)
        low, high = (np.iinfo(kind).min, np.iinfo(kind).max) if kind.itemsize == 1 else (-20, 20)
        return np.asarray(generator.integers(low, high, shape, kind, endpoint=True))

    def given(self, shape, dtype="float32"):
        return Given(self.weights(shape, dtype, self.data))

    def indices(self, shape, size, signed=True):
        return Given(np.asarray(self.data.integers(-size * signed, size, shape)))


def writer(function):
    WRITERS[function.__name__] = function
    return function


def ints(values):
    return np.array(values, np.int64)


@writer
def pointwise(r):
    op = r.one("Add", "Sub", "Mul", "Div", "Mod", "Max", "Min", "Less", "Equal", "Pow", "PRelu")
    dtype, shape = r.one(*NUMBERS), r.shape(0)
    other = [n if r.random() < 0.7 else 1 for n in shape[r.randint(0, len(shape)) :]]
    x, y = r.given(shape, dtype), r.given(other, dtype)
    if op in ("Div", "Mod"):
        y.values[y.values == 0] = 3
    if op == "Pow":
        y = np.array(r.one(0, 1, 2, 3, 5), r.one(dtype, "int64", "float32"))
    fmod = (1 if "float" in dtype else r.one(0, 1)) if op == "Mod" else None
    return Node(op, x, y, fmod=fmod)


@writer
def activation(r):
    with_alpha = ("Elu", "Celu", "Selu", "LeakyRelu", "HardSigmoid", "ThresholdedRelu")
    op = r.one(*with_alpha, "Softplus", "Softsign", "Mish", "HardSwish", "Gelu", "Round", "Sign")
    x = r.given(r.shape())
    x.values *= r.one(0.01, 1, 30)
    return Node(op, x, alpha=r.maybe(r.uniform(0.1, 2)) if op in with_alpha else None)


@writer
def reduce(r):
    op = r.one("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp")
    shape, opset = r.shape(), r.one(11, 18)
    x = r.given(shape, r.one(*(FLOATS[:3] if op in ("Prod", "LogSumExp", "L2") else NUMBERS)))
    axes, keepdims = r.maybe(r.axes(len(shape))), r.one(0, 1)
    if opset == 11:
        return Node(f"Reduce{op}", x, axes=axes, keepdims=keepdims, opset=11)
    idle = r.one(0, 1) if op in ("Sum", "Mean", "Max") else 0
    return Node(f"Reduce{op}", x, axes and ints(axes), keepdims=keepdims, noop_with_empty_axes=idle)


@writer
def along_an_axis(r):
    op = r.one("ArgMax", "ArgMin", "CumSum", "TopK", "Softmax", "LogSoftmax", "Hardmax")
    shape = r.shape(low=2)
    axis, x = r.axis(len(shape)), r.given(shape, "float32" if "max" in op else r.one("f4", "i4"))
    if op == "CumSum":
        return Node(op, x, ints(axis), exclusive=r.one(0, 1), reverse=r.one(0, 1))
    if op == "TopK":
        return Node(op, x, ints([r.one(1, 2)]), axis=axis, largest=r.one(0, 1), outputs=2)
    if op.startswith("Arg"):
        return Node(op, x, axis=axis, keepdims=r.one(0, 1), select_last_index=r.one(0, 1))
    return Node(op, x, axis=axis, opset=r.one(11, 13))


@writer
def slices(r):
    shape = r.shape()
    axes = r.axes(len(shape))
    steps = [r.one(1, 1, 2, 3, -1, -2) for _ in axes]
    starts = [r.randint(-7, 7) for _ in axes]
    ends = [r.one(r.randint(-7, 7), np.sign(step) * (2**63 - 1)) for step in steps]
    return Node("Slice", r.given(shape), *map(ints, (starts, ends, axes, steps)))


@writer
def pad(r):
    mode, shape = r.one("constant", "reflect", "edge", "wrap"), r.shape(low=4)
    x = r.given(shape, r.one(*NUMBERS))
    pads = r.some(2 * len(shape), -1 if mode == "constant" else 0, 3)
    return Node("Pad", x, ints(pads), r.maybe(r.weights([], x.values.dtype)), mode=mode)


@writer
def moves(r):
    op = r.one(
        "Tile", "Concat", "Split", "Trilu", "DepthToSpace", "SpaceToDepth", "Expand", "Flatten"
    )
    shape = r.shape(2, low=5 if op == "Split" else 1)
    rank, axis, x = len(shape), r.axis(len(shape)), r.given(shape, r.one(*NUMBERS))
    if op == "Tile":
        return Node(op, x, ints(r.some(rank, 1, 3)))
    if op == "Concat":
        shape[axis] = r.size(0, 4)
        return Node(op, x, r.given(shape, x.values.dtype), x, axis=axis)
    if op == "Split":
        return Node(op, x, axis=axis, num_outputs=3, outputs=3)
    if op == "Trilu":
        return Node(op, x, r.maybe(ints(r.randint(-3, 3))), upper=r.one(0, 1))
    if op == "Expand":
        return Node(op, r.given([shape[0], 1]), ints([*r.some(2, 1, 3), 1, 4]))
    if op == "Flatten":
        return Node(op, x, axis=axis)
    block = r.one(2, 3)
    if op == "SpaceToDepth":
        return Node(op, r.given([r.size(), 3, block * r.size(), block * r.size()]), blocksize=block)
    image = r.given([r.size(), 2 * block**2, r.size(), r.size()])
    return Node(op, image, blocksize=block, mode=r.one("DCR", "CRD"))


@writer
def gathers(r):
    op, shape = r.one("Gather", "Gather", "GatherElements", "GatherND", "OneHot"), r.shape(2, low=3)
    axis, x = r.axis(len(shape)), r.given(shape, r.one(*NUMBERS))
    if op == "Gather":
        known = ints(r.one(-1, 0, [1, 2], [[-3, -2]], [2, 0]))
        return Node(op, x, r.one(known, r.indices(r.shape(0, 2), shape[axis])), axis=axis)
    if op == "GatherElements":
        return Node(op, x, r.indices([n - r.one(0, 1) for n in shape], shape[axis]), axis=axis)
    if op == "OneHot":
        return Node(op, r.indices(shape, 7), ints(5), np.float32([-1, 2]), axis=axis)
    batch = r.one(0, 1)
    depth = r.randint(1, len(shape) - batch)
    return Node(op, x, r.indices([*shape[:batch], *r.shape(0, 2), depth], 3), batch_dims=batch)


@writer
def scatters(r):
    shape, dtype, how = r.shape(low=3), r.one("float32", "int64"), r.one("add", "max", "min", "mul")
    x, axis = r.given(shape, dtype), r.axis(len(shape))
    if r.one(0, 1):
        own = [n - r.one(0, 1) for n in shape]
        operands = x, r.indices(own, shape[axis]), r.given(own, dtype)
        return Node("ScatterElements", *operands, axis=axis, reduction=how)
    depth, outer = r.randint(1, len(shape)), [r.size(1, 3)]
    updates = r.given([*outer, *shape[depth:]], dtype)
    return Node("ScatterND", x, r.indices([*outer, depth], 3), updates, reduction=how)


@writer
def products(r):
    op, (m, n, k) = r.one("MatMul", "Gemm", "Einsum"), (r.size(1, 40) for _ in range(3))
    if op == "Gemm":
        flips = r.one(0, 1), r.one(0, 1)
        x, y = (r.given(s[:: -1 if f else 1]) for s, f in zip(([m, k], [k, n]), flips, strict=True))
        start = r.maybe(r.given(r.one([], [n], [m, 1], [m, n])))
        scales = {"alpha": r.one(1.0, 0.5), "beta": r.one(1.0, -2.0)}
        return Node(op, x, y, start, transA=flips[0], transB=flips[1], **scales)
    batch, dtype = r.size(), r.one("float32", "float64", "int32")
    if op == "MatMul":
        x = r.given(r.one([k], [m, k], [batch, m, k], [3, 1, m, k]), dtype)
        return Node(op, x, r.given(r.one([k], [k, n], [batch, k, n], [1, k, n]), dtype))
    equation = r.one(
        "ij,jk", "...ij,...kj->...ik", "ii->i", "i,j,ij->", "ij,jk,kI->Ii", "...i->..."
    )
    sizes = {"i": [m], "j": [k], "k": [n], "I": [3], ".": [batch, 2]}
    terms = equation.replace("...", ".").partition("->")[0].split(",")
    shapes = ([size for label in term for size in sizes[label]] for term in terms)
    return Node(op, *(r.given(shape, dtype) for shape in shapes), equation=equation)


def window(r, rank, dilates=True):
    widths, auto_pad = (
        r.some(rank, 1, 3),
        r.one(None, None, None, "SAME_UPPER", "SAME_LOWER", "VALID"),
    )
    return {
        "kernel_shape": widths,
        "strides": r.maybe(r.some(rank, 1, 3)),
        "dilations": r.maybe(r.some(rank, 1, 2)) if dilates and not auto_pad else None,
        "pads": None if auto_pad else r.maybe([r.randrange(n) for n in widths * 2]),
        "auto_pad": auto_pad,
    }


@writer
def conv(r):
    op, rank, group = r.one("Conv", "ConvTranspose"), r.one(1, 2, 2, 3), r.one(1, 1, 2, 3)
    steps, (taken, made) = window(r, rank), r.some(2, 1, 4)
    x = r.given([r.size(1, 3), taken * group, *(r.size(5, 11) for _ in range(rank))])
    channels = [made * group, taken] if op == "Conv" else [taken * group, made]
    if op == "ConvTranspose":
        steps["output_padding"] = r.maybe([r.randrange(n) for n in steps["strides"] or [1] * rank])
    filters, bias = r.weights([*channels, *steps["kernel_shape"]]), r.weights([made * group])
    return Node(op, x, filters, r.maybe(bias), group=group, **steps)


@writer
def pool(r):
    op, rank = r.one("MaxPool", "AveragePool", "LpPool", "GlobalAveragePool"), r.one(1, 2, 2, 3)
    x = r.given([r.size(1, 3), r.size(1, 4), *(r.size(5, 11) for _ in range(rank))])
    if op == "GlobalAveragePool":
        return Node(op, x)
    steps = window(r, rank)
    steps["ceil_mode"] = None if steps["auto_pad"] else r.one(0, 1)
    if steps["auto_pad"]:  # ONNX Runtime crops where a stride is wider than the window
        steps["strides"] = [r.randint(1, n) for n in steps["kernel_shape"]]
    if op == "MaxPool":
        return Node(op, x, outputs=r.one(1, 2), storage_order=r.one(0, 1), **steps)
    counts_padding = 0 if steps["ceil_mode"] and steps["dilations"] else r.one(0, 1)
    own = {"p": r.one(1, 2, 3)} if op == "LpPool" else {"count_include_pad": counts_padding}
    return Node(op, x, **own, **steps)


@writer
def norms(r):
    op = r.one("Layer", "Instance", "Batch", "Group", "RMS", "Lp", "LRN")
    x = r.given([r.size(), 6, *r.shape(1, 2, low=2)])
    x.values += r.one(0, 10)
    vectors, shape = [r.weights([6]) for _ in range(3)], x.values.shape
    name, epsilon = f"{op}Normalization", r.one(1e-5, 0.1)
    if op in ("Layer", "RMS"):
        axis = r.axis(len(shape))
        own = [r.given(shape[axis:]) for _ in range(1 + (op == "Layer"))]
        outputs = r.one(1, 3) if op == "Layer" else 1
        return Node(name, x, *own, axis=axis, epsilon=epsilon, outputs=outputs, opset=23)
    if op == "Batch":
        return Node(name, x, *vectors, abs(vectors[0]), epsilon=epsilon)
    if op == "Lp":
        return Node(name, x, axis=r.axis(len(shape)), p=r.one(1, 2))
    if op == "LRN":
        return Node(op, x, size=r.one(1, 3, 5), alpha=0.1, beta=r.one(0.5, 0.75))
    return Node(
        name, x, *vectors[:2], epsilon=epsilon, num_groups=r.one(2, 3) if op == "Group" else None
    )


@writer
def resize(r):
    mode, shape = (
        r.one("nearest", "linear", "cubic"),
        [r.size(1, 2), 2, r.size(4, 12), r.size(4, 12)],
    )
    transform = r.one("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
    attributes = {"mode": mode, "coordinate_transformation_mode": transform}
    if mode == "nearest":  # ONNX Runtime rounds positions to float32, so ties must be exact there
        attributes["nearest_mode"] = r.one(
            "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
        )
        attributes["coordinate_transformation_mode"] = r.one("half_pixel", "asymmetric")
        scales = [1, 1, r.one(0.5, 2, 4, 3), r.one(0.25, 2, 1.5)]
        return Node("Resize", r.given(shape), None, np.float32(scales), **attributes)
    if mode == "cubic":
        attributes |= {"cubic_coeff_a": r.one(-0.5, -0.75), "exclude_outside": r.one(0, 1)}
    if r.one(0, 1):
        sizes = ints([r.randint(2, 15), r.randint(2, 15)])
        return Node("Resize", r.given(shape), None, None, sizes, axes=[2, 3], **attributes)
    scales = np.float32([1, 1, r.one(0.6, 1.7, 2), r.one(0.5, 2, 3)])
    return Node("Resize", r.given(shape), None, scales, **attributes)


@writer
def sampling(r):
    x, batch = r.given([2, 4, r.size(4, 9), r.size(4, 9)]), 2
    if r.one(0, 1):
        options = {"align_corners": r.one(0, 1), "mode": r.one("nearest", "linear", "cubic")}
        padding = r.one("zeros", "border", "reflection")
        return Node(
            "GridSample", x, r.given([batch, *r.shape(2, 2), 2]), padding_mode=padding, **options
        )
    count = r.size()
    corners = np.sort(r.data.uniform(-1, 7, (count, 2, 2)), 1).reshape(count, 4).astype("f4")
    return Node(
        *("RoiAlign", x, Given(corners), r.indices([count], batch, signed=False)),
        output_height=r.one(1, 3),
        output_width=2,
        sampling_ratio=r.one(0, 2),
        spatial_scale=r.one(1.0, 0.5),
        coordinate_transformation_mode=r.one("half_pixel", "output_half_pixel"),
    )


@writer
def recurrent(r):
    op, direction = r.one("RNN", "GRU", "LSTM"), r.one("forward", "reverse", "bidirectional")
    gates, sides = {"RNN": 1, "GRU": 3, "LSTM": 4}[op], 1 + (direction == "bidirectional")
    steps, batch, (width, units) = r.size(), r.size(1, 4), r.some(2, 1, 9)
    rows, state = gates * units, [sides, batch, units]
    inputs = [r.given([steps, batch, width])]
    inputs += (r.weights([sides, rows, n]) / 2 for n in (width, units))
    lengths = Given(r.data.integers(1, steps + 1, batch, np.int32))
    inputs += map(r.maybe, (r.weights([sides, 2 * rows]), lengths, r.given(state)))
    if op == "LSTM":
        inputs += r.maybe(r.given(state)), r.maybe(r.weights([sides, 3 * units]))
    usual = {"RNN": [], "GRU": ["Sigmoid"], "LSTM": ["Sigmoid", "Tanh"]}[op]
    return Node(
        *(op, *inputs),
        outputs=2 + (op == "LSTM"),
        direction=direction,
        hidden_size=units,
        clip=r.maybe(0.7),
        activations=r.maybe([*usual, "Softsign"] * sides),
        linear_before_reset=r.one(0, 1) if op == "GRU" else None,
        input_forget=r.one(0, 0, 1) if op == "LSTM" else None,
    )


@writer
def quantisation(r):
    op, dtype = r.one("Quantize", "Dequantize", "DynamicQuantize"), r.one("int8", "uint8", "int16")
    shape = [r.size(), 10, r.size()]
    if op == "DynamicQuantize":
        return Node("DynamicQuantizeLinear", r.given(shape), outputs=3, levels=1)
    own, block = r.one(([], None), ([10], None), ([shape[0], 3, shape[2]], 4))
    draw = r.given if block else r.weights
    scale, zero = draw(own), r.maybe(draw(own, dtype))
    values = scale.values if block else scale
    values[...] = abs(values) / 50 + 1e-3
    x = r.given(shape, "float32" if op == "Quantize" else dtype)
    return Node(f"{op}Linear", x, scale, zero, block_size=block, axis=r.one(1, -2))


@writer
def integer_products(r):
    op, left = (
        r.one("MatMulInteger", "QLinearMatMul", "ConvInteger", "QLinearConv"),
        r.one("u1", "i1"),
    )
    right, steps, count = r.one(left, "i1"), {}, r.randint(2, 20)
    if "Conv" in op:
        steps = window(r, 2) | {"group": r.one(1, count)}
        x = r.given([r.size(1, 2), 2 * steps["group"], r.size(5), r.size(5)], left)
        w = r.weights([count, 2, *steps["kernel_shape"]], right)
    else:
        x, w = r.given([*r.shape(1, 2), 37], left), r.weights([37, count], right)
    w //= 2  # some of ONNX Runtime's kernels saturate pairs of products at 16 bits
    own = [] if op == "ConvInteger" else r.one([], [count])
    p, q = r.weights([], left), np.full(own, r.one(0, 5), right)
    if "Integer" in op:
        return Node(op, x, w, r.maybe(p), r.maybe(q), **steps)
    scales = np.float32(0.02), np.asarray(abs(r.weights(own)) / 100 + 1e-3, "f4"), np.float32(0.3)
    bias = [r.maybe(r.weights([count], "int32") * 99)] if steps else []
    return Node(op, x, scales[0], p, w, scales[1], q, scales[2], p, *bias, levels=1, **steps)


@writer
def attention(r):
    # ONNX Runtime hides no key from a single query, though the specification does.
    batch, rows, new, shared = r.size(1, 3), r.size(2, 40), r.size(1, 40), r.one(1, 2)
    heads, (width, values), past = shared * r.one(1, 3), r.some(2, 4, 20), r.maybe(r.size())
    shapes = [[heads, rows, width], [shared, new, width], [shared, new, values]]
    counts = r.one({}, {"q_num_heads": heads, "kv_num_heads": shared})
    operands = [r.given([batch, n, h * d] if counts else [batch, h, n, d]) for h, n, d in shapes]
    mask = r.given(
        [*r.one([], [batch, 1], [batch, heads]), rows, new + (past or 0)], r.one("f4", "?")
    )
    mask.values[..., 0] = 1
    pasts = [r.given([batch, shared, past, d]) for d in (width, values)] if past else []
    options = {"is_causal": r.one(0, 1), "scale": r.maybe(0.3), "softcap": r.maybe(2.0), **counts}
    return Node(
        "Attention", *operands, r.maybe(mask), *pasts, outputs=1 + len(pasts), opset=23, **options
    )


@writer
def fourier(r):
    x = r.given([r.size(1, 3), 40, r.one(1, 2)])
    onesided = r.one(0, 1) if x.values.shape[-1] == 1 else 0
    if r.one(0, 1):
        return Node("DFT", x, r.maybe(ints(r.randint(30, 50))), onesided=onesided, opset=17)
    length = r.randint(4, 20)
    own = ints(r.randint(1, 6)), r.maybe(r.weights([length])), ints(length)
    return Node("STFT", r.given([r.size(1, 3), r.size(20, 50), 1]), *own, onesided=onesided)
