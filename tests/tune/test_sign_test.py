"""Noise must not unseat the default. The clocks here are simulated."""

from itertools import count

import numpy as np
import pytest

import einsmith as es
from einsmith.tune import measure_worker
from einsmith.tune.sign_test import rival_wins

random = np.random.default_rng(0)


def noisy(seconds):
    """Times that scatter by 4%, of which one in ten is disturbed and up to three times as long."""

    def clock():
        disturbance = random.uniform(1, 3) if random.random() < 0.1 else 1
        return seconds * random.lognormal(0, 0.04) * disturbance

    return clock


@pytest.mark.parametrize(
    ("rival", "is_late", "least", "most"),
    [
        (1.10, False, 0, 0.005),
        (1.03, False, 0, 0.05),
        (0.90, False, 0.97, 1),
        (1.03, True, 0, 0.05),
        (0.75, True, 0.95, 1),
    ],
)
def test_a_faster_rival_wins_and_a_slower_one_does_not(rival, is_late, least, most):
    wins = [rival_wins(noisy(1.0), noisy(rival), lambda: is_late) for _ in range(1000)]
    assert least <= np.mean(wins) <= most


@pytest.mark.parametrize("drift", [0.97, 1.03])
def test_a_drifting_clock_makes_no_winner(drift):
    ticks = count()

    def clock():
        return drift ** next(ticks)

    assert not rival_wins(clock, clock, lambda: False)


@pytest.mark.parametrize("is_confirmed", [False, True])
def test_the_leader_of_the_race_must_win_the_sign_test_too(is_confirmed, monkeypatch):
    monkeypatch.setattr(
        measure_worker.MeasureWorker,
        "trial",
        lambda *_: measure_worker.Outcome(measure_worker.Status.TIMED, 1.0),
    )
    monkeypatch.setattr(measure_worker.MeasureWorker, "race", lambda *_: [1.0, 0.9])
    monkeypatch.setattr(measure_worker, "rival_wins", lambda *_: is_confirmed)
    square = es.Spec("float32", (40, 40))
    op = es.op("c[M, N] +=! a[M, K] * b[K, N]")
    report = op.tune(square, square, trials=2, in_process=True)
    expected = report.trials[is_confirmed]
    assert (report.config, report.seconds) == (expected.config, expected.seconds)
    assert report.providers == {"generated": expected.seconds}
