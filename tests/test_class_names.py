import re
from collections import Counter
from pathlib import Path

import einsmith

DOCUMENTED_TWICE = {"Builder": 2}
"""A back end's, in `einsmith.plugin`, and the one that an operator's lowering is given."""


def test_no_class_name_is_defined_twice():
    sources = (path.read_text("utf-8") for path in Path(einsmith.__file__).parent.rglob("*.py"))
    names = Counter(
        name for text in sources for name in re.findall(r"(?m)^ *class (\w+)[(:]", text)
    )
    assert {name: count for name, count in names.items() if count > 1} == DOCUMENTED_TWICE
