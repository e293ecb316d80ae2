"""The demo's training loop."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from statm_models.demo.soap import Soap
from statm_models.savi.model import SAVi

_RATE = 3e-3
_WARM_UP_STEPS = 40
_DECAY_SHARE = 0.7


def train(model: SAVi, loss_at: Callable[[float], Tensor], steps: int) -> Iterator[float]:
    """Minimise `loss_at(share of the steps done)`, yielding each step's loss."""
    parameters = list(model.parameters())
    optimizers = [
        Soap([p for p in parameters if p.ndim > 1], _RATE),
        torch.optim.Adam([p for p in parameters if p.ndim == 1], _RATE, betas=(0.9, 0.99), fused=True),
    ]
    for step in range(steps):
        loss = loss_at(step / steps)
        model.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 0.1, error_if_nonfinite=True, foreach=True)
        for optimizer in optimizers:
            rate = _RATE * min((step + 1) / _WARM_UP_STEPS, 1, (steps - step) / (_DECAY_SHARE * steps))
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
        yield loss.item()
