"""From a frame of any size to a grid of unit features."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from statm_models.backbone.frozen import Backbone

# Of the softmax with which each patch averages the patches that resemble it.
_SMOOTHING_TEMPERATURE = 0.1


class PatchEncoder(nn.Module):
    """A frozen ViT, whose features are smoothed so that an object's patches agree."""

    def __init__(self, backbone: str, patches: int) -> None:
        super().__init__()
        self.backbone = Backbone(backbone, final_norm=True)
        self.patches = patches

    def resize(self, pixels: Tensor) -> Tensor:
        """A frame, uint8 [3, height, width], at the size that the backbone sees."""
        _, height, width = pixels.shape
        rows, columns = patch_grid(height, width, self.patches)
        side = self.backbone.patch_size
        return functional.interpolate(pixels[None], (rows * side, columns * side), mode="bilinear", antialias=True)[0]

    def forward(self, resized: Tensor) -> Tensor:
        """From what `resize` gave to float32 features of unit length, [rows, columns, C]."""
        grid = self.backbone.grid(*resized.shape[1:])
        return smooth(self.backbone(resized / 255)).unflatten(0, grid)


def patch_grid(height: int, width: int, patches: int) -> tuple[int, int]:
    """The rows and columns of about `patches` nearly square patches that cover a frame."""
    rows = min(max(round(math.sqrt(patches * height / width)), 1), patches)
    return rows, round(patches / rows)


def smooth(features: Tensor) -> Tensor:
    """Each of the features [P, C] replaced by the mean of those like it, at unit length."""
    unit = functional.normalize(features.float(), dim=1)[None, None]
    with torch.autocast(features.device.type, enabled=False):
        means = functional.scaled_dot_product_attention(unit, unit, unit, scale=1 / _SMOOTHING_TEMPERATURE)
    return functional.normalize(means[0, 0], dim=1)
