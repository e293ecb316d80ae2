"""Writing video files."""

from fractions import Fraction

import numpy as np
import pytest

av = pytest.importorskip("av")


def encode(path, codec, video, *, audio_seconds=0, rate=12, times=None, **settings):
    """Write uint8 frames [T, 3, H, W] to `path`, and return it. `times` are timestamps in units of 1 / rate."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=rate, width=video.shape[3], height=video.shape[2], **settings)
        if audio_seconds:
            audio = container.add_stream("aac", rate=8000, layout="mono")
            sound = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * audio_seconds), np.float32), "fltp", "mono")
            sound.sample_rate = 8000
            sound.pts = 0
            container.mux(audio.encode(sound) + audio.encode())
        for number, pixels in enumerate(video):
            frame = av.VideoFrame.from_ndarray(pixels.permute(1, 2, 0).contiguous().numpy())
            frame.pts = times[number] if times else number
            frame.time_base = Fraction(1, rate)
            container.mux(stream.encode(frame.reformat(format="yuv420p", dst_colorspace=settings.get("colorspace"))))
        container.mux(stream.encode())
    return path
