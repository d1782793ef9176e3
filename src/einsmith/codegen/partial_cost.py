"""What it costs to store a kernel's partial sums, and to merge them."""

from __future__ import annotations

from einsmith.devices.device import Device
from einsmith.lower.parts import Parts
from einsmith.lower.schedule import Schedule
from einsmith.plan.cost import launch_seconds
from einsmith.plan.group import Group, points

_LEAST_COLUMNS = 4
"""Of a block of the kernel that merges, which no other block helps."""
_LONE_UNIT = 2
"""How much more than its share of the bandwidth one multiprocessor can take."""


def finish_seconds(group: Group, s: Schedule, device: Device) -> float:
    if group.partials is None or s.split > 1:
        return 0
    blocks = max(points(group.partials.finish.axes) / _LEAST_COLUMNS, 1)
    passes = 1 + max(device.units / (_LONE_UNIT * blocks), 1)
    return launch_seconds(device) + passes * Parts(group, s).bytes / device.bandwidth
