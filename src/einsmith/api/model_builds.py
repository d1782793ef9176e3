"""A model's builds on one device, and which sizes each new one leaves until run time."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import combinations, islice
from typing import Any, TypeAlias

from einsmith.api.model_build import BuildRequest, ModelBuild, SharedBuffers
from einsmith.api.options import Options
from einsmith.codegen.names import Names
from einsmith.errors import ProgramError, ShapeError
from einsmith.graph.folding import Elements
from einsmith.graph.sizes import Dim
from einsmith.graph.source import ModelSource, Port, TracedSource
from einsmith.graph.symbols import new_symbol
from einsmith.ir.expr import Tensor
from einsmith.kernel_cache.context import BuildContext
from einsmith.runtime.layout import Sizes, concrete, known

_MOST_BUILDS = 64
_LEAST_SIZE = 2
"""A size of 0 or 1 gets a build of its own: its loops vanish, and it broadcasts."""

_MOST_SMALL = 16
_FEW = 16
"""Schedules for a smaller size would be slow on the others that an export must serve."""

_Key: TypeAlias = str | tuple[str, int]
"""A size that may vary: its name, or else its input and dimension."""
_Read: TypeAlias = Callable[[str], Elements]


class ModelBuilds:
    """Its caller holds a lock."""

    def __init__(
        self,
        source: ModelSource,
        ports: Mapping[str, Port],
        outputs: Sequence[str],
        options: Options,
        context: BuildContext,
        shared: SharedBuffers,
    ) -> None:
        self._source, self._ports, self._outputs = source, ports, outputs
        self._dynamic, self.context, self._shared = options.dynamic, context, shared
        self._resizes = isinstance(source, TracedSource) and source.resizes
        self._first: dict[_Key, int] = {}
        self._changed: set[_Key] = set()
        self.builds: list[ModelBuild] = []
        self._hints = weakref.WeakKeyDictionary[ModelBuild, Mapping[_Key, int]]()

    def for_call(self, inputs: Sequence[Tensor], read: _Read) -> tuple[ModelBuild, Sizes]:
        sizes = self._sizes(inputs)
        for build in self.builds:
            found = build.sizes_for(inputs, read)
            if found is not None and min(found.values(), default=_LEAST_SIZE) >= _LEAST_SIZE:
                return build, found
        changed = {key for key, size in sizes.items() if self._first.get(key, size) != size}
        changed |= self._changed
        if self._dynamic is not None:
            opened = self._asked(inputs, sizes)
        else:  # a model that declares its sizes varies them all, and needs only one more build
            opened = changed if self._resizes or not changed else set(sizes)
        hints = {key: size for key, size in sizes.items() if key in opened and size >= _LEAST_SIZE}
        build = self._build(inputs, hints, read)
        self._first, self._changed = sizes | self._first, changed
        return build, build.hints

    def for_example(self, inputs: Sequence[Tensor], read: _Read) -> ModelBuild:
        """The build that a first call would get, whatever came before. Such calls then use it."""
        sizes = self._sizes(inputs)
        opened = set() if self._dynamic is None else self._asked(inputs, sizes)
        hints = {key: size for key, size in sizes.items() if key in opened and size >= _LEAST_SIZE}
        alike = (each for each in self.builds if self._hints[each] == hints)
        found = next((each for each in alike if each.sizes_for(inputs, read) is not None), None)
        build = found or self._build(inputs, hints, read)
        self.builds = [build, *(each for each in self.builds if each is not build)]
        self._first = sizes | self._first
        return build

    def for_export(self, inputs: Sequence[Tensor], read: _Read) -> list[ModelBuild]:
        """The example's build, then others for all sizes that may vary. The last is general."""
        sizes, own = self._sizes(inputs), self.for_example(inputs, read)
        if own.pinned:
            raise ProgramError(
                f"the model's shapes depend on the values of {', '.join(map(repr, own.pinned))},"
                " so no one export serves it; make that a constant in the model"
            )
        if self._dynamic is not None:
            opened = self._asked(inputs, sizes)
        else:
            opened = set() if self._resizes else set(sizes)
        near = {key: max(size, _LEAST_SIZE) for key, size in sizes.items() if key in opened}
        general = own
        if not opened <= self._hints[own].keys():
            general = self._general(inputs, near, read) or own
        if general.output_kinds != own.output_kinds:  # one header cannot declare both
            return [own]
        builds = [own] if general is not own else []
        varying = self._hints[general]
        empty = [name for key, name in _names(varying).items() if not sizes[key]]
        for small in islice(_small_sizes([*general.hints], empty), _MOST_SMALL):
            smaller = [concrete(tensor, {**general.hints, **small}) for tensor in general.inputs]
            if any(size < 0 for tensor in smaller for size in known(tensor.shape)):
                continue
            if all(each.sizes_of(smaller) is None for each in (*builds, general)):
                with suppress(ProgramError, ShapeError):
                    found = self._sizes(smaller)
                    hints = {key: found[key] for key in varying if found[key] >= _LEAST_SIZE}
                    builds.append(self._build(smaller, hints, read))
        return [each for each in (*builds, general) if each.output_kinds == own.output_kinds]

    def _general(
        self, inputs: Sequence[Tensor], near: Mapping[_Key, int], read: _Read
    ) -> ModelBuild | None:
        """One whose run-time sizes may be `near`, and whose schedules suit larger ones."""
        sizes = self._sizes(inputs)
        usual = {key: size + _FEW * (size < _FEW) for key, size in near.items()}
        # At a size of 1, a dimension may broadcast that could not at any other.
        larger = {key: size for key, size in near.items() if size == sizes[key]}
        for hints in (usual, near, larger):
            with suppress(ProgramError, ShapeError):
                build = self._build(inputs, hints, read)
                wanted = self._resized(inputs, {key: near[key] for key in hints})
                if build.symbols and build.sizes_of(wanted) is not None:
                    return build
                self.builds.remove(build)
        return None

    def _resized(self, inputs: Sequence[Tensor], sizes: Mapping[_Key, Any]) -> list[Tensor]:
        return [Tensor.dense(each.name, each.dtype, self._shape(each, sizes)) for each in inputs]

    def _shape(self, tensor: Tensor, sizes: Mapping[_Key, Dim]) -> tuple[Dim, ...]:
        pairs = zip(self._keys(tensor), known(tensor.shape), strict=True)
        return tuple(sizes.get(key, size) if key else size for key, size in pairs)

    def _build(
        self, inputs: Sequence[Tensor], hints: Mapping[_Key, int], read: _Read
    ) -> ModelBuild:
        symbols = {key: new_symbol(name) for key, name in _names(hints).items()}
        request = BuildRequest(
            {tensor.name: (tensor.dtype, self._shape(tensor, symbols)) for tensor in inputs},
            {symbols[key]: hint for key, hint in hints.items()},
            read,
        )
        build = ModelBuild(self._source, request, self._outputs, self.context, self._shared)
        self.builds = [*self.builds[1 - _MOST_BUILDS :], build]
        self._hints[build] = hints
        return build

    def _keys(self, tensor: Tensor) -> list[_Key | None]:
        """For each dimension, or None where the model fixes it."""
        declared = self._ports[tensor.name].shape
        if declared is None or self._resizes:
            return [(tensor.name, dim) for dim in range(len(tensor.shape))]
        return [
            None if isinstance(size, int) else size or (tensor.name, dim)
            for dim, size in enumerate(declared)
        ]

    def _sizes(self, inputs: Sequence[Tensor]) -> dict[_Key, int]:
        """Those that may vary. Raises for arguments that the model does not declare."""
        sizes: dict[_Key, tuple[int, str]] = {}
        for tensor in inputs:
            port, shape = self._ports[tensor.name], known(tensor.shape)
            declared = shape if port.shape is None else port.shape
            fixed = zip(declared, shape, strict=False)
            fits = self._resizes or all(a == b for a, b in fixed if isinstance(a, int))
            if tensor.dtype.label != port.dtype or len(declared) != len(shape) or not fits:
                raise ShapeError(
                    f"the model takes {port}, but was given {tensor.dtype}{list(shape)}"
                )
            for key, size in zip(self._keys(tensor), shape, strict=True):
                first, owner = sizes.setdefault(key, (size, tensor.name)) if key else (size, "")
                if first != size:
                    raise ShapeError(
                        f"the size {key!r} is {first} in {owner}, but {size} in {tensor.name}"
                    )
        return {key: size for key, (size, _) in sizes.items()}

    def _asked(self, inputs: Sequence[Tensor], sizes: Mapping[_Key, int]) -> set[_Key]:
        """The sizes that `dynamic=` lists."""
        if not isinstance(self._dynamic, tuple):
            return set(sizes)
        keys, found = {tensor.name: self._keys(tensor) for tensor in inputs}, set()
        for name, dim in self._dynamic:
            if not -len(keys[name]) <= dim < len(keys[name]):
                raise ShapeError(
                    f"dynamic names dimension {dim} of {name}, which has {len(keys[name])}"
                )
            if (key := keys[name][dim]) is None:
                raise ShapeError(
                    f"dynamic names dimension {dim} of {name}, which the model fixes:"
                    f" {self._ports[name]}"
                )
            found.add(key)
            # The graph may tie it to another input's size, though no name says so.
            for other, own in keys.items():
                for at, free in enumerate(own):
                    is_alike = isinstance(free, tuple) and sizes[free] == sizes[key]
                    if free and is_alike and other != name and (sizes[key] > 1 or at == dim):
                        found.add(free)
        return found


def _small_sizes(keys: Sequence[str], empty: Sequence[str]) -> Iterator[dict[str, int]]:
    """What a general graph may exclude: sizes of 1, by a branch, and an example's empty cache."""
    for count in range(len(keys) + 1):
        for ones in combinations(keys, count):
            if empty and not set(ones).intersection(empty):
                yield {**dict.fromkeys(ones, 1), **dict.fromkeys(empty, 0)}
            if ones:
                yield dict.fromkeys(ones, 1)


def _names(keys: Iterable[_Key]) -> dict[_Key, str]:
    """Those of the symbols. A model's own text is kept only as far as it is an identifier."""
    names = Names(())
    return {key: names.fresh(key if isinstance(key, str) else f"{key[0]}_{key[1]}") for key in keys}
