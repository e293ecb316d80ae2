"""SOAP (Vyas et al., 2024): Adam, run in the eigenbasis of each weight matrix's gradient covariances."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from statm_kernels.toolkit import float32_math

_BETA1 = 0.9
_BETA2 = 0.99
_STEPS_PER_BASIS = 10
# A longer side keeps its own axes, as finding its basis would cost more than it gains.
_MAX_SIDE = 200


class Soap(torch.optim.Optimizer):
    """Small models need far fewer steps with it than with Adam. For a vector it is Adam."""

    def __init__(self, parameters: Iterable[Tensor], lr: float) -> None:
        super().__init__(parameters, {"lr": lr})

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        loss = closure() if closure else None
        # Adam would scale TF32's rounding errors, along the weakest eigenvectors, up to whole steps.
        with torch.no_grad(), float32_math(tf32=False):
            for group in self.param_groups:
                for parameter in (each for each in group["params"] if each.grad is not None):
                    gradient = parameter.grad.flatten(1) if parameter.ndim > 1 else parameter.grad
                    parameter.sub_(_direction(gradient, self.state[parameter]).view_as(parameter), alpha=group["lr"])
        return loss


def soap_schedule(step: int, warmup: int, steps: int) -> float:
    """The factor on the peak learning rate: a line up, a plateau, and a line down over the last 70% of the steps."""
    return min((step + 1) / max(warmup, 1), 1, (steps - step) / (0.7 * steps))


def _direction(gradient: Tensor, state: dict[str, Tensor]) -> Tensor:
    """The update before its learning rate. `state` holds contiguous tensors, as a checkpoint gives back."""
    sides = dict(enumerate((gradient, gradient.T))) if gradient.ndim == 2 else {}
    sides = {axis: side for axis, side in sides.items() if len(side) <= _MAX_SIDE}
    if not state:
        # The first gradient only chooses the bases: within its own basis it is nearly all rounding error.
        for axis, side in sides.items():
            covariance = state[f"covariance_{axis}"] = side @ side.T
            state[f"basis_{axis}"] = torch.linalg.eigh(covariance.double()).eigenvectors.flip(1).to(side).contiguous()
        state.update(
            step=torch.zeros(()), mean=gradient.new_zeros(gradient.shape), square=gradient.new_zeros(gradient.shape)
        )
        return torch.zeros_like(gradient)
    step = int(state["step"].add_(1))
    for axis, side in sides.items():
        covariance = state[f"covariance_{axis}"].addmm_(side, side.T, beta=_BETA2, alpha=1 - _BETA2)
        if step % _STEPS_PER_BASIS == 0 or step < _STEPS_PER_BASIS:
            # One round of power iteration, with the vectors kept in order of their eigenvalues.
            iterated = covariance @ state[f"basis_{axis}"]
            order = (iterated * state[f"basis_{axis}"]).sum(dim=0).argsort(descending=True)
            state["square"] = state["square"].index_select(axis, order)
            state[f"basis_{axis}"] = torch.linalg.qr(iterated[:, order]).Q.contiguous()
    bases = {axis: state[f"basis_{axis}"] for axis in sides}
    mean = state["mean"].lerp_(gradient, 1 - _BETA1)
    square = state["square"].lerp_(_rotate(gradient, bases).square(), 1 - _BETA2)
    adam_direction = _rotate(mean, bases) / (square.sqrt() + 1e-8)
    direction = _rotate(adam_direction, {axis: basis.T for axis, basis in bases.items()})
    bias_correction = (1 - _BETA2**step) ** 0.5 / (1 - _BETA1**step)
    return direction * bias_correction


def _rotate(matrix: Tensor, bases: dict[int, Tensor]) -> Tensor:
    for axis, basis in bases.items():
        matrix = matrix @ basis if axis else basis.T @ matrix
    return matrix
