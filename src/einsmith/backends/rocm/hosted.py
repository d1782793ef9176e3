"""Libraries whose own host code launches their kernels, as Composable Kernel's does.

Such a library defines `const char *es_call(void *const *tensors, const int64_t *sizes, void
*stream)`, which gives null or an error's message. Its source's arguments are descriptors, and
`sizes` holds the shape and then the strides of each.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from ctypes import c_char_p, c_int64, c_void_p
from functools import cache
from typing import Any

from einsmith.backends.cuda.context import CudaContext
from einsmith.backends.driver import Binary, Launch
from einsmith.backends.loading import open_library
from einsmith.codegen.source import Descriptor, Source
from einsmith.errors import TargetError
from einsmith.ir.walk import evaluate_size


class HostedCall:
    def __init__(
        self, context: CudaContext, source: Source, binary: Binary, tensors: Sequence[str]
    ) -> None:
        self._context, self._source = context, source
        self._views = [each for each in source.arguments if isinstance(each, Descriptor)]
        self._slots = [tensors.index(view.tensor.name) for view in self._views]
        with context.current():
            self._call = _entry(binary.code)

    def bind(self, sizes: Mapping[str, int]) -> Launch:
        if evaluate_size(self._source.blocks, sizes) <= 0:
            return lambda *_: None
        listed = [evaluate_size(n, sizes) for v in self._views for n in (*v.shape, *v.strides)]
        numbers, addresses = (c_int64 * len(listed))(*listed), c_void_p * len(self._slots)

        def launch(stream: int, faults: int, *values: Any) -> None:
            with self._context.current():
                failure = self._call(addresses(*(values[n] for n in self._slots)), numbers, stream)
            if failure:
                raise TargetError(f"{self._source.name}: {failure.decode(errors='replace')}")

        return launch


@cache
def _entry(code: bytes) -> Any:
    """Loaded for good, since the library has registered its kernels with HIP."""
    try:
        function = open_library(code, hashlib.sha256(code).hexdigest())[0].es_call
    except OSError as error:
        raise TargetError(f"a built library could not be loaded: {error}") from None
    function.argtypes, function.restype = [c_void_p] * 3, c_char_p
    return function
