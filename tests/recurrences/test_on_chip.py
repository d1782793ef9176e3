"""Recurrences whose state stays on the chip: their followers, schedules, and what they store."""

import json
import random as chance

import ml_dtypes
import numpy as np
import pytest

import einsmith as es
from einsmith.autodiff.derive import saving
from einsmith.compiler.config import Config
from einsmith.language.parse import parse
from einsmith.plan.cost import size_in_bytes
from tests.codegen.simt.shim import shimmed
from tests.programs.case import Case
from tests.programs.trial import Trial
from tests.recurrences.backward import gradient_case
from tests.recurrences.cases import EXAMPLES, Example, looped

random = np.random.default_rng(0)

MAMBA = """
    h[B, T, D, N] = exp(dt[B, T, D] * a[D, N]) * h[B, T - 1, D, N].pad(0) +
        dt[B, T, D] * b[B, T, N] * u[B, T, D]
    s[B, T, D] +=! h[B, T, D, N] * c[B, T, N]
    y[B, T, D] = (s[B, T, D] + u[B, T, D] * skip[D]) * silu(z[B, T, D])
"""
_MAMBA = {"dt": "btk", "a": "kv", "b": "btv", "u": "btk", "c": "btv", "skip": "k", "z": "btk"}
_ALONG = MAMBA.replace("B, T, D]", "B, D, T]").replace("B, T, N]", "B, N, T]")
PROGRAMS = {
    "mamba": Example(MAMBA, _MAMBA, None),
    "mamba_along_steps": Example(
        _ALONG,
        {name: own[:1] + own[:0:-1] if "t" in own else own for name, own in _MAMBA.items()},
        None,
    ),
    "mamba_in_groups": Example(
        """
        h[T, D, N] = exp(dt[T, D] * a[D, N]) * h[T - 1, D, N].pad(0) +
            u[T, D] * b[T, D // 2, N]
        y[T, D] +=! h[T, D, N] * c[T, D // 2, N]
        """,
        {"dt": "tk", "a": "kv", "u": "tk", "b": "tgv", "c": "tgv"},
        None,
    ),
    "three_states": Example(
        """
        m[T, K] = max(m[T - 1, K].pad(-9) + w[K], k[T, K])
        fade[T, K] = exp(m[T - 1, K].pad(-9) + w[K] - m[T, K])
        top[T, K] = fade[T, K] * top[T - 1, K].pad(0) + exp(k[T, K] - m[T, K]) * v[T, K]
        bottom[T, K] = fade[T, K] * bottom[T - 1, K].pad(0) + exp(k[T, K] - m[T, K])
        y[T, K] = top[T, K] / bottom[T, K]
        """,
        {"w": "k", "k": "tk", "v": "tk"},
        None,
    ),
    "delta_rule": EXAMPLES["delta_rule"],
    "gated_delta_rule": Example(
        """
        old[B, T, K, V] = sigmoid(g[B, T]) * s[B, T - 1, K, V].pad(s0[K, V])
        seen[B, T, V] +=! k[B, T, K] * old[B, T, K, V]
        s[B, T, K, V] = old[B, T, K, V] + k[B, T, K] * (v[B, T, V] - seen[B, T, V]) / 8
        o[B, T, V] +=! q[B, T, K] * s[B, T, K, V]
        """,
        {"g": "bt", "s0": "kv", "k": "btk", "v": "btv", "q": "btk"},
        None,
    ),
    "reverse_second_order": Example(
        """
        h[B, K, T] = tanh(a[B, K, T] * h[B, K, T + 1].pad(1) - h[B, K, T + 2].pad(0) / 4 + x[K, T])
        y[B, K] +=! h[B, K, T] ** 2
        """,
        {"a": "bkt", "x": "kt"},
        None,
    ),
}


def case_of(name, dtype="float32", is_backward=False, **sizes):
    example = PROGRAMS[name]
    arguments = example.arguments(random, dtype, g=sizes.get("k", 6) // 2, **sizes)
    if "dt" in arguments:
        arguments |= {"dt": abs(arguments["dt"]), "a": -abs(arguments["a"])}
    case = Case(example.text, list(parse(example.text).outputs), arguments, {}, {})
    return gradient_case(case, random) if is_backward else case


def check(target, case, schedules=0):
    own = (target.name, target.providers, target.put, target.get)
    Trial(case, chance.Random(0), *own).check(schedules)


def variant_of(case, target, **options):
    specs = {name: es.Spec(v.dtype.name, v.shape) for name, v in case.arguments.items()}
    return es.op(case.text, outputs=case.outputs, target=target, **options)._variant(specs)


@pytest.mark.every_target
@pytest.mark.mostly_slow(4)
@pytest.mark.sampled(11)
@pytest.mark.parametrize("is_backward", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_both_passes_agree_with_the_reference(target, name, is_backward):
    check(target, case_of(name, is_backward=is_backward, b=2, t=37, k=6, v=5))


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["cuda"], indirect=True)
@pytest.mark.parametrize("dtype", ["float32", ml_dtypes.bfloat16])
@pytest.mark.parametrize("is_backward", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_many_blocks_on_a_gpu(target, name, is_backward, dtype):
    check(target, case_of(name, dtype, is_backward, b=3, t=75, k=72, v=16), schedules=1)


@pytest.mark.parametrize("is_backward", [False, True])
@pytest.mark.parametrize("name", ["mamba", "mamba_along_steps", "delta_rule", "gated_delta_rule"])
@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda:sm_90", marks=pytest.mark.slow)])
@pytest.mark.sampled(3)
def test_no_pass_stores_the_state(target, name, is_backward):
    sizes = {"b": 1, "t": 512} | ({"k": 1024, "v": 16} if "mamba" in name else {"k": 64, "v": 64})
    case = case_of(name, is_backward=is_backward, **sizes)
    scratch = variant_of(case, target).artifact.scratch
    state = 4 * np.prod([*sizes.values()])
    assert max(map(size_in_bytes, scratch), default=0) <= state / 8
    assert sum(map(size_in_bytes, scratch)) <= (state / 2 if is_backward else 0)


@pytest.mark.parametrize("name", ["mamba_in_groups", "three_states"])
def test_groups_and_several_states_take_one_kernel_each_way(name):
    for is_backward in (False, True):
        compiler = variant_of(case_of(name, is_backward=is_backward, k=512), "opencl").compiler
        groups = [each for each in compiler.plan("full").groups if each.kind == "recurrence"]
        assert [bool(each.replayed) for each in groups] == [False, True][: 1 + is_backward]


def test_sums_across_blocks_give_the_same_bits_on_every_run(target):
    text = """
        h[T, D] = sigmoid(g[T, D]) * h[T - 1, D].pad(0) + g[T, D]
        across[T] +=! h[T, D] * h[T, D]
        peak[D] >=! h[T, D]
        total[] +=! h[T, D] * g[T, D]
    """
    g = random.standard_normal((9, 300), np.float32)
    case = Case(text, ["across", "peak", "total"], {"g": g}, {}, {})
    op = target.op(text, outputs=case.outputs)
    first, second = (target.call(op, g) for _ in range(2))
    assert [each.tobytes() for each in first] == [each.tobytes() for each in second]
    assert "partial sums: over (D)" in str(op.explain(target.put(g)))
    check(target, case)


def test_a_long_sum_over_the_steps_keeps_its_digits():
    op = es.op("h[T] = max(h[T - 1].pad(0), x[T]); y[] +=! h[T]")
    assert op(np.full(3_000_000, 0.1, np.float32)) == pytest.approx(300_000, rel=1e-6)


@pytest.mark.every_target
@pytest.mark.sampled(3)
@pytest.mark.parametrize("sign", "+-")
def test_a_long_lag_and_the_last_step(target, sign):
    end = 0 if sign == "+" else 44
    text = f"y[T, C] = x[T, C] + y[T {sign} 11, C].pad(1) / 2; last[C] = y[{end}, C] * 3"
    check(target, Case(text, ["last"], {"x": random.standard_normal((45, 3), np.float32)}, {}, {}))


def test_a_narrow_state_stays_wide_between_steps(target):
    got = target.call("h[T] = h[T - 1].pad(0) + x[T]", np.ones(290, ml_dtypes.bfloat16))
    assert got[287] == 288  # in bfloat16, 256 + 1 is 256


def test_one_build_serves_every_length_of_a_backward_pass():
    cases = [case_of("reverse_second_order", is_backward=True, t=t) for t in (40, 3, 65)]
    held = es.op(cases[0].text, outputs=cases[0].outputs, dynamic=True)
    assert "replays h" in str(held.explain(cases[0].arguments))
    for case in cases:
        Trial(case, chance.Random(0), "cpu")._compare(held, case)


def test_a_mixing_axis_of_run_time_size_stays_on_the_chip():
    example = EXAMPLES["viterbi"]
    op = es.op(example.text, dynamic=True)
    for states in (6, 8, 3, 9):
        arguments = example.arguments(random, k=states)
        assert "the state stays on chip" in str(op.explain(arguments))
        np.testing.assert_allclose(op(**arguments), looped(example, arguments), 1e-5, 1e-5)


def test_a_state_that_is_a_result_is_saved_only_if_the_gradient_reads_it():
    def saved(text):
        tensors = {
            each.name: each for each in Case(text, ["h"], arguments, {}, {}).program().inputs
        }
        found = saving(parse(text), tensors, {})
        return found and list(found.outputs)

    arguments = {"a": np.ones(4), "x": np.ones(4)}
    assert saved("h[T] = a[T] * h[T - 1].pad(0) + x[T]") == ["h"]
    assert saved("h[T] = 0.9 * h[T - 1].pad(0) + a[T] * x[T]") is None


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"skeleton": "map"}, "is a recurrence"),
        ({"split": 2}, "has no 'split'"),
        ({"rows": [], "row_box": [], "m": 1, "threads": []}, "must hold all"),
        ({"k": 24}, "power of two"),
        ({"buffers": 3}, "`buffers` is"),
        ({"threads": [3, 1]}, "threads"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(fields, message):
    case = case_of("delta_rule", b=1, k=8, v=64)
    schedule = {"skeleton": "recurrence", "emitter": "simt", "rows": [0, 1], "row_box": [4, 8]}
    schedule |= {"m": 32, "threads": [4, 8], "k": 8, **fields}
    config = json.dumps({"version": 1, "fusion": "rows", "kernels": [schedule]})
    compiler = variant_of(case, "opencl").compiler
    with pytest.raises(es.ProgramError, match=message):
        compiler.kernels(Config.from_text(config))


@pytest.mark.mostly_slow(2)
@pytest.mark.parametrize("axes", ["B, T, D", "B, D, T"])
def test_buffers_of_16_bit_floats_in_cuda_c(axes):
    text = f"h[{axes}] = a[{axes}] * h[{axes.replace('T', 'T + 1')}].pad(1) + x[{axes}]"
    a, x = random.uniform(-1, 1, (2, 2, 152, 136)).astype(ml_dtypes.bfloat16)
    schedule = {"skeleton": "recurrence", "rows": [1], "row_box": [64], "m": 64, "threads": [32]}
    schedule |= {"k": 32, "unroll": 16, "buffers": 2, "warps": 1, "emitter": "simt"}
    config = json.dumps({"version": 1, "fusion": "full", "kernels": [schedule]})
    case = Case(text, ["h"], {"a": a, "x": x}, {}, {})
    with shimmed("cuda:sm_90") as target:
        op = es.op(text, outputs=["h"], target=target, config=config)
        assert "__shared__ __align__(16) unsigned short" in str(op.source(a, x))
        Trial(case, chance.Random(0), target)._compare(op, case)
