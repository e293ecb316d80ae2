"""The `torch.save` files of the published trainers, and bare state dicts."""

import warnings
from pathlib import Path
from pickle import UnpicklingError

import torch
from torch import Tensor

from statm_models.storage.state_dicts import without_wrapper_prefix
from statm_models.util.files import errors_named


def is_torch_file(start: bytes) -> bool:
    """Whether a file's first bytes are a zip archive's, or the older format's pickled magic number."""
    return start.startswith((b"PK\x03\x04", b"\x80\x02\x8a\x0a"))


def read_torch(path: Path) -> dict[str, Tensor]:
    """The state dict that the file is, or that it holds under "state_dict" or "model"."""
    # A damaged file can raise nearly anything.
    with path.open("rb") as file, errors_named(path, "not a readable checkpoint ({})", Exception):
        try:
            with warnings.catch_warnings(action="ignore"):
                content = torch.load(file, map_location="cpu", weights_only=True)
        except UnpicklingError:
            raise ValueError("it is damaged, or holds more than tensors") from None
    candidates = (content.get("state_dict"), content.get("model"), content) if isinstance(content, dict) else ()
    for weights in candidates:
        if isinstance(weights, dict) and all(isinstance(k, str) and isinstance(x, Tensor) for k, x in weights.items()):
            return {without_wrapper_prefix(name): x for name, x in weights.items()}
    raise ValueError(f'{path}: is no state dict, and holds none under "state_dict" or "model"')
