"""`use(tune=)` makes tuning records, which eager operators then use."""

from dataclasses import replace

import pytest
import torch

import einsmith as es
from einsmith.kernel_cache.recent import RecentlyUsed
from einsmith.store.store import default_store
from einsmith.torch import use
from einsmith.torch.eager_ops import kernels, plan
from einsmith.torch.eager_ops.eager_op import forget_plans


@pytest.fixture
def configs(monkeypatch):
    """The config of each call that is planned, as in a new process."""
    found, bind_plan = [], plan.bind_plan

    def noted(launch_plan, *arguments):
        found.append(launch_plan.artifacts[0].config)
        return bind_plan(launch_plan, *arguments)

    monkeypatch.setattr(plan, "bind_plan", noted)
    monkeypatch.setattr(kernels, "_families", RecentlyUsed(64))
    forget_plans()
    yield found
    forget_plans()


def restart():
    kernels._families = RecentlyUsed(64)
    forget_plans()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_record_serves_near_sizes_and_later_processes(configs, device):
    def run(rows):
        x = torch.randn(rows, 96, device=device)
        with use() as log:
            y = x.flip(0).roll(5, 1)[:, :90].sum(1)
        assert not log.fallbacks
        torch.testing.assert_close(y, x.flip(0).roll(5, 1)[:, :90].sum(1), atol=1e-4, rtol=0)
        return configs[-1]

    x, store = torch.randn(400, 96, device=device), default_store()
    with use(tune=0.1):
        x[:, :90].sum(1)
        x[0] + 1
    (record,) = store.records()
    assert record.program == "# eager: sum -> float32[400]"

    # The winner may be the default, so the record gets a config that can be told from it.
    other = record.config.replace('"fusion": "full"', '"fusion": "none"')
    assert other != record.config
    store.put_record(replace(record, config=other, stamp="another compiler"))
    restart()
    assert run(400) == run(256) == other != run(4000)
    assert store.records()[0].stamp == record.stamp


@pytest.mark.slow
def test_a_wrong_record_gives_way_to_its_reserve(configs):
    x, store = torch.randn(200, 100), default_store()
    with use(tune=0.1):
        x.roll(37, 1)  # its kernel has a size that is none of its tensors'
    (record,) = store.records()
    store.put_record(replace(record, config="{}", stamp="", reserve=record))
    restart()
    with use(), pytest.warns(es.StoreWarning, match="gives way"):
        y = x.roll(41, 1)
    assert torch.equal(y, x.roll(41, 1))
    assert store.records() == [record] and configs[-1] == record.config


def test_a_block_that_raises_is_not_tuned():
    with pytest.raises(ZeroDivisionError), use(tune=5):
        torch.ones(200, 100).neg()
        raise ZeroDivisionError
    assert not default_store().records() and not kernels.counters


@pytest.mark.parametrize("seconds", [True, -1, "1", float("inf")])
def test_tune_is_a_number_of_seconds(seconds):
    with pytest.raises(es.ProgramError, match="number of seconds"), use(tune=seconds):
        pass
