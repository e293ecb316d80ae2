"""What a tracker takes from a clip."""

from collections.abc import Mapping, Set
from typing import Any

import torch
from torch import Tensor

from statm_models.data.clip import Clip, Videos


def hint_fields(config: Any) -> set[str]:
    return {"boxes", "labels"} if config.first_slots == "masks" else {"boxes"} if config.hinted else set()


def expect_provided(videos: Videos, wanted: Set[str]) -> None:
    if lacking := sorted(wanted - videos.provides):
        raise ValueError(
            f"the model's first_slots or targets need {' and '.join(lacking)}, which {videos.description} do not have"
        )


def model_inputs(clip: Clip, config: Any) -> dict[str, Tensor]:
    inputs = {"video": clip.video, "counted": clip.counted}
    if config.hinted and clip.boxes is not None:
        inputs["boxes"] = clip.boxes[0]
        if config.first_slots == "masks" and clip.labels is not None:
            inputs["masks"] = clip.labels[0] == torch.arange(1, clip.boxes.shape[1] + 1)[:, None, None]
    return inputs


def hints(batch: Mapping[str, Tensor], config: Any) -> dict[str, Any]:
    """The model's keywords."""
    name = "masks" if config.first_slots == "masks" else "boxes"
    return {name: batch[name]} if config.hinted else {}
