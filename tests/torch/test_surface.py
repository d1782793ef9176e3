"""The public names are promises. Each is in the docs, and no other is offered."""

import importlib
import re
from pathlib import Path
from types import ModuleType

import pytest

PUBLIC = {
    "einsmith.torch": "backward device disable enable use",
    "einsmith.torch.compile": "FallbackWarning Report backend",
    "einsmith.torch.ops": """
        apply_rotary_pos_emb concat_and_cache_mla flash_attention_forward flash_attn_varlen_func
        flash_mla fused_add_rms_norm gelu_and_mul reshape_and_cache reshape_and_cache_flash
        silu_and_mul skip_layer_norm
    """,
}
PEERS = [f"einsmith.torch.ops.{name}" for name in ("vllm", "flash_attn", "flag_gems")]
DOCS = Path(__file__).parents[2] / "docs"
PAGES = "any-gpu.md", "compile.md", "eager.md", "fused-operators.md", "pytorch.md"


@pytest.mark.parametrize("package", PUBLIC)
def test_a_package_offers_just_what_the_docs_name(package):
    module, names = importlib.import_module(package), set(PUBLIC[package].split())
    own = (name for name, value in vars(module).items() if not isinstance(value, ModuleType))
    assert {name for name in own if not name.startswith("_")} == set(module.__all__) == names
    text = "".join(next(DOCS.glob(f"*/{page}")).read_text(encoding="utf-8") for page in PAGES)
    assert names <= set(re.findall(r"[`. ](\w+)[`(=]", text))


@pytest.mark.parametrize("peer", PEERS)
def test_the_docs_name_each_function_of_a_peer(peer):
    text = (DOCS / "reference" / "fused-operators.md").read_text(encoding="utf-8")
    assert set(importlib.import_module(peer).__all__) <= set(re.findall(r"`(\w+)[`(]", text))
