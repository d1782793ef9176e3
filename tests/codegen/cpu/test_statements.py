"""Each kind of statement, on arrays that end at an unreadable page."""

from dataclasses import replace

import numpy as np
import pytest

from einsmith.ir.build import all_of, apply, cast, const, in_range, minimum, select
from einsmith.ir.dtypes import DTYPES, FLOAT32, INT64
from einsmith.ir.expr import Axis, Combine, Param, Sym, Tensor, ceil_div
from einsmith.lower.tile import Assign, Bind, Check, Dot, Loop, Reduce, Scan, Store, Tile, TileDim
from tests.codegen.cpu.harness import each_device, fenced, kernel, load, run, tensor

RNG = np.random.default_rng(1)


def sample(shape, dtype="float32", at_end=True):
    return fenced(RNG.integers(-9, 9, shape).astype(dtype), at_end)


@pytest.mark.sampled(2)
@pytest.mark.mostly_slow(3)
@each_device
@pytest.mark.parametrize("dtype", ["float32", "int8", "float64"])
@pytest.mark.parametrize("at_end", [False, True])
def test_padded_loads_of_every_step(dtype, at_end, device):
    x, steps = sample(101, dtype, at_end), (1, 2, 3, 4, 5, -1, -2)
    y = fenced(np.zeros((len(steps), 121), dtype))
    block, dim = Axis("block", 6), TileDim("j", 21)
    j, stores = block * 21 + dim, []
    for row, step in enumerate(steps):
        at = j * step + (-3 if step > 0 else 104)
        value = load(tensor("x", x), at, mask=in_range(at, 101), other=row)
        stores.append(
            Store(tensor("y", y), (const(row, INT64), j), value, (dim,), in_range(j, 121))
        )
    run(kernel(*stores, block=block), {"x": x, "y": y}, device)
    for row, step in enumerate(steps):
        at = np.arange(121) * step + (-3 if step > 0 else 104)
        assert (y[row] == np.where((at >= 0) & (at < 101), x[at % 101], row)).all(), step


@each_device
@pytest.mark.parametrize("dtype", ["float32", "int16", "uint8", "float64"])
def test_transposes(dtype, device):
    x, y = sample((45, 70), dtype), fenced(np.zeros((70, 45), dtype))
    block, m, n = Axis("block", 6), TileDim("m", 27), TileDim("n", 32)
    i, j = block // 2 * 27 + m, block % 2 * 32 + n
    mask = all_of([in_range(i, 70), in_range(j, 45)])
    store = Store(tensor("y", y), (i, j), load(tensor("x", x), j, i, mask=mask), (m, n), mask)
    run(kernel(store, block=block), {"x": x, "y": y}, device)
    assert (y == x.T).all()


def test_flattened_dims_with_symbolic_sizes_and_unaligned_data():
    rows, cols, pitch = Sym("rows", 9), Sym("cols", 13), Sym("pitch", 20)
    x = np.frombuffer(bytearray(9 * 20 * 4 + 1), np.float32, offset=1).reshape(9, 20)
    x[...] = RNG.standard_normal(x.shape)
    y = fenced(np.zeros((9, 13), np.float32))
    source, result = (
        Tensor("x", FLOAT32, (rows, cols), (pitch, 1), 1),
        Tensor.dense("y", FLOAT32, (rows, cols)),
    )
    block, dim = Axis("block", ceil_div(rows * cols, 32)), TileDim("at", 32)
    at = block * 32 + dim
    where, mask = (at // cols, at % cols), apply("lt", at, rows * cols)
    value = apply("mul", load(source, *where, mask=mask), Param("scale", FLOAT32))
    made = kernel(Store(result, where, value, (dim,), mask), block=block)
    run(made, {"x": x, "y": y}, sizes={"rows": 9, "cols": 13, "pitch": 20}, scalars=[2])
    assert (y == 2 * x[:, :13]).all()


@pytest.mark.sampled(2)
@each_device
@pytest.mark.parametrize("dtype", ["float32", "int64", "bool"])
def test_reductions_and_scans(dtype, device):
    x = fenced(
        RNG.integers(0 if dtype == "bool" else -9, 2 if dtype == "bool" else 9, (5, 43)).astype(
            dtype
        )
    )
    m, n, kind = TileDim("m", 5), TileDim("n", 43), DTYPES[dtype]
    value, arrays, body = load(tensor("x", x), m, n), {"x": x}, []
    peers = {Combine.SUM: np.add, Combine.MAX: np.maximum, Combine.MIN: np.minimum}
    expected = {}
    for combine, peer in peers.items():
        for dims, result in [
            ((m,), peer.reduce(x, 1, dtype)),
            ((n,), peer.reduce(x, 0, dtype)),
            ((m, n), peer.accumulate(x, 1, dtype)),
        ]:
            name = f"{combine.value}{len(arrays)}"
            tile, expected[name] = Tile(name, dims, kind), result
            arrays[name] = fenced(np.zeros_like(result))
            folded = m if dims == (n,) else n
            body.append((Scan if len(dims) == 2 else Reduce)(tile, combine, value, folded))
            body.append(Store(tensor(name, arrays[name]), dims, tile, dims))
    run(kernel(*body), arrays, device)
    for name, result in expected.items():
        assert (arrays[name] == result).all(), name


@pytest.mark.parametrize("dtype", ["float32", "float16", "int64"])
def test_shared_stores_merge_and_bad_indices_fault(dtype):
    ids = RNG.integers(0, 7, 2000)
    ids[1234] = 2**40
    y = fenced(np.zeros(7, dtype))
    block, dim = Axis("block", 125), TileDim("i", 16)
    at = load(tensor("ids", ids), block * 16 + dim)
    inside = in_range(at, 7)
    store = Store(tensor("y", y), (at,), const(1, DTYPES[dtype]), (dim,), inside, Combine.SUM, True)
    made = kernel(Check(apply("not", inside), (dim,), 2), store, block=block, faults=("a", "b"))
    assert run(made, {"ids": ids, "y": y}) == 2
    assert y.tolist() == np.bincount(ids[ids < 7]).tolist()


def test_a_register_tile_in_a_loop():
    a, b, y = sample((11, 20)), sample((20, 37)), fenced(np.zeros((11, 37), np.float32))
    block, row, k = Axis("block", 9), Axis("row", 3), Axis("k", 20)
    m, n = TileDim("m", 4), TileDim("n", 16)
    i, j = row * 4 + m, block % 3 * 16 + n
    best = Tile("best", (m, n), FLOAT32)
    left = load(tensor("a", a), i, k, mask=in_range(i, 11))
    right = load(tensor("b", b), k, j, mask=in_range(j, 37))
    made = kernel(
        Bind(row, block // 3),
        Assign(best, const(np.inf, FLOAT32)),
        Loop(k, 0, 20, (Assign(best, apply("min", best, apply("add", left, right))),)),
        Store(tensor("y", y), (i, j), best, (m, n), all_of([in_range(i, 11), in_range(j, 37)])),
        block=block,
    )
    run(made, {"a": a, "b": b, "y": y})
    assert (y == (a[:, :, None] + b).min(1)).all()


def product_kernel(a, b, y, instruction="fma", tile=(20, 40, 24), relu=False, **schedule):
    (rows, depth), cols, dtype = a.shape, b.shape[1], DTYPES[y.dtype.name]
    m, n, k = (TileDim(name, size) for name, size in zip("mnk", tile, strict=True))
    across = ceil_div(cols, n.extent)
    block, start = Axis("block", ceil_div(rows, m.extent) * across), Axis("start", depth)
    top, side = block // across * m.extent, block % across * n.extent
    i, j, at = top + m, side + n, start + k
    left = load(tensor("a", a), i, at, mask=all_of([in_range(i, rows), in_range(at, depth)]))
    right = load(tensor("b", b), at, j, mask=all_of([in_range(j, cols), in_range(at, depth)]))
    if relu:
        left = select(apply("lt", left, const(0, dtype)), const(0, dtype), left)
    if instruction == "fma":
        left, right = cast(left, dtype), cast(right, dtype)
    total = Tile("total", (m, n), dtype)
    ends = (
        minimum(rows - top, m.extent),
        minimum(cols - side, n.extent),
        minimum(depth - start, k.extent),
    )
    return kernel(
        Assign(total, const(0, dtype)),
        Loop(start, 0, depth, (Dot(total, left, right, k, instruction, *ends),), k.extent),
        Store(
            tensor("y", y), (i, j), total, (m, n), all_of([in_range(i, rows), in_range(j, cols)])
        ),
        block=block,
        **schedule,
    )


@pytest.mark.sampled(2)
@pytest.mark.mostly_slow(2)
@each_device
@pytest.mark.parametrize(
    ("dtype", "result", "flip_a", "flip_b", "relu"),
    [
        ("float32", "float32", False, False, False),
        ("float32", "float32", True, True, False),
        ("float64", "float64", True, False, True),
        ("float16", "float32", False, True, False),
        ("int8", "int32", True, True, False),
    ],
)
def test_products(dtype, result, flip_a, flip_b, relu, device):
    a = sample((53, 47), dtype).T if flip_a else sample((47, 53), dtype)
    b = sample((91, 53), dtype).T if flip_b else sample((53, 91), dtype)
    y = fenced(np.zeros((47, 91), result))
    run(product_kernel(a, b, y, relu=relu), {"a": a, "b": b, "y": y}, device)
    assert (y == (np.maximum(a, 0) if relu else a).astype(float) @ b.astype(float)).all()


def test_a_padded_window_shorter_than_a_vector():
    x, y = sample(11), fenced(np.zeros((11, 3), np.float32))
    p, r = TileDim("p", 11), TileDim("r", 3)
    value = load(tensor("x", x), p + r - 1, mask=in_range(p + r - 1, 11), other=1)
    run(kernel(Store(tensor("y", y), (p, r), value, (p, r))), {"x": x, "y": y})
    padded = np.pad(x, 1, constant_values=1)
    assert (y == np.lib.stride_tricks.sliding_window_view(padded, 3)).all()


def test_names_cannot_break_the_source():
    names = ["int", "exp", "INT8_MAX", "f32x8", "es_block", "ü*/", "threads", "int64_t", "free"]
    arrays = {name: np.full(9, place, np.float32) for place, name in enumerate(names)}
    dim, first = TileDim("for", 9), tensor("int", arrays["int"])
    value = apply("exp", load(first, dim))
    run(kernel(*(Store(tensor(n, arrays[n]), (dim,), value, (dim,)) for n in names[1:])), arrays)
    assert all((arrays[name] == 1).all() for name in names[1:])


def test_a_long_name_is_not_broken_across_lines():
    name, x, dim = "y" * 60, sample(9), TileDim("i", 9)
    y = np.zeros_like(x)
    store = Store(tensor(name, y), (dim,), load(tensor("x", x), dim), (dim,))
    run(replace(kernel(store), name=name), {name: y, "x": x})
    assert (y == x).all()
