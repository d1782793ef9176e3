"""Runs random programs under random schedules, and compares them with the reference.

For more seeds than the tests take: PYTHONPATH=tests python -m programs.fuzz cpu 0 1000
"""

import random
import sys
import traceback

import numpy as np
from programs.generator import random_case

import einsmith as es
from einsmith.language.sampling import expect
from einsmith.targets.driver import ResourceError


def check(
    seed, target, put=lambda array: array, get=lambda result: result, schedules=1, providers=None
):
    """Checks the default configuration, and `schedules` others that the tuner could reach."""
    case = random_case(seed)
    expected = expect(case.program(), {**case.arguments, **case.out})
    written = [name for name in (*case.arguments, *case.out) if name in expected]
    before = {name: np.array({**case.arguments, **case.out}[name]) for name in written}

    def run(config):
        for name in written:
            {**case.arguments, **case.out}[name][...] = before[name]
        arguments = {name: put(value) for name, value in case.arguments.items()}
        out = {name: put(value) for name, value in case.out.items()} or None
        options = {"target": target, "providers": providers, "config": config, **case.options}
        op = es.op(case.text, outputs=case.outputs, **options)
        results = arguments | dict(zip(case.outputs, op(arguments, out=out), strict=True))
        for name, wanted in expected.items():
            got = get(results[name])
            assert got.shape == wanted.value.shape, f"{name} has the shape {got.shape}"
            wrong = np.argwhere(~wanted.accepts(got))
            if len(wrong):
                at = tuple(wrong[0])
                raise AssertionError(
                    f"{len(wrong)} of {got.size} are wrong: {name}{list(map(int, at))} is"
                    f" {got[at]}, not {wanted.value[at]} within {wanted.error[at]:.3g}"
                )
        return op.variant(arguments, out=out)

    config = None
    try:
        variant, chance = run(None), random.Random(seed)
        for _ in range(schedules):
            config = _wander(variant.compiler, variant.plan[0], chance)
            try:
                run(config)
            except ResourceError:
                continue  # the tuner drops such a candidate too
    except Exception as error:
        error.add_note(f"seed {seed} on {target}, config {config}\n{case}")
        raise


def _wander(compiler, config, chance):
    for step in range(chance.randint(1, 4)):
        moves = (compiler.neighbours if step else compiler.ranked)(config)
        moved = compiler.apply(config, chance.choice(moves)) if moves else None
        if moved is not None:
            try:
                compiler.generate(moved)
            except es.ProgramError:
                continue
            config = moved
    return config.to_text()


def main(target, first, stop):
    failures = 0
    for seed in range(int(first), int(stop)):
        try:
            check(seed, target, schedules=2)
        except Exception:
            failures += 1
            print(traceback.format_exc(limit=-3)[-3000:], flush=True)
        if (seed + 1) % 10 == 0 or seed + 1 == int(stop):
            print(f"up to seed {seed}: {failures} failed", flush=True)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
