"""SOAP (Vyas et al., 2024): Adam, run in the eigenbasis of each weight matrix's gradient covariances."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_BETAS = (0.9, 0.99)
_STEPS_PER_BASIS = 10
# A longer side keeps its own axes, as finding its basis would cost more than it gains.
_MAX_SIDE = 200


class Soap(torch.optim.Optimizer):
    """For parameters with two or more axes. Small models need far fewer steps with it than with Adam."""

    def __init__(self, matrices: Iterable[Tensor], lr: float) -> None:
        super().__init__(matrices, {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for matrix in group["params"]:
                if matrix.grad is not None:
                    direction = _direction(matrix.grad.flatten(1), self.state[matrix])
                    matrix.sub_(direction.view_as(matrix), alpha=group["lr"])


def _direction(gradient: Tensor, state: dict[str, Any]) -> Tensor:
    sides = {axis: side for axis, side in enumerate((gradient, gradient.T)) if len(side) <= _MAX_SIDE}
    if not state:
        # The first gradient only chooses the bases: within its own basis it is nearly all rounding error.
        covariances = {axis: side @ side.T for axis, side in sides.items()}
        bases = {axis: torch.linalg.eigh(c.double()).eigenvectors.flip(1).to(c) for axis, c in covariances.items()}
        state.update(step=0, covariances=covariances, bases=bases)
        state.update(mean=torch.zeros_like(gradient), square=torch.zeros_like(gradient))
        return torch.zeros_like(gradient)
    step = state["step"] = state["step"] + 1
    bases = state["bases"]
    for axis, side in sides.items():
        covariance = state["covariances"][axis].addmm_(side, side.T, beta=_BETAS[1], alpha=1 - _BETAS[1])
        if step % _STEPS_PER_BASIS == 0 or step < _STEPS_PER_BASIS:
            # One round of power iteration, with the vectors kept in order of their eigenvalues.
            product = covariance @ bases[axis]
            order = (product * bases[axis]).sum(dim=0).argsort(descending=True)
            state["square"] = state["square"].index_select(axis, order)
            bases[axis] = torch.linalg.qr(product[:, order]).Q
    mean = state["mean"].lerp_(gradient, 1 - _BETAS[0])
    square = state["square"].lerp_(_rotate(gradient, bases).square(), 1 - _BETAS[1])
    direction = _rotate(_rotate(mean, bases) / (square.sqrt() + 1e-8), {axis: b.T for axis, b in bases.items()})
    return direction * ((1 - _BETAS[1] ** step) ** 0.5 / (1 - _BETAS[0] ** step))


def _rotate(matrix: Tensor, bases: dict[int, Tensor]) -> Tensor:
    for axis, basis in bases.items():
        matrix = matrix @ basis if axis else basis.T @ matrix
    return matrix
