"""Writing H.264 videos a frame at a time, with PyAV."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

_TICK = Fraction(1, 90_000)
# For frames that come without times; MOVi's rate.
FRAMES_PER_SECOND = 12


@contextmanager
def video_writer(path: Path) -> Iterator[Callable[[Tensor, float | None], None]]:
    """Gives a function that takes a frame, uint8 [3, height, width], and its time in seconds."""
    import av

    with path.open("wb") as file, av.open(file, "w", format="mp4") as container:
        stream: Any = container.add_stream("libx264", FRAMES_PER_SECOND, {"crf": "18", "preset": "veryfast", "bf": "0"})
        stream.pix_fmt = "yuv420p"
        stream.time_base = stream.codec_context.time_base = _TICK
        count, start, last = 0, 0.0, -1

        def write(pixels: Tensor, seconds: float | None) -> None:
            nonlocal count, start, last
            rgb = np.stack(list(pixels.numpy()), axis=2)
            if any(odd := [side % 2 for side in rgb.shape[:2]]):  # players need even sides
                rgb = np.pad(rgb, [(0, odd[0]), (0, odd[1]), (0, 0)], "edge")
            seconds = count / FRAMES_PER_SECOND if seconds is None else seconds
            if count == 0:
                stream.height, stream.width, start = *rgb.shape[:2], seconds
            frame = av.VideoFrame.from_ndarray(rgb, "rgb24")
            count, last = count + 1, max(round((seconds - start) / _TICK), last + 1)
            frame.pts, frame.time_base = last, _TICK
            container.mux(stream.encode(frame))

        yield write
        if count:
            container.mux(stream.encode())
