"""Finding the videos in a user's folder, among whatever else is kept there."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from statm_models.data.frame_folders import IMAGE_SUFFIXES, UNREAD_IMAGE_SUFFIXES, frame_files, listed
from statm_models.data.video import iter_frames
from statm_models.data.video_writer import OUTPUT_COMMENT

# A file with one of these is taken for a video, and named if it is not. Any other is judged by its content.
_VIDEO_SUFFIXES = {".3gp", ".avi", ".flv", ".h264", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts"}
_VIDEO_SUFFIXES |= {".mxf", ".ogv", ".ts", ".vob", ".webm", ".wmv"}
# Not worth opening: data sets keep such a file for every frame.
_DATA_SUFFIXES = {".csv", ".flo", ".json", ".mat", ".npy", ".npz", ".pkl", ".pt", ".safetensors", ".txt", ".xml"}
_ANIMATED_IMAGE_SUFFIXES = {".avif", ".gif", ".png", ".tif", ".tiff", ".webp"}
_DOWNLOAD_SUFFIXES = {".crdownload", ".download", ".part"}
_PREVIEW = re.compile(r"(preview|thumb|thumbnail)\.\w+|.*\.(lrf|lrv|thm)", re.IGNORECASE)
# What the folders of `segment`, `graph`, `train` and `extract` hold, and the default names of other outputs.
_OUTPUT_FOLDERS = (
    {"summary.json", "slots.npy"},
    {"summary.json", "Annotations", "videos"},
    {"graphs.json", "frames"},
    {"run.json", ".lock"},
    {"slots.json", "model.safetensors"},
)
_OUTPUT_FILE = re.compile(r"statm-demo\.gif|.*-predicted\.mp4")
_LABEL_FOLDER = re.compile(
    r"(.*[-_ .])?(mask|label|annotation|gt|ground_?truth|seg|segmentation)s?"
    r"|depths?|((optical|forward|backward)_?)?flows?|annotations_.*|segmentation(class|object)",
    re.IGNORECASE,
)
_MAX_MASK_LEVELS = 32
# Reasons for leaving a video out.
_LABELS = "masks or other labels"
_SINGLE_IMAGE = "a single image"


class Video(NamedTuple):
    """A video file, or a folder of frames."""

    path: Path
    frames: list[Path] | None = None  # of a folder, in order


class Found(NamedTuple):
    """What `find_videos` makes of a folder."""

    videos: list[Video]
    unreadable: list[str]  # each names a folder and its fault
    notices: list[str]  # about all else that looks like a video, and is left out


def walk(root: Path, on_error: Callable[[OSError], None] | None = None) -> Iterator[tuple[Path, list[str], list[str]]]:
    """`os.walk` in sorted order and through links, with each folder once and no hidden folders."""
    seen = set()
    for folder, folders, names in os.walk(root, onerror=on_error, followlinks=True):
        if os.path.realpath(folder) in seen:
            folders.clear()
            continue
        seen.add(os.path.realpath(folder))
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield Path(folder), folders, sorted(names)


def expect_videos(root: Path) -> None:
    """Raise unless `root` holds something that may be a video. It stops at the first, and so is quick."""
    files = (folder / name for folder, _, names in walk(root) for name in names if not name.startswith("."))
    pictures = IMAGE_SUFFIXES | UNREAD_IMAGE_SUFFIXES
    if not root.is_file() and not any(file.suffix.lower() in pictures or _is_video(file) for file in files):
        raise ValueError(f"{root}: holds no MOVi shards, videos or folders of frames")


def find_videos(root: Path) -> Found:
    """The video files and folders of frames under `root`, at any depth, in a fixed order."""
    found = Found(videos=[], unreadable=[], notices=[])
    if root.is_file():
        return found._replace(videos=[Video(root)])
    for folder, folders, names in walk(root, lambda error: found.unreadable.append(str(error))):
        if folder != root and any(marks <= {*names, *folders} for marks in _OUTPUT_FOLDERS):
            found.notices.append(f"{folder}: left out, as statm wrote it")
            folders.clear()
        else:
            _search(folder, [folder / name for name in names if not name.startswith(".")], found)
    reasons = _not_footage(root, found.videos)
    for last_resort in (_LABELS, _SINGLE_IMAGE):  # with nothing else here, these are what the user means
        if len(reasons) == len(found.videos) and not found.unreadable:
            reasons = {path: reason for path, reason in reasons.items() if reason != last_resort}
    for reason in dict.fromkeys(reasons.values()):
        paths = [path for path in reasons if reasons[path] == reason]
        more = f" and {len(paths) - 5:,} more" if len(paths) > 5 else ""
        found.notices.append(f"{', '.join(map(str, paths[:5]))}{more}: left out as {reason}")
    return found._replace(videos=[video for video in found.videos if video.path not in reasons])


def _search(folder: Path, files: list[Path], found: Found) -> None:
    """Add one folder's own videos to `found`."""

    def leave_out(reason: str, among: list[Path], applies: Callable[[Path], object]) -> list[Path]:
        left = {file: None for file in among if applies(file)}
        if left:
            found.notices.append(f"{folder}: left out {listed(list(left))} as {reason}")
        return [file for file in among if file not in left]

    files = leave_out("a preview", files, lambda file: _PREVIEW.fullmatch(file.name))
    files = leave_out("an unfinished download", files, lambda file: file.suffix.lower() in _DOWNLOAD_SUFFIXES)
    videos = [file for file in files if _is_video(file)]
    pictures = {file for file in files if file.suffix.lower() in IMAGE_SUFFIXES | UNREAD_IMAGE_SUFFIXES}
    video_names = {name for video in videos for name in (video.stem, video.name)}
    images = leave_out("a video's thumbnail", sorted(pictures - set(videos)), lambda file: file.stem in video_names)
    found.videos.extend(map(Video, leave_out("statm's own output", videos, _is_output)))
    if videos:
        images = leave_out("no numbered frame", images, lambda file: not re.search(r"\d", file.stem))
    if images:
        try:
            frames, notices = frame_files(folder, images)
        except ValueError as error:
            found.unreadable.append(str(error))
            return
        found.videos.append(Video(folder, frames))
        found.notices.extend(notices)
        if videos and len(frames) > 1:
            found.notices.append(f"{folder}: its {len(frames):,} images count as a video, beside {listed(videos)}")
        elif len(frames) > 1 and not re.search(r"\d", frames[0].stem):
            found.notices.append(f"{folder}: {listed(frames)} count as a video, in the order of their names")


def _is_video(file: Path) -> bool:
    suffix = file.suffix.lower()
    if suffix in _ANIMATED_IMAGE_SUFFIXES:
        from PIL import Image

        with _ignoring_unreadable(), Image.open(file) as image:
            # A TIFF's second page may be a thumbnail.
            return getattr(image, "is_animated", False) and (image.format != "TIFF" or _has_two_frames(file))
        return suffix == ".gif"
    if suffix in IMAGE_SUFFIXES | UNREAD_IMAGE_SUFFIXES | _DATA_SUFFIXES:
        return False
    return suffix in _VIDEO_SUFFIXES or _has_two_frames(file)


def _has_two_frames(file: Path) -> bool:
    try:
        return len(list(islice(iter_frames(file), 2))) == 2
    except (ValueError, OSError):
        return False


def _is_output(video: Path) -> bool:
    import av
    from PIL import Image

    from statm_models.data.decoding import open_video

    if _OUTPUT_FILE.fullmatch(video.name):
        return True
    with _ignoring_unreadable(), suppress(av.FFmpegError):
        if video.suffix.lower() == ".gif":
            with Image.open(video) as image:
                return image.info.get("comment") == OUTPUT_COMMENT.encode()
        if video.is_file():
            with video.open("rb") as file, open_video(file) as container:
                return container.metadata.get("comment") == OUTPUT_COMMENT
    return False


def _not_footage(root: Path, videos: list[Video]) -> dict[Path, str]:
    """The videos that are not to be trained on, each with the reason."""
    folders = {video.path: video.frames for video in videos if video.frames}
    like_masks = {folder for folder, frames in folders.items() if _looks_like_mask(frames[len(frames) // 2])}
    footage = {tuple(frame.stem for frame in frames) for folder, frames in folders.items() if folder not in like_masks}
    reasons = {}
    for path, frames in videos:
        folder = path if frames else path.parent
        named_as_labels = any(_LABEL_FOLDER.fullmatch(part) for part in folder.relative_to(root).parts)
        if named_as_labels or (path in like_masks and tuple(frame.stem for frame in folders[path]) in footage):
            reasons[path] = _LABELS
        elif frames and len(frames) == 1:
            reasons[path] = _SINGLE_IMAGE
    return reasons


def _looks_like_mask(file: Path) -> bool:
    from PIL import Image

    with _ignoring_unreadable(), Image.open(file) as image:
        return image.format == "PNG" and image.mode in ("1", "L", "P") and bool(image.getcolors(_MAX_MASK_LEVELS))
    return False


def _ignoring_unreadable() -> suppress:
    """A file that cannot be opened here is named when it is read."""
    from PIL import Image

    return suppress(OSError, ValueError, SyntaxError, LookupError, TypeError, Image.DecompressionBombError)
