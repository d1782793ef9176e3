"""Times whole models beside eager PyTorch and Inductor, and rewrites the manual's tables."""

from __future__ import annotations

import argparse
import json
import os
import statistics
import tempfile
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from einsmith.torch.bench import figures
from einsmith.torch.bench.architectures import ARCHITECTURES
from einsmith.torch.bench.contenders import (
    EAGER,
    EINSMITH,
    INDUCTOR,
    UNTUNED,
    WITH_ATEN,
    Row,
    compare,
    device_name,
    with_layers,
)
from einsmith.torch.bench.subjects import named_model

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks" / "results" / "models"
_OUTLIER = 20
"""A win by this much shows a fault in the peer, and would decide a mean alone."""
PAGE = ROOT / "docs" / "guides" / "compile.md"

_VERSION = 1
_MARK = "<!-- models -->\n"
_CONVOLUTIONAL = ("resnet", "regnet", "mobilenet", "efficientnet", "convnext")
_SIZES = {"cpu": ((4, 96), (4, 128)), "cuda": ((32, 224), (8, 512))}
"""The batch and the length of images, and of texts."""
_TURNS = {"cpu": 21, "cuda": 3}
"""A shared CPU's speed drifts by half within seconds, so its medians need many."""


def measure(names: list[str], target: str, tune: float, layers: int) -> None:
    """The CPU has the small forms in float32, and a GPU the full ones in bfloat16."""
    on_gpu = target == "cuda"
    options = {"tune": tune, "providers": ["generated", "aten"][: 1 + bool(tune)]}
    results: dict[str, Any] = {
        "version": _VERSION,
        "device": device_name(target),
        "versions": {name: version(name) for name in ("torch", "transformers")},
        "models": {},
    }
    for name in names:
        batch, length = _SIZES[target][name not in _CONVOLUTIONAL]
        model = named_model(name, batch, length, small=not on_gpu)
        model = model.to(target, "bfloat16" if on_gpu else "float32")
        rows = [compare(model, options, untuned=bool(tune), turns=_TURNS[target])]
        rows += [compare(each, {**options, "tune": 0}) for each in with_layers(model, layers)[1:]]
        print(figures.table(rows), flush=True)
        results["models"][name] = {"inputs": model.description, "rows": [*map(asdict, rows)]}
        RESULTS.mkdir(exist_ok=True)
        (RESULTS / f"{target}.json").write_text(json.dumps(results, indent=1) + "\n")


def section(path: Path) -> str:
    results = json.loads(path.read_text())
    models = {name: [Row(**r) for r in own["rows"]] for name, own in results["models"].items()}
    wholes = [rows[0] for rows in models.values()]
    versions = ", ".join(" ".join(pair) for pair in results["versions"].items())
    lines = [f"### {results['device']}", "", f"With {versions}. Geometric means of the ratios:", ""]
    for label in (EINSMITH, WITH_ATEN, UNTUNED):
        if any(label in row.seconds for row in wholes):
            means = (f"{_mean(wholes, label, peer)} to {peer}" for peer in (INDUCTOR, EAGER))
            lines.append(f"- {label}: {', '.join(means)}")
    for name, (whole, *layers) in models.items():
        whole.name = f"**{name}** {results['models'][name]['inputs']}"
        for layer in layers:
            layer.name = f"`{layer.name}`"
    heading, *body = figures.cells([row for rows in models.values() for row in rows])
    table = [heading, ["---", *["---:"] * (len(heading) - 1)], *body]
    chart = f"![Times on {results['device']}](../../benchmarks/results/models/{path.stem}.png)"
    return "\n".join([*lines, "", *(f"| {' | '.join(line)} |" for line in table), "", chart, ""])


def _mean(rows: list[Row], label: str, peer: str) -> str:
    ratios = [ratio for row in rows if (ratio := row.ratio(label, peer)) and ratio < _OUTLIER]
    mean = f"{statistics.geometric_mean(ratios):.2f}" if ratios else "none"
    return mean if len(ratios) == len(rows) else f"{mean} ({len(ratios)} of {len(rows)} models)"


def page() -> str:
    before, _, after = PAGE.read_text(encoding="utf-8").split(_MARK)
    sections = (f"\n{section(path)}" for path in sorted(RESULTS.glob("*.json"), reverse=True))
    return _MARK.join([before, "".join(sections) + "\n", after])


def publish() -> None:
    for path in RESULTS.glob("*.json"):
        results = json.loads(path.read_text())
        rows = [Row(**row) for model in results["models"].values() for row in model["rows"]]
        figures.draw(rows, results["device"], path.with_suffix(".png"))
    PAGE.write_text(page(), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.models", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(ARCHITECTURES)}; all by default")
    parser.add_argument("--target", choices=_SIZES, default="cpu")
    parser.add_argument("--tune", type=float, default=0, help="seconds for each model")
    parser.add_argument("--layers", type=int, default=0, help="how many of each model to time")
    parser.add_argument("--publish", action="store_true", help="only rewrite the tables")
    given = parser.parse_args()
    if unknown := set(given.names) - set(ARCHITECTURES):
        parser.error(f"there is no architecture {', '.join(sorted(unknown))}")
    if not given.publish:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["EINSMITH_CACHE_DIR"] = folder  # so that untuned means untuned
            measure(given.names or [*ARCHITECTURES], given.target, given.tune, given.layers)
    publish()


if __name__ == "__main__":
    main()
