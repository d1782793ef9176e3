"""Each of the gallery's benchmarks computes what its peer does."""

import pytest

from benchmarks.gallery.row import rows


@pytest.mark.slow
@pytest.mark.parametrize("row", [r for r in rows() if "cpu" in r.devices], ids=lambda row: row.name)
def test_small_forms_agree_with_their_peers(row):
    calls = row.calls("cpu", True)
    assert calls.difference() <= calls.tolerance
