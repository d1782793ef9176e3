"""Exports a language model with its cache, and generates text with it from a C program.

python examples/smollm/export.py [FOLDER] [--target cuda] [--prompt TEXT]

It needs `transformers`, `make` and a C compiler, and downloads the model unless `--model` names a
folder. Afterwards `FOLDER/generate` needs no Python: see generate.c.
"""

import argparse
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache

import einsmith as es

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RULE = """generate: generate.c liblm.a
\t$(CC) $(CFLAGS) generate.c liblm.a -o $@ $(LIBS)
"""


class Decoder(nn.Module):
    """Takes the tokens that follow those it has seen, and gives the likeliest next one.

    The tensors that `forward` changes in place, which are the cache's, become the model's state.
    """

    def __init__(self, model: Any, length: int) -> None:
        super().__init__()
        config, self.model = model.config, model
        self.cache = StaticCache(config=config, max_cache_len=length)
        heads = config.num_key_value_heads
        self.cache.early_initialization(1, heads, config.head_dim, model.dtype, model.device)

    def forward(self, tokens: Tensor) -> dict[str, Tensor]:
        # After the tokens come a mask, the positions and the cache.
        logits = self.model(tokens[None], None, None, self.cache, logits_to_keep=1).logits
        return {"next": logits[0, -1].argmax()}


def export(model: Any, folder: Path, target: str, length: int) -> None:
    """One token, as in the example, gets kernels of its own. A prompt takes the general ones."""
    token = torch.zeros(1, dtype=torch.int64)
    decoder = es.model(Decoder(model, length).eval(), token, target=target, dynamic=True)
    decoder.export(folder, token, name="lm")
    shutil.copy(Path(__file__).with_name("generate.c"), folder)
    (folder / "generate.mk").write_text(f"include Makefile\n\n{RULE}")
    subprocess.run(["make", "-s", "-j4", "-C", folder, "-f", "generate.mk", "generate"], check=True)


def generate_in_c(folder: Path, prompt: Sequence[int], count: int, end: int) -> list[int]:
    command = [folder.resolve() / "generate", folder / "lm.weights", count, end, *prompt]
    printed = subprocess.run([*map(str, command)], stdout=subprocess.PIPE, check=True).stdout
    return [*map(int, printed.split())]


def generate_eagerly(model: Any, prompt: Sequence[int], count: int, end: int) -> list[int]:
    given = torch.tensor([prompt], device=model.device)
    options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": end}
    tokens = model.generate(given, attention_mask=torch.ones_like(given), **options)
    return list(tokens[0, len(prompt) :].tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, default=Path("build/smollm"))
    parser.add_argument("--model", default=MODEL, help="a name or a folder")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=64, help="the most for the answer")
    parser.add_argument("--length", type=int, default=1024, help="the tokens that the cache holds")
    options = parser.parse_args()
    tokenizer: Any = AutoTokenizer.from_pretrained(options.model)
    chat = [{"role": "user", "content": options.prompt}]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    prompt = tokenizer.encode(text, add_special_tokens=False)
    if not 0 < options.tokens <= options.length - len(prompt):
        parser.error(f"--tokens must be positive, and fit in --length after {len(prompt)} more")
    model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    export(model, options.folder, options.target, options.length)
    request = prompt, options.tokens, tokenizer.eos_token_id
    answer = generate_in_c(options.folder, *request)
    print(f"> {options.prompt}\n{tokenizer.decode(answer, skip_special_tokens=True)}")
    assert answer == generate_eagerly(model, *request), "the tokens differ from eager mode's"
    print(f"These {len(answer)} tokens are eager mode's.")


if __name__ == "__main__":
    main()
