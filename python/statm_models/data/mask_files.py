"""A video's masks, as data sets, labelling tools and paint programs save them.

What a value or a colour means is decided once for all the video's files, so that an object keeps its number in
frames that others are absent from.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from statm_models.util.files import errors_named, existing

VOID = 255  # the label of pixels that nobody labelled
# Values up to this are object numbers, however few of them are used. Sparse ones above it are grey levels.
_MAX_SPARSE_NUMBER = 32
_MAX_COLOURS = 4096
_LOSSLESS_FORMATS = ("PNG", "BMP", "GIF", "PPM", "TIFF")

Colour = tuple[int, ...]  # RGBA
_TRANSPARENT = (0, 0, 0, 0)
_BLACK = (0, 0, 0, 255)


def _davis_colour(number: int) -> Colour:
    """PASCAL VOC's and DAVIS's palette deals the number's bits to the three channels, from their highest bit down."""
    channels = [sum((number >> (3 * bit + channel) & 1) << (7 - bit) for bit in range(3)) for channel in range(3)]
    return (*channels, 255)


_DAVIS_NUMBERS = {_davis_colour(number): number for number in range(256)}
# DAVIS's own files have 191 where the rule gives 192.
_DAVIS_NUMBERS |= {
    tuple(191 if channel == 192 else channel for channel in colour): number for colour, number in _DAVIS_NUMBERS.items()
}


class _Paint(NamedTuple):
    """What some of a mask's pixels are stored as."""

    colour: Colour
    value: int | None  # the palette index or grey level, if it may be an object's number
    is_index: bool


class _Mask(NamedTuple):
    regions: np.ndarray  # [height, width], each pixel's key in `paints`
    paints: dict[int, _Paint]


class MaskFiles:
    """The `Annotations` of a video whose masks are images.

    Args:
        files: by the index of their frame.
        merged: whether all objects count as one.
    """

    def __init__(self, files: Mapping[int, Path], merged: bool = False) -> None:
        self.frames = sorted(files)
        self._files = files
        self._merged = merged

    def labels(self, frame: int, height: int, width: int) -> np.ndarray:
        """uint8 [height, width]: 0 is the background, k object k and `VOID` unlabelled."""
        mask = _read(self._files[frame])
        lookup = np.zeros(int(mask.regions.max()) + 1, np.uint8)
        for region, paint in mask.paints.items():
            number = self._numbers[paint]
            lookup[region] = 1 if self._merged and 0 < number < VOID else number
        with errors_named(self._files[frame]):
            return fitted(lookup[mask.regions], height, width)

    @cached_property
    def _numbers(self) -> dict[_Paint, int]:
        paints: set[_Paint] = set()
        border: dict[Colour, int] = {}  # how many of the borders' pixels have each colour
        for file in self._files.values():
            mask = _read(file)
            paints.update(mask.paints.values())
            counts = np.bincount(_border(mask.regions), minlength=max(mask.paints) + 1)
            for region, paint in mask.paints.items():
                border[paint.colour] = border.get(paint.colour, 0) + int(counts[region])
        with errors_named(self._files[self.frames[0]].parent):
            return _by_value(paints) or _by_colour(paints, border)


def fitted(labels: np.ndarray, height: int, width: int) -> np.ndarray:
    """The labels at the frames' size. They must have the frames' proportions, give or take the rounding of a side."""
    rows, columns = labels.shape
    if (rows, columns) == (height, width):
        return labels
    rounding = 1 / min(rows, columns, height, width)
    if abs(rows * width / (columns * height) - 1) > max(rounding, 0.01):
        raise ValueError(
            f"the mask is {columns}x{rows}, which is not in the proportions of the {width}x{height} frames"
        )
    return np.array(Image.fromarray(labels).resize((width, height), Image.Resampling.NEAREST))


def _read(file: Path) -> _Mask:
    with (
        errors_named(existing(file), "{}", OSError, SyntaxError, Image.DecompressionBombError),
        Image.open(file) as opened,
    ):
        if opened.format not in _LOSSLESS_FORMATS:
            raise ValueError(f"is {opened.format}, which may blur labels; save masks as PNG")
        if opened.mode == "F":
            raise ValueError("holds floating-point values; save masks as PNG")
        image = ImageOps.exif_transpose(opened)
        mask = _indexed(image) if image.mode in ("1", "L", "P") else _coloured(image)
        return _without_soft_edges(mask)


def _rgba(image: Image.Image) -> np.ndarray:
    """uint8 [height, width, 4], with every transparent pixel alike."""
    rgba = np.asarray(image.convert("RGBA"))
    return rgba * (rgba[..., 3:] > 0)


def _indexed(image: Image.Image) -> _Mask:
    """A mask of a byte for each pixel, which needs no search for its distinct colours."""
    image = image.convert("L") if image.mode == "1" else image
    swatches = image.crop((0, 0, 256, 1))  # keeps the palette and the transparency
    swatches.putdata(range(256))
    table = _rgba(swatches)[0].tolist()
    colours = {value: tuple(table[value]) for value, count in enumerate(image.histogram()) if count}
    # A palette of greys that equal their indices is a grey image, converted.
    is_index = image.mode == "P" and any(colour[:3] != (value,) * 3 for value, colour in colours.items())
    blank = [value for value, colour in colours.items() if not any(colour[:3]) and value != VOID]
    reordered = is_index and bool(blank) and 0 in colours and 0 not in blank  # as PNG optimisers do
    paints = {}
    for value, colour in colours.items():
        level = value if is_index else colour[0]
        paints[value] = _Paint(colour, None if reordered else level, is_index)
    return _Mask(np.asarray(image), paints)


def _coloured(image: Image.Image) -> _Mask:
    if image.mode.startswith("I"):
        levels, regions = np.unique(np.asarray(image), return_inverse=True)
        colours = [(level, level, level, 255) for level in levels[: _MAX_COLOURS + 1].tolist()]
    else:
        packed, regions = np.unique(_rgba(image).view(">u4"), return_inverse=True)
        colours = [tuple(colour.to_bytes(4)) for colour in packed[: _MAX_COLOURS + 1].tolist()]
    if len(colours) > _MAX_COLOURS:
        raise ValueError(f"has over {_MAX_COLOURS:,} colours, as a photo does; a mask has one for each object")
    is_grey = all(red == green == blue for red, green, blue, _ in colours)
    paints = {region: _Paint(colour, colour[0] if is_grey else None, False) for region, colour in enumerate(colours)}
    return _Mask(regions.reshape(image.height, image.width), paints)


def _border(regions: np.ndarray) -> np.ndarray:
    return np.concatenate([regions[0], regions[-1], regions[:, 0], regions[:, -1]])


def _without_soft_edges(mask: _Mask) -> _Mask:
    from statm_models.data.soft_edges import hardened, is_soft

    paints = mask.paints.values()
    are_numbers = all(
        _DAVIS_NUMBERS.get(paint.colour) == paint.value
        if paint.is_index
        else paint.value is not None and paint.value <= _MAX_SPARSE_NUMBER and paint.colour[3] in (0, 255)
        for paint in paints
    )
    if len(paints) < 4 or are_numbers:
        return mask
    keys = sorted(mask.paints, key=lambda region: mask.paints[region].colour)
    rows = np.zeros(max(keys) + 1, np.int64)
    rows[keys] = np.arange(len(keys))
    regions = rows[mask.regions]
    table = np.array([mask.paints[key].colour for key in keys])
    if not is_soft(regions, table):
        return mask
    # Transparent or black, which sort first. Failing that, the colour of most of the border.
    background = int(np.bincount(_border(regions)).argmax()) if table[0, :3].any() else 0
    regions = hardened(regions, table, background)
    kept = np.unique(regions).tolist()
    return _Mask(regions, {row: _Paint(mask.paints[keys[row]].colour, None, False) for row in kept})


def _by_value(paints: set[_Paint]) -> dict[_Paint, int] | None:
    """Each paint's label, if the palette indices or grey values are the objects' numbers."""
    values = {paint: paint.value for paint in paints if paint.value is not None}
    if len(values) < len(paints):
        return None
    marks = [paint for paint in paints if paint.is_index and paint.value]
    # A tool that builds each file's palette anew gives one index several colours.
    if len({paint.value for paint in marks}) < len(marks):
        return None
    top = 65535 if max(values.values()) > VOID else VOID
    numbers = set(values.values()) - {0, top}
    levels = {value for paint, value in values.items() if not paint.is_index} - {0, top}
    if max(levels, default=0) > max(_MAX_SPARSE_NUMBER, 2 * len(levels)):
        return None
    tops = [paint for paint, value in values.items() if value == top]
    if not numbers and (not tops or any(_DAVIS_NUMBERS.get(paint.colour) != VOID for paint in tops)):
        return None  # with no other object, 255 is the object; and with no value at all, alpha may mark one
    _expect_few(max(numbers, default=0))
    return {paint: VOID if value == top else value for paint, value in values.items()}


def _by_colour(paints: set[_Paint], border: Mapping[Colour, int]) -> dict[_Paint, int]:
    """Each paint's label. DAVIS's colours have their numbers, and others are numbered in rising order."""
    colours = sorted({paint.colour for paint in paints})
    if _TRANSPARENT in colours and len(colours) == 2:
        backgrounds = {_TRANSPARENT}  # the object may be black
    else:
        backgrounds = {_TRANSPARENT, _BLACK}.intersection(colours) or {max(colours, key=border.__getitem__)}
    numbers = dict.fromkeys(backgrounds, 0) | {colour: VOID for colour in colours if _DAVIS_NUMBERS.get(colour) == VOID}
    objects = [colour for colour in colours if colour not in numbers]
    _expect_few(len(objects))
    if _are_davis_colours(objects):
        numbers |= {colour: _DAVIS_NUMBERS[colour] for colour in objects}
    else:
        numbers |= {colour: rank for rank, colour in enumerate(objects, start=1)}
    return {paint: numbers[paint.colour] for paint in paints}


def _are_davis_colours(colours: Sequence[Colour]) -> bool:
    is_grey = all(len(set(colour[:3])) == 1 for colour in colours)
    return not is_grey and all(0 < _DAVIS_NUMBERS.get(colour, 0) <= 2 * _MAX_SPARSE_NUMBER for colour in colours)


def _expect_few(objects: int) -> None:
    if objects >= VOID:
        raise ValueError(f"the masks' {objects:,} objects exceed the limit of {VOID - 1}")
