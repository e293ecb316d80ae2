"""The layout of DAVIS and YouTube-VOS: JPEGImages/VIDEO/FRAME.jpg, with Annotations/VIDEO/FRAME.png."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath

from statm_models.data.annotated.video import WHOLE, AnnotatedVideo, Split, SplitReaders
from statm_models.data.frame_folders import (
    IMAGE_SUFFIXES,
    UNREAD_IMAGE_SUFFIXES,
    frame_files,
    listed,
    visible_files,
    visible_folders,
)
from statm_models.data.mask_files import MaskFiles
from statm_models.util.files import errors_named, json_of
from statm_models.util.progress import log

# DAVIS's, in the order of preference. Its published scores are at 480p.
_RESOLUTIONS = ("480p", "1080p", "Full-Resolution")
_SPLIT_FOLDER = re.compile(r"(train|val|valid|validation|test)(_all_frames)?", re.IGNORECASE)


def davis_splits(root: Path) -> SplitReaders:
    """Empty unless `root` has this layout."""
    images = _child(root, "JPEGImages")
    if images is None:
        folders = [folder for folder in visible_folders(root) if _SPLIT_FOLDER.fullmatch(folder.name)]
        folders = [folder for folder in folders if _child(folder, "JPEGImages")]
        if not any(map(_masks_folder, folders)):
            return {}
        return {folder.name: partial(_read, folder) for folder in folders}
    lists = _split_lists(root) if visible_folders(images) else {}
    if lists:
        return {name: partial(_read, root, file) for name, file in lists.items()}
    return {WHOLE: partial(_read, root)} if _masks_folder(root) else {}


def _child(folder: Path, name: str) -> Path | None:
    """The folder of that name, in any case."""
    return next((child for child in visible_folders(folder) if child.name.lower() == name.lower()), None)


def _masks_folder(root: Path) -> Path | None:
    if root.name.endswith("_all_frames"):  # YouTube-VOS ships these frames apart from their masks
        sparse = root.with_name(root.name.removesuffix("_all_frames"))
        root = sparse if sparse.is_dir() else root
    return _child(root, "Annotations") or _child(root, "Annotations_unsupervised")


def _split_lists(root: Path) -> dict[str, Path]:
    """Each split's file in ImageSets, as "2016/val", and as "val" for the latest year or the preferred resolution."""
    folder = _child(root, "ImageSets")
    if folder is None:
        return {}
    editions = sorted(visible_folders(folder), key=lambda edition: (edition.name == _RESOLUTIONS[0], edition.name))
    lists = {}
    for edition in [*editions, folder]:
        for file in visible_files(edition):
            if file.suffix.lower() == ".txt":
                lists[file.stem] = file
                if edition.name.isdigit():
                    lists[f"{edition.name}/{file.stem}"] = file
    return lists


def _listed_names(file: Path) -> list[str]:
    """A line is a video's name; or, in DAVIS 2016, the paths of a frame and its mask."""
    with errors_named(file, "is not a list of videos ({})"):
        content = file.read_bytes()
        text = content.decode("utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    names = []
    for line in text.replace("\\", "/").splitlines():
        path = PurePosixPath(line.strip())
        is_frame = path.suffix.lower() in IMAGE_SUFFIXES
        if path.name and not line.startswith("#"):
            names.append(path.parent.name if is_frame else path.name)
    return list(dict.fromkeys(names))


def _read(root: Path, split_list: Path | None = None) -> Split:
    images = _child(root, "JPEGImages")
    assert images is not None
    images = _at_resolution(images, _RESOLUTIONS)
    masks = _masks_folder(root)
    if masks is not None:
        masks = _at_resolution(masks, (images.name, *_RESOLUTIONS))
    folders = {folder.name: folder for folder in visible_folders(images)}
    if not folders and split_list is None:  # the frames of a single video
        name = root.resolve().name
        return Split(name, [replace(_video(images, masks, merged=False), name=name)])
    if split_list is None:
        names = [name for name, folder in folders.items() if any(map(_is_image, visible_files(folder)))]
        if others := [folder for name, folder in folders.items() if name not in names]:
            log.warning(f"{images}: left out {listed(others)}, with no images")
    else:
        names = _listed_names(split_list)
    if missing := [Path(name) for name in names if name not in folders]:
        raise ValueError(f"{split_list}: lists {listed(missing)}, which {images} has no folder for")
    if not names:
        raise ValueError(f"{split_list}: lists no videos" if split_list else f"{images}: holds no folders of frames")
    if masks is not None and split_list is None:
        orphans = [folder for folder in visible_folders(masks) if folder.name not in folders and visible_files(folder)]
        if orphans:
            raise ValueError(f"{masks}: holds masks of {listed(orphans)}, which {images} has no folder for")

    # DAVIS 2017 ships the lists of 2016, whose task is one foreground, with masks of several objects.
    merged = split_list is not None and split_list.parent.name == "2016"
    videos = [_video(folders[name], masks and masks / name, merged) for name in names]
    if (meta := root / "meta.json").is_file():
        videos = _with_first_masks_marked(videos, meta)
    source = "/".join(split_list.with_suffix("").parts[-2:]) if split_list else "every video"
    return Split(f"{root.resolve().name}, {source}", videos)


def _at_resolution(folder: Path, resolutions: Sequence[str]) -> Path:
    """The folder of the first of those resolutions that is there, or else `folder`."""
    candidates = (folder / resolution for resolution in resolutions)
    return next((each for each in candidates if each.is_dir() and visible_folders(each)), folder)


def _is_image(file: Path) -> bool:
    return file.suffix.lower() in IMAGE_SUFFIXES | UNREAD_IMAGE_SUFFIXES


def _video(folder: Path, masks: Path | None, merged: bool) -> AnnotatedVideo:
    frames, notices = frame_files(folder)
    for notice in notices:
        log.warning(notice)
    files = _masks_by_frame(masks, frames) if masks is not None and masks.is_dir() else {}
    return AnnotatedVideo(folder.name, frames, MaskFiles(files, merged))


def _masks_by_frame(folder: Path, frames: Sequence[Path]) -> dict[int, Path]:
    """A mask has its frame's name, or else the numbers in that name."""
    by_stem = {frame.stem: index for index, frame in enumerate(frames)}
    by_numbers = {_numbers_in(frame): index for index, frame in enumerate(frames) if _numbers_in(frame)}
    files = [file for file in visible_files(folder) if _is_image(file)]
    if not files and (nested := visible_folders(folder)):
        raise ValueError(f"{folder}: holds folders ({listed(nested)}); save one mask of all objects for each frame")
    masks: dict[int, Path] = {}
    for file in files:
        index = by_stem.get(file.stem, by_numbers.get(_numbers_in(file)))
        if index is None and _numbers_in(file):
            raise ValueError(f"{file}: is the mask of no frame, as these are named {listed(frames, most=3)}")
        if index is None:
            log.warning(f"{file}: left out, as it is named after no frame")
        elif masks.setdefault(index, file) != file:
            raise ValueError(f"{folder}: {masks[index].name} and {file.name} are masks of one frame; remove one")
    return masks


def _numbers_in(file: Path) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", file.stem)))


def _with_first_masks_marked(videos: list[AnnotatedVideo], meta: Path) -> list[AnnotatedVideo]:
    """YouTube-VOS's meta.json lists each object's frames. Where labels are withheld, only the first has a mask."""
    marked = []
    with json_of(meta, "is not YouTube-VOS's list of objects ({})") as content:
        for video in videos:
            objects = content.get("videos", {}).get(video.name, {}).get("objects", {})
            spans = [each["frames"] for each in objects.values() if each.get("frames")]
            annotated = {video.frames[index].stem for index in video.annotated}
            withheld = any(set(span) - annotated for span in spans) and annotated <= {span[0] for span in spans}
            marked.append(replace(video, first_masks_only=withheld))
    return marked
