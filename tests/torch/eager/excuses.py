"""Every check that the OpInfo run leaves out, each with its reason."""

import re

REACHED_THROUGH = {
    *("logsigmoid", "nn.functional.logsigmoid", "nn.functional.cross_entropy"),
    *("nn.functional.scaled_dot_product_attention", "nn.functional.interpolate"),
    *("nn.functional.max_pool1d", "nn.functional.max_pool2d", "nn.functional.max_pool3d"),
    *("nn.functional.conv_transpose1d", "nn.functional.conv_transpose2d"),
    *("nn.functional.conv_transpose3d", "nn.functional.adaptive_avg_pool1d"),
    *("nn.functional.avg_pool1d", "nn.functional.adaptive_max_pool1d"),
    *("argsort", "unique", "quantile", "__getitem__"),
    *("special.i0e", "special.i1", "special.i1e", "unfold"),
}
"""OpInfos that bear no served operator's name, and are the way to one."""

GRADIENT_NAMES = {
    "relu": "threshold",
    "interpolate": "upsample",
    "crossentropy": "nllloss",
    "scaleddotproductattention": "attention",
}
"""OpInfos whose gradient is a served operator under another name."""

NO_KERNEL = {"resolve_neg", "unfold"}
"""OpInfos whose samples are all views, or leave their input as it is."""

OFTEN_IDLE = {"nn.functional.dropout", "__getitem__", "to", "contiguous"}
"""Those where a few samples may all be such."""

FALLBACKS = [
    (".*", "moves data between devices", "a transfer is not a kernel"),
    ("linspace", "integers on a GPU", "ATen's CUDA kernel rounds integers in its own way"),
    (".*attention.*", "it has dropout", "ATen's gradient would have to replay our random mask"),
    ("arange", "integers with float limits", "how ATen cuts float limits varies with the type"),
    ("_?upsample_.*", "floats alone", "ATen interpolates uint8 images in its own fixed point"),
    ("_?upsample_.*", "kernels differ on a factor", "only ATen knows which of them would run"),
    (".*", "no elements to check them on", "only some of ATen's kernels check such indices"),
    (".*", "alpha is 0", "ATen's result depends on the library that it calls"),
    ("logspace", "truncates to an integer", "ATen's integers follow the last digit of its `pow`"),
    ("pixel_unshuffle", "no elements", "ATen's CPU kernel and its meta kernel differ in shape"),
    (".*", "the type complex", "complex types are not supported"),
    (".*", "ATen is faster", "a long sort is left to it; `test_ordering.py` checks ours"),
]
"""An operator, the reason that the log gives for leaving it to ATen, and why that is right."""

VALUES = [
    (
        "_?native_batch_norm.*",
        ".*",
        "out=",
        "ATen's CPU kernel fills a contiguous `out` in the order of its input's memory",
    ),
]
"""An OpInfo, a type and a form whose values are not compared, and why."""

UNSPECIFIED = {"torch.ops.aten._flash_attention_forward": (2, 3)}
"""Results that ATen leaves unwritten: the random state of an attention without dropout."""


def for_fallback(operator, reason, form):
    if form == "backward" and reason == "it has no lowering":
        return "only a gradient calls it, and it is not a served operator"
    listed = (why for op, said, why in FALLBACKS if re.fullmatch(op, operator) and said in reason)
    return next(listed, None)


def for_values(*case):
    return next((why for *mask, why in VALUES if all(map(re.fullmatch, mask, case))), None)
