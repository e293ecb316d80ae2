"""From frames to features."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from statm_kernels.toolkit import (
    Conv,
    Linear,
    PositionEmbedding,
    ReLUSequential,
    layer_norm,
    lecun_linear_,
    lecun_normal_,
)
from statm_models.families.savi.config import SAViConfig
from statm_models.families.savi.resnet import ResNet
from statm_models.tracking.transformer import EncoderLayer


class CNN(ReLUSequential):
    """Convolutions of (channels, kernel, stride), each followed by a ReLU, on images with `inputs` channels."""

    def __init__(self, inputs: int, layers: Sequence[Sequence[int]]) -> None:
        super().__init__(relu_after=range(len(layers)))
        self.channels = inputs
        self.stride = 1
        for outputs, kernel, stride in layers:
            self.append(Conv(self.channels, outputs, kernel, stride))
            self.channels = outputs
            self.stride *= stride


def normed_mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    """A layer norm and an MLP with one hidden layer, initialised as Flax does."""
    # Both are built before either is initialised, as the order decides which weights a seed gives.
    up = Linear(inputs, hidden)
    down = Linear(hidden, outputs)
    return ReLUSequential(layer_norm(inputs), lecun_linear_(up), lecun_linear_(down), relu_after=[1])


class Encoder(nn.Module):
    """A backbone, a position embedding and an MLP, frame by frame: [B, T, 3, size, size] to [B, T, P, C]."""

    def __init__(self, config: SAViConfig) -> None:
        super().__init__()
        self.standardize = config.standardize
        self.backbone = CNN(3, config.encoder_layers) if config.backbone == "cnn" else ResNet(config.resnet_stages)
        self.channels = self.backbone.channels
        self.side = math.ceil(config.size / self.backbone.stride)
        self.position = PositionEmbedding(self.side, self.channels, scale=3 if config.standardize else 1)
        self.mlp = normed_mlp(self.channels, config.encoder_mlp_dim, self.channels)
        self.transformer: nn.Sequential | None = None
        if config.transformer_layers:
            projection = lecun_linear_(nn.Linear(self.channels, config.transformer_dim))
            layers = [_transformer_layer(config) for _ in range(config.transformer_layers)]
            self.transformer = nn.Sequential(projection, nn.ReLU(), *layers)
            self.channels = config.transformer_dim

    def forward(self, video: Tensor) -> Tensor:
        frames = video.flatten(0, 1).contiguous(memory_format=torch.channels_last)
        if self.standardize:
            frames = 4 * frames - 1
        maps = self.backbone(frames).permute(0, 2, 3, 1)
        features = self.mlp(self.position(maps).flatten(0, 2))
        features = features.view(len(frames), self.side**2, -1)
        if self.transformer is not None:
            features = self.transformer(features)
        return features.unflatten(0, video.shape[:2])


def _transformer_layer(config: SAViConfig) -> nn.Module:
    layer = EncoderLayer(
        config.transformer_dim, config.transformer_heads, config.transformer_mlp_dim, dropout=0.0, norm_eps=1e-6
    )
    for name, parameter in layer.named_parameters():
        if parameter.ndim == 2:
            lecun_normal_(parameter, parameter.shape[1])
        elif name.endswith("bias"):
            nn.init.zeros_(parameter)
    return layer
