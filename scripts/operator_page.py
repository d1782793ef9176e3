"""Writes the manual's operator page from the lowerings: `python -m scripts.operator_page`."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path
from typing import Any

from einsmith.torch import ops
from einsmith.torch.aten.table import table
from einsmith.torch.eager.names import THROUGH, table_names

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "operators.md"

_NO_KERNEL = "It computes nothing"
_COMPLEX = "It changes only complex tensors, which are not supported"
_NOT_ATEN = "ATen has no operator of this name"
NOT_SERVED = {
    "_assert_async": _NO_KERNEL,
    "_functional_sym_constrain_range_for_size": _NO_KERNEL,
    "lift_fresh_copy": _NO_KERNEL,
    "conj_physical": _COMPLEX,
    "resolve_conj": _COMPLEX,
    "max_pool2d_backward": "ATen has it for MPS alone. Elsewhere, the gradient uses the indices",
    "nll_loss_nd_backward": _NOT_ATEN,
    "nll_loss_nd_forward": _NOT_ATEN,
    "scaled_softmax_backward": _NOT_ATEN,
    "scaled_softmax_forward": _NOT_ATEN,
}
"""The names that FlagGems registers and Einsmith has no kernel for."""

_INTRODUCTION = """\
# PyTorch operators

The ATen operators that `einsmith.torch.enable()` and `torch.compile(backend="einsmith")` run as
generated kernels. See [`enable()`](../guides/eager.md) and
[`torch.compile`](../guides/compile.md) for how to use them.
This page is made from the code by `python -m scripts.operator_page`.

## Lowered operators

A name that ends in `(_)` has its in-place form served too, and every `out=` form is served.
An operator in *italics* takes several programs, so a compiled graph does not fuse it.
"""


def _family(function: Any) -> str:
    module: str = getattr(function, "func", function).__module__
    return module.rpartition(".")[2].replace("_", " ")


def _code(names: Any) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _lowered() -> list[str]:
    families: defaultdict[str, set[str]] = defaultdict(set)
    fusable = {"multinomial"}  # a compiled graph has a form of its own
    for op, entry in table().items():
        families[_family(entry.function)].add(op.overloadpacket.__name__)
        fusable |= set() if entry.is_procedure else {op.overloadpacket.__name__}
    rows = []
    for family, names in sorted(families.items()):
        plain = (name for name in names if not (name.endswith("_") and name[:-1] in names))
        cells = (
            "{0}`{1}{2}`{0}".format(
                "*" * (name not in fusable), name, "(_)" * (f"{name}_" in names)
            )
            for name in sorted(plain, key=lambda name: (name.strip("_"), name))
        )
        rows.append(f"| {family} | {', '.join(cells)} |")
    return rows


def flag_gems_names() -> set[str]:
    text = Path(__file__).with_name("flag_gems_names.txt").read_text(encoding="utf-8")
    return set(text.partition("\n")[2].split())


def is_served(name: str) -> bool:
    return name in table_names() or name in THROUGH or name.removesuffix("_") in THROUGH


def page() -> str:
    listed = flag_gems_names()
    served = set(filter(is_served, listed))
    lines = [
        _INTRODUCTION,
        "| family | operators |\n| --- | --- |",
        *_lowered(),
        "\n## Functions that PyTorch runs as other operators\n",
        "The log counts them under the names on the right. `only=` and `skip=` take either.\n",
        "| function | runs as |\n| --- | --- |",
        *(f"| `{name}` | {_code(parts)} |" for name, parts in sorted(THROUGH.items())),
        "\n## Fused functions\n",
        f"In [`einsmith.torch.ops`](fused-operators.md): {_code(ops.__all__)}.",
        "\n## Not served\n",
        "Any other operator runs in ATen, and is counted in `log.fallbacks`. FlagGems 5.0.2",
        f"registers {len(listed)} names, of which {len(served)} are served. The rest:\n",
        "| operator | why |\n| --- | --- |",
        *(f"| `{name}` | {why} |" for name, why in NOT_SERVED.items()),
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
