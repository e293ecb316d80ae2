"""From frames to features."""

import torch
from torch import Tensor, nn

from statm_kernels.initializers import dense, layer_norm
from statm_models.savi.config import SAViConfig
from statm_models.savi.layers import Conv, PositionEmbedding


class Encoder(nn.Module):
    """A CNN, a position embedding and an MLP, frame by frame: [B, T, 3, size, size] to [B, T, P, C]."""

    def __init__(self, config: SAViConfig) -> None:
        super().__init__()
        self.standardize = config.standardize
        self.cnn = nn.Sequential()
        channels, side = 3, config.size
        for outputs, kernel, stride in config.encoder_layers:
            self.cnn.extend([Conv(channels, outputs, kernel, stride), nn.ReLU(inplace=True)])
            channels, side = outputs, -(-side // stride)
        self.channels = channels
        self.position = PositionEmbedding(side, channels, scale=3 if config.standardize else 1)
        hidden = config.encoder_mlp_dim
        self.mlp = nn.Sequential(
            layer_norm(channels), dense(channels, hidden), nn.ReLU(inplace=True), dense(hidden, channels)
        )

    def forward(self, video: Tensor) -> Tensor:
        frames = video.flatten(0, 1).contiguous(memory_format=torch.channels_last)
        maps = self.cnn(4 * frames - 1 if self.standardize else frames).permute(0, 2, 3, 1)
        return self.mlp(self.position(maps).flatten(0, 2)).view(*video.shape[:2], -1, self.channels)
