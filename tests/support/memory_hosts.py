"""A small video model of the kind that users give a memory."""

import torch
from torch import nn


class Host(nn.Module):
    def __init__(self, predictor=None):
        super().__init__()
        self.corrector = nn.GRUCell(8, 8)
        default = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 8))
        self.predictor = default if predictor is None else predictor

    def forward(self, video):
        return self.encode(video)

    def encode(self, video):
        slots = torch.zeros_like(video[:, 0])
        predictions = []
        for frame in video.unbind(1):
            slots = self.corrector(frame.flatten(0, 1), slots.flatten(0, 1)).view_as(frame)
            slots = self.predict(slots)
            predictions.append(slots)
        return torch.stack(predictions, 1)

    def predict(self, slots):
        return self.predictor(slots)

    def training_step(self, video):
        return self.forward(video)


def train_branch(predictor):
    """Move the branch from zero, as fine-tuning would."""
    with torch.no_grad():
        predictor.memory_out_weight.normal_(std=0.5)
        predictor.memory_out_bias.normal_()
        predictor.memory_qkv_bias.normal_()
