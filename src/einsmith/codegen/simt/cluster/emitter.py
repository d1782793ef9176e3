"""The cluster emitter: a specialist for dependent reductions over long rows."""

from __future__ import annotations

from einsmith.codegen.emitter import Emitter
from einsmith.codegen.simt.cluster.emit import emit
from einsmith.codegen.simt.cluster.schedule import ClusterSchedule
from einsmith.codegen.simt.cluster.space import ClusterSpace
from einsmith.devices.device import Device
from einsmith.plan.group import Group, points
from einsmith.plan.resident_rows import fits_a_cluster

_ONE_BLOCK = 1 << 14


def _space(group: Group, device: Device) -> ClusterSpace | None:
    """Many rows gain only where a block would read each again, from beyond its own cache."""
    is_reread = not group.is_single_pass and points(group.reduced) > _ONE_BLOCK
    gains = is_reread or 2 * points(group.axes) <= device.units
    return ClusterSpace(group, device) if gains and fits_a_cluster(group, device) else None


CLUSTER = Emitter("cluster", "native", "cuda", ClusterSchedule, _space, emit, lambda *_: True)
