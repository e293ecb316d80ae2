"""`discover`: find and track the objects of a video, with no checkpoint, boxes or labels."""

import os
from functools import partial
from pathlib import Path
from typing import Any

from statm_models.commands.overrides import Overrides, expect_known, with_keywords
from statm_models.commands.save import save
from statm_models.data.inputs_to_segment import NamedVideo, videos_to_segment
from statm_models.families.discovery.config import DiscoveryConfig
from statm_models.families.discovery.model import Discovery
from statm_models.families.discovery.passes import fit_to_video, track_video
from statm_models.storage.checkpoint_folder import RESULT_NAME
from statm_models.tracking.outputs import Destination, write_segmentations
from statm_models.util.devices import device_named, inference
from statm_models.util.files import expect_free
from statm_models.util.validation import validated


def discover(
    video: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    slots: int = 7,
    *,
    split: str | None = None,
    attention: bool = False,
    device: str | None = None,
    precision: str = "float32",
    overrides: Overrides | None = None,
    **keywords: object,
) -> dict[str, Any]:
    """Fit slots to a video, and write what `segment` does, and the model, into the new folder `out`.

    A video of any length takes bounded memory. Returns the folder's summary.

    Args:
        video: a video or a folder of frames. Each video of a folder of videos, or of a data set, gets its own model.
        slots: the most regions and objects to find, the background's included.
        split: of a data set. None is its validation split.
        attention: also write each slot's share of each patch.
        precision: of the backbone.
        overrides: the other fields of `DiscoveryConfig`.
        keywords: more overrides, so that `patches=1500` is short for `overrides={"patches": 1500}`.
    """
    settings = with_keywords(with_keywords(overrides, keywords), {"slots": slots})
    expect_known("discover", settings, DiscoveryConfig)
    config = validated(DiscoveryConfig, settings)
    target = device_named(device)
    inputs = videos_to_segment(Path(video), split)
    folder = Path(out or f"{Path(video).resolve().stem}-discovered")
    expect_free(folder)  # before the backbone is downloaded
    with inference(target, precision):
        model = Discovery(config).to(target).eval()
        return write_segmentations(inputs, folder, partial(_discover_one, model, attention=attention))


def _discover_one(model: Discovery, video: NamedVideo, to: Destination, *, attention: bool) -> dict[str, object]:
    sample = fit_to_video(model, video)
    summary = track_video(model, video, to, attention=attention, sample=sample)
    save(model, to.folder / RESULT_NAME)
    return summary
