"""What the vendor library is given, and that it gives the program's result."""

import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch

import einsmith as es
from benchmarks.accuracy import accuracy, exact_result
from benchmarks.row import make_op
from benchmarks.suite import select, workloads
from einsmith.reference.sampling import expect

PRODUCT = "c[M, N] +=! a[M, K] * b[K, N]"
SDPA = "scaled_dot_product_attention"
random = np.random.default_rng(0)


def normal(*shape, dtype=np.float32):
    return random.standard_normal(shape).astype(dtype)


def calls(op, *arguments):
    """The library's operators in order, with `ours` for each run of generated kernels."""
    launches = op._variant(*arguments).plan[1].launches
    names = [source.name if source.language == "aten" else "ours" for source in launches]
    return " ".join(n for i, n in enumerate(names) if n != "ours" or names[i - 1 : i] != ["ours"])


def check(op, *arguments):
    program = op._variant(*arguments).program
    wanted = expect(program, dict(zip(op.inputs, arguments, strict=True)))
    results = op(*arguments)
    for name, result in zip(op.outputs, results if len(op.outputs) > 1 else [results], strict=True):
        assert isinstance(result, np.ndarray) and result.flags.c_contiguous
        assert result.shape == wanted[name].value.shape and wanted[name].accepts(result).all()


SUITE = {
    "mm": "mm_square mm_512_f32 mm_short_k mm_ragged linear_skinny gemv",
    "addmm": "addmm",
    "bmm": "bmm",
    "_scaled_mm": "scaled_mm_f8",
    "_int_mm": "mm_int8",
    "convolution": "conv_3x3_nhwc conv_7x7_f32 conv_1x1_hd_f32 conv1d conv2d_batch1 conv2d_stem"
    " conv3d conv_dilated conv_transposed conv_grouped conv_depthwise conv_per_sample",
    SDPA: "attention attention_causal",
    "addmm ours": "linear_gelu",
    "mm mm ours": "swiglu",
    "ours mm": "contraction_4d linear_int4",
    "ours mm ours": "conv_capsule",
    "convolution ours": "conv_bias_add_relu",
    "bmm ours bmm": "attention_window_softcap",
}
ROWS = [(name, wanted) for wanted, names in SUITE.items() for name in names.split()]


@pytest.mark.sampled(2)
@pytest.mark.mostly_slow(3)
@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("name", "wanted"), ROWS)
def test_suite_programs_become_the_calls_that_eager_makes(name, wanted, place):
    (full,) = select(workloads("gpu"), [name])
    specs = [es.Spec(*spec) for spec in full.inputs.values()]
    assert calls(make_op(full, "cuda:sm_90", providers="aten"), *specs) == wanted
    (row,) = select(workloads("small", "float16" if place == "cuda" else None), [name])
    op, inputs = make_op(row, place, providers="aten"), row.sample(place)
    assert accuracy(op(*inputs), exact_result(row, inputs), op._variant(*inputs).program).is_right


ATTENTION = """
    s[i, h, j] +=! key[j, h // 2, e] * query[i, h, e] / sqrt(e.val())
    t[h, i, j] = -inf if j > i else s[i, h, j]
    m[h, i] >=! t[h, i, j]
    u[i, h, e] +=! value[j, h // 2, e] * exp(t[h, i, j] - m[h, i])
    total[i, h] +=! exp(t[h, i, j] - m[h, i])
    y[i, h, e] = u[i, h, e] / total[i, h]
"""
KQV = normal(9, 2, 8), normal(9, 4, 8), normal(9, 2, 8)
PADDED = "y[N, K, P] +=! w[K, C, R] * x[N, C, {}].pad({}) where P in {}"
WX = normal(4, 3, 3), normal(2, 3, 11)


@pytest.mark.sampled(2)
@pytest.mark.mostly_slow(3)
@pytest.mark.parametrize(
    ("text", "arguments", "wanted"),
    [
        ("z[j, i] +=! v[s, j] * u[i, s]", [normal(5, 6), normal(7, 5)], "mm"),
        ("z[] +=! u[i] * v[i]", [normal(9), normal(9)], "mm"),
        (PRODUCT, [normal(7, 5)[::-1], normal(5, 12)[:, ::2]], "ours mm"),
        (PRODUCT, [normal(7, 0), normal(0, 3)], "mm"),
        (PRODUCT, [normal(0, 4), normal(4, 3)], "mm"),
        (PRODUCT, [normal(7, 5, dtype=ml_dtypes.bfloat16), normal(5, 3)], "ours mm"),
        (
            PRODUCT,
            [
                normal(7, 16, dtype=ml_dtypes.float8_e4m3fn),
                normal(16, 16, dtype=ml_dtypes.float8_e4m3fn),
            ],
            "ours mm",
        ),
        (
            PRODUCT,
            [random.integers(-99, 99, shape, np.int8) for shape in [(7, 5), (5, 3)]],
            "ours _int_mm",
        ),
        (PRODUCT + " * s[K] / 4", [normal(7, 5), normal(5, 3), normal(5)], "ours mm"),
        ("y[N, K, P] +=! x[N, C, P] * w[K, C]", [normal(2, 3, 5), normal(4, 3)], "bmm"),
        (
            f"{PRODUCT}; y[N, M] = s * d[M] + c[M, N] * t",
            [normal(7, 5), normal(5, 3), 0.5, normal(7), 3],
            "addmm",
        ),
        (
            f"{PRODUCT}; y[M, N] = c[M, N] + s * d[N]",
            [normal(7, 5), normal(5, 2), 0.0, np.float32([1, np.nan])],
            "addmm",
        ),
        (f"{PRODUCT}; y[M, N] = c[M, N] + c[M, 0]", [normal(7, 5), normal(5, 3)], "mm ours"),
        (
            f"{PRODUCT}; y[M, N] = c[M, N] + d[N] where M in 3",
            [normal(7, 5), normal(5, 3), normal(3)],
            "mm ours",
        ),
        (
            f"{PRODUCT}; y[I, N] = c[k[I], N]",
            [normal(7, 5), normal(5, 3), np.array([6, 0])],
            "mm ours",
        ),
        (PADDED.format("P * 2 + R - 1", 0, 4), WX, "convolution"),
        (PADDED.format("P + R - 2", 0, 11), WX, "convolution"),
        (PADDED.format("P - R + 1", 0, 11), WX, "convolution"),
        (PADDED.format("P + R", 0, 11), WX, "ours mm ours"),
        (PADDED.format("P + R - 1", 1, 11), WX, "ours mm ours"),
        (PADDED.format("(P + R) // 2", 0, 20), WX, "ours mm ours"),
        (
            PADDED.format("P + R - 1", 0, 11) + "; z[N, K, P] = b[K] + y[N, K, P]",
            [*WX, normal(4)],
            "convolution",
        ),
        ("y[P] +=! x[P + R] * w[R]", [normal(20), normal(4)], "convolution"),
        (ATTENTION, KQV, SDPA),
        (ATTENTION.replace("j > i", "j > i + 1"), KQV, None),
        (ATTENTION.replace("total[i, h] +=! exp(t", "total[i, h] +=! exp(2 * t"), KQV, None),
    ],
)
def test_structure_decides_and_spelling_does_not(text, arguments, wanted):
    op = es.op(text, providers="aten")
    assert calls(op, *arguments) == wanted if wanted else SDPA not in calls(op, *arguments)
    check(op, *arguments)


def test_an_intermediate_that_is_an_output_is_kept():
    op = es.op(f"{PRODUCT}; y[M, N] = c[M, N] + d[N]", outputs=["c", "y"], providers="aten")
    check(op, normal(7, 5), normal(5, 3), normal(3))


def test_out_is_filled_where_the_library_makes_its_own_result():
    op, out = es.op(PADDED.format("P + R - 1", 0, 11), providers="aten"), normal(11, 4, 2).T
    assert op(*WX, out=out) is out
    np.testing.assert_array_equal(out, op(*WX))


def test_an_index_out_of_bounds_after_a_library_call_is_reported():
    op = es.op(f"{PRODUCT}; y[I, N] = c[k[I], N]", providers="aten")
    with pytest.raises(IndexError):
        op(normal(7, 5), normal(5, 3), np.array([7]))


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_float32_stays_float32_whatever_pytorch_is_told(place):
    a, b = torch.randn(2, 256, 256, device=place)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(place):
            c = es.op(PRODUCT, providers="aten")(a, b)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    torch.testing.assert_close(c.double(), a.double() @ b.double(), atol=2e-4, rtol=0)


def test_float32_stays_float32_when_another_thread_s_call_ends_first(monkeypatch):
    a, b = torch.randn(2, 16, 16)
    op, multiply, seen = es.op(PRODUCT, providers="aten"), torch.mm, []
    op(a, b)
    first_is_in, second_is_in, first_is_out = (threading.Event() for _ in range(3))

    def watched(*args, **options):
        if first_is_in.is_set():
            second_is_in.set()
            first_is_out.wait()
        else:
            first_is_in.set()
            second_is_in.wait(0.3)  # in vain, where the calls take turns
        seen.append(torch.backends.mkldnn.matmul.fp32_precision)
        return multiply(*args, **options)

    monkeypatch.setattr(torch, "mm", watched)
    torch.set_float32_matmul_precision("medium")
    try:
        with ThreadPoolExecutor(1) as pool:
            second = pool.submit(lambda: first_is_in.wait(60) and op(a, b))
            try:
                op(a, b)
            finally:
                first_is_out.set()
            second.result()
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen == ["ieee", "ieee"]


@pytest.mark.parametrize(
    ("text", "dtype", "providers", "reasons"),
    [
        (PRODUCT, "float32", ["triton"], ["triton: it makes no kernels for the target cpu"]),
        (
            PRODUCT,
            "int64",
            ["aten", "ck"],
            ["no product in int64", "ck: its instances are for AMD"],
        ),
        ("c[M, N] = a[M, N] + b[M, N]", "float32", ["native", "aten"], ["native", "no product"]),
    ],
)
def test_the_error_says_why_each_provider_stepped_aside(text, dtype, providers, reasons):
    op, x = es.op(text, providers=providers), np.ones((4, 4), dtype)
    for method in (op, op.tune, op.explain):
        with pytest.raises(es.TargetError, match="no provider can run") as raised:
            method(x, x)
        assert all(reason in str(raised.value) for reason in reasons)


def test_the_library_never_runs_unless_it_is_allowed():
    a = normal(8, 8)
    config = es.op(PRODUCT, providers="aten")._variant(a, a).artifact.config
    assert calls(es.op(PRODUCT, providers=["aten", "generated"]), a, a) == "ours"
    assert calls(es.op(PRODUCT, providers=["aten", "generated"], config=config), a, a) == "mm"
    with pytest.raises(es.ProgramError, match="allows only generated"):
        es.op(PRODUCT, config=config)(a, a)
