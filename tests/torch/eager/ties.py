"""Which of several equal elements an operator points at is its own choice."""

import torch

INDICES = {"topk": 1, "kthvalue": 1, "median": 1, "nanmedian": 1, "sort": 1, "argsort": 0}
"""Which result of each such operator holds the indices."""


def settled(name, trial, results):
    """The results with ATen's indices in place of ours, if ours are distinct and pick as well."""
    at = INDICES.get(name, len(results))
    if at >= len(results) or trial.form == "backward" or trial.arguments[1].get("stable"):
        return results
    x, ours, theirs = trial.arguments[0][0], results[at], trial.expected[at]
    if not torch.is_tensor(ours) or (ours.dtype, ours.shape) != (torch.int64, theirs.shape):
        return results
    if not any(_pick_alike(x, dim, ours, theirs) for dim in range(x.ndim)):
        return results
    agreed = torch.empty_like(ours).copy_(theirs)
    return [agreed if each is ours else each for each in results]


def _pick_alike(x, dim, ours, theirs):
    x, ours, theirs = x.cpu(), ours.cpu(), theirs.cpu()  # a wrong `dim` would end a CUDA context
    if ours.ndim < x.ndim:
        ours, theirs = ours.unsqueeze(dim), theirs.unsqueeze(dim)
    try:
        is_alike = torch.equal(x.gather(dim, ours), x.gather(dim, theirs))
    except RuntimeError:
        return False
    return is_alike and bool(ours.sort(dim).values.diff(dim=dim).all())
