"""The instances that `ck4inductor` lists, and a few of CK-Tile's: which fit, and how well."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from itertools import chain, zip_longest
from typing import Any

from einsmith.devices.device import Device
from einsmith.ir.linear import known_factor
from einsmith.ir.walk import hint
from einsmith.providers.ck.problems import CkProblem

_LISTS = {
    "gemm": ("universal_gemm", "gen_ops_preselected", "gen_ops_library"),
    "batched": ("batched_universal_gemm", None, "gen_ops_library"),
    "conv": ("grouped_conv_fwd", None, "gen_conv_ops_library"),
}
_TILES = ((256, 256, 32), (256, 128, 64), (128, 128, 64), (128, 128, 32), (64, 64, 64))
"""CK-Tile has no library of instances: any tile that four warps of 32 by 32 can share is one."""
_TILE_VECTOR = 8
_PREFETCHES = {"v1": 0, "v2": 8, "v3": 2, "v4": 3, "v5": 3}
"""A pipeline needs more turns of its K loop than this."""
_CONSTANT = re.compile(r"\d+|F16|BF16|F32|Row|Col|PassThrough|[A-Z]{5}|\w+::\w+")
_BALANCE = 64
"""The multiply-adds that take as long as loading one element."""


@dataclass(frozen=True)
class Instance:
    template: str
    tile: tuple[int, ...]
    """Along M, N and K."""
    arguments: tuple[str, ...]
    """Those of its C++ template."""
    vectors: tuple[int, ...]
    padded: str
    """Which of M, N and K need not fill whole tiles."""
    pipeline: str
    is_preselected: bool = False

    @property
    def name(self) -> str:
        digest = zlib.crc32(", ".join(self.arguments).encode())
        return f"{self.template}_{'x'.join(map(str, self.tile))}_{self.pipeline}_{digest:08x}"


def fitting(problem: CkProblem, device: Device) -> list[Instance]:
    """Every instance that can run the problem at any of its sizes, the likeliest first."""
    listed = _listed(problem.kind).get((problem.dtype, problem.layouts), [])
    found = {each.name: each for each in reversed([*listed, *_tiled(problem)])}
    fit = [each for each in found.values() if _fits(each, problem)]
    return sorted(fit, key=lambda each: (_cost(each, problem, device), len(each.padded), each.name))


def shortlist(ranked: list[Instance], cap: int) -> list[Instance]:
    """The preselected, the library's and CK-Tile's in turn, with no tile and pipeline twice."""
    lists: dict[tuple[bool, bool], dict[object, Instance]] = {}
    for each in sorted(ranked, key=lambda each: (not each.is_preselected, each.template == "tile")):
        kind = each.is_preselected, each.template == "tile"
        lists.setdefault(kind, {}).setdefault((each.tile, each.pipeline), each)
    turns = zip_longest(*(each.values() for each in lists.values()))
    return list(filter(None, chain.from_iterable(turns)))[:cap]


def _fits(instance: Instance, problem: CkProblem) -> bool:
    if any(most % width for most, width in zip(problem.vectors, instance.vectors, strict=True)):
        return False
    if not set(_ragged(problem, instance.tile)) <= set(instance.padded):
        return False
    depth = problem.sizes[2]
    turns = -(-depth // instance.tile[2]) if isinstance(depth, int) else 0
    return instance.pipeline == "v1" or turns > _PREFETCHES[instance.pipeline]


def _ragged(problem: CkProblem, tile: tuple[int, ...]) -> str:
    sides = zip("MNK", problem.sizes, tile, strict=True)
    return "".join(letter for letter, size, side in sides if known_factor(size) % side)


def _cost(instance: Instance, problem: CkProblem, device: Device) -> float:
    m, n, k = instance.tile
    rows, columns, turns = (-(-hint(a) // b) for a, b in zip(problem.sizes, (m, n, k), strict=True))
    waves = -(-rows * columns * hint(problem.batch) // device.units)
    loads = sum(side / min(width, 8) for side, width in zip((m, n), instance.vectors, strict=False))
    return waves * turns * k * (m * n + 8 * _BALANCE * loads)


def _tiled(problem: CkProblem) -> Iterator[Instance]:
    if problem.kind == "gemm" and problem.dtype in ("F16", "BF16"):
        for tile in _TILES:
            padded = _ragged(problem, tile)
            flags = (str(letter in padded).lower() for letter in "MNK")
            arguments = (problem.dtype, *problem.layouts, *map(str, tile), *flags)
            yield Instance("tile", tile, arguments, (_TILE_VECTOR,) * 3, padded, "v3")


@cache
def _listed(kind: str) -> Mapping[tuple[str, tuple[str, ...]], list[Instance]]:
    """By type and layouts."""
    package, preselected, everything = _LISTS[kind]
    module = import_module(f"ck4inductor.{package}.gen_instances")
    found: dict[tuple[str, tuple[str, ...]], list[Instance]] = {}
    for function in filter(None, (preselected, everything)):
        for operation in getattr(module, function)():
            fields = dict(vars(operation))
            result = "e" if kind == "conv" else "c"
            if fields["a_layout"] == "NGCHW":  # which comes with filters of the same order
                fields["b_layout"] = "GKCYX"
            types = {fields[f"{part}_element_dtype"] for part in ("a", "b", result)}
            types |= {fields.get(f"{part}_compute_dtype") for part in "ab"} - {None}
            if len(types) == 1 and (made := _instance(kind, fields, function == preselected)):
                layouts = tuple(fields[f"{part}_layout"] for part in ("a", "b", result))
                found.setdefault((types.pop(), layouts), []).append(made)
    return found


def _instance(kind: str, fields: dict[str, Any], is_preselected: bool) -> Instance | None:
    """None for one that is specialised further, or that `ck4inductor` has not wholly read."""
    if not fields.get("conv_forward_specialization", "::Default").endswith("::Default"):
        return None
    pipeline = fields["block_gemm_pipeline_version"].rpartition("::")[2]
    if pipeline not in _PREFETCHES or fields["acc_dtype"] != "F32":
        return None
    arguments = []
    for name, value in fields.items():
        if name.startswith("ds_"):  # tensors for an epilogue, which the plain GEMM lacks
            arguments += ["ck::Tuple<>"] * (kind != "gemm")
        elif value == "OutElementOp":  # left open by the list of convolutions
            arguments.append("PassThrough")
        elif isinstance(value, tuple):
            arguments.append(f"ck::Sequence<{', '.join(map(str, value))}>")
        elif _CONSTANT.fullmatch(str(value)):
            arguments.append(str(value))
        elif value is not None:
            return None
    stored = next(v for name, v in fields.items() if name.endswith("scalar_per_vector_n_per_block"))
    read = (fields[f"{part}_block_transfer_src_scalar_per_vector"] for part in "ab")
    padded = re.search(r"::([MNK]*)", fields["gemm_specialization"])
    return Instance(
        template=kind,
        tile=tuple(fields[f"{axis}_per_block"] for axis in "mnk"),
        arguments=tuple(arguments),
        vectors=(*read, stored[0] if isinstance(stored, tuple) else stored),
        padded=padded[1] if padded else "",
        pipeline=pipeline,
        is_preselected=is_preselected,
    )
