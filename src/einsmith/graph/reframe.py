"""Moves a reshape past pointwise work, which then reads its producer index for index.

y[B, S, N] = relu(reshape(x[M, N]))    ->    y[M, N] = relu(x[M, N]), viewed as [B, S, N]
"""

from __future__ import annotations

from collections.abc import Mapping

from einsmith.graph.sizes import packed_strides, volume
from einsmith.graph.values import Buffer, Operation, View, mapped

_ROW_FOLDS = ("sum", "mean", "amax", "amin")


def reframe(operation: Operation, age: Mapping[Buffer, int]) -> None:
    """Gives an elementwise operation the shape of its latest producer."""
    result = operation.buffers[0]
    size = volume(result.shape)
    whole = [v for v in operation.operands if v.buffer in age and v.shape == result.shape]
    whole = [view for view in whole if view.buffer.producer and volume(view.buffer.shape) == size]
    if not whole or len(operation.results) > 1 or size in (0, 1):
        return
    latest = max(whole, key=lambda view: age[view.buffer])
    frame, order = latest.buffer.shape, latest.order
    if order is None or latest.dimensions is not None:
        return
    views = [view for view in (*operation.operands, result.whole) if view.shape]
    moved = {view: view.broadcast(result.shape).permuted(order).reshaped(frame) for view in views}
    if all(moved.values()):
        operation.args, operation.kwargs = mapped(
            (operation.args, operation.kwargs),
            lambda leaf: moved.get(leaf, leaf) if isinstance(leaf, View) else leaf,
        )
        laid = moved[result.whole]
        assert laid is not None
        result.shape, result.strides = laid.shape, laid.strides


def reframe_fold(operation: Operation) -> None:
    """Gives a fold of each row its producer's leading dimensions, which its readers have too."""
    if operation.op.name not in _ROW_FOLDS or len(operation.args) != 3:
        return
    (view, dims, keeps), result = operation.args, operation.buffers[0]
    source = view.buffer.whole
    if not (keeps and view.buffer.producer and dims in ([-1], [len(view.shape) - 1])):
        return
    is_reshape = view.shape != source.shape and source.reshaped(view.shape) == view
    if is_reshape and source.shape[-1:] == view.shape[-1:] and _is_row_major(result):
        operation.args = source, [-1], True
        result.shape = (*source.shape[:-1], 1)
        result.strides = packed_strides(result.shape, reversed(range(len(result.shape))))


def _is_row_major(buffer: Buffer) -> bool:
    flat = buffer.whole.reshaped((volume(buffer.shape),))
    return flat is not None and flat.strides == (1,)
