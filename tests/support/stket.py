"""Small STKET models, their inputs and their files."""

import numpy as np
import torch

from bench.stket import example_video
from statm_models import create
from statm_models.families.stket.published_weights import stket_layout
from tests.support.small_models import SMALL_STKET

# The sizes that the detector's features have.
ON_FRAMES = SMALL_STKET | {"feature_dim": 2048, "union_channels": 1024, "short_side": 32}


def released_state(model):
    """Return the model's weights as the authors' trainer saves them, with entries that we do not use."""
    state = {name: place.view(place.tensor).detach() for name, place in stket_layout(model).items()}
    for name in [name.removesuffix("[q]") for name in state if name.endswith("[q]")]:
        state[name] = torch.cat([state.pop(f"{name}[{part}]") for part in "qkv"])
    return state | {"a_rel_compress.bias": torch.zeros(3), "conv.2.num_batches_tracked": torch.tensor(5)}


def write_detections(folder, config, shapes, relate=lambda video, targets: targets):
    """Write a video's .npz file for each entry of `shapes`. `relate` may replace its targets."""
    folder.mkdir(parents=True)
    for number, objects in enumerate(shapes):
        video, targets = example_video(config, objects)
        arrays = {"targets": relate(video, targets)} | video.tensors()
        np.savez(folder / f"{number}.npz", **{name: x.numpy() for name, x in arrays.items()})


# Pairs in each frame. Some frames are empty at the start, the middle and the end; one video has one frame, one no pair.
PAIRS_PER_FRAME = [(2, 3, 1, 2, 2, 3, 1), (0, 0, 2, 0, 1, 2, 0), (3,), (0, 0), (1,)]


def model_with_knowledge(preset="stket", **changes):
    """A small STKET with noise on every parameter, so that none is left at zero."""
    model = create(preset, **SMALL_STKET | changes)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def examples(model, videos=PAIRS_PER_FRAME):
    """Return random videos and their targets. Each entry of `videos` gives the pairs in each frame."""
    return list(zip(*(example_video(model.config, objects) for objects in videos), strict=True))


def gradients(model, videos, targets):
    """The gradients of the summed losses, by parameter name."""
    model.zero_grad()
    sum(model.losses(videos, targets).values()).backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
