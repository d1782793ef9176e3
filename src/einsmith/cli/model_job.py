"""The model and the arguments that a command's options describe, for an .onnx or .pt2 file."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import einsmith as es
from einsmith.api.model_calls import as_array
from einsmith.api.model_sources import SUFFIXES
from einsmith.api.options import suggestion
from einsmith.backends.registry import driver_for
from einsmith.cli.job import dynamic_in, named_entries, scalar_in, tensor_in
from einsmith.cli.options import JobOptions, TuningOptions, names_in, seconds_in
from einsmith.cli.reporting import bad_index_as_mistake
from einsmith.graph.source import Port, TracedSource
from einsmith.ir.dtypes import DTYPES
from einsmith.tune.buffers import Array

if TYPE_CHECKING:
    from einsmith.api.model_report import ModelReport

_BATCH, _LENGTH = 1, 128
_BLOCKS, _BLOCK_SECONDS, _PAUSE_SECONDS = 4, 0.25, 0.2


def is_model_file(argument: str) -> bool:
    return argument.lower().endswith(SUFFIXES)


@dataclass(frozen=True)
class ModelJob:
    model: es.Model
    target: str
    arguments: dict[str, Any]
    """Arrays and Specs, by name."""

    def arrays(self) -> dict[str, Array]:
        """Made-up integers are 0 or 1, which suits a mask, a token and most indices."""
        random = np.random.default_rng(0)

        def made_up(spec: es.Spec) -> Array:
            dtype = DTYPES[spec.dtype]
            draw = random.standard_normal if dtype.is_float else lambda n: random.integers(0, 2, n)
            return np.asarray(draw(spec.shape)).astype(dtype.numpy)

        return {n: made_up(x) if isinstance(x, es.Spec) else x for n, x in self.arguments.items()}

    def tune(self, tuning: TuningOptions) -> ModelReport | None:
        if tuning.trials or tuning.server or tuning.cluster:
            raise es.Error("a model is tuned by --tune alone: not --trials, --server or --cluster")
        seconds = seconds_in(tuning.tune)
        return self.model.tune(self.arguments, seconds=seconds) if seconds else None

    def results(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        with bad_index_as_mistake():
            found = self.model({name: np.array(array) for name, array in arrays.items()})
        found = found if isinstance(found, tuple) else (found,)
        return dict(zip(self.model.outputs, found, strict=True))

    def timer(self, arrays: Mapping[str, Array]) -> Callable[[], float]:
        """Gives the seconds of one whole call, from its first state, on arrays on the device."""
        stays = driver_for(self.target).uses_host_memory
        given = {
            n: np.array(x) if stays else es.to_device(x, self.target) for n, x in arrays.items()
        }

        def timed() -> float:
            self.model.reset()
            began = time.perf_counter()
            self.model(given)
            es.synchronize()
            return time.perf_counter() - began

        return timed


def median_seconds(timers: Sequence[Callable[[], float]]) -> list[float]:
    """They take turns in blocks, with a pause in which the last one's threads stop spinning."""
    times: list[list[float]] = [[] for _ in timers]
    for _ in range(_BLOCKS):
        for timer, own in zip(timers, times, strict=True):
            time.sleep(_PAUSE_SECONDS * (len(timers) > 1))
            end = time.perf_counter() + _BLOCK_SECONDS
            timer()
            own.append(timer())
            while time.perf_counter() < end:
                own.append(timer())
    return [*map(statistics.median, times)]


def make_model_job(
    options: JobOptions, batch: int | None = None, length: int | None = None
) -> ModelJob:
    """An input that `-i` leaves out is random. `batch` and `length` are for its free sizes."""
    if options.outputs or options.config or options.dialect != JobOptions.dialect:
        raise es.Error("--outputs, --config and --dialect are for a program, not for a model")
    model = es.model(
        Path(options.program).expanduser(),
        target=options.target,
        dynamic=dynamic_in(options.dynamic or []),
        providers=names_in(options.providers),
        precision=options.precision,
        deterministic=options.deterministic,
    )
    ports, source = model._ports, model._source
    given: dict[str, Any] = {}
    for name, text in named_entries(options.inputs or []):
        if name not in ports:
            raise es.Error(f"the model has no input {name!r}; {suggestion(name, ports)}")
        is_number = not ports[name].shape and "[" not in text and ".np" not in text
        value = (scalar_in if is_number else tensor_in)(name, text)
        given[name] = as_array(name, value, ports[name].dtype)
    sizes = {
        size: value
        for name, array in given.items()
        for size, value in zip(ports[name].shape or (), getattr(array, "shape", ()), strict=False)
        if isinstance(size, str)
    }
    examples = source.example_shapes if isinstance(source, TracedSource) else {}
    for port in source.inputs:
        if port.name not in given:
            usual = examples.get(port.name) or _usual(port, batch, length)
            given[port.name] = es.Spec(port.dtype, _shape(port, usual, sizes))
    return ModelJob(model, options.target, given)


def _usual(port: Port, batch: int | None, length: int | None) -> Sequence[int]:
    if port.shape is None:
        raise es.Error(f"{port.name} has no declared shape; add -i {port.name}={port.dtype}[...]")
    return [(length or _LENGTH) if dim else (batch or _BATCH) for dim in range(len(port.shape))]


def _shape(port: Port, usual: Sequence[int], named: dict[str, int]) -> list[int]:
    return [
        size if isinstance(size, int) else named.setdefault(size, free) if size else free
        for size, free in zip(port.shape or (), usual, strict=True)
    ]
