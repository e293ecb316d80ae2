"""From a decoded frame to upright 8-bit RGB."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from av import VideoFrame


class Orientation(NamedTuple):
    """What turns a stored frame upright."""

    transposed: bool = False
    flipped_axes: tuple[int, ...] = ()  # of [3, height, width], after transposing


def orientation_of(frame: "VideoFrame") -> Orientation | None:
    """The display matrix holds a phone video's rotation and a photo's EXIF orientation, mirrored ones included."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return None
    across, skew_down, _, skew_across, down = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    transposed = abs(skew_down) > abs(across)
    if transposed:
        across, down = skew_across, skew_down
    return Orientation(transposed, tuple(axis for axis, step in ((1, down), (2, across)) if step < 0))


class RgbConverter:
    """Converts one video's frames. It reuses FFmpeg's tables from frame to frame.

    PyAV's shared converter also keeps its threads, and a forked loader worker would wait for them for ever.
    """

    def __init__(self) -> None:
        from av.video.reformatter import VideoReformatter

        self._to_rgb = VideoReformatter()
        self._to_bt709 = VideoReformatter()

    def upright(self, frame: "VideoFrame", orientation: Orientation, size: tuple[int, int]) -> Tensor:
        """uint8 [3, height, width], where `size` is the upright (height, width). Transparent pixels are black."""
        height, width = size[::-1] if orientation.transposed else size
        has_alpha = any(component.is_alpha for component in frame.format.components) or frame.format.has_palette
        array = self._converted(frame, width, height, "rgba" if has_alpha else "rgb24").to_ndarray()
        if has_alpha:
            array = (array[..., :3].astype(np.uint16) * array[..., 3:] + 127) // 255
        pixels = torch.from_numpy(array.astype(np.uint8)).permute(2, 0, 1)
        if orientation.transposed:
            pixels = pixels.mT
        if orientation.flipped_axes:
            pixels = pixels.flip(orientation.flipped_axes)
        return pixels.contiguous()

    def _converted(self, frame: "VideoFrame", width: int, height: int, pixel_format: str) -> "VideoFrame":
        from av.video.reformatter import ColorPrimaries, ColorTrc, Interpolation

        # FFmpeg's default takes a quick path that repeats the chroma samples, and is several levels off.
        exact = Interpolation.BILINEAR | Interpolation.FULL_CHR_H_INT | Interpolation.ACCURATE_RND
        threads = torch.get_num_threads()
        is_hdr = frame.color_trc in (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
        if not is_hdr and frame.color_primaries != ColorPrimaries.BT2020:
            return self._to_rgb.reformat(frame, width, height, pixel_format, interpolation=exact, threads=threads)
        # In two steps: straight from YUV, FFmpeg gets blue wrong with that interpolation, and at any odd width.
        deep_format = "gbrap16le" if pixel_format == "rgba" else "gbrp16le"
        deep = self._to_rgb.reformat(frame, width, height, deep_format, interpolation=exact, threads=threads)
        return self._to_bt709.reformat(
            deep,
            format=pixel_format,
            dst_color_trc=ColorTrc.BT709,
            dst_color_primaries=ColorPrimaries.BT709,
            interpolation=exact,
            threads=threads,
        )
