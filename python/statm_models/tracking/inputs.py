"""What a tracker takes from a clip."""

from collections.abc import Mapping, Set
from typing import TypedDict

import torch
from torch import Tensor

from statm_models.data.clip import Clip, Videos
from statm_models.tracking.tracker import TrackerConfig


def conditioning_fields(config: TrackerConfig) -> set[str]:
    """The optional fields of a `Clip` from which this model's first slots are made."""
    if config.first_slots == "masks":
        return {"boxes", "labels"}
    return {"boxes"} if config.conditioned else set()


def expect_provided(videos: Videos, wanted: Set[str]) -> None:
    """Raise unless the data set has all those fields of a `Clip`."""
    if lacking := sorted(wanted - videos.provides):
        raise ValueError(
            f"the model's first_slots or targets need {' and '.join(lacking)}, which {videos.description} do not have"
        )


def model_inputs(clip: Clip, config: TrackerConfig) -> dict[str, Tensor]:
    """An example: "video" and "counted", and the first frame's "boxes" and "masks" if the model takes them."""
    inputs = {"video": clip.video, "counted": clip.counted}
    if config.conditioned and clip.boxes is not None:
        inputs["boxes"] = clip.boxes[0]
        if config.first_slots == "masks" and clip.labels is not None:
            objects = torch.arange(1, clip.boxes.shape[1] + 1)
            inputs["masks"] = clip.labels[0] == objects[:, None, None]
    return inputs


class Conditioning(TypedDict, total=False):
    """The keywords of `Tracker.track` that start a clip."""

    boxes: Tensor
    masks: Tensor


def conditioning(batch: Mapping[str, Tensor], config: TrackerConfig) -> Conditioning:
    """What this model's first slots are made from, out of a batch of `model_inputs`."""
    if config.first_slots == "masks":
        return {"masks": batch["masks"]}
    return {"boxes": batch["boxes"]} if config.conditioned else {}
