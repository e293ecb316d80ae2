"""Our checkpoint files: safetensors, with a JSON header under the metadata key "statm"."""

import json
import os
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from statm_models.commands.rebuild import rebuilt
from statm_models.registry import FAMILIES, family_of
from statm_models.util.files import atomic, errors_named
from statm_models.util.validation import validated

FORMAT_VERSION = 1
_OPTIMIZER = "optimizer/"


@dataclass(frozen=True)
class Progress:
    step: int = 0  # updates done
    scores: list[float] = field(default_factory=list)  # of each validation so far
    # The weights are saved before a validation, which may take longer than a scheduler waits.
    awaits_validation: bool = False


@dataclass(frozen=True)
class Header:
    format_version: int
    family: str
    config: dict[str, Any]
    crc32: int
    progress: Progress | None = None


@dataclass(frozen=True)
class Checkpoint:
    header: Header
    weights: dict[str, Tensor]
    optimizer: dict[str, Tensor]  # by "parameter name/state name"


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write a model from `create` or `load`, with its config. The file is replaced whole or not at all.

    The wrappers of `torch.compile`, `DataParallel` and `DistributedDataParallel` are left out.

    Raises:
        ValueError: if `load` would give another model, as after a layer was swapped, edited, tied, pruned or adapted.
    """
    try:
        plain = rebuilt(model)
    except ValueError as error:
        raise ValueError(
            f"{path} was not written, as it would not load as this model: {error}. "
            "Undo the edit, or keep the weights with torch.save(model.state_dict(), ...)"
        ) from None
    write_checkpoint(plain, path)


def write_checkpoint(
    model: Any,
    path: str | os.PathLike[str],
    *,
    progress: Progress | None = None,
    optimizer: Mapping[str, Tensor] | None = None,
) -> None:
    """As `save`, for a model that is known to be as its config built it."""
    family = family_of(model.config)
    tensors = {**model.state_dict(), **{_OPTIMIZER + name: x for name, x in (optimizer or {}).items()}}
    tensors = {name: x.detach().cpu().contiguous() for name, x in tensors.items()}
    for name, x in tensors.items():
        if not x.isfinite().all():
            raise FloatingPointError(f"{name} is not finite, so {path} was not written")
    header = asdict(Header(FORMAT_VERSION, family.name, asdict(model.config), 0, progress))
    header["crc32"] = checksum(header, tensors)
    with atomic(Path(path)) as partial:
        partial.touch()
        mode = partial.stat().st_mode  # safetensors would make the file private
        try:
            save_file(tensors, partial, {"statm": json.dumps(header)})
        except SafetensorError as error:
            raise OSError(f"{path}: could not be written ({error})") from None
        partial.chmod(mode)


def read_checkpoint(path: Path) -> Checkpoint:
    with errors_named(path, "not a readable checkpoint ({})", SafetensorError), safe_open(path, "pt") as file:
        values = json.loads((file.metadata() or {}).get("statm", "null"))
        header = _header(values)
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    if checksum(values, tensors) != header.crc32:
        raise ValueError(f"{path}: is damaged; its content does not match its checksum")
    optimizer = {name.removeprefix(_OPTIMIZER): x for name, x in tensors.items() if name.startswith(_OPTIMIZER)}
    return Checkpoint(header, {name: x for name, x in tensors.items() if not name.startswith(_OPTIMIZER)}, optimizer)


def _header(values: Any) -> Header:
    if not isinstance(values, dict):
        raise ValueError("it holds another program's tensors, with no config of ours")
    if values.get("format_version") != FORMAT_VERSION:
        raise ValueError(
            f"its format is version {values.get('format_version')}, and this release reads {FORMAT_VERSION}"
        )
    header = validated(Header, values)
    if header.family not in FAMILIES:
        raise ValueError(f"it holds a model of the unknown family {header.family!r}")
    return header


def checksum(header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> int:
    """Also of the header, in which a changed digit would be another valid capacity or step."""
    layout = {name: [str(x.dtype), *x.shape] for name, x in tensors.items()}
    crc = zlib.crc32(json.dumps([{**header, "crc32": 0}, layout], sort_keys=True).encode())
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, crc)
    return crc
