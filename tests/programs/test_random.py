import numpy as np
import pytest

from einsmith.reference.sampling import expect
from tests.programs.corners import CornerWriter
from tests.programs.fuzz import LARGE_SAMPLES, check
from tests.programs.generator import random_case
from tests.programs.hard import HardWriter
from tests.programs.layers import LargeLayerWriter, LayerWriter, WideLayerWriter
from tests.programs.sums import SumWriter


def on(target, seed, **options):
    check(seed, target.name, providers=target.providers, put=target.put, get=target.get, **options)


@pytest.mark.sampled(2)
@pytest.mark.mostly_slow(4)
@pytest.mark.parametrize("seed", range(7))
def test_a_random_program_agrees_with_the_reference(target, seed):
    offset = {"cpu": 0, "cuda:interpreter": 1000, "cuda": 2000, "opencl": 4000, "webgpu": 5000}
    on(target, seed + offset[target.name], writer=CornerWriter if seed % 2 else None)


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["cuda"], indirect=True)
@pytest.mark.parametrize("seed", range(3000, 3128))
def test_more_random_programs_on_a_gpu(target, seed):
    on(target, seed)


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["cuda"], indirect=True)
@pytest.mark.parametrize("seed", range(7000, 7032))
def test_random_layers_on_a_gpu(target, seed):
    on(target, seed, writer=LayerWriter, schedules=2)


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["cuda"], indirect=True)
@pytest.mark.parametrize("seed", range(7100, 7132))
def test_random_wide_layers_on_a_gpu(target, seed):
    on(target, seed, writer=WideLayerWriter, schedules=1)


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["cuda"], indirect=True)
@pytest.mark.parametrize("seed", range(8000, 8008))
def test_random_layers_of_real_sizes_on_a_gpu(target, seed):
    on(target, seed, writer=LargeLayerWriter, samples=LARGE_SAMPLES)


@pytest.mark.sampled(2)
@pytest.mark.mostly_slow(4)
@pytest.mark.parametrize("seed", range(6))
def test_a_random_program_is_right_on_hard_data(target, seed):
    on(target, seed, writer=HardWriter)


@pytest.mark.slow
@pytest.mark.sampled(2)
@pytest.mark.parametrize("seed", range(4))
def test_random_sums_across_blocks(target, seed):
    on(target, seed, writer=SumWriter)


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["cuda"], indirect=True)
@pytest.mark.parametrize("seed", range(9000, 9032))
def test_more_random_sums_across_blocks_on_a_gpu(target, seed):
    on(target, seed, writer=SumWriter, schedules=2)


@pytest.mark.slow
def test_the_reference_allows_little_on_most_random_programs():
    shares = []
    for seed in range(100):
        case = random_case(seed, points=2000)
        for expected in expect(case.program(), {**case.arguments, **case.out}).values():
            if expected.value.size:
                size = np.nan_to_num(np.abs(expected.value.astype(np.float64)))
                shares.append(np.mean(expected.error <= 0.05 * size + 1e-3))
    assert np.mean(shares) > 0.85
