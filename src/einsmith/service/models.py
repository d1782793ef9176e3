"""What the JSON API takes and gives. The OpenAPI page is made from these."""

from __future__ import annotations

from collections.abc import Iterable
from enum import StrEnum
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Discriminator, Field, StrictBool, StrictInt, Tag

from einsmith.api.options import suggestion
from einsmith.errors import Error
from einsmith.language.source import MAX_AXES

INTEGER_BOUND = 2**62
"""A request's integers stay under it, so that SQLite and kernels can hold them."""

_Name = Annotated[str, Field(max_length=200)]
_Extent = Annotated[StrictInt, Field(ge=0, lt=INTEGER_BOUND)]
_Stride = Annotated[StrictInt, Field(gt=-INTEGER_BOUND, lt=INTEGER_BOUND)]


class Limits(BaseModel):
    """What one request or job may ask for."""

    body_bytes: int = 2**23
    program_characters: int = 100_000
    tensor_bytes: int = Field(
        default=2**32, description="A job's inputs, outputs and scratch together."
    )
    operations: int = Field(default=2**44, description="In one call of a job's program.")
    trials: int = 10_000
    seconds: int = Field(
        default=6 * 3600, description="A job that sets only `trials` ends here too."
    )
    queue: int = Field(default=1000, description="Jobs that have not ended.")
    history: int = Field(
        default=10_000, description="Ended jobs that are kept; the oldest go first."
    )
    reading_seconds: int = Field(
        default=20, description="To read a program and choose its default."
    )
    cancel_seconds: int = Field(
        default=30, description="For each of two attempts to check a cancelled job's best trial."
    )

    @staticmethod
    def changed(entries: Iterable[str]) -> Limits:
        """From entries such as `trials=500`."""
        changes = {}
        for entry in entries:
            name, _, number = entry.partition("=")
            if name not in Limits.model_fields:
                raise Error(f"there is no limit {name!r}; {suggestion(name, Limits.model_fields)}")
            if not (number.isdecimal() and len(number) < 19 and int(number)):
                raise Error(f"the limit {name} must be a positive whole number, not {number!r}")
            changes[name] = int(number)
        return Limits(**changes)


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid")


class TensorSpec(_Request):
    dtype: _Name
    shape: list[_Extent] = Field(max_length=MAX_AXES)
    strides: list[_Stride] | None = Field(
        default=None, max_length=MAX_AXES, description="In elements."
    )
    alignment: Literal[1, 2, 4, 8, 16] = Field(default=16, description="Of its address, in bytes.")
    data: str | None = Field(
        default=None,
        description="An integer tensor's own values, where they matter as indices or lengths:"
        " base64 of its elements, little-endian and in row-major order.",
    )


def _kind_of_argument(value: object) -> str:
    return "tensor" if isinstance(value, dict | TensorSpec) else "scalar"


_Argument = Annotated[
    Annotated[TensorSpec, Tag("tensor")] | Annotated[Any, Tag("scalar")],
    Discriminator(_kind_of_argument),
]


class JobRequest(_Request):
    """A program to tune. Fields mean what they do in `es.op` and `op.tune`."""

    program: str
    inputs: dict[_Name, _Argument] = Field(default={}, description="A tensor, or a scalar's value.")
    input_order: list[_Name] | None = Field(default=None, description="`inputs` of `es.op`.")
    outputs: list[_Name] | None = None
    out: dict[_Name, TensorSpec] = Field(
        default={}, description="Outputs with a layout of their own."
    )
    dialect: _Name = "einsmith"
    # No dot or slash: a target may otherwise name a profile's file.
    target: str | None = Field(
        default=None,
        pattern=r"^[a-z][a-z0-9_]{0,30}(:[A-Za-z0-9_-]{1,40})?$",
        description="By default, that of the service's back end.",
    )
    device: _Name | None = Field(
        default=None, description="The `model` to measure on, where the service has several."
    )
    dynamic: StrictBool | dict[_Name, list[StrictInt]] | None = None
    providers: list[_Name] | None = None
    precision: _Name | None = None
    deterministic: StrictBool = False
    start: list[str] = Field(
        default=[], max_length=8, description="Configs to try right after the default."
    )
    seconds: float | None = Field(default=None, gt=0, allow_inf_nan=False, strict=True)
    trials: StrictInt | None = Field(default=None, ge=1)
    preselected: StrictBool = False

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {
                    "program": "c[M, N] +=! a[M, K] * b[K, N]",
                    "inputs": {
                        "a": {"dtype": "float32", "shape": [512, 512]},
                        "b": {"dtype": "float32", "shape": [512, 512]},
                    },
                    "trials": 20,
                }
            ]
        }
    )


class AntaresRequest(_Request):
    """The headers of Antares's protocol, and the back end that the service had at the time."""

    program: str
    """COMPUTE_V1."""
    backend: str
    trials: int | None = None
    seconds: None = None


Request = JobRequest | AntaresRequest


class State(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    CANCELLING = "cancelling"
    DONE = "done"
    CANCELLED = "cancelled"
    FAILED = "failed"

    @property
    def has_ended(self) -> bool:
        return self in (State.DONE, State.CANCELLED, State.FAILED)


class Job(BaseModel):
    """Times are in seconds, and dates in seconds since 1970."""

    id: str
    number: int = Field(default=0, description="Its place in the order of submission.")
    state: State = State.QUEUED
    protocol: Literal["json", "antares"]
    program: str
    arguments: str
    target: str
    device: str = Field(description="The model that the kernels are made for.")
    model: str = Field(default="", description="The `model` that measured its trials.")
    trials: int | None = Field(description="The most candidates to try.")
    seconds: float | None = Field(description="The most time to spend.")
    tried: int = 0
    elapsed: float = 0.0
    progress: float = Field(default=0.0, description="From 0 to 1.")
    default_seconds: float | None = None
    best_seconds: float | None = None
    best_step: int = Field(default=0, description="The trial that gave `config`, from 1.")
    config: str | None = Field(
        default=None,
        description="The fastest so far. Its whole output is checked before the job is done.",
    )
    has_report: bool = Field(
        default=False,
        description="It ended with a right trial, even if it was cancelled or failed.",
    )
    note: str = Field(
        default="",
        description="Why it waits, that it has been resumed, or why its winner had no last check.",
    )
    crashes: int = Field(default=0, description="How often the process that ran it has died.")
    error: str | None = None
    error_kind: str | None = None
    created: float
    finished: float | None = None


class JobList(BaseModel):
    jobs: list[Job] = Field(description="The newest first.")
    counts: dict[State, int] = Field(description="Of all the jobs that are kept.")
    trouble: str | None = Field(default=None, description="Why no job can run, as on a full disk.")


class ServiceInfo(BaseModel):
    version: str
    backend: str = Field(description="Antares's name for the default target.")
    devices: list[dict[str, Any]] = Field(description="Each with its `name`, `model` and profile.")
    limits: Limits


class Problem(BaseModel):
    error: str
    kind: str = Field(description="The class of the error, such as ProgramError or ShapeError.")
