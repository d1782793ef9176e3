"""No store through TMA starts before its tensor, which would end the CUDA context."""

import pytest
import torch
from torch import nn

import einsmith as es
from tests.faults.support import BF16, through

UPSAMPLING = """
    y[N, P, Q, F] +=! x[N, C, (P + 1 - R) // 2, (Q + 1 - S) // 2].pad(0)
        .when([(P + 1 - R) % 2 == 0, (Q + 1 - S) % 2 == 0], 0) * w[C, F, R, S]
        where P in 129, Q in 129
"""


def test_a_tile_that_starts_before_its_tensor_is_stored_by_its_warps():
    specs = es.Spec("bfloat16", (128, 64, 64, 64)), es.Spec("bfloat16", (64, 128, 4, 4))
    source = es.op(UPSAMPLING, target="cuda:sm_90").source(*specs)
    assert "wgmma" in source
    assert "es_store_" not in source


@pytest.mark.gpu
def test_an_odd_upsampling_and_its_softmax():
    layer = nn.ConvTranspose2d(64, 128, 4, 2, 1, output_padding=1, device="cuda", dtype=BF16)
    x = torch.randn(128, 64, 64, 64, device="cuda", dtype=BF16)
    with torch.no_grad():
        found = through("compile", lambda x: layer(x).softmax(1))(x)
        torch.testing.assert_close(found, layer(x).softmax(1), rtol=3e-2, atol=1e-4)
