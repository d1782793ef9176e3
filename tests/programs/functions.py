"""Random programs with `def`, `...`, `uniform`, the activations and constant powers."""

import re
from contextlib import suppress

import numpy as np

import einsmith as es
from einsmith.language.canonical import outline
from einsmith.language.parse import parse
from tests.programs.generator import Writer

_ACTIVATIONS = ("gelu({0})", "gelu_tanh({0})", "silu({0})", "softplus({0})", "normcdf({0})")
_EXPONENTS = (1.5, -1.5, -2.5, 0.25, -0.75, 1.75, 5, -3, -6)
_BODIES = (
    *("({0} * {0} - {1})", "({0} if {1} > 0 else {1} * 2)", "max({1}, {0} + 1, -{0})"),
    "({1} + abs({0}) * {1})",
)


class FunctionWriter(Writer):
    """It writes plain text, and then respells that. Both must be the same program."""

    def __post_init__(self):
        super().__post_init__()
        self.definitions, self.calls = [], []

    def case(self):
        case = super().case()
        ranks = {n: v.ndim for n, v in case.arguments.items() if isinstance(v, np.ndarray)}
        wanted = outline(parse(case.text, outputs=case.outputs))
        lines = case.text.splitlines()
        for at in range(len(lines)):
            lines[at] = self.with_ellipsis(lines, at) if self.maybe(0.6) else lines[at]
            for plain, call in reversed(self.calls):
                lines[at] = lines[at].replace(plain, call)
        case.text = "\n".join([*self.definitions, *lines])
        assert outline(parse(case.text, outputs=case.outputs).for_ranks(ranks)) == wanted, case
        return case

    def with_ellipsis(self, lines, at):
        """In place of a run of axes that always stand together, each as a whole index."""
        line = lines[at]
        runs = re.findall(r"(?<=[\[ ])[I-W](?:, [I-W]){0,2}(?=[,\]])", line)
        if runs:
            run = self.pick(runs)
            new = re.sub(rf"(?:(?<=\[)|(?<=, )){run}(?=[,\]])", "...", line)
            if not re.search(rf"\b[{run.replace(', ', '')}]\b", new):
                with suppress(es.ProgramError):
                    parse(new)
                    return new
        return line

    def value(self, axes, depth, base=None):
        if depth == 0 or self.maybe(0.35):
            return super().value(axes, depth, base)
        inner, form = self.value(axes, depth - 1, base), self.chance.random()
        if form < 0.3 or (form < 0.7 and not self.is_float):
            return self.called(inner, self.leaf(axes))
        if form < 0.5:
            return self.pick(_ACTIVATIONS).format(inner)
        if form < 0.7:
            plain = not self.smooth and self.maybe(0.3)
            return f"({inner if plain else f'abs({inner}) + 0.5'}) ** {self.pick(_EXPONENTS)}"
        draw = self.uniform(axes)
        return self.pick((f"({inner} if {draw} > 0.3 else 0)", f"({inner} * {draw})"))

    def called(self, *args):
        body, name = self.pick(_BODIES), f"f{len(self.definitions)}"
        parameters = self.chance.sample(["I", "J", "x0", "t0", "v", "pi"], 2)
        self.definitions.append(f"def {name}({', '.join(parameters)}) = {body.format(*parameters)}")
        plain = body.format(*(f"({each})" for each in args))
        plain = f"({plain})"
        self.calls.append((plain, f"{name}({', '.join(args)})"))
        return plain

    def uniform(self, axes):
        seed = f"s{len(self.arguments)}"
        self.arguments[seed] = self.pick((0, 7, -1, 2**40 + 3))
        parts = [self.pick((a, a, a, f"{a} * 3 - 5", f"{a} // 2")) for a in self.some(axes, 1)]
        if axes and self.maybe(0.2):
            axis = self.pick(axes)
            ids = self.new_input([self.axes[axis]], self.pick(("int8", "uint32", "int64")))
            parts.insert(self.chance.randint(0, len(parts)), f"{ids}[{axis}]")
        return f"uniform({', '.join([seed, *parts])})"
