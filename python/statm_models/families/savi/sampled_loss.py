"""The objective of a model with the pixel decoder. It is taken at a sample of the pixels, and needs no true masks."""

from dataclasses import dataclass

import torch
from torch import Tensor

from statm_models.families.savi.pixel_decoder import PixelDecoder

POINTS = 96
# For this share of the steps, single frames bind slots to objects cheaply.
OPENING = 0.12
# Summed over colours and both diagonals.
_EDGE_CONTRAST = 0.25
# Keeps gradients out of the denormal range, where many CPUs are far slower.
_LOG_FLOOR = -20


def sampled_loss(
    decoder: PixelDecoder, slots: Tensor, target: Tensor, boxes: Tensor | None, draws: Tensor, progress: float
) -> Tensor:
    """Each frame's loss, [B, T].

    Args:
        slots: [B, T, N, D].
        target: [B, T, channels, size, size].
        boxes: the first frame's, [B, N - 1, 4], if the model is conditioned.
        draws: uniform in [0, 1), [B, T, POINTS, 3]. They choose the pixels.
        progress: the share of the training steps that is done.
    """
    sample = _decode_sample(decoder, slots, target, draws, flat_rate=0.3 if boxes is None else 0.15)
    if boxes is None:
        # Only from a third of the way: any earlier, the background takes everything before slots find objects.
        splitting = 0.5 * min(max(3 * progress - 1, 0), 1)
        reconstruction = (sample.mixture_loss(deviation=0.1) + sample.blend_loss(deviation=0.1)) / 2
        return reconstruction + splitting * sample.splitting_loss()
    # Boxes lead at first. Left to the colours alone, many runs learn to ignore the boxes, and never recover.
    loss = sample.mixture_loss(deviation=0.15)
    box_weight = 1 - (progress / OPENING) ** 2
    return loss.lerp(sample.box_loss(boxes), box_weight) if box_weight > 0 else loss


@dataclass(frozen=True)
class Sample:
    """What the slots decode to at P sampled pixels, beside the true colours there. Each loss is [B, T]."""

    positions: Tensor  # [B, T, P, 2], (row, column) as fractions of the frame
    log_masks: Tensor  # [B, T, N, 1, P]
    decoded: Tensor  # [B, T, N, channels, P]
    colours: Tensor  # [B, T, 1, channels, P]

    @property
    def masks(self) -> Tensor:
        """Each slot's share of each pixel, [B, T, N, 1, P]."""
        return self.log_masks.clamp(min=_LOG_FLOOR).exp()

    def mixture_loss(self, deviation: float) -> Tensor:
        """The negative log-likelihood under a mixture of the slots' colours: one slot must answer for each pixel."""
        misfit = (self.decoded - self.colours).square().sum(dim=3, keepdim=True) / (2 * deviation**2)
        return -_log_sum_over_slots(self.log_masks - misfit).mean(dim=(2, 3, 4))

    def blend_loss(self, deviation: float) -> Tensor:
        """The squared error of the blended colour: masks must be right, and not only the slots' colours."""
        blended = (self.masks * self.decoded).sum(dim=2, keepdim=True)
        return (blended - self.colours).square().sum(dim=3).mean(dim=(2, 3)) / (2 * deviation**2)

    def box_loss(self, boxes: Tensor) -> Tensor:
        """In the first frame, a pixel belongs to a slot whose box covers it, or else to the background's."""
        positions = self.positions[:, :1]
        top_left, bottom_right = boxes[:, :, None].split(2, dim=3)
        covered = ((top_left < positions) & (positions < bottom_right)).all(dim=3)
        allowed = torch.cat([~covered.any(dim=1, keepdim=True), covered], dim=1)
        log_masks = self.log_masks[:, :1].masked_fill(~allowed[:, None, :, None], -torch.inf)
        return -_log_sum_over_slots(log_masks).mean(dim=(2, 3, 4))

    def splitting_loss(self) -> Tensor:
        """Concave in each slot's area, so a region costs less in one slot than shared among several."""
        return (self.masks.mean(dim=4) + 0.003).sqrt().sum(dim=(2, 3))


def _decode_sample(decoder: PixelDecoder, slots: Tensor, target: Tensor, draws: Tensor, flat_rate: float) -> Sample:
    _, _, channels, _, size = target.shape
    pixels = _sample_pixels(target, draws, flat_rate)
    rows, columns = pixels.unbind(-1)
    index = (rows * size + columns)[:, :, None].expand(-1, -1, channels, -1)
    points = pixels * (2 / (size - 1)) - 1
    logits, decoded = decoder.at(slots, points).float().split([1, channels], dim=3)
    return Sample(
        positions=(pixels + 0.5) / size,
        log_masks=logits - _log_sum_over_slots(logits),
        decoded=decoded,
        colours=target.flatten(3).gather(3, index)[:, :, None],
    )


def _sample_pixels(target: Tensor, draws: Tensor, flat_rate: float) -> Tensor:
    """(row, column) of each, [B, T, P, 2]. Edges decide masks, so flat regions get only `flat_rate` of their share."""
    coarse = target[..., ::2, ::2].contiguous()
    # Differences along the two diagonals of each cell.
    falling = coarse[..., 1:, 1:] - coarse[..., :-1, :-1]
    rising = coarse[..., 1:, :-1] - coarse[..., :-1, 1:]
    contrast = (falling.abs() + rising.abs()).sum(dim=2)
    cell_weights = (contrast / _EDGE_CONTRAST).square().clamp(max=1) + flat_rate
    # Stratified sampling: a draw's first number picks a cell, and its other two a pixel in that cell.
    totals = cell_weights.flatten(2).cumsum(dim=2)
    strata = (torch.arange(POINTS, device=draws.device) + draws[..., 0]) / POINTS
    cells = torch.searchsorted(totals, strata * totals[..., -1:]).clamp(max=totals.shape[2] - 1)
    corners = 2 * torch.stack([cells // contrast.shape[-1], cells % contrast.shape[-1]], dim=-1)
    return corners + (3 * draws[..., 1:]).long()


def _log_sum_over_slots(x: Tensor) -> Tensor:
    top = x.detach().amax(dim=2, keepdim=True)
    return top + (x - top).clamp(min=_LOG_FLOOR).exp().sum(dim=2, keepdim=True).log()
