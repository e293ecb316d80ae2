"""Train STATM as the predictor of a slot model, beside a predictor with no memory.

The slots are points that move at constant speed. One frame shows where a point is but not where it is going, so only
a predictor that remembers can do better than to repeat its input.
"""

import torch
from torch import Tensor, nn

from statm_kernels import STATM


def moving_points(batch: int = 32, frames: int = 6, slots: int = 4) -> Tensor:
    """Points on straight lines, [batch, frames, slots, 2]. Each passes its `start` at a random time."""
    start, velocity = torch.randn(2, batch, 1, slots, 2)
    times = torch.arange(frames).view(-1, 1, 1) - torch.rand(batch, 1, slots, 1) * frames
    return start + 0.3 * velocity * times


class Tracker(nn.Module):
    """Predicts each point's next position. With the fusion "none" it has no memory."""

    def __init__(self, fusion: str) -> None:
        super().__init__()
        self.encode = nn.Linear(2, 32)
        self.decode = nn.Linear(32, 2)
        self.predictor = STATM(dim=32, heads=4, qkv_dim=32, mlp_dim=64, capacity=2, fusion=fusion)

    def forward(self, points: Tensor) -> Tensor:
        memory = None  # starts a clip
        steps = []
        for frame in points.unbind(1):
            predicted, memory = self.predictor(self.encode(frame), memory)  # was: predicted = self.predictor(slots)
            steps.append(self.decode(predicted))
        return points + torch.stack(steps, 1)


def train(fusion: str, device: str) -> float:
    """The squared error of the last training step."""
    torch.manual_seed(0)
    model = Tracker(fusion).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(300):
        points = moving_points().to(device)
        error = model(points[:, :-1]) - points[:, 1:]
        loss = error[:, 1:].square().mean()  # the first frame has no past
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"error without memory: {train('none', device):.4f}")
    print(f"error with STATM: {train('t+s', device):.4f}")
