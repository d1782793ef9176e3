"""The first release's records of `torch.compile` are still found. They are in `version_1`."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from einsmith.backends.registry import device_for
from einsmith.store.records import load_records
from einsmith.store.store import default_store
from tests.torch.compile.support import assert_same, compiled

RECORDS = Path(__file__).with_name("version_1") / "records.json"


def layer(x, w):
    return functional.gelu(x @ w.t() * 0.5 + w[0, :1], approximate="tanh").to(torch.float16)


def rows(x, w):
    return (torch.cat([x, x.flip(1)]) / x.shape[0] ** 0.5).softmax(1).flatten() + torch.ones(1)


@pytest.mark.parametrize(("model", "dynamic"), [(layer, False), (rows, True)])
def test_a_record_of_the_first_release_is_checked_and_used(model, dynamic):
    device, records = device_for("cpu"), load_records(RECORDS.read_bytes(), "records.json")
    for record in records:
        default_store().put_record(replace(record, device=device.name, threads=device.units))
    function, report = compiled(model, dynamic)
    x, w = torch.randn(10, 24), torch.randn(12, 24)
    assert_same(function(x, w), model(x, w), 2e-3)
    used = {(kernel.config, kernel.seconds) for kernel in report.kernels}
    assert used and used <= {(record.config, record.seconds) for record in records}
