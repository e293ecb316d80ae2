"""Opening the detector's published weights."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from statm_models.families.stket.published_weights import DETECTOR, detector_from
from statm_models.storage.state_dicts import has_prefix
from statm_models.storage.torch_file import read_torch
from statm_models.util.files import errors_named

if TYPE_CHECKING:
    from statm_models.families.stket.detector import Detector


def load_detector(path: str | os.PathLike[str]) -> "Detector":
    """The frozen detector in STTran's faster_rcnn_ag.pth, on the CPU."""
    weights = read_torch(Path(path))
    if not has_prefix(weights, DETECTOR.prefix):
        raise ValueError(f"{path}: is a checkpoint of another model, and not of the detector")
    with errors_named(path):
        return detector_from(weights)
