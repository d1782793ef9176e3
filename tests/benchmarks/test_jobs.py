"""The small form of every job, through the back end, against eager PyTorch in float64."""

from collections import Counter
from dataclasses import replace
from types import FunctionType, ModuleType

import pytest
import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.overrides import TorchFunctionMode

from benchmarks.jobs import JOBS
from einsmith.torch.compile import Report, backend
from tests.programs.toolchain import with_flags

pytestmark = pytest.mark.filterwarnings("error:.*could not be:einsmith.errors.FallbackWarning")

WHOLE_MODELS = "train", "decode", "models"
TOLERANCE = 2e-5
REPEATABLE = [
    pytest.param(job.name, marks=[pytest.mark.slow] * (job.group in WHOLE_MODELS))
    for job in JOBS.values()
    if job.name not in ("adamw_step", "train_bert_dropout")
]


@pytest.fixture(scope="module")
def shared_store(tmp_path_factory):
    return tmp_path_factory.mktemp("jobs")


@pytest.fixture(autouse=True)
def cheap_builds(store_folder, shared_store, no_build_workers, monkeypatch):
    """Unoptimised, and so in this process. Jobs share the kernels that they have in common."""
    monkeypatch.setenv("EINSMITH_CACHE_DIR", str(shared_store))
    torch.compiler.reset()
    with with_flags("-O0"):
        yield


def grouped_mm(rows, weights, offs, bias=None, out_dtype=None):
    """PyTorch's takes no float64."""
    assert bias is None and out_dtype is None
    groups = rows.tensor_split(offs[:-1].tolist())
    return torch.cat([group @ weight for group, weight in zip(groups, weights, strict=True)])


class Float64(TorchFunctionMode):
    """Where a model asks for float32, as for a norm or a loss, it gets float64."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def widen(value):
            return torch.float64 if value is torch.float32 else value

        wider = {torch.Tensor.float: torch.Tensor.double, torch._grouped_mm: grouped_mm}
        function = wider.get(function, function)
        return function(*map(widen, args), **{k: widen(v) for k, v in (kwargs or {}).items()})


def state_of(step):
    """Every float tensor that a step can reach: arguments, weights, caches and statistics."""
    seen = {}

    def visit(value):
        if id(value) in seen or isinstance(value, type | ModuleType):
            return
        seen[id(value)] = value
        if isinstance(value, torch.Tensor):
            parts = [value.grad] if value.is_leaf else []
        elif isinstance(value, FunctionType):
            parts = [cell.cell_contents for cell in value.__closure__ or ()]
        elif isinstance(value, list | tuple):
            parts = value
        else:
            parts = (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()
        for part in parts:
            visit(part)

    visit(step)
    return [v for v in seen.values() if isinstance(v, torch.Tensor) and v.is_floating_point()]


def small_form(name):
    torch.manual_seed(0)
    return JOBS[name].build(False)


def in_float64(step):
    for tensor in state_of(step):
        tensor.data = tensor.data.double()

    def forward(*args):
        with Float64():
            return step.forward(*args)

    return replace(step, forward=forward)


def compiled(step):
    options = {"report": (report := Report())}
    forward = torch.compile(step.forward, backend=backend, dynamic=False, options=options)
    return replace(step, forward=forward), report


def assert_close(results, exact, floor=0.0):
    """Each tensor's largest error is small beside its largest element, or beside `floor`."""
    for ours, theirs in zip(results, exact, strict=True):
        allowed = TOLERANCE * max(theirs.abs().max().item(), floor)
        torch.testing.assert_close(ours.double(), theirs.double(), rtol=0, atol=allowed)


def test_the_groups_have_their_jobs():
    sizes = {"train": 5, "gradients": 8, "decode": 7, "models": 8, "blocks": 7, "cliffs": 13}
    assert Counter(job.group for job in JOBS.values()) == sizes


@pytest.mark.sampled(7)
@pytest.mark.mostly_slow(14)
@pytest.mark.parametrize("name", REPEATABLE)
def test_small_form_is_right(name):
    step, reference = small_form(name), small_form(name)
    cotangent = step.cotangent()
    reference.cotangent()  # it too updates a batch norm's statistics
    exact, *exact_gradients = in_float64(reference).run(cotangent)
    ours, report = compiled(step)
    result, *gradients = ours.run(cotangent)

    assert report.graphs and not step.varies
    assert exact.dtype == torch.float64 and exact.abs().max() > 1e-3
    assert len(gradients) == len(step.trained)
    assert_close([result], [exact])
    # The gradient of attention's key bias is a sum that cancels, and leaves only rounding errors.
    largest = max((each.abs().max().item() for each in exact_gradients), default=0.0)
    assert_close(gradients, exact_gradients, floor=1e-4 * largest)
    assert_close(state_of(step), state_of(reference))


def test_adamw_updates_its_weights_and_moments():
    step, reference = small_form("adamw_step"), small_form("adamw_step")
    (ours, report), exact = compiled(step), in_float64(reference)
    for _ in range(3):
        assert_close(ours.run(), exact.run())
        assert_close(state_of(step), state_of(reference))
    assert report.graphs and step.varies


@pytest.mark.slow
def test_dropout_draws_new_masks_and_its_gradients_use_them():
    """Eager draws other masks, so it agrees only roughly. A seed fixes ours, and so the slope."""
    step, reference = small_form("train_bert_dropout"), small_form("train_bert_dropout")
    ours, report = compiled(step)
    start = parameters_to_vector(step.trained).detach()

    def run(step, seed):
        torch.manual_seed(seed)
        loss, *gradients = step.run()
        return loss.item(), torch.cat([each.flatten() for each in gradients])

    def loss_at(weights):
        vector_to_parameters(weights, step.trained)
        return run(ours, seed=1)[0]

    loss, gradient = run(ours, seed=1)
    exact_loss, exact_gradient = run(in_float64(reference), seed=1)
    assert report.graphs and step.varies
    assert run(ours, seed=1)[0] == loss != run(ours, seed=2)[0]
    assert loss == pytest.approx(exact_loss, rel=0.02)
    assert torch.cosine_similarity(gradient, exact_gradient, dim=0) > 0.8

    nudge = 2e-3 * gradient / gradient.norm()
    slope = (loss_at(start + nudge) - loss_at(start - nudge)) / 4e-3
    assert slope == pytest.approx(gradient.norm().item(), rel=1e-3)
