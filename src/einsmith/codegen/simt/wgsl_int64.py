"""Standard WGSL, which has no 64-bit integers: an int64 or a uint64 is a `vec2<u32>`."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace

from einsmith.codegen.simt.pairs import DEFINITIONS, EMULATED, PairedIntegers
from einsmith.codegen.simt.wgsl import Wgsl, wgsl
from einsmith.codegen.simt.wgsl_memory import PAIR
from einsmith.devices.device import Device


@dataclass(frozen=True)
class StandardWgsl(PairedIntegers, Wgsl):
    pair = "vec2"


def standard_wgsl(device: Device) -> StandardWgsl:
    """The dialect for a device without int64. It has no float64, whose helpers need a uint64."""
    native = wgsl(device)
    types = {dtype: name for dtype, name in native.types.items() if dtype.bits < 64}
    return replace(
        StandardWgsl(**{each.name: getattr(native, each.name) for each in fields(native)}),
        types=types | dict.fromkeys(EMULATED, PAIR),
        functions={key: text for key, text in native.functions.items() if key[1] in types},
        keywords=native.keywords | {"countLeadingZeros"},
        definitions={**native.definitions, **DEFINITIONS},
        has_wide_atomics=False,
        emulates_int64=True,
    )
