"""Graphs of several nodes against ONNX Runtime: sizes, functions, control flow and fusion."""

import pickle
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import einsmith as es
from einsmith.api import model_build
from tests.onnx.long_graphs import STEPS, long_model
from tests.onnx.models import assert_alike, check, parsed, reference

random = np.random.default_rng(0)


def normal(*shape, dtype=np.float32):
    return random.standard_normal(shape).astype(dtype)


@pytest.fixture
def builds(monkeypatch):
    """The graph of each build."""
    graphs, real = [], model_build._import

    def noted(*args):
        builder, graph = real(*args)
        graphs.append(graph)
        return builder, graph

    monkeypatch.setattr(model_build, "_import", noted)
    return graphs


NUMBERS = {"zero": [0], "one": [1], "two": [2], "last": [-1], "far": [2**63 - 1]}


def test_shape_arithmetic_costs_no_operation_and_no_new_build(builds):
    model = parsed(
        """g (float[n, m, 8] x) => (float[?, ?, ?] y, int64[3] size) {
            shape = Shape(x)
            n = Slice(shape, zero, one)
            m = Gather(shape, one)
            count = Size(x)
            each = Div(count, n)
            half = Div(each, two)
            size = Concat<axis = 0>(n, two, half)
            rows = Reshape(x, size)
            cut = Slice(rows, m, far, two)
            wanted = Concat<axis = 0>(last, last, last)
            is_open = Equal(wanted, size)
            target = Where(is_open, one, wanted)
            ones = Abs(target)
            wide = Expand(cut, ones)
            y = Tanh(wide)
        }""",
        **NUMBERS,
    )
    check(model, *({"x": normal(*s, 8)} for s in [(2, 5), (3, 4), (4, 9)]), dynamic=True)
    (graph,) = builds
    assert {each.op.name for each in graph.operations} <= {"tanh", "listed_sizes", "clone"}


def test_a_slice_of_a_table_is_built_again_where_it_would_overrun():
    text = "g (float[n] x) => (float[?] y) { n = Shape(x) y = Slice(table, zero, n) }"
    model = parsed(text, table=normal(6), **NUMBERS)
    check(model, *({"x": normal(n)} for n in (3, 6, 9, 1, 0)), dynamic=True)


def test_sizes_that_stop_agreeing_are_an_error():
    text = "g (float[a, b] x, float[c, d] y) => (float[?, ?] z) { z = Add(x, y) }"
    calls = ({"x": normal(3, 4), "y": normal(*shape)} for shape in [(3, 4), (1, 4)])
    model = check(parsed(text), *calls, dynamic=True)
    with pytest.raises(es.Error, match=r"Add.*do not broadcast"):
        model(normal(3, 4), normal(3, 5))


def test_a_size_as_a_float_stays_a_run_time_size(builds):
    text = """g (float[n] x) => (float[n] y) {
        n = Shape(x) f = Cast<to = 1>(n) root = Sqrt(f) y = Div(x, root)
    }"""
    check(parsed(text), {"x": normal(5)}, {"x": normal(11)}, dynamic=True)
    assert len(builds) == 1


@pytest.mark.parametrize(
    ("formula", "is_exact"),
    [
        ("q = Div(f, three) r = Ceil(q)", True),
        ("q = Mul(f, half) r = Add(q, three)", True),
        ("r = Sqrt(f)", False),
    ],
)
def test_a_size_that_is_rounded_from_a_float(builds, formula, is_exact):
    text = f"""g (float[n] x) => (float[?] y) {{
        n = Shape(x) f = Cast<to = 1>(n) {formula} m = Cast<to = 7>(r) y = Slice(x, zero, m)
    }}"""
    model = parsed(text, three=np.float32(3), half=np.float32(0.5), zero=[0])
    check(model, *({"x": normal(n)} for n in (9, 10, 17)), dynamic=True)
    assert (len(builds) == 1) == is_exact


BRANCHES = """y = If(test) <then_branch = t () => (float[?] a) { a = Neg(x) },
                            else_branch = e () => (float[?] b) { b = %s }>"""


def test_if_on_a_size_takes_one_branch_in_each_build(builds):
    body = "n = Shape(x) test = Less(n, five) " + BRANCHES % "Concat<axis = 0>(x, x)"
    model = parsed(f"g (float[n] x) => (float[?] y) {{ {body} }}", five=[5])
    check(model, *({"x": normal(n)} for n in (3, 4, 7, 9)), dynamic=True)
    assert len(builds) == 2


def test_if_on_data_chooses_between_both_results(builds):
    body = "s = ReduceMax(x) test = Less(s, one) " + BRANCHES % "Exp(x)"
    model = parsed(f"g (float[5000] x) => (float[?] y) {{ {body} }}", one=np.float32(1))
    check(model, {"x": normal(5000)}, {"x": -abs(normal(5000))})
    assert len(builds) == 1


def test_a_branch_that_is_not_taken_raises_nothing():
    body = "top = ReduceMax(i) test = Greater(top, two) " + BRANCHES % "Gather(x, i)"
    model = parsed(f"g (float[3] x, int64[3] i) => (float[?] y) {{ {body} }}", **NUMBERS)
    check(model, *({"x": normal(3), "i": np.array([1, top, 0])} for top in (2, 50)))


def test_if_on_a_flag_may_change_the_shape():
    body = BRANCHES % "Concat<axis = 0>(x, x)"
    model = parsed(f"g (float[3] x, bool test) => (float[?] y) {{ {body} }}")
    check(model, *({"x": normal(3), "test": np.array(flag)} for flag in (True, False, True)))


def test_a_loop_over_a_size_with_a_sequence():
    text = """g (float[n, 3] x) => (float[?, ?] y, float[?, ?] rows) {
        shape = Shape(x) n = Gather(shape, first) none = SequenceEmpty()
        total, parts, rows = Loop(n, yes, start, none) <body = b
            (int64 i, bool c, float[3] t, seq(float[3]) s)
            => (bool d, float[3] u, seq(float[3]) z, float[3] r) {
            d = Identity(c) r = Gather(x, i) u = Add(t, r) z = SequenceInsert(s, u)
        }>
        y = ConcatFromSequence<axis = 1, new_axis = 1>(parts)
    }"""
    model = parsed(text, first=0, yes=True, start=normal(3))
    check(model, {"x": normal(4, 3)}, {"x": normal(2, 3)})


def test_a_join_of_many_tensors():
    names = [f"x{at}" for at in range(70)]
    inputs = ", ".join(f"float[2, {1 + at % 3}] {name}" for at, name in enumerate(names))
    model = parsed(
        f"g ({inputs}) => (float[2, ?] y) {{ y = Concat<axis = 1>({', '.join(names)}) }}"
    )
    check(model, {name: normal(2, 1 + at % 3) for at, name in enumerate(names)})


def test_a_scan_in_both_directions():
    text = """g (float[2] h, float[2, 4] x, float[4, 2] z) => (float[2] last, float[2, 4] all) {
        last, all = Scan(h, x, z) <num_scan_inputs = 2, scan_input_axes = [1, 0],
            scan_input_directions = [1, 0], scan_output_axes = [-1], scan_output_directions = [1],
            body = b (float[2] s, float[2] p, float[2] q) => (float[2] t, float[2] u) {
                m = Mul(s, p) t = Add(m, q) u = Neg(t)
            }>
    }"""
    check(parsed(text), {"h": normal(2), "x": normal(2, 4), "z": normal(4, 2)})


def test_functions_take_attributes_defaults_and_absent_inputs():
    text = """g (float[2, 3] x) => (float[2, 3] y, float[2, 3] z) {
        y = local.Twice<slope = 0.5>(x, top)
        z = local.Twice(x)
    }
    <domain: "local", opset_import: ["": 21, "local": 1]>
    Twice <slope> (x, high) => (y) {
        a = local.Once<rate = @slope>(x) b = local.Once(a) y = Clip(b, , high)
    }
    <domain: "local", opset_import: ["": 21]>
    Once <rate: float = 0.25> (x) => (y) { y = LeakyRelu<alpha: float = @rate>(x) }"""
    x = normal(2, 3)
    y, z = es.model(parsed(text, top=np.float32(0.3)))(x)
    np.testing.assert_allclose(y, np.minimum(np.where(x < 0, x / 8, x), 0.3), 1e-6)
    np.testing.assert_allclose(z, np.where(x < 0, x / 16, x), 1e-6)


def test_an_old_opset_with_nodes_out_of_order():
    text = """g (float[2, 3, 4] x) => (float[?, ?, ?, ?] y) {
        a = Clip<min = -0.5>(x) b = Pad<pads = [0, 1, 0, 0, 0, 2], value = 3.0>(a)
        c = Slice<starts = [1], ends = [9], axes = [2]>(b) d = Softmax(c)
        e = Unsqueeze<axes = [0]>(d) y = Upsample(e, scales)
    }"""
    model = parsed(text, opset=9, scales=np.float32([1, 1, 2, 3]))
    model.graph.node.reverse()
    check(model, {"x": normal(2, 3, 4)})


def test_an_initializer_that_is_an_input_may_be_given():
    model = parsed("g (float[3] x, float[3] w) => (float[3] y) { y = Mul(x, w) }", w=normal(3))
    ours = check(model, {"x": normal(3)}, {"x": normal(3), "w": normal(3)})
    assert ours.inputs == ("x",)
    x = normal(3)
    assert_alike(pickle.loads(pickle.dumps(ours))(x), reference(model, {"x": x}))


def test_a_sparse_initializer():
    model = parsed("g (float[2, 3] x) => (float[2, 3] y) { y = Add(x, w) }")
    values = numpy_helper.from_array(np.float32([4, 5]), "w")
    places = numpy_helper.from_array(np.int64([[0, 2], [1, 0]]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [2, 3]))
    check(model, {"x": normal(2, 3)})


def test_an_index_from_data_that_is_out_of_range_raises():
    model = es.model(parsed("g (int64[2] i) => (float[2] y) { y = Gather(w, i) }", w=normal(5)))
    with pytest.raises(IndexError):
        model(np.array([-6, 1]))


def test_four_bit_weights_by_blocks(tmp_path):
    text = """g (float[3, 64] x) => (float[3, 5] y) {
        w = DequantizeLinear<axis = 0, block_size = 16>(levels, scales, zeros) y = MatMul(x, w)
    }"""
    int4 = helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4)
    levels, zeros = (random.integers(-8, 8, (n, 5)).astype(int4) for n in (64, 4))
    model = parsed(text, levels=levels, zeros=zeros, scales=normal(4, 5))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    check(tmp_path / "m.onnx", {"x": normal(3, 64)})


def encoder_layer(dtype, is_safe):
    """As PyTorch's exporters write it for opset 14."""
    text = """g (T[n, s, 128] x, T[n, 1, 1, s] mask) => (T[n, s, 128] y) {
        mean = ReduceMean<axes = [-1]>(x) gaps = Sub(x, mean) squares = Pow(gaps, two)
        variance = ReduceMean<axes = [-1]>(squares) kept = Add(variance, small) root = Sqrt(kept)
        unit = Div(gaps, root) normed = Mul(unit, gain)
        rows = Shape<end = 2>(x) by_head = Concat<axis = 0>(rows, heads) flat = Shape(x)
        all = MatMul(normed, w) q0, k0, v0 = Split<axis = -1>(all)
        q1 = Reshape(q0, by_head) k1 = Reshape(k0, by_head) v1 = Reshape(v0, by_head)
        q = Transpose<perm = [0, 2, 1, 3]>(q1) k = Transpose<perm = [0, 2, 3, 1]>(k1)
        v = Transpose<perm = [0, 2, 1, 3]>(v1)
        products = MatMul(q, k) scaled = Div(products, eight) scores = Add(scaled, mask)
        shares = Softmax<axis = -1>(scores) is_nan = IsNaN(shares) safe = Where(is_nan, nil, shares)
        mixed = MatMul(WEIGHTS, v) back = Transpose<perm = [0, 2, 1, 3]>(mixed)
        joined = Reshape(back, flat) h = MatMul(joined, u)
        a = Div(h, sqrt2) e = Erf(a) f = Add(e, one) m = Mul(h, f) y = Mul(m, half)
    }"""
    numbers = {
        "two": 2,
        "small": 1e-5,
        "eight": 8,
        "nil": 0,
        "sqrt2": 2**0.5,
        "one": 1,
        "half": 0.5,
    }
    floats = {
        **numbers,
        "gain": normal(128),
        "w": normal(128, 384) / 11,
        "u": normal(128, 128) / 11,
    }
    text = re.sub(r"\bT\b", "float" if dtype == "float32" else dtype, text)
    text = text.replace("WEIGHTS", "safe" if is_safe else "shares")
    return parsed(text, 15, heads=[2, 64], **{n: np.asarray(x, dtype) for n, x in floats.items()})


@pytest.mark.sampled(2)
@pytest.mark.parametrize("is_safe", [False, True])
@pytest.mark.parametrize(("where", "dtype"), [("cpu", "float32"), ("cuda:sm_90", "float16")])
def test_written_out_layers_reach_the_fused_kernels(where, dtype, is_safe):
    model = es.model(encoder_layer(dtype, is_safe), target=where, dynamic=True)
    text = model.explain(es.Spec(dtype, (8, 256, 128)), es.Spec(dtype, (8, 1, 1, 256)))
    assert re.findall(r"^  (\w+) -> ", text, re.MULTILINE) == [
        "reduce",
        "contract",
        "chain",
        "contract",
    ]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("is_safe", [False, True])
def test_written_out_layers_are_right_with_a_row_that_is_masked_throughout(target, is_safe):
    proto, mask = encoder_layer("float32", is_safe), np.zeros((2, 1, 1, 9), np.float32)
    mask[0, ..., 6:] = mask[1] = -np.inf
    x = normal(2, 9, 128) + 3
    y = es.model(proto, target=target.name, dynamic=True)(target.put(x), target.put(mask))
    assert_alike(target.get(y), reference(proto, {"x": x, "mask": mask}))


def test_quantised_layers_that_differ_in_their_scales_share_kernels():
    layers = (
        f"q{i} = QuantizeLinear(x{i}, s{i}, z) d{i} = DequantizeLinear(q{i}, s{i}, z) "
        f"e{i} = DequantizeLinear<axis = 1>(w{i}, t{i}) x{i + 1} = MatMul(d{i}, e{i})"
        for i in range(8)
    )
    stored = {f"s{i}": np.float32(0.03 + i / 1000) for i in range(8)}
    stored |= {f"t{i}": abs(normal(64)) / 600 for i in range(8)}
    stored |= {f"w{i}": random.integers(-127, 128, (64, 64), np.int8) for i in range(8)}
    text = f"g (float[32, 64] x0) => (float[32, 64] x8) {{ {' '.join(layers)} }}"
    text = es.model(parsed(text, z=np.uint8(128), **stored)).explain(normal(32, 64))
    assert int(re.search(r"(\d+) distinct programs", text)[1]) <= 4


def test_layers_that_differ_in_one_number_share_kernels():
    layers = (
        f"c{i} = Constant<value_float = {0.3 + i / 99}>() "
        f"m{i} = MatMul(x{i}, w) x{i + 1} = Mul(m{i}, c{i})"
        for i in range(20)
    )
    text = f"g (float[32, 64] x0) => (float[32, 64] x20) {{ {' '.join(layers)} }}"
    x = normal(32, 64)
    assert "\n1 distinct programs" in check(parsed(text, w=normal(64, 64) / 4), {"x0": x}).explain(
        x
    )


def test_a_long_pointwise_chain_is_cut_into_programs_that_repeat():
    text = es.model(long_model(STEPS["branches"], 1000)).explain(normal(4, 16))
    uses = [*map(int, re.findall(r"used (\d+) time", text))]
    assert len(uses) <= 3 and sum(uses) >= 6


@pytest.mark.slow
def test_it_needs_no_pytorch(tmp_path):
    onnx.save(parsed("g (float[n] x) => (float[n] y) { y = Relu(x) }"), tmp_path / "m.onnx")
    script = (
        "import sys; sys.modules['torch'] = None; import numpy as np, einsmith as es;"
        "print(es.model(sys.argv[1], dynamic=True)(np.float32([-1, 2])))"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", script, tmp_path / "m.onnx"]) == b"[0. 2.]\n"
    )
