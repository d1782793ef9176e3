"""What `op.explain` says."""

from __future__ import annotations

from einsmith.api.variant import Variant
from einsmith.tune.report import describe_providers, duration


def explain(variant: Variant) -> str:
    context, signature = variant.context, variant.signature
    config, _ = variant.plan
    lines = [
        f"target: {context.device.target}:{context.device.arch} ({context.device.name})",
        f"arguments: {signature}",
    ]
    if signature.symbols:
        symbols = (
            f"{symbol.name} (scheduled for {symbol.hint}"
            + (f", a multiple of {symbol.multiple})" if symbol.multiple > 1 else ")")
            for symbol in signature.symbols
        )
        lines.append(f"dynamic: {', '.join(symbols)}")
    lines += [
        f"schedule: {_origin(variant, config.to_text())}",
        variant.provider_set.explain(config),
    ]
    return "\n".join(lines)


def _origin(variant: Variant, config: str) -> str:
    record = variant.record
    if variant.context.options.config is not None:
        return "pinned by config="
    if record is None or record.config != config:
        return "the cost model's default"
    if variant.borrowed:
        return f"borrowed from the record for {record.signature}"
    share = variant.compiler.roofline / record.seconds
    origin = f"tuned; measured {duration(record.seconds)}, {share:.0%} of the roofline"
    if len(record.providers) > 1:
        origin += f"\nproviders: {describe_providers(record.providers)}"
    return origin
