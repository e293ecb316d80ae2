"""Models built on `statm_kernels`, with their weights, data, metrics and training."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from statm_models.commands.create import create as create
    from statm_models.commands.discover import discover as discover
    from statm_models.commands.evaluate import evaluate as evaluate
    from statm_models.commands.extract import extract as extract
    from statm_models.commands.graph import scene_graphs as scene_graphs
    from statm_models.commands.load import load as load
    from statm_models.commands.load_weights import load_weights as load_weights
    from statm_models.commands.predict import predict as predict
    from statm_models.commands.save import save as save
    from statm_models.commands.segment import segment as segment
    from statm_models.commands.train import train as train
    from statm_models.data.scenes import moving_shapes as moving_shapes
    from statm_models.data.video import DamagedVideoWarning as DamagedVideoWarning
    from statm_models.data.video import read_video as read_video
    from statm_models.families.stket.detections import Detections as Detections
    from statm_models.metrics.ari import ari as ari
    from statm_models.metrics.ari import fg_ari as fg_ari
    from statm_models.metrics.iou import mbo as mbo
    from statm_models.metrics.iou import miou as miou
    from statm_models.registry import register as register
    from statm_models.training.settings import Settings as Settings
    from statm_models.training.task import Task as Task

# The rest need the extra [train], so a star import leaves them out.
__all__ = [
    "DamagedVideoWarning",
    "Detections",
    "ari",
    "create",
    "fg_ari",
    "load_weights",
    "mbo",
    "miou",
    "moving_shapes",
    "read_video",
]

# Imported on first use, so that `statm --help` does not wait for torch, and models need no training stack.
_MODULE_OF = {
    "DamagedVideoWarning": "data.video",
    "Detections": "families.stket.detections",
    "Settings": "training.settings",
    "Task": "training.task",
    "ari": "metrics.ari",
    "create": "commands.create",
    "discover": "commands.discover",
    "evaluate": "commands.evaluate",
    "extract": "commands.extract",
    "fg_ari": "metrics.ari",
    "load": "commands.load",
    "load_weights": "commands.load_weights",
    "mbo": "metrics.iou",
    "miou": "metrics.iou",
    "moving_shapes": "data.scenes",
    "predict": "commands.predict",
    "read_video": "data.video",
    "register": "registry",
    "save": "commands.save",
    "scene_graphs": "commands.graph",
    "segment": "commands.segment",
    "train": "commands.train",
}


def __getattr__(name: str) -> object:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return list(_MODULE_OF)
