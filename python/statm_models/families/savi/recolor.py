"""Recolouring natural frames, so that slots divide them by material and not into light and shade."""

from torch import Tensor

# Differences of hue below this are taken for noise, and those above count about equally.
_HUE_KNEE = 0.07
_HUE_WEIGHT = 0.4
_BRIGHTNESS_WEIGHT = 0.35
_BACKGROUND_LEVEL = 0.35
# A grey or dim frame has little contrast left, and would fit in one slot. It is amplified towards this deviation.
_MIN_DEVIATION = 0.06
# Beyond this, an empty frame's noise would look like objects.
_MAX_AMPLIFICATION = 4
# A frame's statistics come from every so many rows and columns.
_SAMPLE_STRIDE = 4


def emphasize_hue(frames: Tensor) -> Tensor:
    """Recolour RGB frames, [..., 3, height, width] in [0, 1], each by its own statistics."""
    brightness = frames.mean(dim=-3, keepdim=True)
    hue = (frames - brightness) / (brightness + 0.2)
    hue = hue - _median(hue)
    strength = hue.square().sum(dim=-3, keepdim=True)
    # The small term keeps the gradient finite where the hue is the median's.
    hue = hue * (strength + 1e-12).sqrt() / (strength + _HUE_KNEE**2)
    mean_brightness = _sample(brightness).mean(dim=-1)[..., None, None]
    centered = _BRIGHTNESS_WEIGHT * (brightness - mean_brightness) + _HUE_WEIGHT * hue
    deviation = (_sample(centered).square().mean(dim=(-2, -1)) + 1e-12).sqrt()
    amplification = (_MIN_DEVIATION / deviation).clamp(1, _MAX_AMPLIFICATION)
    return (_BACKGROUND_LEVEL + amplification[..., None, None, None] * centered).clamp(0, 1)


def _sample(images: Tensor) -> Tensor:
    return images[..., ::_SAMPLE_STRIDE, ::_SAMPLE_STRIDE].flatten(-2)


def _median(images: Tensor) -> Tensor:
    """Of each channel. By sorting, since `median` has no deterministic kernel on a GPU."""
    ordered = _sample(images).sort(dim=-1).values
    return ordered[..., ordered.shape[-1] // 2, None, None]
