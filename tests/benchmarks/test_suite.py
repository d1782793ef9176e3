"""The small form of every workload, against its peer in float64."""

import pytest
import torch

from benchmarks.accuracy import accuracy, exact_result
from benchmarks.row import make_op
from benchmarks.suite import select, workloads

NAMES = [row.name for row in workloads("small")]


def test_every_scale_has_its_rows():
    assert [row.name for row in workloads("gpu")] == NAMES
    assert (len(NAMES), len(workloads("cpu"))) == (45, 43)


@pytest.mark.sampled(6)
@pytest.mark.mostly_slow(6)
@pytest.mark.every_target
@pytest.mark.parametrize("name", NAMES)
def test_small_form_is_right(target, name):
    dtype = {"cpu": "float32", "cuda:interpreter": "float16", "webgpu": "float16"}
    (row,) = select(workloads("small", dtype.get(target.name, "bfloat16")), [name])
    torch.manual_seed(0)
    inputs = row.sample("cuda" if target.is_gpu else "cpu")
    op = make_op(row, target.name, providers=target.providers)
    found = accuracy(op(*inputs), exact_result(row, inputs), op._variant(*inputs).program)
    assert found.is_right, found


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["mm_ragged", "attention_causal", "transpose"])
def test_the_tolerance_passes_the_peer_and_fails_one_bad_element(name, dtype):
    (row,) = select(workloads("small", dtype), [name])
    torch.manual_seed(0)
    inputs = row.sample("cpu")
    program, exact = make_op(row, "cpu")._variant(*inputs).program, exact_result(row, inputs)
    result = row.peer(*inputs).contiguous()
    assert accuracy(result, exact, program).is_right
    for fault in (exact.square().mean().sqrt(), torch.nan):
        damaged = result.clone()
        damaged.view(-1)[-1] += fault
        assert not accuracy(damaged, exact, program).is_right
