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

from statm_models.storage.config import OWN_MODEL, config_of
from statm_models.util.files import atomic, errors_named
from statm_models.util.validation import validated

FORMAT_VERSION = 1
_OPTIMIZER = "optimizer/"


@dataclass(frozen=True)
class Progress:
    """How far a run had come when a checkpoint was written."""

    step: int = 0  # updates done
    scores: list[float] = field(default_factory=list)  # of each validation so far
    # The weights are saved before a validation, which may take longer than a scheduler waits.
    awaits_validation: bool = False


@dataclass(frozen=True)
class Header:
    """The JSON part of a checkpoint."""

    format_version: int
    family: str
    config: dict[str, Any]
    crc32: int
    progress: Progress | None = None


@dataclass(frozen=True)
class Checkpoint:
    """All that a checkpoint file holds."""

    header: Header
    weights: dict[str, Tensor]
    optimizer: dict[str, Tensor]  # by "parameter name/state name"


def write_checkpoint(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    family: str,
    progress: Progress | None = None,
    optimizer: Mapping[str, Tensor] | None = None,
) -> None:
    """Write a model that is as its config built it, or the user's own. The file is replaced whole or not at all.

    Args:
        family: the name by which `load` finds the model's class.
        optimizer: its state, by "parameter name/state name".
    """
    tensors = {**model.state_dict(), **{_OPTIMIZER + name: x for name, x in (optimizer or {}).items()}}
    is_own = family == OWN_MODEL
    # A user's model may tie its weights, which safetensors refuses, and keep an attention mask of -inf.
    tensors = {name: x.detach().to("cpu", copy=is_own).contiguous() for name, x in tensors.items()}
    unchecked = dict(model.named_buffers(remove_duplicate=False)) if is_own else {}
    for name, x in tensors.items():
        if name not in unchecked and not x.isfinite().all():
            raise FloatingPointError(f"{name} is not finite, so {path} was not written")
    config = {} if is_own else asdict(config_of(model))
    header = asdict(Header(FORMAT_VERSION, family, config, crc32=0, progress=progress))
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
    """Read the file, and verify its checksum."""
    with errors_named(path, "not a readable checkpoint ({})", SafetensorError), safe_open(path, "pt") as file:
        values = json.loads((file.metadata() or {}).get("statm", "null"))
        header = _header(values)
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    if checksum(values, tensors) != header.crc32:
        raise ValueError(f"{path}: is damaged; its content does not match its checksum")
    optimizer = {name.removeprefix(_OPTIMIZER): x for name, x in tensors.items() if name.startswith(_OPTIMIZER)}
    weights = {name: x for name, x in tensors.items() if not name.startswith(_OPTIMIZER)}
    return Checkpoint(header, weights, optimizer)


def _header(values: object) -> Header:
    if not isinstance(values, dict):
        raise ValueError("it holds another program's tensors, with no config of ours")
    if values.get("format_version") != FORMAT_VERSION:
        raise ValueError(
            f"its format is version {values.get('format_version')}, and this release reads {FORMAT_VERSION}"
        )
    return validated(Header, values)


def checksum(header: Mapping[str, object], tensors: Mapping[str, Tensor]) -> int:
    """A CRC-32 of the tensors, and of the header, in which a changed digit would be another valid capacity or step."""
    layout = {name: [str(x.dtype), *x.shape] for name, x in tensors.items()}
    crc = zlib.crc32(json.dumps([{**header, "crc32": 0}, layout], sort_keys=True).encode())
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, crc)
    return crc
