"""The untuned kernels of products and a convolution as production models have them.

They are small everywhere but on a real GPU.
"""

import pytest

import einsmith as es

torch = pytest.importorskip("torch")

MM = "c[M, N] +=! a[M, K] * b[K, N]"
CONV = "y[N, F, H, W] +=! x[N, C, H + R, W + S] * w[F, C, R, S]"


class Bench:
    def __init__(self, target):
        self.target = target
        self.device = "cuda" if target.is_gpu else "cpu"
        self.generator = torch.Generator(self.device).manual_seed(3)

    def sizes(self, full, small):
        return full if self.target.is_gpu else small

    def random(self, *shape, dtype=torch.bfloat16):
        return torch.randn(shape, generator=self.generator, device=self.device).to(dtype)

    def check(self, result, expected, dtype=torch.bfloat16, accumulation=1e-5):
        """Within one rounding of `dtype`, and the accumulator's error on the largest value."""
        assert result.dtype == dtype and result.shape == expected.shape
        if expected.numel():
            slack = accumulation * expected.abs().max().item()
            eps = torch.finfo(dtype).eps
            torch.testing.assert_close(result.double(), expected, rtol=eps, atol=slack)


@pytest.fixture
def bench(target):
    return Bench(target)


def test_a_product_with_dynamic_rows(bench, builds):
    m, k, n = bench.sizes((2240, 256, 2048), (70, 32, 64))
    op, b = bench.target.op(MM, dynamic={"a": [0]}), bench.random(k, n)
    for rows in (m, *bench.sizes((1024, 2345), (32, 75)), 1, 0):
        a = bench.random(rows, k)
        bench.check(op(a, b), a.double() @ b.double())
    assert len(builds) == 1


@pytest.mark.parametrize("transposed", [False, True])
def test_a_product(bench, transposed):
    m, k, n = bench.sizes((2240, 256, 2048), (70, 32, 64))
    a, b = bench.random(m, k), bench.random(n, k).T if transposed else bench.random(k, n)
    bench.check(bench.target.op(MM)(a, b), a.double() @ b.double())


@pytest.mark.parametrize("bias", ["M, N", "N", "M, 0"])
def test_addmm(bench, bias):
    m, k, n = bench.sizes((4096, 224, 2048), (64, 28, 32))
    shape = {"M, N": (m, n), "N": (n,), "M, 0": (m, 1)}[bias]
    a, b, c = bench.random(m, k), bench.random(k, n), bench.random(*shape)
    text = f"p[M, N] +=! a[M, K] * b[K, N]; y[M, N] = alpha * p[M, N] + beta * c[{bias}]"
    y = bench.target.op(text)(a=a, b=b, c=c, alpha=0.5, beta=-2.0)
    product = 0.5 * a.double() @ b.double()
    bench.check(y, product - 2 * c.double(), accumulation=2**-8)  # `p` may be rounded


def test_a_batched_product(bench):
    count, m, k, n = bench.sizes((16, 2240, 256, 2048), (3, 35, 16, 32))
    a, b = bench.random(count, m, k), bench.random(count, k, n)
    c = bench.target.op("c[B, M, N] +=! a[B, M, K] * b[B, K, N]")(a, b)
    bench.check(c, a.double() @ b.double())


@pytest.mark.parametrize("row_wise", [False, True])
@pytest.mark.parametrize("biased", [False, True])
def test_a_scaled_float8_product(bench, row_wise, biased):
    m, k, n = bench.sizes((2240, 256, 2048), (33, 64, 32))
    a, b = (bench.random(rows, k, dtype=torch.float8_e4m3fn) for rows in (m, n))
    sa, sb = (bench.random(*[rows][: int(row_wise)], dtype=torch.float32) for rows in (m, n))
    bias = [bench.random(n)][: int(biased)]
    value = f"p[M, N] * {'sa[M] * sb[N]' if row_wise else 'sa[] * sb[]'}{' + bias[N]' * biased}"
    op = bench.target.op(f"p[M, N] +=! a[M, K] * b[N, K]; y[M, N] = ({value}).cast(bfloat16)")
    expected = (a.double() @ b.double().T) * sa.double().reshape(-1, 1) * sb.double()
    expected += sum(each.double() for each in bias)
    bench.check(op(a, b, sa, sb, *bias), expected, accumulation=2**-9)  # as cuBLAS accumulates


def test_a_channels_last_convolution(bench):
    size, filters = bench.sizes((224, 64), (12, 16))
    x, w = (
        bench.random(*shape, dtype=torch.float32).contiguous(memory_format=torch.channels_last)
        for shape in [(1, 8, size, size), (filters, 8, 7, 7)]
    )
    expected = torch.nn.functional.conv2d(x.double(), w.double())
    bench.check(bench.target.op(CONV)(x, w), expected, torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("dynamic", [None, {"a": [0]}])
def test_a_padded_transposed_operand_of_billions_of_bytes(dynamic):
    rows, depth = 50257, 32768
    a = torch.randn(depth, 50304, device="cuda", dtype=torch.float16).T[:rows]
    b = torch.randn(depth, 768, device="cuda", dtype=torch.float16)
    assert a.stride() == (1, 50304)
    c = es.op(MM, dynamic=dynamic)(a, b)
    for part in (slice(0, 200), slice(25_000, 25_200), slice(rows - 200, rows)):
        expected = a[part].double() @ b.double()
        # The matrix unit truncates its running sum 2,048 times, at magnitudes of several hundred.
        torch.testing.assert_close(c[part].double(), expected, rtol=2**-10, atol=2048 * 2**-13)
