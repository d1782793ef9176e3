"""Chooses channels-last for the images that pass between a region's convolutions."""

from __future__ import annotations

from collections.abc import Sequence

from einsmith.torch.compile.partitions import CONVOLUTION, Partition
from einsmith.torch.compile.regions import Region
from einsmith.torch.compile.sizes import packed_strides
from einsmith.torch.compile.subgraphs import Layouts
from einsmith.torch.compile.values import Buffer, View


def choose_layouts(region: Region, partitions: Sequence[Partition]) -> Layouts:
    """A buffer keeps eager mode's layout if it leaves the region, or a view depends on that."""
    images: set[Buffer] = set()
    for operation in region.operations:
        is_convolution = operation.op is CONVOLUTION
        if is_convolution and operation.args[0] == operation.args[0].buffer.whole:
            images.add(operation.args[0].buffer)
        ranks = {len(v.shape) for v in operation.operands if _is_whole_image(v, images)}
        images.update(b for b in operation.buffers if is_convolution or len(b.shape) in ranks)
    fixed = set(region.outputs)
    for partition in partitions:
        views = (view for each in partition.operations for view in each.operands)
        loaded = (view for view in views if view.buffer.producer not in partition.operations)
        fixed.update(view.buffer for view in loaded if view.dimensions is None)
    return {
        buffer: packed_strides(buffer.shape, [1, *range(len(buffer.shape) - 1, 1, -1), 0])
        for buffer in images - fixed
        if buffer.producer in region.operations and len(buffer.shape) > 3
    }


def _is_whole_image(view: View, images: set[Buffer]) -> bool:
    return view.buffer in images and view.shape == view.buffer.shape
