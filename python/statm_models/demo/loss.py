"""The demo's objectives. They are taken at a sample of the pixels, and need no true masks."""

from dataclasses import dataclass

import torch
from torch import Tensor

from statm_models.savi.decoder import PixelDecoder
from statm_models.savi.model import SAVi

_POINTS = 96
# Summed over colours and both diagonals.
_EDGE_CONTRAST = 0.25
# Keeps gradients out of the denormal range, where many CPUs are far slower.
_LOG_FLOOR = -20


@dataclass(frozen=True)
class Sample:
    positions: Tensor  # [B, T, P, 2], (row, column) as fractions of the frame
    log_masks: Tensor  # [B, T, N, 1, P]
    decoded: Tensor  # [B, T, N, 3, P]
    colours: Tensor  # [B, T, 1, 3, P]

    @property
    def masks(self) -> Tensor:
        return self.log_masks.clamp(min=_LOG_FLOOR).exp()

    def mixture_loss(self, deviation: float) -> Tensor:
        """The negative log-likelihood under a mixture of the slots' colours: one slot must answer for each pixel."""
        misfit = (self.decoded - self.colours).square().sum(dim=3, keepdim=True) / (2 * deviation**2)
        return -_log_sum_over_slots(self.log_masks - misfit).mean()

    def blend_loss(self, deviation: float) -> Tensor:
        """The squared error of the blended colour: masks must be right, and not only the slots' colours."""
        blended = (self.masks * self.decoded).sum(dim=2, keepdim=True)
        return (blended - self.colours).square().sum(dim=3).mean() / (2 * deviation**2)

    def box_loss(self, boxes: Tensor) -> Tensor:
        """In the first frame, a pixel belongs to a slot whose box covers it, or else to the background's."""
        positions, corners = self.positions[:, :1], boxes[:, :, None]
        covered = ((corners[..., :2] < positions) & (positions < corners[..., 2:])).all(dim=3)
        allowed = torch.cat([~covered.any(dim=1, keepdim=True), covered], dim=1)
        return -_log_sum_over_slots(self.log_masks[:, :1].masked_fill(~allowed[:, None, :, None], -torch.inf)).mean()

    def splitting_loss(self) -> Tensor:
        """Concave in each slot's area, so a region costs less in one slot than shared among several."""
        return (self.masks.mean(dim=4) + 0.003).sqrt().sum(dim=2).mean()


def decode_sample(model: SAVi, video: Tensor, boxes: Tensor | None, flat_rate: float) -> Sample:
    """Run the model, decoding few pixels. Edges decide masks, so flat regions get only `flat_rate` of their share."""
    assert isinstance(model.decoder, PixelDecoder)
    size = video.shape[-1]
    pixels = _sample_pixels(video, flat_rate)
    index = (pixels[..., 0] * size + pixels[..., 1])[:, :, None].expand(-1, -1, 3, -1)
    decoded = model.decoder.at(model.track(video, boxes).slots, pixels * (2 / (size - 1)) - 1)
    logits, colours = decoded.split([1, 3], dim=3)
    log_masks = logits - _log_sum_over_slots(logits)
    return Sample((pixels + 0.5) / size, log_masks, colours, video.flatten(3).gather(3, index)[:, :, None])


def _sample_pixels(video: Tensor, flat_rate: float) -> Tensor:
    """(row, column) of each, [B, T, P, 2]."""
    coarse = video[..., ::2, ::2].contiguous()
    falling, rising = coarse[..., 1:, 1:] - coarse[..., :-1, :-1], coarse[..., 1:, :-1] - coarse[..., :-1, 1:]
    contrast = (falling.abs() + rising.abs()).sum(dim=2)
    totals = ((contrast / _EDGE_CONTRAST).square().clamp(max=1) + flat_rate).flatten(2).cumsum(dim=2)
    strata = (torch.arange(_POINTS) + torch.rand(*video.shape[:2], _POINTS)).to(video.device) / _POINTS
    cells = torch.searchsorted(totals, strata * totals[..., -1:]).clamp(max=totals.shape[2] - 1)
    corners = 2 * torch.stack([cells // contrast.shape[-1], cells % contrast.shape[-1]], dim=-1)
    return corners + torch.randint(3, corners.shape).to(video.device)


def _log_sum_over_slots(x: Tensor) -> Tensor:
    top = x.detach().amax(dim=2, keepdim=True)
    return top + (x - top).clamp(min=_LOG_FLOOR).exp().sum(dim=2, keepdim=True).log()
