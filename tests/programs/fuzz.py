"""Runs random programs under random plans and schedules, and compares them with the reference.

python -m tests.programs.fuzz cpu 0 1000 --jobs 4
"""

import argparse
import gc
import math
import os
import random
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from contextlib import ExitStack, suppress
from functools import partial
from importlib import import_module

import einsmith as es
from einsmith import settings
from einsmith.backends.registry import device_for
from einsmith.plan.limits import require_types
from tests.programs import toolchain
from tests.programs.chunked import ChunkedWriter
from tests.programs.constants import ConstantTrial, ConstantWriter
from tests.programs.corners import CornerWriter
from tests.programs.decoding import DecodingWriter
from tests.programs.functions import FunctionWriter
from tests.programs.generator import random_case
from tests.programs.hard import HardWriter
from tests.programs.layers import LargeLayerWriter, LayerWriter, WideLayerWriter
from tests.programs.ranges import RangeWriter
from tests.programs.ranks import RankWriter
from tests.programs.recurrences import RecurrenceWriter
from tests.programs.sums import SumWriter
from tests.programs.trial import Trial
from tests.programs.workers import outcomes

_QUICK_POINTS = 1500
LARGE_SAMPLES = 48


def check(seed, target, writer=None, schedules=1, **options):
    """One seed, for a test. The options are a `Trial`'s."""
    Trial(random_case(seed, writer=writer), random.Random(seed), target, **options).check(schedules)


def _parser():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("target")
    add("first", type=int, help="the first seed")
    add("stop", type=int, help="the seed after the last")
    add("--providers", help="such as native, simt or triton")
    add("--jobs", type=int, default=1, help="processes")
    add("--seconds", type=float, default=math.inf, help="start no program after this long")
    add("--patience", type=float, default=300, help="seconds after which a config has hung")
    add("--schedules", type=int, default=2, help="random configs, besides the default")
    add("--layers", type=float, default=0, help="the share of programs for matrix units, 0 to 1")
    add("--corners", type=float, default=0.5, help="the share of the others that use rare forms")
    add("--hard", type=float, default=0.1, help="the share of the others that take hard data")
    add("--sums", type=float, default=0, help="the share of all that sum across blocks")
    add("--decoding", type=float, default=0, help="the share of all that are skinny products")
    add("--wide", type=float, default=0, help="the share of float32 and float64 layers")
    add("--recurrences", type=float, default=0, help="the share of all that are recurrences")
    add("--ranges", type=float, default=0, help="the share of all that have ranges from data")
    add("--chunked", type=float, default=0, help="the share of all that are linear attention")
    add("--ranks", type=float, default=0, help="the share of all that take a top-k")
    add("--functions", type=float, default=0, help="the share with def, ..., uniform and powers")
    add("--constants", type=float, default=0, help="the share that are layers with constants")
    add("--large", action="store_true", help="only layers, at real sizes, compared at some points")
    add("--specialists", action="store_true", help="only kernels that Hopper's emitters take")
    add("--quick", action="store_true", help="small programs, one config each, and C at -O0")
    add("--asan", action="store_true", help="build CPU kernels with gcc's AddressSanitizer")
    add("--build-only", action="store_true", help="for a device that is absent, as cuda:sm_90")
    add("--verbose", action="store_true", help="print a failure's program and traceback")
    return parser


def _job(options, target, seed, announce):
    chance = random.Random(f"choices {seed}")
    is_layer, is_corner = chance.random() < options.layers, chance.random() < options.corners
    writer = HardWriter if chance.random() < options.hard else CornerWriter if is_corner else None
    writer = LargeLayerWriter if options.large else LayerWriter if is_layer else writer
    writer = SumWriter if chance.random() < options.sums else writer
    writer = DecodingWriter if chance.random() < options.decoding else writer
    writer = WideLayerWriter if options.wide and chance.random() < options.wide else writer
    writer = RecurrenceWriter if chance.random() < options.recurrences else writer
    writer = FunctionWriter if options.functions and chance.random() < options.functions else writer
    writer = RankWriter if options.ranks and chance.random() < options.ranks else writer
    writer = RangeWriter if options.ranges and chance.random() < options.ranges else writer
    writer = ChunkedWriter if options.chunked and chance.random() < options.chunked else writer
    writer = ConstantWriter if options.constants and chance.random() < options.constants else writer
    counts = Counter()
    try:
        size = {"points": _QUICK_POINTS} if options.quick else {}
        case = random_case(seed, writer=writer, **size)
        try:
            require_types(case.program(), device_for(options.target))
        except es.TargetError:
            return Counter({"refused for a type": 1}), None
        moves = {} if options.build_only else {"put": target.put, "get": target.get}
        trial = (ConstantTrial if writer is ConstantWriter else Trial)(
            case,
            chance,
            options.target,
            options.providers,
            runs=not options.build_only,
            announce=announce,
            counts=counts,
            samples=LARGE_SAMPLES * options.large,
            **moves,
        )
        if options.quick:
            is_default = chance.random() < 0.4
            trial.check(int(not is_default or options.specialists), is_default, options.specialists)
        else:
            trial.check(options.schedules, specialists=options.specialists)
    except Exception as error:
        if options.verbose:
            traceback.print_exc()
        place = traceback.extract_tb(error.__traceback__)[-1]
        message = " ".join(str(error).split())[:400]
        where = f"{os.path.basename(place.filename)}:{place.lineno}"
        return counts, f"{type(error).__name__} at {where}: {message}"
    return counts + Counter(passed=min(counts["configs"], 1)), None


def _import_ahead(target):
    """What every worker would import. Nothing here may open a device, which a fork cannot share."""
    names = ["codegen.cpu.emit", "codegen.cpu.space", "providers.selection"]
    if target.startswith("cuda"):
        names += ["codegen.hopper.emitter", "codegen.triton.emitter", "backends.cuda.build"]
        names += ["api.pytorch"] * (target == "cuda")
        with suppress(ImportError):
            import_module("triton.compiler")
    for name in names:
        import_module(f"einsmith.{name}")
    gc.freeze()
    gc.set_threshold(50_000)


def main(*words):
    from tests.conftest import Target

    options, total = _parser().parse_args(words), Counter(passed=0, failed=0)
    if options.asan:
        toolchain.restart_under_asan()
    _import_ahead(options.target)
    warnings.filterwarnings("error", "Triton could not build")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        store = stack.enter_context(tempfile.TemporaryDirectory(prefix="einsmith-fuzz-"))
        stack.enter_context(settings.overridden(cache=store))
        flags = ["-O0"] * options.quick + ["-fsanitize=address"] * options.asan
        stack.enter_context(toolchain.with_flags(*flags))
        if options.asan:
            stack.enter_context(toolchain.separate_scratch())
        job = partial(_job, options, Target(options.target))
        seeds = range(options.first, options.stop)
        ended = outcomes(job, seeds, options.jobs, options.seconds, options.patience)
        stack.callback(ended.close)
        for count, (seed, config, counts, failure) in enumerate(ended, 1):
            total.update(counts, failed=bool(failure))
            if failure:
                print(f"seed {seed}: {failure}; config {config}", flush=True)
            if count % 100 == 0:
                print(f"so far {total['passed']} passed, {total['failed']} failed", flush=True)
    passed, failed = total.pop("passed"), total.pop("failed")
    details = ", ".join(f"{name} {count}" for name, count in sorted(total.items()))
    print(f"{' '.join(words)}: {passed} programs passed, {failed} failed ({details})")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
