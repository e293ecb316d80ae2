"""The `torch.save` files of the released STKET trainer and of STTran's detector."""

import warnings
from pathlib import Path
from pickle import UnpicklingError

import torch
from torch import Tensor

from statm_models.files import naming

DETECTOR, STKET = "model", "state_dict"


def is_torch_file(start: bytes) -> bool:
    """A zip archive, or the older format's pickled magic number."""
    return start.startswith((b"PK\x03\x04", b"\x80\x02\x8a\x0a"))


def read_torch(path: Path) -> tuple[str, dict[str, Tensor]]:
    """Which of the two it holds, and its tensors."""
    # A damaged file can raise nearly anything.
    with path.open("rb") as file, naming(path, "not a readable checkpoint ({})", Exception):
        try:
            with warnings.catch_warnings(action="ignore"):
                content = torch.load(file, map_location="cpu", weights_only=True)
        except UnpicklingError:
            raise ValueError("it is damaged, or holds more than tensors") from None
    for key in (STKET, DETECTOR):
        weights = content.get(key) if isinstance(content, dict) else None
        if isinstance(weights, dict) and all(isinstance(k, str) and isinstance(x, Tensor) for k, x in weights.items()):
            return key, weights
    raise ValueError(f"{path}: is neither a checkpoint of the released STKET nor the detector's")
