"""Reading videos and folders of frames, with PyAV."""

import os
import re
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from statm_models.files import existing

if TYPE_CHECKING:
    from av import VideoFrame
    from av.container import InputContainer
    from av.video.reformatter import VideoReformatter

MAX_DECODED_BYTES = 8 * 2**30
IMAGE_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
# FFmpeg would draw a text file as a video.
_TEXT_CODECS = {"ansi", "bintext", "idf", "xbin"}
# How much earlier than its header says a file may end, in seconds, since headers round.
_DURATION_SLACK = 0.25


class DamagedVideoWarning(UserWarning):
    """A video is cut short or corrupt, and only the frames before the damage were read."""


class Frame(NamedTuple):
    pixels: Tensor  # uint8 [3, height, width]
    seconds: float | None  # None in a folder of frames


def read_video(path: str | os.PathLike[str], *, max_bytes: int = MAX_DECODED_BYTES) -> Tensor:
    """Every frame of a local video or a folder of images, once each: upright uint8 RGB, [T, 3, height, width].

    A file that is damaged part of the way through gives the frames before that, with a `DamagedVideoWarning`.
    A result larger than `max_bytes` is refused; `iter_frames` reads any length.
    """
    frames: list[Tensor] = []
    for frame, promised in _frames(Path(path)):
        count = max(promised, len(frames) + 1)
        if count * frame.pixels.numel() > max_bytes:
            _, height, width = frame.pixels.shape
            raise ValueError(
                f"{path}: {count:,} frames of {width}x{height} exceed the limit of {max_bytes:,} bytes; "
                "raise max_bytes, or read it with iter_frames"
            )
        frames.append(frame.pixels)
    return torch.stack(frames)


def iter_frames(path: str | os.PathLike[str]) -> Iterator[Frame]:
    """The frames of `read_video`, one at a time and with their times."""
    return (frame for frame, _ in _frames(Path(path)))


def count_frames(path: str | os.PathLike[str]) -> int | None:
    """What the header or the folder promises, if anything."""
    return next(_frames(Path(path)))[1] or None


def squeezed(frames: Tensor, height: int, width: int, antialias: bool = True) -> Tensor:
    """[T, 3, H, W] resized, whatever that does to the aspect ratio."""
    return functional.interpolate(frames, (height, width), mode="bilinear", antialias=antialias)


def _frames(path: Path) -> Iterator[tuple[Frame, int]]:
    """Each frame, with the number of frames that the header or the folder promises (0 if unknown)."""
    from av.video.reformatter import VideoReformatter

    # PyAV's shared one keeps its threads, and a forked loader worker would wait for them for ever.
    return (_folder_frames if existing(path).is_dir() else _file_frames)(path, VideoReformatter())


def _folder_frames(folder: Path, converter: "VideoReformatter") -> Iterator[tuple[Frame, int]]:
    files = [
        file for file in folder.iterdir() if file.suffix.lower() in IMAGE_SUFFIXES and not file.name.startswith(".")
    ]
    if not files:
        raise ValueError(f"{folder}: the folder has no images ({', '.join(sorted(IMAGE_SUFFIXES))})")
    shape = None
    for file in sorted(files, key=_numeric_order):
        for index, (frame, _) in enumerate(_file_frames(file, converter)):
            if index:
                raise ValueError(f"{file}: an animation among a folder's frames; move it, or read it alone")
            shape = shape or frame.pixels.shape
            if frame.pixels.shape != shape:
                _, height, width = frame.pixels.shape
                raise ValueError(f"{file}: is {width}x{height}, but the frames before it are {shape[2]}x{shape[1]}")
            yield Frame(frame.pixels, None), len(files)


def _numeric_order(file: Path) -> tuple[list[int | str], str]:
    parts = re.split(r"(\d+)", file.stem.lower())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], file.name


def _file_frames(path: Path, converter: "VideoReformatter") -> Iterator[tuple[Frame, int]]:
    import av

    if not path.is_file() or path.stat().st_size == 0:
        raise ValueError(f"{path}: is empty, or is not a regular file")
    count, size = 0, None
    try:
        # FFmpeg gets an open file and no protocol, so neither a name nor a playlist can send it anywhere else.
        with (
            path.open("rb") as file,
            av.open(file, "r", container_options={"protocol_whitelist": "none"}) as container,
        ):
            for frame, aspect, promised in _decode(container):
                # A stream may change its size on the way, and its pixels need not be square.
                size = size or (max(round(frame.width * aspect), 1), frame.height)
                yield Frame(_upright_rgb(frame, converter, *size), frame.time), promised
                count += 1
    except (av.FFmpegError, EOFError) as error:
        cause = error.strerror if isinstance(error, av.FFmpegError) else error
        if count == 0:
            raise ValueError(f"{path}: not a readable video or image ({cause})") from error
        message = f"{path}: cut short or damaged ({cause}); only its first {count} frames were read"
        warnings.warn(message, DamagedVideoWarning, stacklevel=3)
    if count == 0:
        raise ValueError(f"{path}: has no video frames")


def _decode(container: "InputContainer") -> Iterator[tuple["VideoFrame", float, int]]:
    """Each frame, with the stream's pixel aspect ratio and frame count. Raises after the last good frame."""
    import av

    streams = [stream for stream in container.streams.video if not stream.disposition & stream.disposition.attached_pic]
    if not streams or streams[0].name in _TEXT_CODECS:
        return
    stream, end = streams[0], 0.0
    for packet in container.demux():
        if packet.pts is not None and packet.time_base is not None:
            end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.stream is stream:
            for frame in stream.decode(packet):
                if frame.is_corrupt:
                    raise EOFError("a frame is corrupt")
                yield frame, float(stream.sample_aspect_ratio or 1), stream.frames
    # Some formats, such as WebM, just stop when they are cut.
    duration = (container.duration or 0) / av.time_base
    if 0 < end < duration - _DURATION_SLACK:
        raise EOFError(f"it ends at {end:.1f} of {duration:.1f} s")


def _upright_rgb(frame: "VideoFrame", converter: "VideoReformatter", width: int, height: int) -> Tensor:
    from av.video.reformatter import Interpolation

    # FFmpeg's default takes a quick path that repeats the chroma samples, and is several levels off.
    exact = Interpolation.BILINEAR | Interpolation.FULL_CHR_H_INT | Interpolation.ACCURATE_RND
    convert = partial(converter.reformat, frame, width, height, interpolation=exact, threads=torch.get_num_threads())
    if any(component.is_alpha for component in frame.format.components) or frame.format.has_palette:
        rgba = convert(format="rgba").to_ndarray().astype(np.uint16)
        rgb = ((rgba[..., :3] * rgba[..., 3:] + 127) // 255).astype(np.uint8)  # over black
    else:
        rgb = convert(format="rgb24").to_ndarray().astype(np.uint8)
    pixels = torch.from_numpy(rgb).permute(2, 0, 1)
    # Holds a phone video's rotation and a photo's EXIF orientation alike, mirrored ones included.
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is not None:
        across, skew_down, _, skew_across, down = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        if abs(skew_down) > abs(across):
            pixels, across, down = pixels.mT, skew_across, skew_down
        pixels = pixels.flip([axis for axis, step in ((1, down), (2, across)) if step < 0])
    return pixels.contiguous()
