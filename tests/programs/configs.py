"""Random configs, among those that a tuner could reach."""

from contextlib import suppress
from dataclasses import replace

import einsmith as es
from einsmith.compiler.pipeline import Move
from einsmith.plan.planner import FUSION_LEVELS
from einsmith.plan.states import state_of

_ATTEMPTS = 4


def random_config(compiler, chance, specialists=False):
    """A random plan, with kernels from a random emitter's ranking, and then their neighbours.

    With `specialists`, only such emitters are drawn, and the result is None if none can serve.
    """
    levels = FUSION_LEVELS[:1] * 3 + FUSION_LEVELS
    config = compiler.default(levels[0] if specialists else chance.choice(levels))
    drawn = set()
    for at, group in enumerate(compiler.plan(config.fusion).groups):
        rankings = {}
        for schedule in compiler.ranking(group) + compiler.space(group).outsiders():
            if not (specialists and compiler.emitter(schedule).is_general):
                rankings.setdefault(schedule.emitter, []).append(schedule)
        if config.fusion == "full" and compiler.space(group).bundled and chance.random() < 0.8:
            rankings = {"bundled": compiler.space(group).bundled}
        for _ in range(_ATTEMPTS if rankings else 0):
            schedule = chance.choice(chance.choice([*rankings.values()]))
            if moved := _moved(compiler, config, Move(config.fusion, at, schedule)):
                config = moved
                drawn.add(at)
                break
    if specialists and not drawn:
        return None
    for _ in range(chance.choice((0, 0, 1, 2, 4))):
        if moves := [move for move in compiler.neighbours(config) if move.group in drawn]:
            config = _moved(compiler, config, chance.choice(moves)) or config
    for at, group in enumerate(compiler.plan(config.fusion).groups):
        schedule = config.schedules[at]  # few programs are long enough for a space to split them
        is_general = compiler.emitter(schedule).is_general and not group.is_splittable
        if is_general and (group.kind == "ragged" or state_of(group)) and chance.random() < 0.5:
            split = replace(schedule, split=chance.choice((2, 3, 7)))
            config = _moved(compiler, config, Move(config.fusion, at, split)) or config
    return config


def _moved(compiler, config, move):
    group = compiler.plan(config.fusion).groups[move.group]
    with suppress(es.ProgramError):
        if compiler.space(group).accepts(move.schedule):
            compiler.kernels(moved := compiler.apply(config, move))
            return moved
    return None
