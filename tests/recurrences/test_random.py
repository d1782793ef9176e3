"""Random recurrences against the reference, and their gradients against finite differences."""

import pytest

from tests.autodiff.test_gradient import check
from tests.programs.generator import random_case
from tests.programs.recurrences import RecurrenceWriter
from tests.programs.test_random import on


@pytest.mark.mostly_slow(3)
@pytest.mark.sampled(2)
@pytest.mark.parametrize("seed", range(6))
def test_kernels(target, seed):
    on(target, seed, writer=RecurrenceWriter)


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["cuda"], indirect=True)
@pytest.mark.parametrize("seed", range(100, 132))
def test_more_kernels_on_a_gpu(target, seed):
    on(target, seed, writer=RecurrenceWriter, schedules=2)


@pytest.mark.sampled(2)
@pytest.mark.mostly_slow(4)
@pytest.mark.parametrize("seed", range(16))
def test_gradients(seed):
    case = random_case(seed, points=200, smooth=True, writer=RecurrenceWriter)
    check(case.text, case.arguments, case.outputs)
