from einsmith.torch.eager.names import THROUGH, table_names
from scripts import operator_page


def test_the_page_is_what_the_code_gives():
    assert operator_page.PAGE.read_text(encoding="utf-8") == operator_page.page()


def test_every_function_runs_as_operators_of_the_table():
    assert {part for parts in THROUGH.values() for part in parts} <= table_names()


def test_the_page_names_all_that_flag_gems_registers_and_is_not_served():
    rest = {name for name in operator_page.flag_gems_names() if not operator_page.is_served(name)}
    assert rest == set(operator_page.NOT_SERVED)
