"""A seeded share of PyTorch's OpInfo samples. opinfo.py runs them all."""

import random

import pytest

from tests.torch.eager import opinfo

SHARE = 36


@pytest.mark.sampled(2)
@pytest.mark.mostly_slow(4)
@pytest.mark.parametrize("draw", range(SHARE))
def test_samples_match_aten(device, draw):
    name, dtype = random.Random(0).sample(opinfo.cases(device), SHARE)[draw]
    outcome = opinfo.run_case(name, dtype, device, most_samples=2)
    assert outcome.failures == [], (name, dtype)


def test_a_wrong_kernel_or_a_silent_fallback_would_fail(monkeypatch):
    from einsmith.ops.array import Declined
    from einsmith.torch.eager import dispatch

    def declining(args, kwargs):
        raise Declined("on purpose")

    served = dispatch.served_call
    for stand_in, complaint in (
        (lambda args, kwargs: args[0].detach(), "not close"),
        (declining, "ATen ran cos"),
    ):
        monkeypatch.setattr(
            dispatch,
            "served_call",
            lambda op, f=stand_in: f if op.name() == "aten::cos" else served(op),
        )
        assert complaint in opinfo.run_case("cos", "float16").failures[0]
