"""Tokens a second of `generate()` on the CPU: eager, ours, and ours with int8 weights.

python -m benchmarks.generation_cpu [--threads 2] [--tokens 64] [--rounds 1] [dynamic] [static]

Set MALLOC_MMAP_THRESHOLD_=2000000000 and MALLOC_TRIM_THRESHOLD_=4000000000. A rate counts the whole
call, its prompt included.
"""

from __future__ import annotations

import argparse
import copy
import json
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.jobs.quantised import Int8Linear, quantise
from benchmarks.timing import cpu_seconds
from einsmith.torch.compile import Report, backend

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CACHES = ("dynamic", "static")
_PROMPTS = ("Name a river.", "Write a short story about a lighthouse keeper and her cat.")


class Comparison:
    """Compiles for one prompt, and then runs a longer one, which is the one that it times."""

    def __init__(self, model: Any, prompts: list[torch.Tensor], cache: str, count: int) -> None:
        torch.compiler.reset()
        models = {"eager": model, "ours": copy.deepcopy(model), "int8": copy.deepcopy(model)}
        quantise(models["int8"], Int8Linear)
        report = Report()
        options: dict[str, Any] = {"report": report}
        self._row: dict[str, Any] = {"cache": cache, "first_calls_s": {}, "same_tokens": {}}
        self._counts: dict[str, int] = {}
        self._calls: dict[str, Callable[[], Any]] = {}
        for who, own in models.items():
            run = partial(_generate, own, cache=cache, count=count)
            self._calls[who] = partial(run, prompts[1])
            expected = run(prompts[1])
            self._counts[who] = len(expected)
            if who == "eager":
                continue
            own.forward = torch.compile(own.forward, backend=backend, options=options)
            self._row["first_calls_s"][who] = [_seconds(partial(run, each)) for each in prompts]
            self._row["same_tokens"][who] = torch.equal(run(prompts[1]), expected)
        self._row |= {"graphs": report.graphs, "fallbacks": dict(report.fallbacks)}

    def time(self, rounds: int) -> dict[str, Any]:
        """Ratios are medians over rounds, in each of which the contenders take turns."""
        laps = [cpu_seconds(self._calls, is_brief=False) for _ in range(rounds)]
        rates = [{who: self._counts[who] / lap[who] for who in lap} for lap in laps]
        return self._row | {
            "tokens": self._counts,
            "tokens_per_s": {who: statistics.median(r[who] for r in rates) for who in self._calls},
            "over_eager": statistics.median(r["ours"] / r["eager"] for r in rates),
            "int8_over_ours": statistics.median(r["int8"] / r["ours"] for r in rates),
        }


def load(name: str) -> tuple[Any, list[torch.Tensor]]:
    """The model, and the prompts as its tokens."""
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    chats = ([{"role": "user", "content": prompt}] for prompt in _PROMPTS)
    encode = partial(tokenizer.apply_chat_template, add_generation_prompt=True, return_tensors="pt")
    prompts = [encode(chat).input_ids for chat in chats]
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), prompts


def _generate(model: Any, prompt: torch.Tensor, cache: str, count: int) -> Any:
    settings = {"max_new_tokens": count, "do_sample": False, "cache_implementation": cache}
    tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), **settings)
    return tokens[0, prompt.size(1) :]


def _seconds(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def _line(row: dict[str, Any]) -> str:
    rates = "  ".join(f"{who} {rate:.1f}" for who, rate in row["tokens_per_s"].items())
    first, second = row["first_calls_s"]["ours"]
    return (
        f"{row['cache']:7} tokens/s: {rates}  ours/eager {row['over_eager']:.2f}"
        f"  int8/ours {row['int8_over_ours']:.2f}  prompts {first:.1f} s, then {second:.1f} s"
        + "  THE TOKENS DIFFER" * (not all(row["same_tokens"].values()))
        + f"  left to ATen: {', '.join(row['fallbacks'])}" * bool(row["fallbacks"])
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("caches", nargs="*", metavar="CACHE", help=", ".join(CACHES))
    parser.add_argument("--model", default=MODEL, help="a chat model's name or folder")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each cache")
    options = parser.parse_args()
    if unknown := set(options.caches) - set(CACHES):
        parser.error(f"no cache is named {unknown.pop()}")
    if min(options.threads, options.tokens, options.rounds) < 1:
        parser.error("--threads, --tokens and --rounds must be positive")
    torch.set_num_threads(options.threads)
    os.environ["EINSMITH_NUM_THREADS"] = str(options.threads)
    model, prompts = load(options.model)
    for cache in options.caches or CACHES:
        row = Comparison(model, prompts, cache, options.tokens).time(options.rounds)
        print(json.dumps(row) if options.json else _line(row), flush=True)


if __name__ == "__main__":
    main()
