"""Which cases of a parametrised test run in `make test`, in `make test-slow`, and only with --full.

A case's number is the sum of its parameters' positions. Taking every n-th number thus varies all
parameters together, and leaves out no value of one while another has n values or more.
"""

import pytest


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run every case of a sampled test")


def pytest_configure(config):
    for line in (
        "slow: for `make test-slow`",
        "mostly_slow(n, first=0): one case in n is for `make test`, and the others are slow",
        "sampled(n, first=0): one case in n runs, unless --full is given",
        "unsampled: a test or a case that runs only with --full",
    ):
        config.addinivalue_line("markers", line)


def _numbers(cases):
    """Parameters that change together count as one."""
    columns = set()
    for name in cases[0].callspec.params:
        values, positions = [case.callspec.params[name] for case in cases], {}
        columns.add(tuple(positions.setdefault(id(value), len(positions)) for value in values))
    return map(sum, zip(*columns, strict=True))


def _mark_the_rest(cases, marker, step, first=0):
    for case, number in zip(cases, _numbers(cases), strict=True):
        if number % step != first:
            case.add_marker(marker)


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """Here a test still has all its cases, whichever are selected. Those for a GPU all run."""
    made = yield
    if isinstance(made, list):
        cases = [case for case in made if not case.get_closest_marker("gpu")]
        for name, rest in (("mostly_slow", "slow"), ("sampled", "unsampled")):
            if cases and (mark := cases[0].get_closest_marker(name)):
                _mark_the_rest(cases, rest, *mark.args, **mark.kwargs)
    return made


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        is_named = any(argument.endswith(item.name) for argument in config.args)
        return is_named or not item.get_closest_marker("unsampled")

    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
        items[:] = filter(is_wanted, items)
