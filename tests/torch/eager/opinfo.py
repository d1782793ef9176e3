"""Runs PyTorch's own OpInfo samples through `einsmith.torch.use()`, against ATen.

    python -m tests.torch.eager.opinfo [NAME ...] [--device cuda] [--dtype float32] [--jobs 8]

With no name it runs every OpInfo of a served operator, in every type of `DTYPES`. Each sample runs
in each of `LAYOUTS`, and backward; every third also in place and with `out=`. A sample fails if its
values, types, shapes or strides differ from ATen's, or if ATen ran any part of it without a reason
that `excuses.py` lists.
"""

import argparse
import random
import subprocess
import sys
import time
import warnings
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import einsmith.torch
from einsmith.torch.aten.table import table
from einsmith.torch.eager.names import THROUGH, table_names
from einsmith.torch.eager_ops.kernels import kernel_count
from einsmith.torch.nesting import inside
from tests.torch.eager import excuses, ties

DTYPES = ("float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool")
TOLERANCES = {torch.float16: 1e-3, torch.bfloat16: 1.6e-2, torch.float32: 1.3e-6}
"""The relative ones of `torch.testing.assert_close`, whose absolute one is 1e-5."""

LAYOUTS = {
    "as given": lambda sample: sample,
    "non-contiguous": lambda sample: sample.noncontiguous(),
    "transposed": lambda sample: _reordered(sample, lambda rank: [*range(rank)][::-1]),
    "channels-last": lambda sample: _reordered(
        sample, lambda rank: [0, *range(2, rank), 1] if rank > 2 else [*range(rank)]
    ),
}


@dataclass
class Outcome:
    passed: int = 0
    failures: list = field(default_factory=list)
    excused: Counter = field(default_factory=Counter)
    served: Counter = field(default_factory=Counter)


def full_name(info):
    return ".".join(filter(None, [info.name, info.variant_test_name]))


@cache
def op_infos():
    """Those of the operators in the table, and of the functions that PyTorch runs as them."""
    from torch.testing._internal.common_methods_invocations import op_db

    names = {name.strip("_") for name in (*table_names(), *THROUGH)}

    def is_ours(info):
        own = info.name.removeprefix("nn.functional.").removeprefix("torch.ops.aten.")
        own = own.replace("linalg.", "linalg_")
        return own.strip("_") in names or info.name in excuses.REACHED_THROUGH

    chosen = (info for info in op_db if is_ours(info) and not info.name.startswith("__r"))
    return {full_name(info): info for info in chosen}


def cases(device, names=(), dtypes=DTYPES):
    return [
        (name, dtype)
        for dtype in dtypes
        for name, info in op_infos().items()
        if (not names or name in names or info.name in names)
        and info.supports_dtype(getattr(torch, dtype), device)
    ]


@cache
def _random_names():
    seeded = (op for op in table() if torch.Tag.nondeterministic_seeded in op.tags)
    return {op.overloadpacket.__name__ for op in seeded if "attention" not in op.name()}


def _copy(tensor):
    """With the same strides, which `clone` keeps only for dense tensors."""
    if tensor.layout is not torch.strided:
        return tensor
    storage = tensor.untyped_storage().clone()
    made = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    made.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return made.requires_grad_(tensor.requires_grad)


def _in_float64(value):
    if isinstance(value, torch.dtype):
        return torch.float64 if value.is_floating_point else value
    wide = value.detach().double() if value.is_floating_point() else value.clone()
    return wide.requires_grad_(value.requires_grad)


def _forms(info, sample, has_gradients, all_forms):
    """Each way to call the sample: a name, and a function of its arguments that gives tensors."""

    def plain(*args, **kwargs):
        return info(*args, **kwargs), args, kwargs  # running statistics are results too

    def in_place(*args, **kwargs):
        with torch.no_grad():
            return info.inplace_variant(*args, **kwargs), args

    def with_out(*args, **kwargs):
        with torch.no_grad():
            out = tree_map_only(torch.Tensor, lambda x: x.new_empty(0), info(*args, **kwargs))
            return info(*args, **kwargs, out=out), out

    def backward(*args, **kwargs):
        leaves = [x for x in tree_leaves((args, kwargs)) if getattr(x, "requires_grad", False)]
        results = tree_leaves(sample.output_process_fn_grad(info(*args, **kwargs)))
        results = [y for y in results if getattr(y, "requires_grad", False)]
        seeds = [_seed(y) for y in results]
        return torch.autograd.grad(results, leaves, seeds, allow_unused=True)

    yield "plain", plain
    if all_forms and info.inplace_variant and not sample.broadcasts_input:
        yield "in place", in_place
    if all_forms and info.supports_out:
        yield "out=", with_out
    if has_gradients:
        yield "backward", backward


def _seed(like):
    """Random, the same on every side, and made without an operator that the log would count."""
    values = random.Random(like.numel()).choices([-1.5, -1, -0.5, 0.25, 1, 2], k=like.numel())
    with inside():
        return torch.tensor(values, dtype=like.dtype, device=like.device).reshape(like.shape)


def _compare(ours, theirs, exact, others, values):
    """Floats pass if near ATen's, or as near the float64 result as ATen's are in either layout."""
    if not isinstance(theirs, torch.Tensor):
        assert not values or ours == theirs or ours != ours, f"{ours} is not {theirs}"
        return
    assert isinstance(ours, torch.Tensor), f"{ours} is not a tensor"
    layouts = [(x.dtype, x.device, x.shape) for x in (ours, theirs)]
    assert layouts[0] == layouts[1], f"{layouts[0]} is not {layouts[1]}"
    if theirs.numel():
        steps = [
            [s for s, n in zip(x.stride(), x.shape, strict=True) if n > 1] for x in (ours, theirs)
        ]
        assert steps[0] == steps[1], f"the strides {ours.stride()} are not {theirs.stride()}"
    if not values:
        return
    try:
        torch.testing.assert_close(ours, theirs, equal_nan=True)
    except AssertionError:
        truth = exact() if theirs.dtype in TOLERANCES else None
        if truth is None:
            raise
        errors = ((each.double() - truth).abs().nan_to_num(0, 0, 0) for each in (theirs, *others))
        missed = max(error.max() for error in errors)
        allowed = 1e-5 + TOLERANCES[theirs.dtype] * truth.abs() + 2 * missed
        is_near = (ours.double() - truth).abs() <= allowed
        if not (is_near | torch.isclose(ours, theirs, equal_nan=True)).all():
            raise


@dataclass
class Trial:
    """One way to call one sample."""

    label: str
    form: str
    function: object
    arguments: tuple
    twin: "Trial | None" = None
    """The same call in the contiguous layout."""

    def ready(self, convert=_copy, kinds=torch.Tensor):
        args, kwargs = tree_map_only(kinds, convert, self.arguments)
        return lambda: tree_leaves(self.function(*args, **kwargs))

    @cached_property
    def expected(self):
        """None where ATen has no such form of this sample."""
        with suppress(Exception):
            return self.ready()()

    @cached_property
    def in_float64(self):
        with suppress(Exception):
            return self.ready(_in_float64, (torch.Tensor, torch.dtype))()
        return [None] * len(self.expected)


def _has_own_gradient(info):
    """Whether its gradient is an operator of the table. Others are made of the plain ones."""
    stem = info.name.rpartition(".")[2].replace("_", "").rstrip("123d")
    stem = excuses.GRADIENT_NAMES.get(stem, stem)
    return any(stem in name.replace("_", "") for name in table_names() if "backward" in name)


def _trials(name, dtype, device, most_samples, only):
    info, kind = op_infos()[name], getattr(torch, dtype)
    has_gradients = info.supports_autograd and kind in info.supported_backward_dtypes(device)
    has_gradients = has_gradients and (dtype == "float32" or _has_own_gradient(info))
    torch.manual_seed(0)
    samples = list(enumerate(info.sample_inputs(device, kind, requires_grad=has_gradients)))
    if most_samples and len(samples) > most_samples:
        samples = random.Random(name).sample(samples, most_samples)
    for number, sample in samples:
        twins = {}
        for layout, each in _layouts(sample, only):
            for form, function in _forms(info, each, has_gradients, number % 3 == 0):
                label = f"sample {number}, {form}{layout}, {each.summary()[11:400]}"
                arguments = (each.input, *each.args), each.kwargs
                twins[form] = Trial(label, form, function, arguments, twins.get(form))
                yield twins[form]


def _judge(name, dtype, trial, results, log, outcome):
    if isinstance(results, Exception):
        raise results
    outcome.served += log.served
    for operator, reason in log.reasons.items():
        excuse = excuses.for_fallback(operator, reason, trial.form)
        assert excuse, f"ATen ran {operator}: {reason}"
        outcome.excused[f"{operator}: {excuse}"] += 1
    unchecked = excuses.for_values(name, dtype, trial.form)
    if not unchecked and not _random_names().isdisjoint(log.served):
        unchecked = "its values are random, and tested by their distribution"
    if unchecked:
        outcome.excused[f"{name}: {unchecked}"] += 1
    results = ties.settled(name, trial, results)
    assert len(results) == len(trial.expected)
    for at, pair in enumerate(zip(results, trial.expected, strict=True)):
        if at in excuses.UNSPECIFIED.get(name, ()):
            continue
        others = [trial.twin.expected[at]] if trial.twin and trial.twin.expected else []
        _compare(*pair, lambda at=at: trial.in_float64[at], others, not unchecked)
    outcome.passed += bool(log.served) and not log.fallbacks


def run_case(name, dtype, device="cpu", most_samples=None, layouts=LAYOUTS):
    outcome, runs = Outcome(), []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trials = [
            each for each in _trials(name, dtype, device, most_samples, layouts) if each.expected
        ]
        calls = [trial.ready() for trial in trials]
        with einsmith.torch.use():  # opening the door is the slow part of `use`
            for call in calls:
                with einsmith.torch.use() as log:
                    try:
                        runs.append((call(), log))
                    except Exception as error:
                        runs.append((error, log))
        for trial, run in zip(trials, runs, strict=True):
            try:
                _judge(name, dtype, trial, *run, outcome)
            except Exception as error:
                outcome.failures.append(" ".join(f"{str(error)[:300]} in {trial.label}".split()))
    may_be_idle = name in excuses.NO_KERNEL or (most_samples and name in excuses.OFTEN_IDLE)
    if trials and not outcome.served and not outcome.excused and not may_be_idle:
        outcome.failures.append("no kernel of ours ran")
    return outcome


def _reordered(sample, order):
    """The same values, with each tensor's dimensions lying in memory in `order(rank)`."""

    def moved(x):
        if not torch.is_tensor(x) or x.layout is not torch.strided:
            return x
        made = torch.empty_permuted(x.shape, order(x.ndim), dtype=x.dtype, device=x.device)
        return made.copy_(x.detach()).requires_grad_(x.requires_grad)

    tensors = filter(torch.is_tensor, tree_leaves((sample.input, sample.args, sample.kwargs)))
    is_idle = all(order(x.ndim) == [*range(x.ndim)] for x in tensors)
    return None if is_idle else sample.transform(moved)


def _layouts(sample, names):
    for name in names:
        with suppress(RuntimeError):  # it holds a sparse tensor
            if (moved := LAYOUTS[name](sample)) is not None:
                yield f", {name}", moved


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", action="append", choices=(*DTYPES, "float64"))
    parser.add_argument("--layout", action="append", choices=LAYOUTS)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--shard", type=int, help="run only this job's part")
    parser.add_argument("--samples", type=int, help="at most this many of each case's")
    parser.add_argument("--seed", type=int, help="take the cases in a random order")
    parser.add_argument("--seconds", type=float, help="start no case after this long")
    parser.add_argument("--resume", type=Path, help="leave out the cases that this output passed")
    options = parser.parse_args()
    if options.jobs > 1 and options.shard is None:
        command = [sys.executable, *sys.orig_argv[1:], "--shard"]
        jobs = [subprocess.Popen([*command, str(shard)]) for shard in range(options.jobs)]
        return any([job.wait() for job in jobs])  # noqa: C419 (it waits for every job)
    torch.backends.cudnn.allow_tf32 = False
    start, total, done = time.monotonic(), Outcome(), 0
    chosen = cases(options.device, options.names, options.dtype or DTYPES)
    if options.seed is not None:
        random.Random(options.seed).shuffle(chosen)
    chosen = chosen[options.shard or 0 :: options.jobs]
    if options.resume:
        passed = {line.partition(": ok")[0] for line in options.resume.read_text().splitlines()}
        chosen = [case for case in chosen if " ".join(case) not in passed]
    for name, dtype in chosen:
        if options.seconds and time.monotonic() - start > options.seconds:
            break
        built, began = kernel_count(), time.process_time()
        outcome = run_case(name, dtype, options.device, options.samples, options.layout or LAYOUTS)
        verdict = f"{len(outcome.failures)} FAILED" if outcome.failures else "ok"
        cost = f"{kernel_count() - built} new kernels, {time.process_time() - began:.1f} s"
        lines = [f"{name} {dtype}: {verdict}, {outcome.passed} served, {cost}"]
        print(*lines, *outcome.failures[:3], sep="\n    ", flush=True)
        done += 1
        for part in ("passed", "failures", "excused", "served"):
            setattr(total, part, getattr(total, part) + getattr(outcome, part))
    for excuse, count in sorted(total.excused.items()):
        print(f"excused {count} times: {excuse}")
    if not options.names:
        print("never reached:", *sorted(table_names() - set(total.served)))
    print(
        f"{done} of {len(chosen)} cases: {total.passed} calls served and right,"
        f" {len(total.failures)} failed, {kernel_count()} kernels"
    )
    return bool(total.failures)


if __name__ == "__main__":
    sys.exit(main())
