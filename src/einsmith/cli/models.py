"""`einsmith bench --model`."""

from __future__ import annotations

import json
import sys
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

import einsmith as es
from einsmith.api.options import check_options, suggestion
from einsmith.cli.options import names_in, seconds_in

Model = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="Time a model beside eager PyTorch and Inductor: an architecture such as resnet or"
        " bert, a hub name such as owner/model, or an exported program's .pt2 file."
        " An .onnx file is timed beside ONNX Runtime.",
    ),
]
Batch = Annotated[int | None, typer.Option(min=1, help="The model's batch size; 1 by default.")]
Length = Annotated[
    int | None, typer.Option(min=1, help="Tokens in a sequence (128), or an image's side (224).")
]
Dtype = Annotated[
    str | None, typer.Option(help="float32 (a CPU's default), bfloat16 (a GPU's) or float16.")
]
Small = Annotated[bool, typer.Option("--small", help="The architecture's small form.")]
Layers = Annotated[
    int | None,
    typer.Option(min=0, help="How many of the slowest layers to time too; 4 by default."),
]
Chart = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Draw the times: PNG, SVG or PDF.")
]

_DTYPES = ("float32", "bfloat16", "float16")
_DEFAULT_LAYERS = 4


@dataclass(frozen=True)
class Shape:
    batch: int | None
    length: int | None
    dtype: str | None
    small: bool


def backend_options(
    tune: str | None, providers: str | None, precision: str | None, deterministic: bool
) -> dict[str, Any]:
    """Those of `torch.compile`, checked before a model is loaded."""
    names = names_in(providers)
    given: dict[str, Any] = {"precision": precision, "deterministic": deterministic}
    checked = check_options((), target=None, dynamic=None, providers=names, config=None, **given)
    return {**given, "providers": checked.providers, "tune": seconds_in(tune)}


def bench_model(
    name: str,
    shape: Shape,
    target: str,
    options: dict[str, Any],
    layers: int | None,
    chart: Path | None,
    as_json: bool,
) -> None:
    if target not in ("cpu", "cuda"):
        raise es.Error(f"a model runs on the target cpu or cuda, not {target!r}")
    if shape.dtype not in (None, *_DTYPES):
        raise es.Error(f"a model cannot be {shape.dtype!r}; {suggestion(shape.dtype, _DTYPES)}")
    if name.endswith(".pt2") and (shape.batch or shape.length or shape.dtype):
        raise es.Error("an exported program has its own inputs, sizes and types")
    if find_spec("torch") is None:
        raise es.TargetError("--model needs PyTorch: pip install 'einsmith[bench]'")
    from einsmith.torch.bench import contenders, figures, subjects

    if chart is not None:
        figures.check_chart(chart)
    device = contenders.device_name(target)
    model = subjects.find_model(name, shape.batch or 1, shape.length, shape.small)
    dtype = shape.dtype or ("float32" if target == "cpu" else "bfloat16")
    model = model.to(target, None if name.endswith(".pt2") else dtype)
    rows: list[contenders.Row] = []
    for subject in contenders.with_layers(model, _DEFAULT_LAYERS if layers is None else layers):
        if sys.stderr.isatty():
            print(f"compiling and timing {subject.name}", file=sys.stderr)
        # A layer finds the model's records, so that the tuning time is spent once.
        rows.append(contenders.compare(subject, {**options, "tune": 0} if rows else options))
    title = f"{name} on {device}, {model.description}"
    results = {"model": name, "device": device, "rows": [asdict(row) for row in rows]}
    print(json.dumps(results) if as_json else f"{title}\n{figures.table(rows)}")
    if chart is not None:
        figures.draw(rows, title, chart)
    for row in rows:
        for label in {contenders.EINSMITH, contenders.WITH_ATEN}.intersection(row.wrong):
            raise contenders.Disagreement(
                f"under {label}, {row.name} differs from eager mode by {row.errors[label]:.2g}"
            )
