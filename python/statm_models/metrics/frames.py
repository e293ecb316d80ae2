"""SlotFormer's scores. Each is of one frame, so none of them measures tracking."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from statm_kernels.toolkit import float32_math
from statm_models.metrics.ari import rand_index
from statm_models.metrics.iou import matched_iou
from statm_models.metrics.overlaps import VOID, overlaps

# SSIM's Gaussian window, and the constants that keep its two ratios finite.
_WINDOW = 11
_SIGMA = 1.5
_C1 = 0.01**2
_C2 = 0.03**2


def image_scores(true: Tensor, predicted: Tensor) -> dict[str, Tensor]:
    """For frames [F, 3, H, W], which are clamped to [0, 1]: each score [F]. "mse" is summed over rows and columns."""
    x = true.double().clamp(0, 1)
    y = predicted.double().clamp(0, 1)
    error = (x - y).square().mean(dim=(1, 2, 3))
    scores = {"mse": error * x[0, 0].numel(), "psnr": -10 * error.clamp(min=1e-10).log10(), "ssim": _ssim(x, y)}
    return {name: score.cpu() for name, score in scores.items()}


def _ssim(x: Tensor, y: Tensor) -> Tensor:
    """Over the windows that lie wholly inside the frame; NaN if there are none."""
    _, _, height, width = x.shape
    if min(height, width) < _WINDOW:
        return x.new_full([len(x)], math.nan)
    moments = torch.stack([x, y, x * x + y * y, x * y])
    mean_x, mean_y, mean_squares, mean_xy = _blur_matrix(height, x) @ moments @ _blur_matrix(width, x).T
    means_multiplied = mean_x * mean_y
    means_squared = mean_x**2 + mean_y**2
    covariance = mean_xy - means_multiplied
    variances = mean_squares - means_squared
    similarity = (2 * means_multiplied + _C1) * (2 * covariance + _C2) / ((means_squared + _C1) * (variances + _C2))
    return similarity.mean(dim=(1, 2, 3))


def _blur_matrix(side: int, like: Tensor) -> Tensor:
    """[windows, side]: each row is the Gaussian window at one place."""
    distances = torch.arange(_WINDOW).to(like) - _WINDOW // 2
    taps = (-(distances**2) / (2 * _SIGMA**2)).softmax(0)
    return torch.stack([functional.pad(taps, (start, side - _WINDOW - start)) for start in range(side - _WINDOW + 1)])


def predicted_ids(masks: Tensor) -> Tensor:
    """Each pixel's slot: [F, N, H, W] to [F, H, W]. Pixels that no mask half covers go to the lowest-peaking slot."""
    background = masks.amax(dim=(2, 3)).argmin(dim=1)
    best = masks.max(dim=1)
    return torch.where(best.values < 0.5, background[:, None, None], best.indices)


def mask_scores(true_ids: Tensor, masks: Tensor) -> dict[str, Tensor]:
    """For true ids [F, H, W] and masks [F, N, H, W]: "ari", "fg_ari" and "fg_miou", each [F].

    FG-mIoU divides by the largest true id, and is NaN in a frame with no foreground. An id of 255 is void, and a
    frame that is all void has no scores.
    """
    tables = overlaps(true_ids.to(masks.device), predicted_ids(masks), true_ids != VOID)
    scores = {
        "ari": [rand_index(table) if table.any() else math.nan for table in tables],
        "fg_ari": [rand_index(table[1:]) if table.any() else math.nan for table in tables],
        "fg_miou": [matched_iou(table) / (len(table) - 1) if len(table) > 1 else math.nan for table in tables],
    }
    return {name: torch.tensor(values, dtype=torch.float64) for name, values in scores.items()}


def lpips_scorer(device: torch.device) -> Callable[[Tensor, Tensor], Tensor]:
    """LPIPS with VGG-16, on frames that are not clamped. torchvision downloads VGG's weights the first time."""
    import torchvision  # noqa: F401  # so that its absence is named
    from torchmetrics.image.lpip import LearnedPerceptualImagePatchSimilarity

    try:
        network = LearnedPerceptualImagePatchSimilarity("vgg").net.to(device)  # the metric itself refuses such frames
    except OSError as error:
        raise OSError(f"LPIPS needs VGG-16's weights, which torchvision could not fetch ({error})") from None

    def score(true: Tensor, predicted: Tensor) -> Tensor:
        with float32_math(tf32=False):
            return network(2 * true - 1, 2 * predicted.float() - 1).flatten().double().cpu()

    return score
