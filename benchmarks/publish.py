"""Rewrites the tables of docs/reference/benchmarks.md from the results in benchmarks/results."""

from __future__ import annotations

from pathlib import Path

from benchmarks.figures import Results
from benchmarks.table import markdown

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "reference" / "benchmarks.md"
_START, _END = "<!-- results -->\n", "<!-- /results -->"


def page() -> str:
    sections = []
    for path in sorted((ROOT / "benchmarks" / "results").glob("*.json"), reverse=True):
        results = Results.load(path)
        device, chart = results.machine["device"], f"../../benchmarks/results/{path.stem}.png"
        sections.append(
            f"\n### {device}\n\n![Ratios on {device}]({chart})\n\n{markdown(results)}\n"
        )
    before, _, rest = PAGE.read_text(encoding="utf-8").partition(_START)
    return before + _START + "".join(sections) + rest[rest.index(_END) :]


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
