"""Models built on `statm_kernels`, with their weights, data, metrics and training."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from statm_models.data.scenes import moving_shapes as moving_shapes
    from statm_models.data.video import DamagedVideoWarning as DamagedVideoWarning
    from statm_models.data.video import read_video as read_video
    from statm_models.dynamics.predict import predict as predict
    from statm_models.evaluation import evaluate as evaluate
    from statm_models.extraction import extract as extract
    from statm_models.metrics.ari import ari as ari
    from statm_models.metrics.ari import fg_ari as fg_ari
    from statm_models.metrics.iou import miou as miou
    from statm_models.presets import create as create
    from statm_models.stket.detections import Detections as Detections
    from statm_models.stket.graph import scene_graphs as scene_graphs
    from statm_models.tracking.segment import segment as segment
    from statm_models.training.train import train as train
    from statm_models.weights.arrays import load_weights as load_weights
    from statm_models.weights.checkpoint import save as save
    from statm_models.weights.load import load as load

# The rest need the extra [train], so a star import leaves them out.
__all__ = [
    "DamagedVideoWarning",
    "Detections",
    "ari",
    "create",
    "fg_ari",
    "load_weights",
    "miou",
    "moving_shapes",
    "read_video",
]

# Imported on first use, so that `statm --help` does not wait for torch, and models need no training stack.
_HOMES = {
    "DamagedVideoWarning": "data.video",
    "Detections": "stket.detections",
    "ari": "metrics.ari",
    "create": "presets",
    "evaluate": "evaluation",
    "extract": "extraction",
    "fg_ari": "metrics.ari",
    "load": "weights.load",
    "load_weights": "weights.arrays",
    "miou": "metrics.iou",
    "moving_shapes": "data.scenes",
    "predict": "dynamics.predict",
    "read_video": "data.video",
    "save": "weights.checkpoint",
    "scene_graphs": "stket.graph",
    "segment": "tracking.segment",
    "train": "training.train",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(_HOMES)
