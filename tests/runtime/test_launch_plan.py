"""Launch plans of several artifacts, as functions of NumPy arrays."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import einsmith as es
from einsmith.api.device_array import DEVICE_ARRAYS
from einsmith.api.library import Location, array_hooks
from einsmith.api.plan_function import PlanCallable
from einsmith.backends.registry import driver_for
from einsmith.runtime.bind_plan import bind_plan
from einsmith.runtime.error_flags import ErrorFlags
from einsmith.runtime.launch_plan import BufferRef, LaunchPlanBuilder
from einsmith.runtime.memory_plan import LiveRange, arrange, stacking
from tests.runtime.plans import ROWS, WIDTH, artifact, cache_update, floats, perceptron, whole
from tests.runtime.recorder import Recorder

targets = pytest.mark.parametrize(
    "name",
    [
        "cpu",
        *(pytest.param(name, marks=pytest.mark.needs(name)) for name in ("opencl", "webgpu")),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ],
)


@targets
def test_layers_share_an_artifact_and_read_parts_of_a_constant(name):
    plan, expected = perceptron(name)
    function, x = PlanCallable(plan, name), whole(ROWS, WIDTH)
    assert len(plan.artifacts) == 1
    for leak in (0.0, -2.5):
        (y,) = function(x, leak)
        assert_array_equal(y, expected(x, leak))
    function(x=x, leak=1.0, out=y)
    assert_array_equal(y, expected(x, 1.0))
    with pytest.raises(es.ShapeError, match=r"cannot take x=float32\[5,16\]"):
        function(x[1:], 0.0)


@targets
def test_a_launch_updates_an_input_in_place_and_reports_a_bad_index(name):
    function = PlanCallable(cache_update(name), name)
    cache, new = whole(8, WIDTH), whole(2, WIDTH)
    expected = cache.copy()
    expected[[7, 5]] += new
    (total,) = function(cache, np.int32([3, 1]), new)
    assert_array_equal(cache, expected)
    assert_array_equal(total, expected.sum(0))
    with pytest.raises(IndexError, match=r"'cache', whose size is 4$"):
        function(cache, np.int32([4, 4]), new)
    assert_array_equal(function(cache, np.int32([0, 0]), 0 * new)[0], expected.sum(0))


def test_outputs_and_constants_have_the_layouts_that_the_plan_gives():
    x, w = whole(3, 5), whole(3, 5) + 1
    out = np.empty((5, 3), np.float32).T
    op = es.op("y[I, J] = x[I, J] - 2 * w[I, J]")
    made = op._variant(x, np.asfortranarray(w), out=out).artifact
    builder = LaunchPlanBuilder()
    ours, theirs, result = made.arguments
    builder.launch(made, [builder.input(ours), builder.constant(theirs, w), builder.output(result)])
    (y,) = PlanCallable(builder.finish(), "cpu")(x)
    assert y.strides == out.strides
    assert_array_equal(y, x - 2 * w)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([BufferRef(0, 16), 1], "x reaches outside a"),
        ([BufferRef(0, -16), 1], "x reaches outside a"),
        ([BufferRef(3, 4), 1], "multiple of 16 bytes"),
        ([0, 2], "writes the constant c"),
        ([None, 1], "no buffer for x"),
        ([0, 9], "buffer 9"),
        ([0], "takes 2 tensor"),
    ],
)
def test_a_plan_that_would_leave_its_buffers_is_refused(arguments, message):
    builder = LaunchPlanBuilder()
    builder.input(floats("a", 8))
    builder.output(floats("b", 8))
    builder.constant(floats("c", 8), whole(8))
    builder.input(floats("d", 12))
    with pytest.raises(es.ShapeError, match=message):
        builder.launch(artifact("cpu", "y[I] = x[I]", whole(8)), arguments)
        PlanCallable(builder.finish(), "cpu")


@pytest.mark.needs("opencl")
def test_each_call_of_a_replayed_plan_runs_once_and_a_bad_index_is_raised_later():
    recorder, flags = Recorder(), ErrorFlags()
    hooks = replace(array_hooks(DEVICE_ARRAYS, Location("opencl")), capture=recorder)
    run = bind_plan(cache_update("opencl"), driver_for("opencl"), hooks, flags)
    expected, new = whole(8, WIDTH), whole(2, WIDTH)
    cache, at, bad, step = (
        es.to_device(each, "opencl") for each in (expected, np.int32([0, 2]), np.int32([9, 9]), new)
    )
    for _ in range(6):
        expected[[4, 6]] += new
        assert_array_equal(run(*map(hooks.address, (cache, at, step)))[0].numpy(), expected.sum(0))
    assert (recorder.captures, recorder.replays) == (1, 4)
    run(*map(hooks.address, (cache, bad, step)))
    with pytest.raises(IndexError, match="earlier call"):
        flags.check()
    flags.check()


@pytest.mark.needs("opencl")
def test_a_replay_is_for_the_parameters_that_it_was_captured_with():
    (plan, expected), recorder, x = perceptron("opencl"), Recorder(), whole(ROWS, WIDTH)
    hooks = replace(array_hooks(DEVICE_ARRAYS, Location("opencl")), capture=recorder)
    run = bind_plan(plan, driver_for("opencl"), hooks, ErrorFlags())
    on_device = es.to_device(x, "opencl")
    for leak in [0.0, -0.0, 2.0] * 3:
        assert_array_equal(run(hooks.address(on_device), leak)[0].numpy(), expected(x, leak))
    assert (recorder.captures, recorder.replays) == (3, 3)


def _random_ranges(random, count=60):
    firsts = random.integers(0, 30, count)
    lasts, sizes = firsts + random.integers(0, 6, count), random.integers(0, 4000, count)
    sizes[::7] = 0
    return [LiveRange(*map(int, each)) for each in zip(firsts, lasts, sizes, strict=True)]


def _assert_apart(ranges, offsets, total):
    for time in range(36):
        pairs = zip(ranges, offsets, strict=True)
        live = sorted((at, at + r.size) for r, at in pairs if r.size and r.first <= time <= r.last)
        edges = [edge for block in live for edge in block]
        assert edges == sorted(edges) and max(edges, default=0) <= total


@pytest.mark.parametrize("seed", range(20))
def test_temporaries_that_are_alive_together_never_share_bytes(seed):
    ranges = _random_ranges(np.random.default_rng(seed))
    offsets, total = arrange(ranges)
    _assert_apart(ranges, offsets, total)
    assert all(offset % 256 == 0 for offset in offsets)
    peak = max(sum(r.size + 255 for r in ranges if r.first <= t <= r.last) for t in range(36))
    assert total <= 1.25 * peak


@pytest.mark.parametrize("seed", range(20))
def test_a_stacking_holds_at_sizes_that_it_was_not_made_for(seed):
    random = np.random.default_rng(seed)
    hinted = _random_ranges(random)
    ranges = [each._replace(size=int(random.integers(9000))) for each in hinted]
    offsets = {}
    for number, lower in stacking(hinted):
        offsets[number] = max((offsets[n] + ranges[n].size for n in lower), default=0)
    _assert_apart(ranges, [offsets[n] for n in range(len(ranges))], np.inf)
