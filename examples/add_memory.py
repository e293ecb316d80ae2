"""Give a trained model a memory with one call, and fine-tune it.

The slots are points that move at constant speed. The model's predictor sees one frame, which does not show where a
point is going. With a memory it can learn that, starting from exactly what it computed before.
"""

import torch
from torch import Tensor, nn

from statm_kernels import add_memory


def moving_points(batch: int = 32, frames: int = 6, slots: int = 4) -> Tensor:
    """Points on straight lines, [batch, frames, slots, 2]. Each passes its `start` at a random time."""
    start, velocity = torch.randn(2, batch, 1, slots, 2)
    times = torch.arange(frames).view(-1, 1, 1) - torch.rand(batch, 1, slots, 1) * frames
    return start + 0.3 * velocity * times


class Tracker(nn.Module):
    """Predicts each point's next position. It knows nothing of this package."""

    def __init__(self) -> None:
        super().__init__()
        self.encode = nn.Linear(2, 32)
        self.predictor = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32))
        self.decode = nn.Linear(32, 2)

    def forward(self, points: Tensor) -> Tensor:
        steps = [self.decode(self.predictor(self.encode(frame))) for frame in points.unbind(1)]
        return points + torch.stack(steps, 1)


def squared_error(model: nn.Module, points: Tensor) -> Tensor:
    """Of the predictions from the second frame on, since the first has no past."""
    error = model(points[:, :-1]) - points[:, 1:]
    return error[:, 1:].square().mean()


def train(model: nn.Module, steps: int, device: str) -> None:
    """Train all of the model's parameters."""
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        squared_error(model, moving_points().to(device)).backward()
        optimizer.step()


if __name__ == "__main__":
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Tracker().to(device)
    held_out = moving_points(batch=256).to(device)

    train(model, 100, device)
    print(f"error of the trained model: {squared_error(model, held_out):.4f}")
    add_memory(model, "predictor", capacity=2)
    print(f"error with a new memory: {squared_error(model, held_out):.4f}")
    train(model, 300, device)
    print(f"error after fine-tuning: {squared_error(model, held_out):.4f}")
