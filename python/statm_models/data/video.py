"""Reading videos and folders of frames as upright RGB."""

import io
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from statm_models.data.clip import ResizeMode
from statm_models.data.frame_folders import frame_files
from statm_models.data.upright_rgb import Orientation, RgbConverter, orientation_of
from statm_models.util.files import errors_named, existing

MAX_DECODED_BYTES = 8 * 2**30
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_TIFF_SUBFILE_TYPE = 254  # a tag, whose lowest bit marks a thumbnail


class DamagedVideoWarning(UserWarning):
    """A video is cut short or corrupt, and only the frames before the damage were read."""


class Frame(NamedTuple):
    """One upright RGB frame, with its time."""

    pixels: Tensor  # uint8 [3, height, width]
    seconds: float | None  # None in a folder of frames or a TIFF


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


def iter_images(files: Sequence[Path]) -> Iterator[Frame]:
    """Still images of one size, as a video's frames."""
    converter = RgbConverter()
    return _of_one_size((file, _still(file, converter)) for file in files)


def count_frames(path: str | os.PathLike[str]) -> int | None:
    """The number of frames that a file's header promises, or None.

    A folder is read through, so that a bad image is found before any work.
    """
    if existing(path).is_dir():
        return sum(1 for _ in iter_images(frame_files(Path(path)).files))
    _, promised = next(_frames(Path(path)))
    return promised or None


def resize_frames(
    frames: Tensor, height: int, width: int, antialias: bool = True, mode: ResizeMode = "bilinear"
) -> Tensor:
    """[T, 3, H, W] resized, whatever that does to the aspect ratio. "bicubic" takes uint8, and is never antialiased."""
    if mode == "bicubic":
        return functional.interpolate(frames.float(), (height, width), mode=mode).round_().clamp_(0, 255).byte()
    return functional.interpolate(frames, (height, width), mode="bilinear", antialias=antialias)


def model_frames(frames: Tensor, size: int, mode: ResizeMode) -> Tensor:
    """From uint8 [T, 3, H, W] to what a tracker takes, [T, 3, size, size] in [0, 1]. `mode` is its `resize_mode`."""
    if mode == "bilinear":
        return resize_frames(frames, size, size) / 255
    return functional.interpolate(frames / 255, size, mode="bicubic").clamp_(0, 1)


def _frames(path: Path) -> Iterator[tuple[Frame, int]]:
    """Each frame, with the number of frames that the header or the folder promises (0 if unknown)."""
    if not existing(path).is_dir():
        return _file_frames(path, RgbConverter())
    files, notices = frame_files(path)
    for notice in notices:
        warnings.warn(notice, stacklevel=3)
    return ((frame, len(files)) for frame in iter_images(files))


def _still(file: Path, converter: RgbConverter) -> Frame:
    frames = _file_frames(file, converter)
    first, _ = next(frames)
    if next(frames, None) is not None:
        raise ValueError(f"{file}: an animation or several pages among a folder's frames; move it, or read it alone")
    return first


def _of_one_size(images: Iterable[tuple[object, Frame]]) -> Iterator[Frame]:
    """Takes each image with its name."""
    shape = None
    for name, frame in images:
        shape = shape or frame.pixels.shape
        if frame.pixels.shape != shape:
            _, height, width = frame.pixels.shape
            raise ValueError(f"{name}: is {width}x{height}, but the frames before it are {shape[2]}x{shape[1]}")
        yield Frame(frame.pixels, None)


def _file_frames(path: Path, converter: RgbConverter) -> Iterator[tuple[Frame, int]]:
    if not path.is_file() or path.stat().st_size == 0:
        raise ValueError(f"{path}: is empty, or is not a regular file")
    with path.open("rb") as file:
        if file.peek().startswith(_TIFF_SIGNATURES):
            yield from ((frame, 0) for frame in _of_one_size(_tiff_pages(path, file, converter)))
        else:
            yield from _decoded(path, file, converter)


def _tiff_pages(path: Path, file: BinaryIO, converter: RgbConverter) -> Iterator[tuple[str, Frame]]:
    """Each page with its name. FFmpeg reads only a file's first page, so Pillow hands it one at a time."""
    from PIL import Image, ImageSequence, TiffImagePlugin

    def unreadable() -> AbstractContextManager[None]:
        return errors_named(path, "not a readable TIFF ({})", OSError, SyntaxError, Image.DecompressionBombError)

    with unreadable():
        image = TiffImagePlugin.TiffImageFile(path)
    with image:
        with unreadable():
            pages = [
                image.tell() for _ in ImageSequence.Iterator(image) if not image.tag_v2.get(_TIFF_SUBFILE_TYPE, 0) & 1
            ]
        if pages in ([], [0]):
            frame, _ = next(_decoded(path, file, converter))
            yield str(path), frame
            return
        for page in pages:
            single = io.BytesIO()
            with unreadable():
                image.seek(page)
                image.copy().save(single, "TIFF", compression="raw")
            single.seek(0)
            frame, _ = next(_decoded(path, single, converter))
            yield f"{path}, page {page + 1}", frame


def _decoded(path: Path, file: BinaryIO, converter: RgbConverter) -> Iterator[tuple[Frame, int]]:
    import av

    from statm_models.data import decoding

    count = 0
    try:
        with decoding.open_video(file) as container:
            stream = decoding.video_stream(container)
            if stream is None:
                raise ValueError(f"{path}: has no video frames")
            orientation = Orientation()
            size = None
            for frame, seconds in decoding.decode(container, stream):
                orientation = orientation_of(frame) or orientation  # H.264 may state it in the first frame alone
                if size is None:  # a stream may change its size on the way, and its pixels need not be square
                    width = max(round(frame.width * float(stream.sample_aspect_ratio or 1)), 1)
                    size = (width, frame.height) if orientation.transposed else (frame.height, width)
                yield Frame(converter.upright(frame, orientation, size), seconds), decoding.promised_frames(stream)
                count += 1
            if container.format.name == "gif":
                decoding.expect_whole_gif(file, count)
    except (av.FFmpegError, decoding.DamageError, OSError) as error:  # a damaged index may ask for an impossible seek
        cause = getattr(error, "strerror", None) or error
        if count == 0:
            raise ValueError(f"{path}: not a readable video or image ({cause})") from error
        message = f"{path}: cut short or damaged ({cause}); only its first {count} frames were read"
        warnings.warn(message, DamagedVideoWarning, stacklevel=4)
    if count == 0:
        raise ValueError(f"{path}: has no video frames")
