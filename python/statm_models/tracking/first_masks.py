"""Reading the first frame's masks, as labelling tools and paint programs save them."""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from scipy import ndimage
from torch import Tensor

from statm_models.util.files import errors_named, existing
from statm_models.util.progress import log

MAX_OBJECTS = 255  # labels are written as bytes
# Values up to this are object numbers, however few of them are used. Sparse ones above it are grey levels.
_MAX_SPARSE_NUMBER = 32
_VOID_COLOUR = (224, 224, 192, 255)  # PASCAL VOC's and DAVIS's, for unlabelled pixels
# In a mask with soft edges, colours that differ by no more than this in every channel are one.
_COLOUR_NOISE = 16
_Integers = NDArray[np.int64]


def read_masks(path: Path, height: int, width: int, size: int) -> Tensor:
    """Each object's mask at the model's size, bool [objects, size, size]. Object k is at index k - 1.

    Args:
        path: a PNG of object numbers, grey levels or colours.
        height: of the video's upright frames, which the PNG must match.
        width: likewise.
        size: the side of the model's frames. An object too small for it keeps one pixel.
    """
    with (
        errors_named(existing(path), "{}", OSError, SyntaxError, Image.DecompressionBombError),
        Image.open(path) as opened,
    ):
        if opened.format != "PNG":
            raise ValueError(f"is {opened.format}, and masks must be a PNG")
        image = ImageOps.exif_transpose(opened)
        if image.size != (width, height):
            raise ValueError(f"is {image.width}x{image.height}, but the video's frames are {width}x{height}")
        labels = _labels(image, path)
        if not labels.any():
            raise ValueError("marks no object")
        if labels.max() > MAX_OBJECTS:
            raise ValueError(f"its {labels.max():,} objects exceed the limit of {MAX_OBJECTS}")

    small = np.asarray(Image.fromarray(labels.astype(np.uint8)).resize((size, size), Image.Resampling.NEAREST))
    masks = small == np.arange(1, labels.max() + 1)[:, None, None]
    for number in np.setdiff1d(labels[labels > 0], small):
        rows, columns = np.nonzero(labels == number)
        cells = rows * size // height * size + columns * size // width
        masks[number - 1].flat[np.bincount(cells).argmax()] = True
    return torch.from_numpy(masks)


def _labels(image: Image.Image, path: Path) -> _Integers:
    """Each pixel's object, [height, width]. The background and unlabelled pixels are 0."""
    colours = _colours(image)
    packed = colours @ (1 << np.arange(48, -1, -16, dtype=np.uint64))  # 16 bits for each channel
    _, first, regions = np.unique(packed, return_index=True, return_inverse=True)
    regions = regions.reshape(colours.shape[:2])  # each pixel's row of the table
    table = colours.reshape(-1, 4)[first].astype(np.int64)  # the distinct colours
    values = _values(image, colours)

    may_be_soft = values is None or image.mode == "P" or values.max() > _MAX_SPARSE_NUMBER
    soft = may_be_soft and _is_soft(regions, table)
    if values is not None and not soft:
        void = 65535 if values.max() > 255 else 255
        labels = np.where(values == void, 0, values)
        count = np.count_nonzero(np.unique(labels))
        if count and labels.max() <= max(_MAX_SPARSE_NUMBER, 2 * count):
            return labels
        if count and image.mode == "P":
            return _ranked(labels, path)

    # Transparent or black, which sort first. Failing that, the colour of most of the border.
    border = np.concatenate([regions[0], regions[-1], regions[:, 0], regions[:, -1]])
    background = int(np.bincount(border).argmax()) if table[0, :3].any() else 0
    if soft:
        regions = _hardened(regions, table, background)
    unlabelled = (regions == background) | (table == _VOID_COLOUR).all(axis=1)[regions]
    return _ranked(np.where(unlabelled, 0, regions + 1), path)


def _colours(image: Image.Image) -> NDArray[np.uint64]:
    """RGBA [height, width, 4], with every transparent pixel alike. 16-bit grey keeps its values."""
    if image.mode.startswith("I"):
        grey = np.asarray(image).astype(np.uint64)
        return np.stack([grey, grey, grey, np.full_like(grey, 255)], axis=2)
    rgba = np.asarray(image.convert("RGBA")).astype(np.uint64)
    return rgba * (rgba[..., 3:] > 0)


def _values(image: Image.Image, colours: NDArray[np.uint64]) -> _Integers | None:
    """The palette indices or grey values, which may be object numbers. None if only the colours have a meaning."""
    if image.mode == "P":
        indices = np.asarray(image).astype(np.int64)
        blank = ~colours[..., :3].any(axis=2) & (indices != 255)
        reordered = blank.any() and (indices == 0).any() and not blank[indices == 0].any()  # as PNG optimisers do
        return None if reordered else indices
    is_grey = (colours[..., :3] == colours[..., :1]).all()
    return colours[..., 0].astype(np.int64) if is_grey else None


def _in_flat_area(regions: _Integers) -> NDArray[np.bool_]:
    """The pixels whose eight neighbours have their colour."""
    return np.asarray(ndimage.minimum_filter(regions, 3) == ndimage.maximum_filter(regions, 3))


def _fraction_among(regions: _Integers, pixels: NDArray[np.bool_]) -> NDArray[np.float64]:
    """For each colour, the share of its pixels that are among `pixels`."""
    return np.bincount(regions.ravel(), pixels.ravel()) / np.bincount(regions.ravel())


def _is_soft(regions: _Integers, table: _Integers) -> bool:
    """Whether most colours are only steps on the way from one area to another."""
    brightness = table.sum(axis=1)[regions]
    darkest_nearby = ndimage.minimum_filter(brightness, 3)
    brightest_nearby = ndimage.maximum_filter(brightness, 3)
    on_slope = (darkest_nearby < brightness) & (brightness < brightest_nearby)
    steps = np.count_nonzero(_fraction_among(regions, on_slope) > 0.75)
    areas = np.count_nonzero(_fraction_among(regions, _in_flat_area(regions)))
    return bool(steps >= 3 and steps >= areas)


def _hardened(regions: _Integers, table: _Integers, background: int) -> _Integers:
    """Give each pixel of a soft edge to the nearest object or to the background, whichever it resembles more."""
    table = np.concatenate([table[:, :3] * table[:, 3:] // 255, table[:, 3:]], axis=1)  # faint colours count less
    flat = _in_flat_area(regions)
    areas = np.bincount(regions[flat], minlength=len(table))
    noise = _COLOUR_NOISE * (257 if table.max() > 255 else 1)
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


def _ranked(values: _Integers, path: Path) -> _Integers:
    """Number the values other than 0 from 1 up."""
    distinct = np.union1d(values, [0])
    if 2 < len(distinct) <= MAX_OBJECTS + 1:
        log.info(
            f"{path}: its {len(distinct) - 1} levels or colours are objects 1 to {len(distinct) - 1}, in rising order"
        )
    return np.searchsorted(distinct, values)
