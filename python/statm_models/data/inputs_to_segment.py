"""From what a user gives `segment` to the videos in it: one video, a folder of videos, or a data set's split."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from statm_models.data.annotated.splits import annotated_split, split_readers
from statm_models.data.annotated.video import AnnotatedVideo
from statm_models.data.find_videos import Video, find_videos
from statm_models.data.frame_folders import frame_files, listed
from statm_models.data.video import Frame, count_frames, iter_frames, iter_images
from statm_models.util.files import existing
from statm_models.util.progress import log


class NamedVideo(NamedTuple):
    """A video file or a folder of frames, with the name that its outputs get."""

    name: str  # a relative path, unlike any other video's
    path: Path
    frames: list[Path] | None = None  # None for a video file
    annotated: AnnotatedVideo | None = None  # in a data set

    def iter_frames(self) -> Iterator[Frame]:
        """Its frames, one at a time."""
        return iter_frames(self.path) if self.frames is None else iter_images(self.frames)

    def count_frames(self) -> int | None:
        """As `video.count_frames`: images are read through, so that a bad one is found before any work."""
        return count_frames(self.path) if self.frames is None else sum(1 for _ in self.iter_frames())


class Inputs(NamedTuple):
    """What `videos_to_segment` finds."""

    videos: list[NamedVideo]
    alone: bool  # whether the path is itself the one video
    unreadable: list[str]  # each names a folder and its fault


def videos_to_segment(path: Path, split: str | None = None) -> Inputs:
    """The videos at `path`. `split` is for an annotated data set, and None is its validation split."""
    if split_readers(existing(path)):
        videos = annotated_split(path, split).videos
        named = [NamedVideo(video.name, video.frames[0].parent, video.frames, video) for video in videos]
        return Inputs(named, alone=False, unreadable=[])
    if split is not None:
        raise ValueError(f"{path}: has no splits, as it is not in the layout of DAVIS, YouTube-VOS or YouTube-VIS")
    if not path.is_dir():
        return Inputs([NamedVideo(path.stem, path)], alone=True, unreadable=[])

    found = find_videos(path)
    own_frames = next((video.frames for video in found.videos if video.path == path), None) or []
    others = [video.path for video in found.videos if video.path != path]
    # A folder of frames may also hold the video that they came from.
    if len(own_frames) > len(others) or not (found.videos or found.unreadable):
        frames, notices = frame_files(path)
        if others:
            notices.append(f"{path}: is read as one video's frames, and {listed(others)} left out")
        for notice in notices:
            log.warning(notice)
        return Inputs([NamedVideo(path.resolve().name, path, frames)], alone=True, unreadable=[])
    if not found.videos:
        raise ValueError("; ".join(found.unreadable))
    for notice in found.notices:
        log.warning(notice)
    names = _names(path, found.videos)
    named = [NamedVideo(name, video.path, video.frames) for name, video in zip(names, found.videos, strict=True)]
    return Inputs(named, alone=False, unreadable=found.unreadable)


def _names(root: Path, videos: list[Video]) -> list[str]:
    """Each video's path in `root`. A file keeps its suffix only where a.mp4 lies beside a.mov or a folder a."""
    paths = [video.path.relative_to(root) for video in videos]
    short = [path if video.frames else path.with_suffix("") for path, video in zip(paths, videos, strict=True)]
    uses = Counter(str(name).lower() for name in short)
    names = [str(name if uses[str(name).lower()] == 1 else path) for name, path in zip(short, paths, strict=True)]
    if "." in names:  # frames that lie in `root` itself
        own_name = root.resolve().name
        while own_name.lower() in map(str.lower, names):
            own_name += "-frames"
        names[names.index(".")] = own_name
    return names
