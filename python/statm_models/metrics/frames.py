"""SlotFormer's scores. Each is of one frame, so none of them measures tracking."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from statm_models.metrics.ari import rand_index
from statm_models.metrics.iou import matched_iou
from statm_models.metrics.overlaps import overlaps

_WINDOW, _SIGMA = 11, 1.5


def image_scores(true: Tensor, predicted: Tensor) -> dict[str, Tensor]:
    """For frames [F, 3, H, W], which are clamped to [0, 1]: each score [F]. "mse" is summed over rows and columns."""
    x, y = true.double().clamp(0, 1), predicted.double().clamp(0, 1)
    error = (x - y).square().mean(dim=(1, 2, 3))
    scores = {"mse": error * x[0, 0].numel(), "psnr": -10 * error.clamp(min=1e-10).log10(), "ssim": _ssim(x, y)}
    return {name: score.cpu() for name, score in scores.items()}


def _ssim(x: Tensor, y: Tensor) -> Tensor:
    """Over the windows that lie wholly inside the frame; NaN if there are none."""
    taps = (-((torch.arange(_WINDOW).to(x) - _WINDOW // 2) ** 2) / (2 * _SIGMA**2)).softmax(0)
    if min(x.shape[2:]) < _WINDOW:
        return x.new_full([len(x)], math.nan)
    rows, columns = (
        torch.stack([functional.pad(taps, (start, side - _WINDOW - start)) for start in range(side - _WINDOW + 1)])
        for side in x.shape[2:]
    )
    mean_x, mean_y, squares, product = rows @ torch.stack([x, y, x * x + y * y, x * y]) @ columns.T
    both, each = mean_x * mean_y, mean_x**2 + mean_y**2
    similarity = (
        (2 * both + 0.01**2) * (2 * (product - both) + 0.03**2) / ((each + 0.01**2) * (squares - each + 0.03**2))
    )
    return similarity.mean(dim=(1, 2, 3))


def predicted_ids(masks: Tensor) -> Tensor:
    """[F, N, H, W] to [F, H, W]. Pixels that no mask half covers go to the slot whose mask peaks lowest."""
    background, best = masks.amax(dim=(2, 3)).argmin(dim=1), masks.max(dim=1)
    return torch.where(best.values < 0.5, background[:, None, None], best.indices)


def mask_scores(true_ids: Tensor, masks: Tensor) -> dict[str, Tensor]:
    """FG-mIoU divides by the largest true id, and is NaN in a frame with no foreground."""
    tables = overlaps(true_ids.to(masks.device), predicted_ids(masks))
    rows = [
        (rand_index(t), rand_index(t[1:]), matched_iou(t) / (len(t) - 1) if len(t) > 1 else math.nan) for t in tables
    ]
    return dict(zip(("ari", "fg_ari", "fg_miou"), torch.tensor(np.array(rows)).T, strict=True))


def lpips_scorer(device: torch.device) -> Callable[[Tensor, Tensor], Tensor]:
    """LPIPS with VGG-16, on frames that are not clamped. torchvision downloads VGG's weights the first time."""
    import torchvision  # noqa: F401  # so that its absence is named
    from torchmetrics.image.lpip import LearnedPerceptualImagePatchSimilarity

    try:
        network = LearnedPerceptualImagePatchSimilarity("vgg").net.to(device)  # the metric itself refuses such frames
    except OSError as error:
        raise OSError(f"LPIPS needs VGG-16's weights, which torchvision could not fetch ({error})") from None
    return lambda true, predicted: network(2 * true - 1, 2 * predicted.float() - 1).flatten().double().cpu()
