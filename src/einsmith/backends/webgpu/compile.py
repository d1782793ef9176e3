"""Builds compute pipelines from WGSL. The store keeps the source, since wgpu gives no binary."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from einsmith.backends.driver import Binary
from einsmith.backends.portable import handle_of
from einsmith.backends.webgpu.detect import adapters, name_of, opened, wgpu
from einsmith.backends.webgpu.lavapipe import cuts_loops, with_probe
from einsmith.codegen.resources import require, threads_of
from einsmith.codegen.simt.wgsl_segments import segmented
from einsmith.codegen.source import Source
from einsmith.devices.device import Device
from einsmith.errors import TargetError
from einsmith.ir.expr import Param, Sym


class WgslBuilder:
    """Where the device is present, its compiler checks the kernel."""

    def toolchain(self, device: Device) -> str:
        limits = f"{device.warp} {device.max_threads} {device.local_bytes} {device.max_buffers}"
        if (adapter := handle_of(device, adapters, name_of)) is None:
            return f"wgsl source {limits}"
        return f"wgpu {wgpu().__version__} {device.name} {adapter.info['description']} {limits}"

    def build(self, source: Source, device: Device) -> Binary:
        threads_of(source, device)
        if device.max_buffers:
            require(source, device, "buffers", _buffers(source), device.max_buffers + 1)
        if (adapter := handle_of(device, adapters, name_of)) is not None:
            pipeline_for(source, adapter)
        return Binary(source.text.encode(), {})


class SplitBinding(NamedTuple):
    """A tensor that goes on past its `binding`, in `more` of so many `elements` each."""

    binding: int
    elements: int
    more: int


Pipeline: TypeAlias = tuple[Any, Any]
"""A compute pipeline and its bind group layout."""


def pipeline_for(source: Source, adapter: Any, segments: Sequence[SplitBinding] = ()) -> Pipeline:
    text, buffers = source.text, _buffers(source)
    for binding, elements, more in segments:
        text = segmented(text, binding, elements, range(buffers + 1, buffers + 1 + more))
        buffers += more
    if cuts_loops(adapter):
        text, buffers = with_probe(text, buffers + 1), buffers + 1
    try:
        return _pipeline(opened(adapter), source.name, text, buffers)
    except (RuntimeError, wgpu().GPUError) as error:
        raise TargetError(f"wgpu could not build {source.name}: {error}") from None


@lru_cache(maxsize=64)
def _pipeline(gpu: Any, name: str, text: str, buffers: int) -> tuple[Any, Any]:
    # No buffer is read-only: scratch tensors share one, which cannot be bound in two ways at once.
    entries = [
        {"binding": place, "visibility": wgpu().ShaderStage.COMPUTE, "buffer": {"type": kind}}
        for place, kind in enumerate(["uniform", *["storage"] * buffers])
    ]
    bindings = gpu.create_bind_group_layout(entries=entries)
    layout = gpu.create_pipeline_layout(bind_group_layouts=[bindings])
    stage = {"module": gpu.create_shader_module(code=text), "entry_point": name}
    return gpu.create_compute_pipeline(layout=layout, compute=stage), bindings


def _buffers(source: Source) -> int:
    return sum(not isinstance(argument, Sym | Param) for argument in source.arguments)
