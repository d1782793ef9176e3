"""Which of several equal elements an operator points at is its own choice."""

import torch

FREE = ("topk", "kthvalue", "median", "nanmedian")


def settled(name, trial, results):
    """The results with ATen's indices in place of ours, if ours are distinct and pick as well."""
    (x, *_), options = trial.arguments
    if name == "argsort" and not options.get("stable") and x.ndim:
        ours, theirs = results[0], trial.expected[0]
        dims = (dim for dim in range(x.ndim) if theirs.numel() and theirs.max() < x.shape[dim])
        if any(_picks(x, dim, x.gather(dim, theirs), ours) for dim in dims):
            return [torch.empty_like(ours).copy_(theirs) if r is ours else r for r in results]
    is_free = name in FREE or (name == "sort" and not options.get("stable"))
    if not is_free or trial.form == "backward" or len(results) < 2 or not x.ndim:
        return results
    values, ours = results[:2]
    if (
        not isinstance(ours, torch.Tensor)
        or ours.dtype != torch.int64
        or ours.shape != values.shape
    ):
        return results
    if not any(_picks(x, dim, values, ours) for dim in range(x.ndim)):
        return results
    agreed = torch.empty_like(ours).copy_(trial.expected[1])
    return [agreed if each is ours else each for each in results]


def _picks(x, dim, values, indices):
    if indices.ndim < x.ndim:
        values, indices = values.unsqueeze(dim), indices.unsqueeze(dim)
    try:
        picked = x.gather(dim, indices)
    except RuntimeError:
        return False
    return torch.equal(picked, values) and bool(indices.sort(dim).values.diff(dim=dim).all())
