"""Dropout from a counter-based hash. Every backend draws the same mask from a seed, and backward draws it again."""

import torch
from torch import Tensor

# A weight survives if the top 24 bits of its hash reach the threshold.
_LEVELS = 1 << 24


def draw_seed(device: torch.device) -> Tensor:
    """Two 32-bit words from torch's generator. They stay on the device, so each replay of a CUDA graph draws anew."""
    return torch.randint(1 << 32, (2,), device=device)


def dropout_threshold_and_scale(p: float) -> tuple[int, float]:
    """The least hash that survives a dropout of `p`, and the factor that the survivors are scaled by."""
    return round(p * _LEVELS), 1 / (1 - p) if p < 1 else 0.0


def _mix(x: Tensor) -> Tensor:
    # The constants are those of a low-bias integer hash found by Chris Wellons's hash prospector.
    x = x & 0xFFFFFFFF
    x = (x ^ x >> 16) * 0x21F0AAAD & 0xFFFFFFFF
    x = (x ^ x >> 15) * 0x735A2D97 & 0xFFFFFFFF
    return x ^ x >> 15


def dropout(weights: Tensor, p: float, seed: Tensor, columns: Tensor, rows: Tensor | None = None) -> Tensor:
    """Drop entries of `weights`. The last axis is numbered by `columns`, and rows by default in row-major order."""
    if rows is None:
        rows = torch.arange(weights.shape[:-1].numel(), device=weights.device).view(*weights.shape[:-1], 1)
    bits = _mix(_mix(_mix(rows ^ seed[0]) + seed[1]) ^ _mix(columns))
    threshold, scale = dropout_threshold_and_scale(p)
    return torch.where(bits >> 8 >= threshold, weights * scale, 0)
