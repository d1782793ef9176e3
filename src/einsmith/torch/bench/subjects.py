"""What is timed: a module and its arguments, from a name or a file. No text becomes code."""

from __future__ import annotations

import importlib
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from einsmith.api.options import suggestion
from einsmith.errors import Error, ShapeError, TargetError
from einsmith.torch.bench.architectures import ARCHITECTURES

_DEFAULT_LENGTHS = {"input_ids": 128, "pixel_values": 224}


@dataclass(frozen=True)
class Subject:
    name: str
    module: nn.Module
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    count: int = 1
    """How many layers of the model are like this one."""

    @property
    def tensors(self) -> list[torch.Tensor]:
        return tensors_in((self.args, self.kwargs))

    @property
    def description(self) -> str:
        """Its inputs' sizes, and its weights' type."""
        shapes = " and ".join(dict.fromkeys(str(list(each.shape)) for each in self.tensors))
        dtype = next(iter([*self.module.parameters(), *self.tensors]), torch.empty(0)).dtype
        return f"{shapes} in {str(dtype).removeprefix('torch.')}"

    @cached_property
    def expected(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Eager mode's results; and the same in true float32, where the module allows that."""

        def widened(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor

        with torch.no_grad():
            results = tensors_in(self.module(*self.args, **self.kwargs))
            state = dict([*self.module.named_parameters(), *self.module.named_buffers()])
            arguments = tree_map_only(torch.Tensor, widened, (state, self.args, self.kwargs))
            with suppress(RuntimeError), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                return results, tensors_in(torch.func.functional_call(self.module, *arguments))
        return results, results  # an exported program may have its types built in

    def to(self, device: str, dtype: str | None) -> Subject:
        """Images and their filters go channels-last, which is every contender's best.

        Without a type, neither types nor layouts change.
        """

        def moved(tensor: torch.Tensor) -> torch.Tensor:
            if dtype is None:
                return tensor.to(device)
            tensor = tensor.to(
                device, getattr(torch, dtype) if tensor.is_floating_point() else None
            )
            return tensor.to(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor

        args, kwargs = tree_map_only(torch.Tensor, moved, (self.args, self.kwargs))
        return Subject(self.name, self.module._apply(moved), args, kwargs)  # type: ignore[no-untyped-call]


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def named_model(name: str, batch: int, length: int | None = None, small: bool = False) -> Subject:
    """One of `ARCHITECTURES`, with seeded random weights."""
    architecture = ARCHITECTURES[name]
    kind = getattr(_transformers(), architecture.model)
    fields = {**architecture.full, **(architecture.small if small else {})}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        subject = _with_inputs(name, kind(kind.config_class(**fields)), batch, length)
        _make_typical(subject)
    return subject


def hub_model(name: str, batch: int, length: int | None = None) -> Subject:
    """A model on the hub or in a folder. Its code must be part of `transformers`."""
    library = _transformers()
    try:
        config = library.AutoConfig.from_pretrained(name, trust_remote_code=False)
        kinds = (getattr(library, each, None) for each in config.architectures or ())
        known = (k for k in kinds if isinstance(k, type) and issubclass(k, library.PreTrainedModel))
        kind: Any = next(known, library.AutoModel)
        model = kind.from_pretrained(name, use_safetensors=True, trust_remote_code=False)
    except (OSError, ValueError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise Error(f"cannot load the model {name!r}: {cause}") from None
    return _with_inputs(name, model, batch, length)


def exported_model(path: Path) -> Subject:
    """What `torch.export.save` wrote, on the example inputs that it holds."""
    try:
        program = torch.export.load(path)
    except Exception as error:  # PyTorch has no one type for a damaged archive
        raise Error(f"cannot read {path} as an exported program: {error}") from None
    if program.example_inputs is None:
        raise Error(f"{path} holds no example inputs")
    args, kwargs = program.example_inputs
    return Subject(path.stem, program.module(), args, kwargs)


def find_model(name: str, batch: int, length: int | None, small: bool) -> Subject:
    if name in ARCHITECTURES:
        return named_model(name, batch, length, small)
    if small:
        raise Error(
            f"only a named architecture has a small form; {suggestion(name, ARCHITECTURES)}"
        )
    if name.endswith(".pt2"):
        return exported_model(Path(name))
    if "/" in name or Path(name).is_dir():
        return hub_model(name, batch, length)
    raise Error(
        f"there is no architecture {name!r}; {suggestion(name, ARCHITECTURES)}."
        " A hub name has the form owner/model, and an exported program ends in .pt2"
    )


def _transformers() -> Any:
    try:
        return importlib.import_module("transformers")
    except ImportError:
        raise TargetError("this model needs transformers: pip install transformers") from None


def _with_inputs(name: str, model: Any, batch: int, length: int | None) -> Subject:
    config, main = model.config, model.main_input_name
    if main not in _DEFAULT_LENGTHS:
        raise Error(f"{name} takes {main}; export it with its inputs, and time the .pt2 file")
    random = torch.Generator().manual_seed(0)
    if main == "pixel_values":
        side = getattr(config, "image_size", None) if "vit" in config.model_type else None
        side = length or side or _DEFAULT_LENGTHS[main]
        shape = batch, getattr(config, "num_channels", 3), side, side
        return Subject(name, model.eval(), (torch.randn(shape, generator=random),))
    length = length or _DEFAULT_LENGTHS[main]
    if length > (most := getattr(config, "max_position_embeddings", length)):
        raise ShapeError(f"{name} takes at most {most} tokens, not {length}")
    ids = torch.randint(config.vocab_size, (batch, length), generator=random)
    kwargs: dict[str, Any] = {"attention_mask": torch.ones_like(ids), "use_cache": False}
    if config.is_encoder_decoder:
        kwargs["decoder_input_ids"] = ids.flip(1)
    return Subject(name, model.eval(), (ids,), kwargs)


@torch.no_grad()
def _make_typical(subject: Subject) -> None:
    """Fresh biases of 0, scales of 1 and empty statistics would hide a wrong kernel."""
    for parameter in subject.module.parameters():
        if parameter.ndim == 1:
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    norms = [each for each in subject.module.modules() if isinstance(each, nn.BatchNorm2d)]
    for norm in norms:
        norm.weight.uniform_(0.5, 1.0)
        norm.train().momentum = 1.0
    if norms:
        subject.module(torch.randn(4, subject.args[0].shape[1], 64, 64))
    subject.module.eval()
