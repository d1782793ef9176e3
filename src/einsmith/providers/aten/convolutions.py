"""Convolutions: plain or transposed, with any strides, dilations, groups and layout."""

from __future__ import annotations

from dataclasses import dataclass

from einsmith.ir.build import TRUE, all_of, apply, conjuncts, in_range
from einsmith.ir.expr import Apply, Axis, Const, Expr, Read, Size, as_expr, product
from einsmith.ir.linear import Linear, is_nonnegative
from einsmith.ir.program import Statement
from einsmith.providers.aten.epilogues import Epilogue
from einsmith.providers.aten.terms import (
    LIBRARY_FLOATS,
    AffineNest,
    Axes,
    Step,
    Strided,
    Unfit,
    factors,
    unconverted,
    view_of,
)
from einsmith.runtime.vendor import VendorCall, VendorView


@dataclass(frozen=True)
class _Window:
    """A dimension read at `position * stride + tap * dilation - padding`; or, transposed, at
    `(position + padding - tap * dilation) / stride` where that is whole."""

    dim: int
    position: Axis
    taps: Axes
    """One axis; none where the filter is one element wide."""
    stride: int
    dilation: int
    padding: int
    is_transposed: bool
    guard: Expr


def as_convolution(statement: Statement, epilogue: Epilogue | None, tf32: bool) -> list[Step]:
    nest = AffineNest.of(statement.tensor, statement.axes, statement.reduced, statement.value)
    end = epilogue.renamed(nest.renaming) if epilogue else Epilogue(nest.result)
    parts = factors(nest.value)
    if len(parts) == 2 and statement.tensor.dtype in LIBRARY_FLOATS:
        for image, weights in (parts, parts[::-1]):
            if call := _call(nest, end, image, weights, tf32):
                return [call]
    raise Unfit("it is not a convolution")


def _call(
    nest: AffineNest, epilogue: Epilogue, padded: Expr, filters: Expr, tf32: bool
) -> VendorCall | None:
    match padded:
        case Apply("select", (guard, image, Const(0))):
            pass
        case _:
            guard, image = TRUE, padded
    weights, out = Strided.of(filters), Strided.of(epilogue.result)
    if not isinstance(image, Read) or image.checked or weights is None or out is None:
        return None
    windows = _windows(image, filters, nest)
    kinds = {window.is_transposed for window in windows if window.taps or window.stride > 1}
    if not 1 <= len(windows) <= 3 or len(kinds) > 1 or epilogue.result.dtype is not image.dtype:
        return None
    if set(conjuncts(guard)) != set(conjuncts(all_of(window.guard for window in windows))):
        return None

    # The image with an axis of its own for each dimension that a window moves over.
    pixels = {w.dim: Axis(f"pixel {w.dim}", image.tensor.shape[w.dim]) for w in windows}
    x = Strided.of(
        Read(image.tensor, tuple(pixels.get(*pair) for pair in enumerate(image.indices)))
    )
    moving = [axis for window in windows for axis in (window.position, *window.taps)]
    if x is None or len(set(moving)) < len(moving) or set(moving) & set(x.steps):
        return None
    axes = out.ordered(axis for axis in nest.axes if axis not in moving)
    channels = weights.ordered(axis for axis in nest.reduced if axis not in moving)
    groups = [axis for axis in axes if axis in x.steps and axis in weights.steps]
    batch = [axis for axis in axes if axis not in weights.steps]
    kernels = [axis for axis in axes if axis not in x.steps]
    count = _fixed_product(groups)
    if (
        count is None
        or set(batch) & set(kernels)
        or not set(channels) <= x.steps.keys() & filters.free
    ):
        return None

    is_transposed = True in kinds
    first, second = (channels, kernels) if is_transposed else (kernels, channels)
    views = {
        "x": x.view(batch, groups + channels, *([pixel] for pixel in pixels.values())),
        "w": weights.view(groups + first, second, *(window.taps for window in windows)),
        "out": out.view(batch, groups + kernels, *([window.position] for window in windows)),
    }
    if epilogue.addend:
        views["bias"] = _bias(epilogue, groups + kernels)
    extra = [_output_padding(w, image.tensor.shape[w.dim], is_transposed) for w in windows]
    found = {role: view for role, view in views.items() if view is not None}
    if len(found) < len(views) or None in extra or epilogue.scales:
        return None
    options = {
        name: [getattr(w, name) for w in windows] for name in ("stride", "padding", "dilation")
    }
    flags = {"output_padding": extra, "transposed": is_transposed, "groups": count, "tf32": tf32}
    return VendorCall("convolution", found, options | flags)


def _windows(image: Read, filters: Expr, nest: AffineNest) -> list[_Window]:
    """Up to three. Past the first, a dimension indexed by a lone axis is a window one tap wide."""
    found = [_window(image, dim, filters, nest) for dim in range(len(image.indices))]
    windows = [window for window in found if window is not None]
    true = [w for w in windows if image.indices[w.dim] is not w.position]
    lone = [w for w in windows if w not in true and w.dim > 0][-3:]
    return sorted(true + lone[max(len(lone) + len(true) - 3, 0) :], key=lambda window: window.dim)


def _window(image: Read, dim: int, filters: Expr, nest: AffineNest) -> _Window | None:
    index, size = image.indices[dim], image.tensor.shape[dim]
    form, divisor = Linear.of(index), 1
    for term, factor in form.terms.items():
        match term:
            case Apply("floordiv", (value, Const(int(base)))) if factor == divisor == 1:
                form, divisor = (form - Linear({term: 1})) * base + Linear.of(value), base
    positions = [axis for axis in nest.axes if axis in form.terms and axis not in filters.free]
    taps = [axis for axis in nest.reduced if axis in form.terms and axis in filters.free]
    if len(positions) != 1 or len(taps) > 1 or len(form.terms) != 1 + len(taps):
        return None
    step, reach = form.terms[positions[0]], form.terms[taps[0]] if taps else 0
    guard = in_range(index, size)
    if divisor == 1 and step > 0 and reach >= 0 and form.constant <= 0:
        return _Window(dim, positions[0], taps, step, reach or 1, -form.constant, False, guard)
    if divisor > 0 and step == 1 and reach <= 0 and form.constant >= 0:
        guard = all_of([guard, apply("eq", as_expr(form.expr() % divisor), 0)])
        return _Window(dim, positions[0], taps, divisor, -reach or 1, form.constant, True, guard)
    return None


def _output_padding(window: _Window, size: Size, is_transposed: bool) -> int | None:
    """What makes the library's result as long as ours, or longer; None where nothing does."""
    span = (window.taps[0].extent - 1) * window.dilation if window.taps else 0
    wanted = window.position.extent
    if not is_transposed:
        spare = size + 2 * window.padding - span - 1 - (wanted - 1) * window.stride
        return 0 if is_nonnegative(Linear.of(spare)) else None
    if window.padding and not window.is_transposed:
        return None
    missing = wanted - ((size - 1) * window.stride - 2 * window.padding + span + 1)
    return max(missing, 0) if isinstance(missing, int) and missing < window.stride else None


def _fixed_product(axes: Axes) -> int | None:
    count = product([axis.extent for axis in axes])
    return count if isinstance(count, int) else None


def _bias(epilogue: Epilogue, channels: Axes) -> VendorView | None:
    value = unconverted(epilogue.addend[0])
    is_fit = len(epilogue.addend) == 1 and value.dtype is epilogue.result.dtype
    view = view_of(value, channels) if is_fit and value.free == set(channels) else None
    return view if view and view.strides == (1,) else None
