"""Tuning records: the one thing in the store that cannot simply be built again."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from einsmith.runtime.codec import (
    FormatError,
    decoding,
    dump_signature,
    key_of,
    load_signature,
    require_version,
)
from einsmith.runtime.signature import Signature

RECORD_VERSION = 1
_FILE_FORMAT = "einsmith-records"


@dataclass(frozen=True)
class Record:
    outline: str
    """The program, free of names and spacing."""
    program: str
    """The program as it was written when it was tuned."""
    signature: Signature
    """In the names of `program`, and in the order of `outline`."""
    options: Mapping[str, Any]
    device: str
    threads: int
    config: str
    seconds: float
    created: float
    stamp: str = ""
    """The compiler and toolchain under which `config` was last checked."""
    problem: str = ""
    """What that check found wrong. Such a record is kept, and not used."""
    providers: Mapping[str, float | str] = field(default_factory=dict)
    """Each provider's best time, or why it has none."""
    reserve: Record | None = None
    """The slower record of the same key that takes this one's place if its next check fails."""

    @property
    def family(self) -> str:
        return family_key(self.outline, self.signature, self.options, self.device, self.threads)

    @property
    def key(self) -> str:
        names = [*(t.name for t in self.signature.tensors), *dict(self.signature.scalars)]
        nameless = self.signature.renamed({name: str(i) for i, name in enumerate(names)})
        return key_of(self.family, dump_signature(nameless))


def with_reserve(kept: Record, other: Record | None) -> Record:
    """Only one record has a key, and the one that is `kept` may yet prove wrong."""
    rivals = [
        replace(each, reserve=None)
        for each in (other, other and other.reserve, kept.reserve)
        if each and not each.problem and each.config != kept.config
    ]
    reserve = min(rivals, key=lambda each: (not each.stamp, each.seconds), default=None)
    return replace(kept, reserve=reserve)


def family_key(
    outline: str, signature: Signature, options: Mapping[str, Any], device: str, threads: int
) -> str:
    """What the records of one program share when they differ in sizes and layout alone."""
    types = [(tensor.dtype.label, len(tensor.shape)) for tensor in signature.inputs]
    kinds = ["int" if isinstance(kind, int) else kind for _, kind in signature.scalars]
    return key_of(outline, types, kinds, dict(options), device, threads)


def dump_record(record: Record) -> dict[str, Any]:
    data = {each.name: getattr(record, each.name) for each in fields(record)}
    if reserve := data.pop("reserve"):
        data["reserve"] = dump_record(reserve)
    return data | {"version": RECORD_VERSION, "signature": dump_signature(record.signature)}


def load_record(data: Any) -> Record:
    with decoding("a record"):
        require_version(data["version"], RECORD_VERSION, "a record")
        texts = ("outline", "program", "device", "config", "stamp", "problem")
        if not all(isinstance(data[name], str) for name in texts):
            raise TypeError("a field that should be text is not")
        return Record(
            **{name: data[name] for name in texts},
            signature=load_signature(data["signature"]),
            options=dict(data["options"]),
            threads=int(data["threads"]),
            seconds=float(data["seconds"]),
            created=float(data["created"]),
            providers={
                name: time if isinstance(time, str) else float(time)
                for name, time in data["providers"].items()
            },
            reserve=load_record(data["reserve"]) if "reserve" in data else None,
        )


def dump_records(records: Iterable[Record]) -> str:
    """The text of a file that carries records to another store."""
    body = [dump_record(record) for record in records]
    return json.dumps({"format": _FILE_FORMAT, "version": RECORD_VERSION, "records": body}) + "\n"


def load_records(content: bytes, name: str) -> list[Record]:
    with decoding(name):
        data = json.loads(content)
        if not isinstance(data, dict) or data.get("format") != _FILE_FORMAT:
            raise FormatError(f"{name} is not a file of tuning records")
        require_version(data["version"], RECORD_VERSION, name)
        return [load_record(each) for each in data["records"]]
