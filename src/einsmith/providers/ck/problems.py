"""A product or a convolution that `providers/aten` has recognised, in CK's terms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from einsmith.codegen.source import Descriptor
from einsmith.ir.dtypes import DType
from einsmith.ir.expr import Size, Tensor, product
from einsmith.ir.linear import known_factor
from einsmith.ir.walk import hint
from einsmith.providers.aten.terms import Unfit
from einsmith.runtime.vendor import VendorCall, VendorView

_TYPES = {
    DType.FLOAT16: "F16",
    DType.BFLOAT16: "BF16",
    DType.FLOAT32: "F32",
}
_MOST_BYTES = 2**31 - 1
_CONVOLUTIONS = {
    ("NHWGC", "GKYXC", "NHWGK"): (0, 2, 3, 1),
    ("NGCHW", "GKCYX", "NGKHW"): (0, 1, 2, 3),
}
"""CK's names for the layouts of image, filters and result, and the order of their dimensions."""
_WORKSPACE_PADDING = 256


@dataclass(frozen=True)
class CkProblem:
    kind: str
    """gemm, batched or conv."""
    dtype: str
    layouts: tuple[str, ...]
    """Of the two operands and the result."""
    vectors: tuple[int, ...]
    """For each of those, the most elements that one access may take."""
    batch: Size
    sizes: tuple[Size, Size, Size]
    """M, N and K."""
    views: tuple[Descriptor, ...]
    """The three tensors; and scratch, if CK needs any."""
    written: tuple[Tensor, ...]
    window: tuple[tuple[int, ...], ...] = ()
    """A convolution's strides, dilations and paddings."""

    def __str__(self) -> str:
        m, n, k = map(hint, self.sizes)
        return f"{self.kind} of {self.dtype}, {' '.join(self.layouts)}, {m} by {n} by {k}"


def problem_of(call: VendorCall) -> CkProblem:
    """Raises `Unfit` where CK has no operator for the call."""
    roles = ("x", "w", "out") if call.operator == "convolution" else ("a", "b", "out")
    views = [call.views[role] for role in roles]
    dtype = views[0].tensor.dtype
    if dtype not in _TYPES or any(view.tensor.dtype is not dtype for view in views):
        raise Unfit(f"CK has no instance for {dtype}")
    if len(call.views) > len(roles) or call.options.get("alpha"):
        raise Unfit("CK's instances take no scale inside the sum")
    for view in views:
        if view.offset != 0:
            raise Unfit(f"{view.tensor.name} is not read from its start")
        if max(map(_reach, view.shape, view.strides)) * dtype.itemsize > _MOST_BYTES:
            raise Unfit(f"{view.tensor.name} spans more than CK's 2 GiB")
    return _convolution(call, views) if call.operator == "convolution" else _product(views)


def _reach(extent: Size, stride: Size) -> int:
    return hint(extent) * hint(stride)


def _product(views: Sequence[VendorView]) -> CkProblem:
    a, _, out = views
    if not _is_dense(out, range(len(out.shape))):
        raise Unfit("CK needs a dense result")
    layouts, vectors = zip(*map(_matrix, views), strict=True)
    *batch, m, n = out.shape
    return CkProblem(
        kind="batched" if batch else "gemm",
        dtype=_TYPES[a.tensor.dtype],
        layouts=layouts,
        vectors=vectors,
        batch=product(batch),
        sizes=(m, n, a.shape[-1]),
        views=tuple(map(_described, views)),
        written=(out.tensor,),
    )


def _matrix(view: VendorView) -> tuple[str, int]:
    """Its layout, and its widest vector."""
    for layout, inner, outer in (("Row", -1, -2), ("Col", -2, -1)):
        if view.strides[inner] == 1:
            return layout, _vector(view, view.shape[inner], view.strides[outer], *view.strides[:-2])
    raise Unfit(f"{view.tensor.name} has neither contiguous rows nor contiguous columns")


def _convolution(call: VendorCall, views: Sequence[VendorView]) -> CkProblem:
    x, w, out = views
    options, groups = call.options, call.options["groups"]
    if len(x.shape) != 4 or options["transposed"]:
        raise Unfit("CK's instances are for forward convolutions in two dimensions")
    fitting = (n for n, order in _CONVOLUTIONS.items() if all(_is_dense(v, order) for v in views))
    layouts = next(fitting, None)
    if layouts is None:
        raise Unfit("image, filters and result must be dense, with channels all last or all second")
    kernels, channels = w.shape[0] // groups, w.shape[1]
    written, described = [out.tensor], list(map(_described, views))
    also: list[Size] = []
    if layouts[0] == "NGCHW":  # CK turns all three, through scratch
        also = [x.shape[1], product(x.shape[2:]), product(out.shape[2:])]
        size = sum((product(view.shape) for view in views), _WORKSPACE_PADDING)
        written.append(Tensor.dense(f"{out.tensor.name}.turned", out.tensor.dtype, (size,)))
        described.append(Descriptor(written[-1], (size,), (1,), ()))
    return CkProblem(
        kind="conv",
        dtype=_TYPES[x.tensor.dtype],
        layouts=layouts,
        vectors=(_vector(x, channels), _vector(w, channels), _vector(out, kernels, *also)),
        batch=groups,
        sizes=(product([out.shape[0], *out.shape[2:]]), kernels, product(w.shape[1:])),
        views=tuple(described),
        written=tuple(written),
        window=tuple(tuple(options[name]) for name in ("stride", "dilation", "padding")),
    )


def _is_dense(view: VendorView, order: Sequence[int]) -> bool:
    step: Size = 1
    for dim in reversed(order):
        if view.shape[dim] != 1 and view.strides[dim] != step:
            return False
        step = step * view.shape[dim]
    return True


def _vector(view: VendorView, *sizes: Size) -> int:
    return math.gcd(view.tensor.alignment // view.tensor.dtype.itemsize, *map(known_factor, sizes))


def _described(view: VendorView) -> Descriptor:
    return Descriptor(view.tensor, view.shape, view.strides, ())
