"""Einsum subscripts as an index program, with the contractions in a cheap order."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from einsmith.errors import ProgramError, ShapeError
from einsmith.language.source import MAX_AXES, ProgramText

Labels = frozenset[str]
Tree = int | tuple["Tree", ...]
"""An operand's position, or trees to contract in one statement."""
EinsumPath = Literal["greedy"] | tuple[tuple[int, ...], ...] | None
"""How to order the contractions, or the steps as in `np.einsum_path`. None finds the best order."""

MAX_OPERANDS = 128
_MAX_EXHAUSTIVE = 9
_EXAMPLE = "Subscripts look like `ij,jk->ik` or `...ij,...jk`."


@dataclass(frozen=True)
class _Factor:
    text: str
    labels: Labels
    after_sum: str = ""
    """What brings a sum of it alone back to the type of a sum of products."""


def einsum_program(
    spec: str,
    shapes: Sequence[Sequence[int]],
    dtypes: Sequence[object] = (),
    path: EinsumPath = None,
) -> str:
    """A program for NumPy's `einsum(spec, ...)`, whose inputs are x0, x1 and so on.

    `dtypes` are the operands' types, in any library's spelling.
    """
    if not isinstance(spec, str):
        raise ProgramError(f"subscripts are text, not {type(spec).__name__}. {_EXAMPLE}")
    if len(shapes) > MAX_OPERANDS or len(spec) > MAX_OPERANDS * 4 * MAX_AXES:
        raise ProgramError(
            f"einsum takes at most {MAX_OPERANDS} operands, of at most {MAX_AXES} dimensions"
        )
    terms, result = _subscripts(ProgramText(spec), [len(shape) for shape in shapes])
    shapes = _with_guesses(terms, shapes)
    sizes = _sizes(terms, shapes)
    program = functools.partial(_program, terms, result, shapes, sizes, path)
    has_partial_sums = "\n" in (text := program({}))
    return program(_casts(dtypes)) if has_partial_sums else text


def _casts(dtypes: Sequence[object]) -> dict[int, tuple[str, str]]:
    """For each operand, and for a sum of it alone, a cast to a type that partial sums share."""
    names = [str(dtype).removeprefix("torch.") for dtype in dtypes]
    whole = ".cast(uint32)" if all(name.startswith("uint") for name in names) else ".cast(int32)"
    casts = {
        **dict.fromkeys(("uint8", "uint16"), (whole, whole)),
        **dict.fromkeys(("int8", "int16", "int32"), ("", ".cast(int32)")),
        "uint32": ("", ".cast(uint32)"),
        "float8": (".cast(float32)", ""),
    }
    return {at: casts.get(name.partition("_")[0], ("", "")) for at, name in enumerate(names)}


def _program(
    terms: list[list[str]],
    result: list[str],
    shapes: Sequence[Sequence[int]],
    sizes: Mapping[str, int],
    path: EinsumPath,
    casts: Mapping[int, tuple[str, str]],
) -> str:
    factors = []
    for at, (labels, shape) in enumerate(zip(terms, shapes, strict=True)):
        indices = [each if sizes[each] == n else "0" for each, n in zip(labels, shape, strict=True)]
        before, after = casts.get(at, ("", ""))
        text = f"x{at}[{', '.join(indices)}]{before}"
        factors.append(_Factor(text, frozenset(indices) - {"0"}, after))
    order = [*result, *(label for label in sizes if label not in result)]
    lines: list[str] = []

    def summed(factor: _Factor, needed: Labels) -> _Factor:
        if factor.labels <= needed:
            return factor
        kept = [label for label in order if label in factor.labels & needed]
        name = f"t{len(lines)}[{', '.join(kept)}]"
        lines.append(f"{name} +=! {factor.text}")
        return _Factor(name + factor.after_sum, frozenset(kept))

    def product(tree: Tree) -> _Factor:
        if isinstance(tree, int):
            return factors[tree]
        parts = [summed(product(part), outside(part)) for part in tree]
        labels = frozenset[str]().union(*(part.labels for part in parts))
        return _Factor(" * ".join(part.text for part in parts), labels)

    def outside(tree: Tree) -> Labels:
        return _outside([factor.labels for factor in factors], frozenset(result), _leaves(tree))

    if isinstance(path, tuple):
        whole = product(_followed(path, len(factors)))
    else:
        labelled = [factor.labels for factor in factors]
        whole = product(_order(labelled, frozenset(result), sizes, path == "greedy"))
    operator = "=" if whole.labels <= set(result) else "+=!"
    return "\n".join([*lines, f"y[{', '.join(result)}] {operator} {whole.text}"])


def _subscripts(source: ProgramText, ranks: list[int]) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand, and of the result. Those under `...` are e0, e1 and so on."""
    groups: list[list[str]] = [[]]
    arrow = False
    for match in re.finditer(r"\.\.\.|->|\S", source.text):
        token = match.group()
        if token in (",", "->") and not arrow:
            groups.append([])
            arrow = token == "->"
        elif not re.fullmatch(r"[a-zA-Z]|\.\.\.", token):
            raise source.error(match.span(), f"unexpected `{token}`", _EXAMPLE)
        elif token in groups[-1] and (arrow or token == "..."):
            raise source.error(match.span(), f"`{token}` may stand only once here", "Remove it.")
        elif arrow and token != "..." and not any(token in group for group in groups):
            message = f"the result's label `{token}` is in no operand"
            raise source.error(match.span(), message, "Remove it, or add it to an operand.")
        else:
            groups[-1].append(token)
    result = groups.pop() if arrow else None
    if len(groups) != len(ranks):
        raise ShapeError(f"`{source.text}` takes {len(groups)} operands, not {len(ranks)}")
    hidden = []
    for at, (group, rank) in enumerate(zip(groups, ranks, strict=True)):
        hidden.append(rank - len(group) + ("..." in group))
        if hidden[-1] < 0 or (hidden[-1] and "..." not in group):
            raise ShapeError(f"operand {at} has rank {rank}, which `{''.join(group)}` does not fit")
    batch = [f"e{dim}" for dim in range(max(hidden))]
    if result is None:
        letters = [label for group in groups for label in group if label != "..."]
        result = ["...", *sorted(label for label in letters if letters.count(label) == 1)]

    def expanded(group: list[str], count: int) -> list[str]:
        under = batch[len(batch) - count :]
        return [label for token in group for label in (under if token == "..." else [token])]

    return list(map(expanded, groups, hidden)), expanded(result, len(batch))


def _with_guesses(
    terms: list[list[str]], shapes: Sequence[Sequence[int | None]]
) -> list[list[int]]:
    """A graph may leave a size open. It is taken to be its label's size elsewhere, and not 1."""
    pairs = [list(zip(*operand, strict=True)) for operand in zip(terms, shapes, strict=True)]
    known = {label: size for own in pairs for label, size in own if size not in (None, 1)}
    return [[known.get(label) or 64 if n is None else n for label, n in own] for own in pairs]


def _sizes(terms: list[list[str]], shapes: Sequence[Sequence[int]]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for at, (labels, shape) in enumerate(zip(terms, shapes, strict=True)):
        own: dict[str, int] = {}
        for label, size in zip(labels, shape, strict=True):
            is_repeat = label in own
            earlier = own[label] if is_repeat else sizes.get(label, 1)
            if size != earlier and (is_repeat or 1 not in (size, earlier)):
                what = f"the label `{label}`" if len(label) == 1 else "a dimension under `...`"
                raise ShapeError(f"{what} has size {size} in operand {at}, but {earlier} before")
            own[label] = size
            sizes[label] = size if sizes.get(label, 1) == 1 else sizes[label]
    return sizes


def _leaves(tree: Tree) -> frozenset[int]:
    if isinstance(tree, int):
        return frozenset([tree])
    return frozenset[int]().union(*map(_leaves, tree))


def _followed(path: Sequence[Sequence[int]], count: int) -> Tree:
    """Each step takes some of the operands that are left, and puts their product last."""
    trees: list[Tree] = list(range(count))
    for step in path:
        if not step or len(set(step)) < len(step) or not all(0 <= at < len(trees) for at in step):
            raise ProgramError(
                f"the path's step {step} must name different operands, of the {len(trees)} left"
            )
        taken = tuple(trees[at] for at in sorted(step))
        trees = [tree for at, tree in enumerate(trees) if at not in step]
        trees.append(taken if len(taken) > 1 else taken[0])
    if len(trees) > 1:
        raise ProgramError(f"the path leaves {len(trees)} operands, and must end with one")
    return trees[0]


def _outside(terms: list[Labels], result: Labels, members: frozenset[int]) -> Labels:
    return result.union(*(labels for at, labels in enumerate(terms) if at not in members))


def _order(terms: list[Labels], result: Labels, sizes: Mapping[str, int], is_greedy: bool) -> Tree:
    """The order with the fewest products; for many operands, the cheapest next step each time."""

    def volume(labels: Iterable[str]) -> int:
        return math.prod(sizes[label] for label in labels)

    @functools.cache
    def kept(members: frozenset[int]) -> Labels:
        own = frozenset().union(*(terms[at] for at in members))
        return own & _outside(terms, result, members)

    @functools.cache
    def best(members: frozenset[int]) -> tuple[int, Tree]:
        first, *rest = sorted(members)
        options: list[tuple[int, Tree]] = []
        for count in reversed(range(len(rest))):
            for chosen in itertools.combinations(rest, count):
                left = frozenset([first, *chosen])
                (a, left_tree), (b, right_tree) = best(left), best(members - left)
                cost = a + b + volume(kept(left) | kept(members - left))
                options.append((cost, (left_tree, right_tree)))
        return min(options, key=lambda option: option[0], default=(0, first))

    if len(terms) <= _MAX_EXHAUSTIVE and not is_greedy:
        return best(frozenset(range(len(terms))))[1]
    trees: dict[frozenset[int], Tree] = {frozenset([at]): at for at in range(len(terms))}

    def growth(pair: tuple[frozenset[int], frozenset[int]]) -> tuple[bool, int]:
        left, right = map(kept, pair)
        return not left & right, volume(kept(pair[0] | pair[1])) - volume(left) - volume(right)

    while len(trees) > 1:
        left, right = min(itertools.combinations(trees, 2), key=growth)
        trees[left | right] = trees.pop(left), trees.pop(right)
    return next(iter(trees.values()))
