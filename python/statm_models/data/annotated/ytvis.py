"""The layout of YouTube-VIS: a JSON file for each split, which lists the videos' frames and every object's masks."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from statm_models.data.annotated.coco_masks import Segmentation, decode
from statm_models.data.annotated.video import WHOLE, AnnotatedVideo, Split, SplitReaders
from statm_models.data.frame_folders import visible_files, visible_folders
from statm_models.data.labels import VOID, fitted
from statm_models.util.files import content_digest, errors_named
from statm_models.util.progress import log

# The official validation set has no public labels, so the field validates on the training set's last videos.
HELD_OUT = 300
_MAX_JSON_BYTES = 4 << 30
_MAX_PIXELS = 1 << 27
_SPLIT_NAME = re.compile(r"(?<![a-z])(train|validation|valid|val|test)(?![a-z])")
_KEY = re.compile(rb'"(file_names|segmentations)"\s*:')
_SNIFFED_BYTES = 1 << 20


class _Track(NamedTuple):
    """One entry of the file's "annotations"."""

    masks: Sequence[Segmentation | None]  # for each frame; None where the object does not show
    is_crowd: bool


@dataclass(frozen=True)
class _Tracks:
    """A video's annotations. Objects are numbered in the file's order."""

    source: str
    file_digest: str
    tracks: list[_Track]
    frames: range
    size: tuple[int, int] | None  # the (height, width) that the masks are drawn at, if stated

    def labels(self, frame: int, height: int, width: int) -> np.ndarray:
        """Crowds are void. Where objects overlap, the smaller lies on top, so that none is lost."""
        size = self.size or (height, width)
        labels = np.zeros(size, np.uint8)
        objects = []
        with errors_named(f"{self.source}, frame {frame}", "has a bad mask ({})"):
            for number, track in zip(self._numbers, self.tracks, strict=True):
                if segmentation := track.masks[frame]:
                    objects.append((number, decode(segmentation, *size)))
        for number, mask in sorted(objects, key=lambda each: (each[0] != VOID, -np.count_nonzero(each[1]))):
            labels[mask] = number
        with errors_named(self.source):
            return fitted(labels, height, width)

    def digest(self) -> str:
        """That of the whole file."""
        return self.file_digest

    @cached_property
    def _numbers(self) -> list[int]:
        counts = np.cumsum([not track.is_crowd for track in self.tracks]).tolist()
        return [VOID if track.is_crowd else count for track, count in zip(self.tracks, counts, strict=True)]


def ytvis_splits(root: Path) -> SplitReaders:
    """Empty unless `root` has this layout, or is one of its JSON files."""
    if root.is_file():
        return {WHOLE: partial(_read, root)} if root.suffix.lower() == ".json" else {}
    folders = [root] + [
        folder
        for folder in visible_folders(root)
        if folder.name.lower() == "annotations" or _SPLIT_NAME.fullmatch(folder.name.lower())
    ]
    by_split = defaultdict(list)
    for file in (file for folder in folders for file in visible_files(folder) if _is_ytvis(file)):
        by_split[_split_in(file.relative_to(root)) or WHOLE].append(file)
    if len(by_split) > 1:
        by_split.pop(WHOLE, None)  # such as a model's results
    readers: SplitReaders = {split: partial(_read_only, files) for split, files in by_split.items()}
    validation = [file for split in ("validation", "val", "valid") for file in by_split.get(split, [])]
    if "train" in readers:
        readers.pop("val", None)
        readers["train"] = partial(_training_part, by_split["train"], validation)
        readers["validation"] = partial(_validation_part, by_split["train"], validation)
    if validation:
        readers["valid"] = partial(_read_only, validation)
    return readers


def _split_in(path: Path) -> str | None:
    """The split that a file's name, or else its folder's, mentions."""
    match = _SPLIT_NAME.search(path.stem.lower()) or _SPLIT_NAME.search(path.parent.name.lower())
    return match[0] if match else None


def _is_ytvis(file: Path) -> bool:
    """Judged by its start, as parsing the official training file takes many seconds."""
    if file.suffix.lower() != ".json" or not file.is_file():
        return False
    with file.open("rb") as opened:
        start = opened.read(_SNIFFED_BYTES)
    # A model's results have the same keys, in a list.
    return not start.lstrip().startswith(b"[") and bool(_KEY.search(start))


def _has_labels(file: Path) -> bool:
    content = _parsed(file)
    with errors_named(file, "is not in YouTube-VIS's format ({})"):
        return _is_labelled(content)


def _is_labelled(content: Mapping[str, Any]) -> bool:
    return any(any(each.get("segmentations") or ()) for each in content.get("annotations") or ())


def _training_part(files: Sequence[Path], validation: Sequence[Path]) -> Split:
    description, videos = _read_only(files)
    if len(videos) <= HELD_OUT or any(map(_has_labels, validation)):
        return Split(description, videos)
    log.warning(
        f"{files[0]}: its last {HELD_OUT} videos of {len(videos):,} are kept for validation, as no validation file "
        "has labels. To use them all, give this file as the data"
    )
    return Split(f"{description} less its last {HELD_OUT}", videos[:-HELD_OUT])


def _validation_part(files: Sequence[Path], validation: Sequence[Path]) -> Split:
    if any(map(_has_labels, validation)):
        return _read_only(validation)
    description, videos = _read_only(files)
    if len(videos) <= HELD_OUT:
        raise ValueError(
            f"{files[0]}: no validation file has labels, and its {len(videos)} videos are too few to keep the last "
            f"{HELD_OUT} for validation; choose the split train, or valid if there is one"
        )
    return Split(f"the last {HELD_OUT} of {description}", videos[-HELD_OUT:])


def _read_only(files: Sequence[Path]) -> Split:
    if len(files) > 1:
        raise ValueError(f"{files[0]} and {files[1]} are of one split; give one of them as the data")
    return _read(files[0])


def _parsed(file: Path) -> dict[str, Any]:
    def compact(entry: dict[str, Any]) -> dict[str, Any]:
        # As Python's integers, the official run lengths would take several GB.
        if isinstance(entry.get("counts"), list):
            entry["counts"] = np.array(entry["counts"], np.int32)
        return entry

    with errors_named(file, "is not readable JSON ({})"):
        if file.stat().st_size > _MAX_JSON_BYTES:
            raise ValueError(f"it exceeds the limit of {_MAX_JSON_BYTES:,} bytes")
        return json.loads(file.read_bytes(), object_hook=compact)


def _read(file: Path) -> Split:
    content = _parsed(file)
    with errors_named(file):
        if not isinstance(content, dict) or not content.get("videos"):
            raise ValueError('lists no "videos", as YouTube-VIS\'s files do')
        tracks: dict[object, list[_Track]] = {entry["id"]: [] for entry in content["videos"]}
        if len(tracks) < len(content["videos"]):
            raise ValueError("two videos have the same id")
        labelled = _is_labelled(content)
        for entry in content["annotations"] if labelled else ():
            if entry["video_id"] not in tracks:
                raise ValueError(f"an annotation is of video {entry['video_id']!r}, which is not listed")
            tracks[entry["video_id"]].append(_Track(entry["segmentations"], bool(entry.get("iscrowd"))))
        images = _images_folder(file, _frame_names(content["videos"][0])[0])
        names = _video_names(content["videos"])
        digest = content_digest([file])
        videos = []
        for name, entry in zip(names, content["videos"], strict=True):
            frames = _frame_files(entry, images)
            _expect_fitting(tracks[entry["id"]], name, len(frames))
            annotations = _Tracks(
                source=f"{file}: video {name}",
                file_digest=digest,
                tracks=tracks[entry["id"]],
                frames=range(len(frames) if labelled else 0),
                size=_stated_size(entry, name),
            )
            videos.append(AnnotatedVideo(name, frames, annotations))
    return Split("/".join(file.resolve().parts[-2:]), videos)


def _frame_names(entry: Mapping[str, Any]) -> list[PurePosixPath]:
    names = [PurePosixPath(name.replace("\\", "/")) for name in entry["file_names"]]
    if not names:
        raise ValueError(f"video {entry['id']!r} has no frames")
    if outside := [name for name in names if name.is_absolute() or ".." in name.parts]:
        raise ValueError(f"the frame {outside[0]} must be named relative to the folder of images, and lie in it")
    return names


def _video_names(entries: Sequence[Mapping[str, Any]]) -> list[str]:
    """Each video's folder, or its place in the file if folders do not tell them apart."""
    folders = [_frame_names(entry)[0].parent.name for entry in entries]
    if all(folders) and max(Counter(folders).values()) == 1:
        return folders
    return [f"video-{number}" for number in range(1, len(entries) + 1)]


def _images_folder(file: Path, frame: PurePosixPath) -> Path:
    """Editions and toolkits keep the frames beside the file, or in their split's folder."""
    beside = file.absolute().parent
    split = _split_in(file) or ""
    folders = [beside / split, beside, beside.parent / split, beside.parent]
    candidates = [folder / images for folder in folders for images in ("JPEGImages", "")]
    for candidate in candidates:
        if (candidate / frame).is_file():
            return candidate
    raise ValueError(f"its first frame, {frame}, is in none of {', '.join(map(str, dict.fromkeys(candidates)))}")


def _frame_files(entry: Mapping[str, Any], images: Path) -> list[Path]:
    frames = [images / frame for frame in _frame_names(entry)]
    if missing := [frame for frame in frames if not frame.is_file()]:
        raise ValueError(f"the frame {missing[0]} is missing")
    return frames


def _expect_fitting(tracks: Sequence[_Track], name: str, frames: int) -> None:
    for track in tracks:
        if len(track.masks) != frames:
            raise ValueError(f"video {name} has {frames} frames, but one of its objects has {len(track.masks)} masks")
    if (objects := sum(not track.is_crowd for track in tracks)) >= VOID:
        raise ValueError(f"the {objects:,} objects of video {name} exceed the limit of {VOID - 1}")


def _stated_size(entry: Mapping[str, Any], name: str) -> tuple[int, int] | None:
    if "height" not in entry:
        return None
    height = int(entry["height"])
    width = int(entry["width"])
    if min(height, width) < 1 or height * width > _MAX_PIXELS:
        raise ValueError(f"video {name} is {width}x{height}, and must have 1 to {_MAX_PIXELS:,} pixels")
    return height, width
