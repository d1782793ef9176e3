"""Compiles an unchanged transformer encoder, tunes it briefly, and checks it against eager mode."""

from typing import Any

import torch
from torch import nn

from einsmith.torch.compile import Report


def main(seconds: float = 10) -> Report:
    layer = nn.TransformerEncoderLayer(128, 4, 512, dropout=0, batch_first=True, norm_first=True)
    model = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False).requires_grad_(False)
    report = Report()
    options: dict[str, Any] = {"tune": seconds, "report": report}
    compiled = torch.compile(model, backend="einsmith", options=options)
    x = torch.randn(8, 64, 128)
    torch.testing.assert_close(compiled(x), model(x), rtol=1e-3, atol=1e-3)
    return report


if __name__ == "__main__":
    print(main())
