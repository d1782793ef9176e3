"""What the planner gives."""

from __future__ import annotations

from dataclasses import dataclass, replace

from einsmith.plan.bundles import Bundle
from einsmith.plan.group import Group


@dataclass(frozen=True)
class Plan:
    groups: tuple[Group, ...]
    members: tuple[tuple[str, ...], ...]
    """For each group, the tensors that it computes."""
    reasons: dict[str, str]
    """Why each stored intermediate was not fused."""
    bundles: tuple[Bundle, ...] = ()

    def then(self, later: Plan) -> Plan:
        start = len(self.groups)
        moved = (
            replace(each, span=tuple(start + at for at in each.span), leader=start + each.leader)
            for each in later.bundles
        )
        groups, members = self.groups + later.groups, self.members + later.members
        return Plan(groups, members, self.reasons | later.reasons, (*self.bundles, *moved))
