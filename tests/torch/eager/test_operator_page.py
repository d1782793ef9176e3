from pathlib import Path

import pytest

from einsmith.torch import ops
from einsmith.torch.eager.names import THROUGH, table_names
from scripts import operator_page

LISTED = Path(__file__).parents[4] / "shared" / "cases" / "operators.txt"


def test_the_page_is_what_the_code_gives():
    assert operator_page.PAGE.read_text(encoding="utf-8") == operator_page.page()


def test_every_function_runs_as_operators_of_the_table():
    assert {part for parts in THROUGH.values() for part in parts} <= table_names()


@pytest.mark.skipif(not LISTED.exists(), reason="needs ../shared")
def test_nine_tenths_of_the_listed_names_are_served_and_the_page_names_the_rest():
    listed = set(LISTED.read_text().split())
    rest = listed - table_names() - set(THROUGH) - set(ops.__all__)
    assert rest == set(operator_page.NOT_SERVED)
    assert len(rest) <= len(listed) / 10
