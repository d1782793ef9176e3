"""Each provider set, tuned in and out of process: small on a CPU, and at full size on a GPU."""

from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F

import einsmith as es
from benchmarks.accuracy import accuracy
from einsmith.store.store import default_store
from einsmith.tune.report import describe_providers

PRODUCT = "c[M, N] +=! a[M, K] * b[K, N]"
FLOAT8 = "p[M, N] +=! a[M, K].cast(`float32`) * b[N, K].cast(`float32`)"
BOTH = "generated", "aten"


@dataclass
class Case:
    text: str
    arguments: list
    peer: object
    dynamic: dict | None = None


def make_case(name, place):
    def size(full, small):
        return full if place == "cuda" else small

    def normal(*shape, dtype=torch.bfloat16):
        return torch.randn(shape, device=place).to(dtype)

    m, k, n = size((2240, 256, 2048), (35, 16, 32))
    kind, *details = name.split()
    if kind in ("mm", "dynamic", "transposed"):
        b = normal(n, k).T if kind == "transposed" else normal(k, n)
        return Case(PRODUCT, [normal(m, k), b], torch.mm, {"a": [0]} if kind == "dynamic" else None)
    if kind == "addmm":
        m, k, n = size((4096, 224, 2048), (40, 14, 24))
        index, shape = {"full": ("M, N", (m, n)), "row": ("N", (n,)), "column": ("M, 0", (m, 1))}[
            details[0]
        ]
        text = f"{PRODUCT}; y[M, N] = alpha * c[M, N] + beta * x[{index}]"
        a, b, x = (normal(*each, dtype=torch.float16) for each in ((m, k), (k, n), shape))
        return Case(
            text, [a, b, 0.4, 2.0, x], lambda a, b, s, t, x: torch.addmm(x, a, b, alpha=s, beta=t)
        )
    if kind == "bmm":
        batch = size(16, 3)
        text = "c[B, M, N] +=! a[B, M, K] * b[B, K, N]"
        return Case(text, [normal(batch, m, k), normal(batch, k, n)], torch.bmm)
    if kind == "float8":
        rows, columns, at = (m, n, ("M", "N")) if "rows" in details else (1, 1, (0, 0))
        scaled = f"p[M, N] * sa[{at[0]}, 0] * sb[0, {at[1]}]" + " + bias[N]" * ("bias" in details)
        operands = [normal(each, k, dtype=torch.float8_e4m3fn) for each in (m, n)]
        scales = [normal(*each, dtype=torch.float32) for each in ((rows, 1), (1, columns))]
        arguments = [*operands, *scales, *[normal(n)] * ("bias" in details)]
        text = f"{FLOAT8}; y[M, N] = ({scaled}).cast(`bfloat16`)"
        return Case(text, arguments, lambda a, b, sa, sb, bias=0: a @ b.T * sa * sb + bias)
    if kind == "convolution":
        shapes = size([(1, 8, 224, 224), (64, 8, 7, 7)], [(1, 8, 12, 12), (6, 8, 7, 7)])
        images = [normal(*each, dtype=torch.float32) for each in shapes]
        text = "y[N, K, P, Q] +=! x[N, C, P + R, Q + S] * w[K, C, R, S]"
        return Case(text, [x.to(memory_format=torch.channels_last) for x in images], F.conv2d)
    raise AssertionError(name)


CASES = [
    *("mm", "dynamic", "transposed", "bmm", "convolution"),
    *(f"addmm {bias}" for bias in ("full", "row", "column")),
    *(f"float8 {scales}{bias}" for scales in ("whole", "rows") for bias in ("", " bias")),
]


def assert_right(op, case, arguments):
    wide = [each.double() if torch.is_tensor(each) else each for each in arguments]
    found = accuracy(op(*arguments), case.peer(*wide), op._variant(*arguments).program)
    assert found.is_right, found


def tune_and_check(case, providers, in_process):
    op = es.op(case.text, providers=providers, dynamic=case.dynamic)
    report = op.tune(*case.arguments, trials=len(providers), in_process=in_process)
    assert [trial.detail for trial in report.trials if not trial.is_right] == []
    assert tuple(report.providers) == providers
    assert report.providers[report.provider] == report.seconds
    assert report.seconds <= 1.005 * min(report.providers.values())
    explained = op.explain(*case.arguments)
    assert f"provider: {report.provider}" in explained
    assert len(providers) == 1 or f"providers: {describe_providers(report.providers)}" in explained
    assert_right(op, case, case.arguments)
    if case.dynamic:
        a, b = case.arguments
        built = default_store().usage()
        for rows in (1024, 2345, 1):
            assert_right(op, case, [torch.randn(rows, len(b), device=a.device).to(a.dtype), b])
        assert default_store().usage() == built


@pytest.mark.sampled(3)
@pytest.mark.mostly_slow(6)
@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", CASES)
def test_each_provider_set_matches_eager(name, place):
    case = make_case(name, place)
    for providers in [("generated",), ("aten",), BOTH, *[("triton",)] * (place == "cuda")]:
        tune_and_check(case, providers, in_process=True)


@pytest.mark.slow
@pytest.mark.sampled(3)
@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("providers", [BOTH, ("generated",), ("aten",)])
def test_each_case_matches_eager_when_tuned_out_of_process(providers, place):
    for name in CASES:  # in one test, which keeps its workers
        tune_and_check(make_case(name, place), providers, in_process=False)


@pytest.mark.gpu
@pytest.mark.parametrize("in_process", [True, False])
def test_a_huge_operand_with_padded_columns(in_process):
    a = torch.randn(32768, 50304, device="cuda", dtype=torch.float16).T[:50257]
    b = torch.randn(32768, 768, device="cuda", dtype=torch.float16)
    op = es.op(PRODUCT, providers=BOTH)
    report = op.tune(a, b, trials=2, in_process=in_process)
    assert [trial.detail for trial in report.trials if not trial.is_right] == []
    rows = torch.tensor([*range(0, 50257, 97), 50256], device="cuda")
    for trial in report.trials:
        pinned = es.op(PRODUCT, providers=BOTH, config=trial.config)
        exact = a[rows].double() @ b.double()
        assert accuracy(pinned(a, b)[rows], exact, pinned._variant(a, b).program).is_right


def test_a_provider_that_steps_aside_is_listed_with_its_reason():
    op, x = es.op("y[I] = x[I] + 1", providers=BOTH), torch.ones(9)
    report = op.tune(x, trials=1, in_process=True)
    assert report.provider == "generated" and "no product" in report.providers["aten"]
    assert "aten stepped aside" in str(report) and "aten stepped aside" in op.explain(x)


def test_the_library_beside_triton_kernels():
    case = make_case("addmm row", "cpu")
    case.text = case.text.replace("y[M, N] =", "h[M, N] =") + "; y[M, N] = max(h[M, N], 0)"
    op = es.op(case.text, providers=("triton", "aten"), target="cuda:interpreter")
    report = op.tune(*case.arguments, trials=2, in_process=True)
    assert [(t.provider, t.is_right) for t in report.trials] == [("triton", True), ("aten", True)]
