"""Chooses a group's schedule space for the SIMT emitter."""

from __future__ import annotations

from einsmith.codegen.simt.chain_space import ThreadChains
from einsmith.codegen.simt.dialect import Dialect
from einsmith.codegen.simt.limits import fma_for
from einsmith.codegen.simt.product_space import ThreadProducts
from einsmith.codegen.simt.schedule import SimtSchedule
from einsmith.codegen.simt.vector_space import ThreadVectors
from einsmith.codegen.space import Space
from einsmith.devices.device import Device
from einsmith.plan.chain import chain
from einsmith.plan.contraction import contraction
from einsmith.plan.group import Group


def space_for(group: Group, device: Device, dialect: Dialect) -> Space[SimtSchedule]:
    if group.kind == "chain" and (links := chain(group)):
        return ThreadChains(group, device, links)
    vector = ThreadVectors(group, device, dialect)
    if found := contraction(group):
        choices = [fma_for(product, device) for product in found.products]
        if choices[0] and all(choices):
            return ThreadProducts(found, vector, *choices[0])
    return vector
