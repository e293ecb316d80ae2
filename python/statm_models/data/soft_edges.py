"""Masks that were smoothed, as by a paint program's brush, by resizing or by JPEG compression.

`regions` [height, width] holds each pixel's row of `table`, the mask's distinct RGBA colours.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

# In a mask with soft edges, colours that differ by no more than this in every channel are one.
COLOUR_NOISE = 16
_Integers = NDArray[np.int64]


def _in_flat_area(regions: _Integers) -> NDArray[np.bool_]:
    """The pixels whose eight neighbours have their colour."""
    return np.asarray(ndimage.minimum_filter(regions, 3) == ndimage.maximum_filter(regions, 3))


def _fraction_among(regions: _Integers, pixels: NDArray[np.bool_]) -> NDArray[np.float64]:
    """For each colour, the share of its pixels that are among `pixels`."""
    return np.bincount(regions.ravel(), pixels.ravel()) / np.bincount(regions.ravel())


def is_soft(regions: _Integers, table: _Integers) -> bool:
    """Whether most colours are only steps on the way from one area to another, or specks of compression noise."""
    brightness = table.sum(axis=1)[regions]
    darkest_nearby = ndimage.minimum_filter(brightness, 3)
    brightest_nearby = ndimage.maximum_filter(brightness, 3)
    on_slope = (darkest_nearby < brightness) & (brightness < brightest_nearby)
    is_area = _fraction_among(regions, _in_flat_area(regions)) > 0
    is_speck = np.zeros_like(is_area)
    for colour in table[is_area]:
        is_speck |= ~is_area & (np.abs(table - colour).max(axis=1) <= COLOUR_NOISE)
    steps = np.count_nonzero(is_speck | (_fraction_among(regions, on_slope) > 0.75))
    return bool(steps >= 3 and steps >= np.count_nonzero(is_area))


def hardened(regions: _Integers, table: _Integers, background: int) -> _Integers:
    """Give each pixel of a soft edge to the nearest object or to the background, whichever it resembles more."""
    table = np.concatenate([table[:, :3] * table[:, 3:] // 255, table[:, 3:]], axis=1)  # faint colours count less
    flat = _in_flat_area(regions)
    areas = np.bincount(regions[flat], minlength=len(table))
    noise = COLOUR_NOISE * (257 if table.max() > 255 else 1)
    distinct = [background]  # and then the objects' colours, the largest first
    for colour in np.argsort(-areas)[: np.count_nonzero(areas)]:
        if (np.abs(table[distinct] - table[colour]).max(axis=1) > noise).all():
            distinct.append(colour)
    solid = flat & np.isin(regions, distinct[1:])
    # A smudge, or an object that is all edge, would vanish.
    stands_out = np.abs(table - table[background]).max(axis=1) > 4 * noise
    patches, count = ndimage.label(stands_out[regions])
    if len(distinct) == 1 or np.count_nonzero(np.unique(patches[solid])) < count:
        raise ValueError("has soft edges, and a patch with no flat colour; save it without smoothing or compression")
    rows, columns = ndimage.distance_transform_edt(~solid, return_distances=False, return_indices=True)
    nearest = regions[rows, columns]
    to_object = np.linalg.norm(table[regions] - table[nearest], axis=2)
    to_background = np.linalg.norm(table - table[background], axis=1)[regions]
    return np.where(to_object < to_background, nearest, background)
