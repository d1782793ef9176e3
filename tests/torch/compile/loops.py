"""A small model and its batches, for whole training loops."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

WORDS, WIDTH, HEADS, LENGTH = 50, 32, 2, 12


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        heads = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*heads.unbind(), is_causal=True)
        return x + F.gelu(self.out(mixed.transpose(1, 2).flatten(2)))


class Model(nn.Module):
    """It gives its loss. `checkpointing` holds the arguments of each block's checkpoint."""

    def __init__(self, checkpointing=None):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.checkpointing = nn.Embedding(WORDS, WIDTH), checkpointing
        self.blocks = nn.ModuleList([Block(), Block()])
        nn.init.normal_(self.embedding.weight, std=0.3)

    def forward(self, tokens):
        x = self.embedding(tokens[:, :-1])
        for block in self.blocks:
            x = checkpoint(block, x, **self.checkpointing) if self.checkpointing else block(x)
        logits = F.linear(x, self.embedding.weight)
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def batches(count, rows=4):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(WORDS, (rows, LENGTH + 1), generator=generator) for _ in range(count)]


def optimizer_for(model):
    """Not Adam, which would turn the rounding in a gradient of zero into a whole step."""
    return torch.optim.SGD(model.parameters(), 0.5, momentum=0.9, weight_decay=0.01, foreach=True)


def clipped_step(optimizer):
    norm = nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.2, foreach=True)
    optimizer.step()
    return norm


def flat(tensors):
    return torch.cat([each.detach().cpu().double().flatten() for each in tensors])


def reference(steps):
    """Each step's loss and its gradients' norm, and the last weights, from eager in float64."""
    model = Model().double()
    optimizer, curve = optimizer_for(model), []
    for tokens in batches(steps):
        optimizer.zero_grad()
        (loss := model(tokens)).backward()
        curve += [loss, clipped_step(optimizer)]
    return flat(curve), flat(model.parameters())
