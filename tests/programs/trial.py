"""Runs one case under several configs, and compares each result with the reference."""

import random
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

import einsmith as es
from einsmith.codegen.resources import ResourceError
from einsmith.compiler.config import Config
from einsmith.reference.sampling import expect, sample
from tests.programs.case import Case
from tests.programs.configs import random_config


def _same(value):
    return value


@dataclass
class Trial:
    case: Case
    chance: random.Random
    target: str
    providers: str | None = None
    put: object = _same
    get: object = _same
    runs: bool = True
    """False where the device is absent, so that kernels can only be built."""
    announce: object = _same
    """Is told each config before it is tried, since a crash leaves no traceback."""
    counts: Counter = field(default_factory=Counter)
    samples: int = 0
    """If set, only so many points of each result are compared."""

    def __post_init__(self):
        # Were a result freed, the next config could get its memory, with the right answer in it.
        self._results = []
        self._expected = {}

    def check(self, schedules, default=True, specialists=False):
        """Tries the default config, and `schedules` random ones."""
        config = None
        try:
            compiler = self._variant(self._op(None)).compiler if schedules else None
            drawn = (random_config(compiler, self.chance, specialists) for _ in range(schedules))
            configs = list(dict.fromkeys(each.to_text() for each in drawn if each))
            if specialists and not configs:
                self.counts["no specialist"] += 1
                return
            for config in [None] * default + configs:
                self._try(config)
        except Exception as error:
            error.add_note(f"on {self.target}, config {config}\n{self.case}")
            raise

    def _op(self, config):
        options = {"target": self.target, "providers": self.providers, **self.case.options}
        return es.op(self.case.text, outputs=self.case.outputs, config=config, **options)

    def _placed(self, case):
        arguments = {name: self.put(value) for name, value in case.arguments.items()}
        return arguments, {name: self.put(value) for name, value in case.out.items()} or None

    def _variant(self, op):
        arguments, out = self._placed(self.case)
        return op._variant(arguments, out=out)

    def _try(self, config):
        self.announce(config)
        op = self._op(config)
        try:
            artifact = self._variant(op).artifact
        except (es.ProgramError, ResourceError):
            if config is None:
                raise
            self.counts["configs refused"] += 1  # a tuner drops such a candidate too
            return
        if self.runs and self.case.breaks_a_limit():
            self._expect_refusal(op)
        elif self.runs and self.samples:
            self._compare_samples(op)
        elif self.runs:
            self._compare(op, self.case)
            if other := self._resized():
                # Other sizes may need another plan, which a pinned config does not fit.
                with suppress(*[es.ProgramError] * bool(config)):
                    self._compare(op, other)
                    self.counts["resized"] += 1
        self.counts["configs"] += 1
        kernels = Config.from_text(artifact.config).schedules
        self.counts.update(f"{s.emitter} {s.skeleton}".strip() for s in kernels)
        self.counts.update("bundle" for s in kernels if s.bundled)

    def _expect_refusal(self, op):
        arguments, out = self._placed(self.case)
        with suppress(es.ShapeError):
            op(arguments, out=out)
            raise AssertionError("a scalar that its type cannot hold was taken")
        self.counts["calls refused"] += 1

    def _resized(self):
        """For a kernel with run-time sizes, sizes that it was not made for."""
        sizes = {n for value in self.case.arguments.values() for n in np.shape(value) if n > 2}
        if not sizes or "dynamic" not in self.case.options:
            return None
        old = self.chance.choice(sorted(sizes))
        step = 16 if old % 16 == 0 and old > 16 else 1
        other = self.case.resized(old, self.chance.randrange(max(step, 2), old, step))
        try:
            self._expect(other)
        except (es.Error, IndexError):
            return None
        return other

    def _expect(self, case):
        shapes = tuple(map(np.shape, case.arguments.values()))
        if shapes not in self._expected:
            self._expected[shapes] = expect(case.program(), case.arguments | case.out)
        return self._expected[shapes]

    def _compare_samples(self, op):
        case, (arguments, out) = self.case, self._placed(self.case)
        results = op(arguments, out=out)
        self._results.append(results)
        for name, result in zip(case.outputs, map(self.get, results), strict=True):
            if name not in self._expected:
                points = np.array([self._point(result.shape) for _ in range(self.samples)])
                self._expected[name] = points, sample(case.program(), case.arguments, name, points)
            points, wanted = self._expected[name]
            assert_accepted(name, result[tuple(points.T)], wanted)

    def _point(self, shape):
        """Often at an edge, where tiles are cut."""
        return [self.chance.choice((0, size - 1, self.chance.randrange(size))) for size in shape]

    def _compare(self, op, case):
        expected, given = self._expect(case), case.arguments | case.out
        before = {name: given[name].copy() for name in given if name in expected}
        memory = {n: _owner(v).tobytes() for n, v in given.items() if isinstance(v, np.ndarray)}
        arguments, out = self._placed(case)
        results = arguments | dict(zip(case.outputs, op(arguments, out=out), strict=True))
        self._results.append(results)
        for name in filter(results.__contains__, expected):
            assert_accepted(name, self.get(results[name]), expected[name])
        for name, values in before.items():
            given[name][...] = values
        for name, held in memory.items():
            assert _owner(given[name]).tobytes() == held, f"memory in or around {name} was written"


def _owner(array):
    return _owner(array.base) if isinstance(array.base, np.ndarray) else array


def assert_accepted(name, got, wanted):
    assert got.shape == wanted.value.shape, f"{name} has the shape {got.shape}"
    wrong = np.argwhere(~wanted.accepts(got))
    if len(wrong):
        at = tuple(wrong[0])
        raise AssertionError(
            f"{len(wrong)} of {name}{list(got.shape)} are wrong, from {wrong.min(0).tolist()} to"
            f" {wrong.max(0).tolist()}: {wrong[0].tolist()} is {got[at]}, not {wanted.value[at]}"
            f" within {wanted.error[at]:.3g}"
        )
