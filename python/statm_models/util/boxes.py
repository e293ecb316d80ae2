"""Box geometry in NumPy. A box is (x1, y1, x2, y2). Both corners are among its pixels, so its width is x2 - x1 + 1."""

import numpy as np


def box_iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The intersection over union of boxes [..., 4] that broadcast, in float64."""
    a = a.astype(np.float64)
    b = b.astype(np.float64)
    top_left = np.maximum(a[..., :2], b[..., :2])
    bottom_right = np.minimum(a[..., 2:], b[..., 2:])
    intersection = (bottom_right - top_left + 1).clip(min=0).prod(axis=-1)
    union = _area(a) + _area(b) - intersection
    return intersection / np.maximum(union, 1e-12)


def _area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2:] - boxes[..., :2] + 1).prod(axis=-1)
