"""Whether a candidate is right: by the reference at sampled points, and by scans of its output."""

from __future__ import annotations

import time
from functools import cache

import numpy as np

from einsmith.ir.expr import Tensor
from einsmith.ir.walk import hint
from einsmith.reference.sampling import stepping_cost
from einsmith.tune.benchmark_inputs import POISON, BenchmarkInputs, LoadedCandidate
from einsmith.tune.buffers import GUARD_BYTES, Array, RotatingBuffer
from einsmith.tune.oracle import Sample, affordable_count, choose_points

_OTHER_POISON = 0x5A
_WHOLE_BYTES = 2**22
"""A larger output is scanned in windows, and whole only for the first candidate and the winner."""
_WINDOWS, _WINDOW_BYTES = 24, 2**15
_DISPUTES, _MOST_POINTS = 4, 140
_GAP_SAMPLES = 2**16
_REFERENCE_SECONDS = 0.3
_REPEATED_BYTES, _REPEATS, _REPEAT_SECONDS = 2**25, 24, 0.1


class OutputBits:
    """Part or all of an output's store after a run, as bits."""

    def __init__(self, buffer: RotatingBuffer, whole: bool) -> None:
        self.buffer = buffer
        self.layout = layout = buffer.layout
        self._positions: Array | None = None
        if whole or layout.bytes <= _WHOLE_BYTES:
            self.bits = buffer.read(0, layout.length)
            return
        width = _WINDOW_BYTES // layout.dtype.itemsize
        starts = np.linspace(0, layout.length - width, _WINDOWS).astype(np.int64)
        self._positions = (starts[:, None] + np.arange(width)).ravel()
        self.bits = np.concatenate([buffer.read(start, width) for start in starts.tolist()])

    def of(self, store: Array) -> Array:
        """The same part of another store."""
        bits = store.view(self.layout.bits)
        return bits if self._positions is None else bits[self._positions]

    def points(self, places: Array) -> tuple[Array, Array]:
        return self.layout.points(places if self._positions is None else self._positions[places])

    def holding(self, byte: int) -> Array:
        """Which elements have `byte` in each of their bytes."""
        pattern = np.full(self.bits.itemsize, byte, np.uint8).view(self.bits.dtype)
        filled: Array = self.bits == pattern
        return filled


class Checker:
    """The first candidate that passes is the baseline: later ones are compared with its output.

    Where they differ by more than is usual, the reference decides which of the two is wrong.
    """

    def __init__(self, bench_inputs: BenchmarkInputs) -> None:
        self._bench_inputs = bench_inputs
        self._baseline: dict[str, Array] = {}
        self._points: dict[str, Array] = {}
        self._samples: dict[tuple[str, frozenset[str]], Sample] = {}
        self._passed: set[object] = set()
        seconds = _REFERENCE_SECONDS + stepping_cost(bench_inputs.program)
        share = seconds / max(len(bench_inputs.results), 1)
        self._counts = {
            t.name: affordable_count(bench_inputs.program, t.name, share)
            for t in bench_inputs.results
        }
        self.is_staged = None in self._counts.values()
        """An output depends on too much, so each kernel is checked against its own inputs."""

    @property
    def has_baseline(self) -> bool:
        return bool(self._baseline)

    def prepare(self) -> None:
        """Works out the expected values for the current benchmark inputs."""
        self._samples.clear()
        for name, count in () if self.is_staged else self._counts.items():
            self._points[name] = choose_points(
                self._bench_inputs.buffers[name].layout.shape, count or 0
            )
            self._sample(name, frozenset())

    def check(self, loaded: LoadedCandidate, whole: bool) -> str | None:
        """What is wrong with the run that `loaded` has just made, if anything."""
        outputs = self._bench_inputs.results
        rounded = loaded.rounded
        if problem := self._staged(loaded) if self.is_staged else self._sampled(rounded):
            return problem
        whole = whole or not self._baseline
        scans = {
            tensor: OutputBits(self._bench_inputs.buffers[tensor.name], whole) for tensor in outputs
        }
        for tensor, scan in scans.items():
            problem = self._stray_write(tensor, scan) or self._disputed(tensor, scan, rounded)
            if problem := problem or self._unwritten(tensor, scan, loaded, whole):
                return problem
        if not self._baseline:
            self._baseline = {tensor.name: scan.bits for tensor, scan in scans.items()}
        return None

    def unsteady(self, loaded: LoadedCandidate) -> str | None:
        """A race may show in one run of many, so the last run's bits must come again and again."""
        bench_inputs = self._bench_inputs
        if not self._is_repeatable or loaded.artifact.calls_vendor:
            return None

        def scan(tensor: Tensor) -> OutputBits:
            buffer = bench_inputs.buffers[tensor.name]
            return OutputBits(buffer, whole=buffer.layout.bytes <= _REPEATED_BYTES)

        firsts = {tensor: scan(tensor) for tensor in bench_inputs.results}
        deadline = time.monotonic() + _REPEAT_SECONDS
        for _ in range(_REPEATS):
            loaded.call(bench_inputs.copies - 1)(0)  # back to back, as in use
            loaded.run()
            for tensor, first in firsts.items():
                if not np.array_equal(scan(tensor).bits, first.bits):
                    return f"it gives other bits in {tensor.name} from one run to the next"
            if time.monotonic() > deadline:
                break
        return None

    def visibility(self) -> float:
        """How much the data shows: the share of results that are finite, in the worst output, and
        half that if they are all equal. Without expected values it goes by the last run's."""
        shares = [1.0]
        for tensor in self._bench_inputs.results:
            layout = self._bench_inputs.buffers[tensor.name].layout
            if self.is_staged:
                values = self._read(tensor, choose_points(layout.shape, 64)).astype(np.float64)
                finite = values[np.isfinite(values)]
            else:
                expected = self._sample(tensor.name, frozenset()).expected
                values = expected.value
                finite = values[np.isfinite(values) & np.isfinite(expected.error)]
                with np.errstate(all="ignore"):
                    finite = finite.astype(tensor.dtype.numpy).astype(np.float64)
            if len(values):
                varies = len(np.unique(finite)) > 1 or (len(values) == 1 and finite.any())
                shares.append(len(finite) / len(values) / (1 if varies else 2))
        return min(shares)

    def _read(self, tensor: Tensor, points: Array) -> Array:
        buffer = self._bench_inputs.buffers[tensor.name]
        layout = buffer.layout
        positions = layout.positions(points)
        if layout.bytes <= _WHOLE_BYTES // 4 or not len(points):
            bits = buffer.read(0, layout.length)[positions]
        else:
            bits = np.concatenate([buffer.read(position, 1) for position in positions.tolist()])
        return bits.view(tensor.dtype.numpy)

    def _sample(self, name: str, rounded: frozenset[str]) -> Sample:
        if (name, rounded) not in self._samples:
            self._samples[name, rounded] = self._expect(name, self._points[name], rounded)
        return self._samples[name, rounded]

    def _expect(self, name: str, points: Array, rounded: frozenset[str]) -> Sample:
        return Sample.of(
            self._bench_inputs.program, self._bench_inputs.values, name, points, rounded
        )

    def _sampled(self, rounded: frozenset[str]) -> str | None:
        for tensor in self._bench_inputs.results:
            found = self._read(tensor, self._points[tensor.name])
            if self._sample(tensor.name, frozenset()).mismatch(found) and (
                problem := self._sample(tensor.name, rounded).mismatch(found)
            ):
                return problem
        return None

    def _stray_write(self, tensor: Tensor, scan: OutputBits) -> str | None:
        """In the guard bands, or between the elements of a strided output."""
        layout, before = scan.layout, self._bench_inputs.stores.get(tensor.name)
        length = len(scan.bits)
        band = min(length, 2 * GUARD_BYTES // scan.bits.itemsize)
        has_gaps = layout.length - layout.count > 2 * band
        # An odd step, or it could land on the same column of every row.
        between = np.arange(0, length if has_gaps else 0, length // _GAP_SAMPLES | 1)
        places = np.r_[:band, length - band : length, between]
        places = places[~scan.points(places)[1]]
        if before is None:
            is_intact = (scan.bits[places].view(np.uint8) == POISON).all()
        else:
            is_intact = (scan.bits[places] == scan.of(before)[places]).all()
        return None if is_intact else f"it writes outside {tensor.name}"

    def _disputed(self, tensor: Tensor, scan: OutputBits, rounded: frozenset[str]) -> str | None:
        """Without a baseline, a scatter is compared with its target, to find where it landed."""
        other = self._baseline.get(tensor.name, self._bench_inputs.stores.get(tensor.name))
        if other is None or self.is_staged:
            return None
        sample, theirs = self._sample(tensor.name, frozenset()), scan.of(other)
        places = np.flatnonzero(scan.bits != theirs)
        ours, theirs = (bits[places].view(tensor.dtype.numpy) for bits in (scan.bits, theirs))
        worst = sample.most_unusual(ours, theirs, _DISPUTES if self._baseline else 32)
        points, is_element = scan.points(places[worst])
        if not is_element.any():
            return None
        worst = worst[is_element]
        verdict = self._expect(tensor.name, points[is_element], rounded)
        problem = verdict.mismatch(ours[worst])
        known = self._points[tensor.name]
        if problem is None and verdict.mismatch(theirs[worst]) and len(known) < _MOST_POINTS:
            # Every later check has these points. So has the winner's, should the baseline win.
            self._points[tensor.name] = np.concatenate([known, verdict.points])
            self._samples.clear()
        return problem

    def _unwritten(
        self, tensor: Tensor, scan: OutputBits, loaded: LoadedCandidate, whole: bool
    ) -> str | None:
        """A right result may look like poison, but not like two different poisons."""
        if tensor.name in self._bench_inputs.stores:
            return None
        suspect = scan.holding(POISON)
        if tensor.name in self._baseline:
            suspect &= scan.bits != scan.of(self._baseline[tensor.name])
        places = np.flatnonzero(suspect)
        places = places[:: len(places) // 2**20 + 1]
        points, is_element = scan.points(places)
        if not is_element.any():
            return None
        loaded.prepare(_OTHER_POISON)
        loaded.run()
        again = OutputBits(scan.buffer, whole)
        missed = is_element & (again.bits[places] != scan.bits[places])
        missed &= again.holding(_OTHER_POISON)[places] | self._is_repeatable
        if not missed.any():
            return None
        return f"it leaves {tensor.name}{points[missed][0].tolist()} unwritten"

    @property
    def _is_repeatable(self) -> bool:
        """Then a result that changes with the poison was made from uninitialised scratch."""
        return not any(statement.is_scatter for statement in self._bench_inputs.program.statements)

    def _staged(self, loaded: LoadedCandidate) -> str | None:
        """Checks each stored tensor whose kernels are new, given the stored tensors before it."""
        bench_inputs, artifact = self._bench_inputs, loaded.artifact
        statements = bench_inputs.program.statements
        results = {tensor.name for tensor in bench_inputs.results}
        scattered = {statement.tensor.name for statement in statements if statement.is_scatter}
        named = {statement.tensor.name: statement.tensor for statement in statements}
        scratch = {t.name for t in artifact.scratch if t.name in named and t.name not in scattered}
        sources = [source for source, _ in artifact.kernels]
        last = {tensor.name: i for i, source in enumerate(sources) for tensor in source.written}

        @cache
        def contents(name: str) -> Array:
            if name in scratch:
                return loaded.scratch(name)
            buffer = bench_inputs.buffers[name]
            return buffer.layout.view(buffer.read(0, buffer.layout.length))

        earlier: list[str] = []
        for name in sorted((scratch | results) & set(last), key=last.__getitem__):
            known = [other for other in earlier if last[other] < last[name]]
            first = last[known[-1]] + 1 if known else 0
            if name not in scattered:
                earlier.append(name)
            key = name, tuple(sources[first : last[name] + 1])
            if key in self._passed:
                continue
            count = affordable_count(bench_inputs.program, name, _REFERENCE_SECONDS / 4, known) or 4
            points = choose_points(tuple(map(hint, named[name].shape)), count)
            cuts = {other: contents(other) for other in known}
            sample = Sample.of(
                bench_inputs.program, bench_inputs.values, name, points, loaded.rounded, cuts
            )
            found = np.broadcast_to(contents(name)[tuple(points.T)], len(points))
            if problem := sample.mismatch(found):
                return problem
            self._passed.add(key)
        return None
