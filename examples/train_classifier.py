"""Trains a small image classifier made of Einsmith ops, beside the same one in eager PyTorch."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

import einsmith as es

CLASSES, SIDE, BATCH = 4, 12, 64

features = es.op("""
    c[N, K, P, Q] +=! x[N, C, P + R - 1, Q + S - 1].pad(0) * w[K, C, R, S]
        where P in x.shape[2], Q in x.shape[3]
    y[N, K, P, Q] >=! tanh(c[N, K, P * 2 + R, Q * 2 + S] + b[K]) where R in 2, S in 2
""")
cross_entropy = es.op("""
    logits[N, L] +=! h[N, K, P, Q] * w[L, K, P, Q]
    top[N] >=! logits[N, L]
    total[N] +=! exp(logits[N, L] - top[N])
    loss[] +=! (log(total[N]) + top[N] - logits[N, labels[N]]) / N.val()
""")


def einsmith_loss(x: torch.Tensor, labels: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
    filters, bias, head = weights
    loss: torch.Tensor = cross_entropy(features(x, filters, bias), head, labels)
    return loss


def eager_loss(x: torch.Tensor, labels: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
    filters, bias, head = weights
    h = F.max_pool2d(F.conv2d(x, filters, bias, padding=1).tanh(), 2)
    return F.cross_entropy(h.flatten(1) @ head.flatten(1).T, labels)


def train(loss_of: Callable[..., torch.Tensor], steps: int = 60) -> list[float]:
    """Each class is a random pattern, and each image is its class's pattern under noise."""
    torch.manual_seed(0)
    patterns = torch.randn(CLASSES, 1, SIDE, SIDE)
    shapes = (8, 1, 3, 3), (8,), (CLASSES, 8, SIDE // 2, SIDE // 2)
    weights = [(torch.randn(shape) * 0.1).requires_grad_() for shape in shapes]
    optimizer = torch.optim.SGD(weights, lr=0.05, momentum=0.5)
    losses = []
    for _ in range(steps):
        labels = torch.randint(CLASSES, (BATCH,))
        images = patterns[labels] + torch.randn(BATCH, 1, SIDE, SIDE)
        loss = loss_of(images, labels, *weights)
        optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    print("step  einsmith     eager")
    for step, (ours, theirs) in enumerate(
        zip(train(einsmith_loss), train(eager_loss), strict=True)
    ):
        if step % 5 == 0:
            print(f"{step:4}  {ours:8.5f}  {theirs:8.5f}")
