"""The forms that the planner gives to ranges from data, at sizes where a dense one is hopeless."""

import json
import re

import numpy as np
import pytest

import einsmith as es
from einsmith.backends.registry import device_for
from einsmith.plan.group import elements
from einsmith.plan.planner import plan
from tests.language.typed import typed
from tests.ranges.cases import CSR, GROUPED, PACKED, ROW, attention

_HOPPER = "cuda:sm_90"


def planned(text, arrays, **options):
    return plan(typed(text, **options, **arrays), device_for(_HOPPER))


def explained(text, dtype="float32", **shapes):
    kinds = {name: "int32" if name in ("p", "col", "cu", "a", "n") else dtype for name in shapes}
    specs = {n: es.Spec(kinds[n], np.atleast_1d(shape).tolist()) for n, shape in shapes.items()}
    return str(es.op(text, target=_HOPPER).explain(specs))


def test_a_csr_product_checks_its_columns_as_it_goes_and_cuts_long_rows():
    text = explained(CSR, v=10**7, x=10**6, col=10**7, p=10**6 + 1)
    assert text.count("\nragged -> ") == 1 and "an index check, y" in text and "pieces" in text
    assert re.search(r"\(2\d,000,000 operations", text)


@pytest.mark.parametrize("ends", ["p[E], p[E + 1]", "a[E], a[E] + n[E]"])
def test_a_grouped_product_reaches_the_matrix_unit_with_its_epilogue(ends):
    text = GROUPED.replace("p[E], p[E + 1]", ends) + "; z[M, N] = silu(y[M, N])"
    shapes = {"p": 9} if "p[" in ends else {"a": 8, "n": 8}
    found = explained(text, "bfloat16", x=(4096, 512), w=(8, 1024, 512), **shapes)
    assert "contract -> z" in found and "emitter=hopper" in found


@pytest.mark.parametrize("ranges", [PACKED, "J in range(a[I], I + 1)"])
def test_packed_attention_is_one_pass_that_stores_no_scores(ranges):
    x, ends = (
        np.broadcast_to(np.float16(0), (2**17, 64)),
        {"cu": 65} if "cu" in ranges else {"a": 2**17},
    )
    arrays = {"q": x, "k": x, "v": x} | {
        name: np.zeros(size, np.int32) for name, size in ends.items()
    }
    groups = planned(attention(ranges), arrays).groups
    assert [group.kind for group in groups].count("chain") == 1
    assert max(elements(write.tensor) for group in groups for write in group.writes) <= x.size


def test_a_prefix_is_a_scan_and_a_window_is_a_loop():
    assert "scan -> y" in explained("y[I] +=! x[J] where J in range(I + 1)", x=10**6)
    window = "y[I] +=! x[J] where J in range(max(I - 30, 0), I + 1)"
    assert "ragged -> y" in explained(window, x=10**6)


def test_a_value_of_each_row_and_member_is_not_stored():
    text = f"d[I, J] = exp(g[I] * x[J]); s[I] +=! d[I, J] where {ROW}"
    text += f"; y[I] >=! d[I, J] / s[I] where {ROW}"
    assert "d is stored" not in explained(text, g=10**5, x=10**6, p=10**5 + 1)


@pytest.mark.parametrize(
    "change", [{"skeleton": "reduce"}, {"rows": []}, {"depth": []}, {"repeat": 2}, {"split": 10**6}]
)
def test_a_config_that_does_not_fit_is_refused(change):
    ragged = {"skeleton": "ragged", "rows": [0], "depth": [0], **change}
    config = json.dumps({"version": 1, "fusion": "full", "kernels": [ragged]})
    op = es.op("y[I] +=! x[J] where J in range(max(I - 3, 0), I + 1)", config=config)
    with pytest.raises(es.ProgramError, match="does not fit"):
        op(np.ones(100, np.float32))
