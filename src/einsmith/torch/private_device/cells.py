"""The fused cells that `nn.LSTM` and `nn.GRU` call on any GPU. ATen has them only for CUDA."""

from __future__ import annotations

import torch
from torch import Tensor


def _lstm_cell(
    x: Tensor, h: Tensor, c: Tensor, x_bias: Tensor | None = None, h_bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(x, x_bias) + _biased(h, h_bias)
    entering, forgetting, new, leaving = gates.chunk(4, 1)
    c = forgetting.sigmoid() * c + entering.sigmoid() * new.tanh()
    return leaving.sigmoid() * c.tanh(), c, gates


def _gru_cell(
    x: Tensor, h: Tensor, state: Tensor, x_bias: Tensor | None = None, h_bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    (x_reset, x_update, x_new), (h_reset, h_update, h_new) = (
        each.chunk(3, 1) for each in (_biased(x, x_bias), _biased(h, h_bias))
    )
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return new + (x_update + h_update).sigmoid() * (state - new), new


def _biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


KERNELS = {
    torch.ops.aten._thnn_fused_lstm_cell.default: _lstm_cell,
    torch.ops.aten._thnn_fused_gru_cell.default: _gru_cell,
}
"""Their last result is a workspace for ATen's own backward pass, which these do not use."""
