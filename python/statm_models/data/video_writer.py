"""Writing H.264 videos a frame at a time, with PyAV."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import numpy as np
from torch import Tensor

# The comment in every video that the package writes, by which training tells them from data.
OUTPUT_COMMENT = "Written by statm-kernels"
# For frames that come without times; MOVi's rate.
FRAMES_PER_SECOND = 12
_TICK = Fraction(1, 90_000)


@contextmanager
def video_writer(path: Path) -> Iterator[Callable[[Tensor, float | None], None]]:
    """Gives a function that takes a frame, uint8 [3, height, width], and its time in seconds."""
    import av
    from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, VideoReformatter

    with path.open("wb") as file, av.open(file, "w", format="mp4") as container:
        container.metadata["comment"] = OUTPUT_COMMENT
        stream = container.add_stream("libx264", FRAMES_PER_SECOND, {"crf": "18", "preset": "veryfast", "bf": "0"})
        assert isinstance(stream, av.VideoStream)
        encoder = stream.codec_context
        encoder.pix_fmt = "yuv420p"
        stream.time_base = encoder.time_base = _TICK
        # Without tags, players guess the colours from the frame's size.
        encoder.colorspace = Colorspace.ITU709
        encoder.color_primaries = ColorPrimaries.BT709
        encoder.color_trc = ColorTrc.BT709
        encoder.color_range = ColorRange.MPEG
        converter = VideoReformatter()
        count = 0
        start_seconds = 0.0
        last_ticks = -1
        duration = round(1 / (FRAMES_PER_SECOND * _TICK))

        def encode(frame: av.VideoFrame | None) -> None:
            for packet in stream.encode(frame):
                packet.duration = duration  # counts for the final frame alone, which lasts as long as the one before
                container.mux(packet)

        def write(pixels: Tensor, seconds: float | None) -> None:
            nonlocal count, start_seconds, last_ticks, duration
            rgb = np.stack(list(pixels.numpy()), axis=2)
            height, width, _ = rgb.shape
            if height % 2 or width % 2:  # players need even sides
                rgb = np.pad(rgb, [(0, height % 2), (0, width % 2), (0, 0)], "edge")
            seconds = count / FRAMES_PER_SECOND if seconds is None else seconds
            if count == 0:
                encoder.height, encoder.width = rgb.shape[:2]
                start_seconds = seconds
            frame = converter.reformat(
                av.VideoFrame.from_ndarray(rgb, "rgb24"),
                format="yuv420p",
                dst_colorspace=Colorspace.ITU709,
                dst_color_range=ColorRange.MPEG,
            )
            ticks = max(round((seconds - start_seconds) / _TICK), last_ticks + 1)
            if count:
                duration = ticks - last_ticks
            frame.pts = ticks
            frame.time_base = _TICK
            count += 1
            last_ticks = ticks
            encode(frame)

        yield write
        if count:
            encode(None)
