"""Decoding one object's mask in COCO's formats: run lengths, compressed run lengths and polygons."""

from collections.abc import Mapping, Sequence

import numpy as np

# Run lengths, as {"size": [height, width], "counts": ...}; or polygons, each [x0, y0, x1, y1, ...].
Segmentation = Mapping[str, object] | Sequence[Sequence[float]]


def decode(segmentation: Segmentation, height: int, width: int) -> np.ndarray:
    """bool [height, width]."""
    if not isinstance(segmentation, Mapping):
        mask = np.zeros((height, width), bool)
        for polygon in segmentation:
            mask |= _filled(np.array(polygon, np.float64), height, width)
        return mask
    size = segmentation.get("size", [height, width])
    if size != [height, width]:
        raise ValueError(f"its size is {size}, but the video's height and width are {[height, width]}")
    counts = segmentation["counts"]
    runs = np.asarray(_decompressed(counts) if isinstance(counts, str) else counts, np.int64)
    if (runs < 0).any() or sum(runs.tolist()) != height * width:
        raise ValueError(f"its run lengths do not cover {width}x{height} pixels")
    # Runs alternate, start with the background, and go down the columns.
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(width, height).T


def _decompressed(text: str) -> list[int]:
    """Each number is signed, in groups of 5 bits from the lowest. From the fourth on, it adds to the run two back."""
    runs: list[int] = []
    number = 0
    bits = 0
    for character in text:
        code = ord(character) - ord("0")
        if not 0 <= code < 64 or bits > 60:
            raise ValueError("its counts are not compressed run lengths")
        continues, group = divmod(code, 32)
        number += group << bits
        bits += 5
        if continues:
            continue
        if group >= 16:
            number -= 1 << bits
        runs.append(number + (runs[-2] if len(runs) > 2 else 0))
        number = 0
        bits = 0
    return runs


def _filled(polygon: np.ndarray, height: int, width: int) -> np.ndarray:
    """The pixels whose centres lie inside. Pillow's `polygon` would add those that the outline only touches."""
    if polygon.ndim != 1 or len(polygon) % 2 or not np.isfinite(polygon).all():
        raise ValueError("a polygon must be a list of numbers, x and y in turn")
    x, y = polygon.reshape(-1, 2).T
    next_x = np.roll(x, -1)
    next_y = np.roll(y, -1)
    centres = np.arange(height)[:, None] + 0.5
    rows, edges = np.nonzero((y <= centres) != (next_y <= centres))
    along = (rows + 0.5 - y[edges]) / (next_y - y)[edges]
    columns = np.ceil(x[edges] + along * (next_x - x)[edges] - 0.5).clip(0, width).astype(np.int64)
    crossings = np.zeros((height, width + 1), bool)
    np.logical_xor.at(crossings, (rows, columns), True)
    return np.logical_xor.accumulate(crossings, axis=1)[:, :width]
