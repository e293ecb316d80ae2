"""A video's masks, as data sets, labelling tools and paint programs save them.

What a value or a colour means is decided once for all the video's files, so that an object keeps its number in
frames that others are absent from.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from statm_models.data.labels import MAX_SPARSE_NUMBER, VOID, are_dense, fitted
from statm_models.data.soft_edges import COLOUR_NOISE, hardened, is_soft
from statm_models.util.files import content_digest, errors_named, existing

_MAX_COLOURS = 4096
# Of void pixels to objects' in grey masks. Past it they are more likely black and white, with a few stray values.
_MAX_VOID_RATIO = 20
_LOSSLESS_FORMATS = ("PNG", "BMP", "GIF", "PPM", "TIFF")

Colour = tuple[int, ...]  # RGBA
_TRANSPARENT: Colour = (0, 0, 0, 0)
_BLACK: Colour = (0, 0, 0, 255)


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
    is_approximate: bool = False  # if its mask had soft edges or noise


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

    def digest(self) -> str:
        """Of the files' bytes, and of which frames they belong to."""
        return f"{self.frames}{content_digest(self._files[frame] for frame in self.frames)}"

    @cached_property
    def _numbers(self) -> dict[_Paint, int]:
        areas: Counter[_Paint] = Counter()
        border: Counter[_Paint] = Counter()
        black_is_drawn = False
        for file in self._files.values():
            mask = _read(file)
            black_is_drawn |= {_TRANSPARENT, _BLACK} <= {paint.colour for paint in mask.paints.values()}
            in_mask = np.bincount(mask.regions.ravel())
            in_border = np.bincount(_border(mask.regions), minlength=len(in_mask))
            for region, paint in mask.paints.items():
                areas[paint] += int(in_mask[region])
                border[paint] += int(in_border[region])
        colours = _true_colours(areas)
        blank = {_TRANSPARENT} if black_is_drawn else {_TRANSPARENT, _BLACK}
        backgrounds = blank.intersection(colours.values()) or {colours[max(border, key=border.__getitem__)]}
        first = self._files[self.frames[0]]
        with errors_named(first if len(self.frames) == 1 else first.parent):
            return _by_value(areas) or _by_colour(colours, backgrounds)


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
    paints = {
        region: _Paint(colour, colour[0] if is_grey else None, is_index=False) for region, colour in enumerate(colours)
    }
    return _Mask(regions.reshape(image.height, image.width), paints)


def _border(regions: np.ndarray) -> np.ndarray:
    return np.concatenate([regions[0], regions[-1], regions[:, 0], regions[:, -1]])


def _without_soft_edges(mask: _Mask) -> _Mask:
    paints = mask.paints.values()
    are_numbers = all(
        _DAVIS_NUMBERS.get(paint.colour) == paint.value
        if paint.is_index
        else paint.value in (*range(MAX_SPARSE_NUMBER + 1), VOID) and paint.colour[3] in (0, 255)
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
    return _Mask(
        regions, {row: _Paint(mask.paints[keys[row]].colour, None, is_index=False, is_approximate=True) for row in kept}
    )


def _by_value(paints: Counter[_Paint]) -> dict[_Paint, int] | None:
    """Each paint's label, if the palette indices or grey values are the objects' numbers. `paints` counts pixels."""
    values = {paint: paint.value for paint in paints if paint.value is not None}
    if len(values) < len(paints):
        return None
    marks = [paint for paint in paints if paint.is_index and paint.value]
    # A tool that builds each file's palette anew gives one index several colours.
    if len({paint.value for paint in marks}) < len(marks):
        return None
    top = 65535 if max(values.values()) > VOID else VOID
    void = {paint for paint, value in values.items() if value == top or _is_void(paint.colour)}
    objects = {paint: value for paint, value in values.items() if value and paint not in void}
    if not are_dense({value for paint, value in objects.items() if not paint.is_index}):
        return None
    if not objects and not (void and all(_is_void(paint.colour) for paint in void)):
        return None  # with no other object, 255 is the object; and with no value at all, alpha may mark one
    if objects and all(paint.is_index for paint in objects) and not all(paint.is_index for paint in void):
        raise ValueError("mixes palette masks with black and white ones, whose object is unknown; save all alike")
    white = sum(paints[paint] for paint in void if not paint.is_index and not _is_void(paint.colour))
    if white > _MAX_VOID_RATIO * sum(paints[paint] for paint in objects):
        raise ValueError(
            f"has far more pixels of {top} than of other values, so {top} may be the object or void; "
            "remove stray values, or save palette masks"
        )
    _expect_few(max(objects.values(), default=0))
    return {paint: VOID if paint in void else value for paint, value in values.items()}


def _is_void(colour: Colour) -> bool:
    return _DAVIS_NUMBERS.get(colour) == VOID


def _true_colours(areas: Counter[_Paint]) -> dict[_Paint, Colour]:
    """Noise shifts a colour differently in each file, so an approximate one joins the commonest that is close."""
    colours = {paint: paint.colour for paint in areas if not paint.is_approximate}
    for paint, _ in areas.most_common():
        if paint.is_approximate:
            close = (each for each in colours.values() if np.abs(np.subtract(each, paint.colour)).max() <= COLOUR_NOISE)
            colours[paint] = next(close, paint.colour)
    return colours


def _by_colour(paints: Mapping[_Paint, Colour], backgrounds: set[Colour]) -> dict[_Paint, int]:
    """Each paint's label. DAVIS's colours have their numbers, and others are numbered in rising order."""
    colours = sorted(set(paints.values()))
    numbers = dict.fromkeys(backgrounds, 0) | {colour: VOID for colour in colours if _is_void(colour)}
    objects = [colour for colour in colours if colour not in numbers]
    _expect_few(len(objects))
    if _are_davis_colours(objects):
        numbers |= {colour: _DAVIS_NUMBERS[colour] for colour in objects}
    else:
        numbers |= {colour: rank for rank, colour in enumerate(objects, start=1)}
    return {paint: numbers[colour] for paint, colour in paints.items()}


def _are_davis_colours(colours: Sequence[Colour]) -> bool:
    is_grey = all(len(set(colour[:3])) == 1 for colour in colours)
    return not is_grey and all(0 < _DAVIS_NUMBERS.get(colour, 0) <= 2 * MAX_SPARSE_NUMBER for colour in colours)


def _expect_few(objects: int) -> None:
    if objects >= VOID:
        raise ValueError(f"the masks' {objects:,} objects exceed the limit of {VOID - 1}")
