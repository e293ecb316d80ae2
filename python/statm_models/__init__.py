"""Models built on `statm_kernels`, with their weights, data and metrics."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from statm_models.data.scenes import moving_shapes
    from statm_models.data.video import DamagedVideoWarning, read_video
    from statm_models.metrics.ari import ari, fg_ari
    from statm_models.presets import create
    from statm_models.weights.load import load_weights

__all__ = ["DamagedVideoWarning", "ari", "create", "fg_ari", "load_weights", "moving_shapes", "read_video"]

# Imported on first use, so that `statm --help` does not wait for torch.
_HOMES = {
    "DamagedVideoWarning": "data.video",
    "ari": "metrics.ari",
    "create": "presets",
    "fg_ari": "metrics.ari",
    "load_weights": "weights.load",
    "moving_shapes": "data.scenes",
    "read_video": "data.video",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
