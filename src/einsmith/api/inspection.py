"""What a call's values are: their library, their place and their signature."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from importlib.util import find_spec
from numbers import Integral, Real
from typing import Any

import numpy as np

from einsmith.api.device_array import DEVICE_ARRAYS, DeviceArray
from einsmith.api.library import HOST, NUMPY, Library, Location
from einsmith.api.parameters import Parameters, Values
from einsmith.api.spec import Spec
from einsmith.errors import ShapeError, TargetError
from einsmith.ir.dtypes import DTYPES
from einsmith.ir.expr import Tensor
from einsmith.runtime.layout import normalised
from einsmith.runtime.signature import SCALAR_KINDS, Signature

_DLPACK_CPU = 1


@dataclass(frozen=True)
class Inspection:
    signature: Signature
    place: Location
    positions: dict[str, int]
    """Where each argument and each supplied output is among the values."""


def library_of(value: object) -> Library | None:
    if isinstance(value, np.ndarray):
        return NUMPY
    if isinstance(value, DeviceArray):
        return DEVICE_ARRAYS
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return None
    from einsmith.api.pytorch import PYTORCH

    return PYTORCH


class Fingerprints:
    """Keys that are equal for two calls only where one prepared call serves both."""

    def __init__(self, parameters: Parameters) -> None:
        self._sizes = [i for i, name in enumerate(parameters.arguments) if name in parameters.sizes]
        self._libraries: dict[type, Library] = {np.ndarray: NUMPY}

    def learn(self, values: Values) -> None:
        self._libraries.update((type(v), found) for v in values if (found := library_of(v)))

    def __call__(self, values: Values) -> tuple[object, ...]:
        library = self._libraries.get
        key = [found.fingerprint(v) if (found := library(type(v))) else type(v) for v in values]
        for position in self._sizes:
            key.append((values[position],) if isinstance(values[position], Integral) else ())
        return tuple(key)


def regular(parameters: Parameters, values: Values) -> Values:
    """Numbers for the scalars, and for the tensors arrays whose memory a kernel can use."""
    count = len(parameters.arguments)
    return tuple(
        _scalar(name, value)
        if name in parameters.scalars
        else None
        if value is None and position >= count
        else regular_array(name, value)
        for position, (name, value) in enumerate(zip(parameters.names, values, strict=False))
    )


def imported(name: str, value: Any) -> Any:
    """An array of another library as one of NumPy's or PyTorch's, over the same memory."""
    if library_of(value) or not hasattr(value, "__dlpack__"):
        return value
    try:
        if value.__dlpack_device__()[0] == _DLPACK_CPU:
            try:
                return np.from_dlpack(value)
            except (RuntimeError, BufferError):  # a type that NumPy lacks
                if hasattr(value, "__array_namespace__"):  # as JAX's, which `ml_dtypes` has
                    return np.asarray(value)
                if find_spec("torch") is None:
                    raise
        elif find_spec("torch") is None:
            raise TargetError(f"{name} is on a GPU, which needs PyTorch: pip install torch")
        import torch.utils.dlpack

        return torch.utils.dlpack.from_dlpack(value)
    except (RuntimeError, BufferError, TypeError, ValueError, AttributeError) as error:
        raise ShapeError(f"cannot take {name} through DLPack: {error}") from None


def inspect(parameters: Parameters, values: Values) -> Inspection:
    """`values` are regular."""
    inputs, given, scalars = [], [], []
    places: dict[Location, str] = {}
    positions = {}
    for position, (name, value) in enumerate(zip(parameters.names, values, strict=False)):
        if value is None:
            continue
        positions[name] = position
        if name in parameters.scalars:
            kind = scalar_kind(value)
            if name in parameters.sizes and kind != "int":
                raise ShapeError(f"{name} sets an extent, so it must be an int, not {value!r}")
            scalars.append((name, int(value) if name in parameters.sizes else kind))
            continue
        if library := library_of(value):
            tensor, place = library.describe(name, value)
            places.setdefault(place, name)
        else:
            tensor = _described(name, value)
        if position < len(parameters.arguments):
            inputs.append(normalised(tensor))
        else:
            given.append(normalised(tensor))
    if len(places) > 1:
        where = ", and ".join(f"{name} is on {place}" for place, name in places.items())
        raise ShapeError(f"the arguments must be on one device, but {where}")
    signature = Signature(tuple(inputs), tuple(given), tuple(scalars))
    return Inspection(signature, next(iter(places), HOST), positions)


def samples(inspection: Inspection, values: Values, signature: Signature) -> dict[str, Any]:
    """What the tuner cannot make up: the scalars, and copies of the tensors that may be indices."""
    given = {name: values[position] for name, position in inspection.positions.items()}
    found = {
        name: SCALAR_KINDS[scalar_kind(given[name])](given[name]) for name, _ in signature.scalars
    }
    pairs = list(zip(signature.at_hints().inputs, inspection.signature.inputs, strict=True))
    if all(wanted.shape == actual.shape for wanted, actual in pairs):
        for tensor, _ in pairs:
            library = library_of(array := given[tensor.name])
            if library and library.has_data(array) and not tensor.dtype.is_float:
                found[tensor.name] = np.array(library.to_numpy(array))
    return found


def scalar_kind(value: object) -> str:
    if isinstance(value, bool | np.bool_):
        return "bool"
    return "int" if isinstance(value, Integral) else "float"


def plain_scalar(name: str, value: Any) -> bool | int | float:
    """A scalar argument as one of Python's own numbers."""
    number = _scalar(name, value)
    plain: bool | int | float = SCALAR_KINDS[scalar_kind(number)](number)
    if isinstance(plain, int) and not -(2**63) <= plain < 2**63:
        raise ShapeError(f"the scalar {name} does not fit in int64")
    return plain


def _scalar(name: str, value: Any) -> Any:
    if isinstance(value, Real | np.bool_):
        return value
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        if isinstance(number := value.item(), Real):
            return number
        value = number
    if hasattr(value, "shape"):
        raise ShapeError(
            f"{name} is a scalar argument, but an array of shape {tuple(value.shape)} was given;"
            f" to read an array, index it in the program, as in {name}[I]"
        )
    raise ShapeError(f"{name} must be a bool, an int or a float, not {type(value).__name__}")


def regular_array(name: str, value: Any) -> Any:
    value = np.asarray(value) if isinstance(value, np.generic) else imported(name, value)
    if library := library_of(value):
        return library.regular(name, value)
    if isinstance(value, Spec):
        return value
    raise ShapeError(
        f"{name} must be a NumPy array, a PyTorch tensor or another DLPack array,"
        f" not {type(value).__name__}"
    )


def _described(name: str, spec: Spec) -> Tensor:
    if spec.strides is None:
        return Tensor.dense(name, DTYPES[spec.dtype], spec.shape)
    return Tensor(name, DTYPES[spec.dtype], spec.shape, spec.strides)
