"""Generates text with a pretrained language model, with both caches, beside eager PyTorch.

python examples/generate.py [--model HuggingFaceTB/SmolLM2-135M-Instruct] [--int8] [PROMPT ...]

It needs `transformers`, and downloads the model unless `--model` names a folder.
"""

import argparse
import time
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ("Why is the sky blue?", "Write a short story about a lighthouse keeper and her cat.")
CACHES = ("dynamic", "static")


class Int8Linear(nn.Module):
    """A linear layer whose weights are bytes, with a scale for each output."""

    codes: Tensor
    scale: Tensor

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight = linear.weight.detach()
        scale = weight.abs().amax(1).clamp(min=1e-30) / 127
        self.register_buffer("codes", (weight / scale[:, None]).round().to(torch.int8))
        self.register_buffer("scale", scale)
        self.bias = linear.bias

    def forward(self, x: Tensor) -> Tensor:
        y = F.linear(x, self.codes.to(x.dtype)) * self.scale
        return y if self.bias is None else y + self.bias


def quantise(model: nn.Module) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, Int8Linear(child))


def tokens_of(tokenizer: Any, prompt: str) -> Tensor:
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return torch.tensor([tokenizer.encode(prompt, add_special_tokens=False)])


def generate(model: Any, prompt: Tensor, cache: str, count: int) -> Tensor:
    """The new tokens, each the likeliest."""
    tokens: Tensor = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=count,
        do_sample=False,
        cache_implementation=cache,
        disable_compile=True,  # or else, on a GPU, a static cache's steps go to Inductor
    )
    return tokens[0, prompt.size(1) :].cpu()


def compare(model: Any, prompts: Sequence[Tensor], count: int) -> list[Tensor]:
    """Gives each prompt's answer. Only the first prompt with each cache waits for the compiler."""
    eager = model.forward
    compiled = torch.compile(eager, backend="einsmith", mode="reduce-overhead")
    print("cache    prompt  tokens  einsmith, s  eager, s")
    answers = []
    for cache in CACHES:
        for prompt in prompts:
            results, seconds = [], []
            for model.forward in (compiled, eager):
                began = time.perf_counter()
                results.append(generate(model, prompt, cache, count))
                seconds.append(time.perf_counter() - began)
            counts = f"{prompt.size(1):6}  {len(results[0]):6}"
            print(f"{cache:7}  {counts}  {seconds[0]:11.2f}  {seconds[1]:8.2f}", flush=True)
            assert torch.equal(*results), "the tokens differ from eager mode's"
            answers.append(results[0])
    return answers[: len(prompts)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", nargs="*", default=PROMPTS, metavar="PROMPT")
    parser.add_argument("--model", default=MODEL, help="a name or a folder")
    parser.add_argument("--tokens", type=int, default=64, help="the most for each answer")
    parser.add_argument("--int8", action="store_true", help="quantise the linear layers' weights")
    options = parser.parse_args()
    if options.tokens < 1 or not all(options.prompts):
        parser.error("--tokens must be positive, and no prompt may be empty")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer: Any = AutoTokenizer.from_pretrained(options.model)
    model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    if options.int8:
        quantise(model)
    prompts = [tokens_of(tokenizer, prompt).to(device) for prompt in options.prompts]
    answers = compare(model.to(device), prompts, options.tokens)
    for prompt, answer in zip(options.prompts, answers, strict=True):
        print(f"\n> {prompt}\n{tokenizer.decode(answer, skip_special_tokens=True)}")


if __name__ == "__main__":
    main()
