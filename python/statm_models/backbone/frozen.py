"""`Backbone`: a frozen ViT that turns frames into patch features, and stays out of checkpoints."""

import hashlib
import os
from typing import Self, cast

import torch
from torch import Tensor, nn

from statm_kernels.toolkit import Linear
from statm_models.backbone.pretrained import DEFAULT_BACKBONE, backbone_name, read_vit
from statm_models.storage.digests import weights_digest

# Bounds the activations of one call on a GPU.
_PATCHES_PER_CALL_GPU = 1 << 15


class Backbone(nn.Module):
    """Any of timm's ViTs, frozen and always in evaluation mode.

    Its state dict holds a fingerprint in place of the weights. Loading one that was made with other weights raises.

    Args:
        name: a timm name, a hub repository, or a folder with config.json and model.safetensors.
        final_norm: whether features are taken after the ViT's last LayerNorm, or before it.

    Attributes:
        name: as `backbone_name` gives it.
        dim: the width of a feature.
        patch_size: the side of a patch, in pixels.
        fingerprint: hexadecimal digits that follow from the weights, whatever name they came by.
    """

    def __init__(self, name: str | os.PathLike[str] = DEFAULT_BACKBONE, *, final_norm: bool = False) -> None:
        super().__init__()
        self.name = backbone_name(name)
        self.final_norm = final_norm
        self.vit = read_vit(self.name)
        for layer in self.vit.modules():
            if type(layer) is nn.Linear:
                layer.__class__ = Linear  # whose matmul is faster on some CPUs
        self.dim: int = self.vit.embed_dim
        self.patch_size = int(self.vit.patch_embed.feat_ratio())
        pixel_statistics: dict = self.vit.pretrained_cfg  # type: ignore[assignment]
        self.mean = tuple(pixel_statistics["mean"])
        self.std = tuple(pixel_statistics["std"])
        self.fingerprint = self._fingerprint()
        # These share the parameters' memory until the module is moved or converted.
        self._pretrained = self.vit.state_dict()
        self.register_state_dict_post_hook(_replace_weights_by_fingerprint)
        self.register_load_state_dict_pre_hook(_replace_fingerprint_by_weights)
        self.requires_grad_(False).eval().to(torch.get_default_device())

    def _fingerprint(self) -> str:
        heads = [layer.num_heads for layer in self.vit.blocks.modules() if hasattr(layer, "num_heads")]
        return hashlib.sha256(f"{weights_digest(self.vit)}{heads}{self.mean}{self.std}".encode()).hexdigest()[:16]

    def train(self, mode: bool = True) -> Self:
        """Stays in evaluation mode."""
        return super().train(False)

    def grid(self, height: int, width: int) -> tuple[int, int]:
        """The rows and columns of patches in a frame of that size."""
        if min(height, width) < 1 or height % self.patch_size or width % self.patch_size:
            raise ValueError(
                f"the frame size must be a multiple of {self.patch_size}, the patch size of {self.name}; "
                f"got {height} x {width}"
            )
        return height // self.patch_size, width // self.patch_size

    @torch.no_grad()
    def forward(self, frames: Tensor) -> Tensor:
        """From frames [..., 3, height, width] in [0, 1] to features [..., rows * columns, dim], row by row."""
        if frames.ndim < 3 or frames.shape[-3] != 3 or frames.numel() == 0:
            raise ValueError(f"frames must have shape [..., 3, height, width], got {list(frames.shape)}")
        if not frames.is_floating_point():
            raise TypeError(f"frames must be floating-point in [0, 1], got {frames.dtype}; divide them by 255")
        rows, columns = self.grid(*frames.shape[-2:])
        images = frames.reshape(-1, *frames.shape[-3:])
        if torch.compiler.is_compiling():
            features = self._encode(images)
        else:
            # One frame fits a CPU's cache, and its features then have the same bits in any batch.
            per_call = 1 if images.is_cpu else max(_PATCHES_PER_CALL_GPU // (rows * columns), 1)
            features = torch.cat([self._encode(chunk) for chunk in images.split(per_call)])
        return features.reshape(*frames.shape[:-3], rows * columns, self.dim)

    def _encode(self, images: Tensor) -> Tensor:
        # Python numbers, since a tensor of them would have to be copied to the GPU.
        channels = zip(images.unbind(1), self.mean, self.std, strict=True)
        normalized = torch.stack([(channel - mean) / std for channel, mean, std in channels], dim=1)
        outputs = self.vit.forward_intermediates(
            normalized, indices=1, norm=self.final_norm, output_fmt="NLC", intermediates_only=True
        )
        return cast(list[Tensor], outputs)[0]


def _replace_weights_by_fingerprint(backbone: Backbone, state: dict[str, Tensor], prefix: str, _: object) -> None:
    for key in [key for key in state if key.startswith(f"{prefix}vit.")]:
        del state[key]
    digits = list(bytes.fromhex(backbone.fingerprint))
    state[f"{prefix}fingerprint"] = torch.tensor(digits, dtype=torch.uint8, device="cpu")


def _replace_fingerprint_by_weights(backbone: Backbone, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """The pretrained weights are loaded again, so that `to_empty` and then `load_state_dict` gives a whole model."""
    stored = state.pop(f"{prefix}fingerprint", None)
    if stored is not None and stored.tolist() != list(bytes.fromhex(backbone.fingerprint)):
        raise ValueError(
            f"the checkpoint was made with another backbone than {backbone.name} is now: their weights differ. "
            "Set backbone to the name or folder of the one that it was made with"
        )
    state.update({f"{prefix}vit.{key}": weight for key, weight in backbone._pretrained.items()})  # noqa: SLF001
