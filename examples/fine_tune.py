"""Fine-tunes a pretrained language model with Einsmith, beside the same loop in eager PyTorch.

python examples/fine_tune.py [--model distilbert/distilgpt2] [--steps 20] [--text FILE]

It needs `transformers`, and downloads the model unless `--model` names a folder.
"""

import argparse
import copy
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

BATCH, LENGTH = 2, 64
TOLERANCE = 1e-3


def fine_tune(model: Any, batches: torch.Tensor, *, compiled: bool) -> Iterator[float]:
    """Gives each step's loss."""
    model.eval()  # no dropout, whose random numbers would differ between the two loops
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, foreach=True)

    def loss_of(tokens: torch.Tensor) -> Any:
        return model(tokens, labels=tokens, use_cache=False).loss

    def update() -> None:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()

    if compiled:
        loss_of = torch.compile(loss_of, backend="einsmith")
        update = torch.compile(update, backend="einsmith")
    for tokens in batches:
        optimizer.zero_grad()
        loss = loss_of(tokens)
        loss.backward()
        update()
        yield loss.item()


def compare(model: Any, batches: torch.Tensor) -> None:
    ours = fine_tune(copy.deepcopy(model), batches, compiled=True)
    theirs = fine_tune(model, batches, compiled=False)
    print("step  einsmith     eager")
    for step, (loss, expected) in enumerate(zip(ours, theirs, strict=True)):
        print(f"{step:4}  {loss:8.5f}  {expected:8.5f}", flush=True)
        assert abs(loss - expected) <= TOLERANCE * expected, "the curves have parted"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--text", type=Path, help="by default, Python's language reference")
    options = parser.parse_args()
    text = options.text.read_text() if options.text else "\n".join(topics.values())
    tokens = AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids
    if not 0 < options.steps <= (most := len(tokens) // (BATCH * LENGTH)):
        parser.error(f"--steps must be positive, and the text has tokens for {most}")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    batches = torch.tensor(tokens[: options.steps * BATCH * LENGTH]).view(-1, BATCH, LENGTH)
    compare(model.to(device), batches.to(device))


if __name__ == "__main__":
    main()
