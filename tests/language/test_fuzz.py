import pytest

from tests.language.fuzz import KINDS, is_accepted


@pytest.mark.parametrize("kind", KINDS)
def test_no_damaged_text_reaches_an_internal_error(kind):
    count = 50 if kind == "config" else 400
    accepted = sum(is_accepted(kind, seed) for seed in range(count))
    assert count // 50 < accepted < count * 0.9
