"""Drawn videos in the layouts of DAVIS, YouTube-VOS and YouTube-VIS."""

import json
from itertools import groupby

import numpy as np
import pytest

Image = pytest.importorskip("PIL.Image")
pytest.importorskip("av")
pytest.importorskip("scipy")

DAVIS_PALETTE = np.zeros((256, 3), np.uint8)
DAVIS_PALETTE[[1, 2, 3, 255]] = (128, 0, 0), (0, 128, 0), (128, 128, 0), (224, 224, 192)


def drawn_labels(frames=6, height=24, width=40, enters=2):
    """uint8 [T, H, W]. Object 2 moves right from the start, and object 1 enters later, with a void row under it."""
    labels = np.zeros((frames, height, width), np.uint8)
    for frame in range(frames):
        labels[frame, 2:10, frame : frame + 10] = 2
        if frame >= enters:
            labels[frame, 14:20, 20:32] = 1
            labels[frame, 20, 20:32] = 255
    return labels


def palette_image(labels):
    image = Image.fromarray(labels)
    image.putpalette(DAVIS_PALETTE.tobytes())
    return image


def frame_name(index):
    return f"{5 * index + 10:05}"


def write_frames(folder, labels):
    folder.mkdir(parents=True)
    for index, frame in enumerate(labels):
        Image.fromarray(DAVIS_PALETTE[frame] + 20).save(folder / f"{frame_name(index)}.jpg")


def write_video(root, name, labels, annotated=None, as_image=palette_image):
    """Write frames, and the masks of those `annotated`, or of all. `name` may start with a resolution's folder."""
    write_frames(root / "JPEGImages" / name, labels)
    (root / "Annotations" / name).mkdir(parents=True)
    for index in range(len(labels)) if annotated is None else annotated:
        as_image(labels[index]).save(root / "Annotations" / name / f"{frame_name(index)}.png")


def write_davis(root):
    """As DAVIS 2017, with videos of different lengths and sizes. Returns each video's labels."""
    labels = {"ant": drawn_labels(7), "bee": drawn_labels(11, 30, 34, enters=3), "cow": drawn_labels(5, enters=0)}
    for name, video in labels.items():
        write_video(root, f"480p/{name}", video)
    for edition, lists in {"2017": {"train": "ant", "val": "bee\ncow\n"}, "2016": {"val": "cow"}}.items():
        (root / "ImageSets" / edition).mkdir(parents=True)
        for split, text in lists.items():
            (root / "ImageSets" / edition / f"{split}.txt").write_text(text)
    return labels


def run_lengths(mask):
    """COCO's uncompressed form, or None for an empty mask."""
    counts = [len(list(run)) for _, run in groupby([False, *mask.T.ravel().tolist()])]
    counts[0] -= 1
    return {"size": list(mask.shape), "counts": counts} if mask.any() else None


def write_ytvis(file, images, labels, labelled=True):
    """Write videos {name: labels} as frames under `images` and as the JSON `file`, with void as a crowd."""
    content = {"videos": [], "annotations": [] if labelled else None}
    for number, (name, video) in enumerate(labels.items(), start=1):
        write_frames(images / name, video)
        names = [f"{name}/{frame_name(index)}.jpg" for index in range(len(video))]
        content["videos"].append({"id": number, "height": video.shape[1], "width": video.shape[2], "file_names": names})
        for label in (255, 1, 2) if labelled else ():
            masks = [run_lengths(frame == label) for frame in video]
            content["annotations"].append({"video_id": number, "iscrowd": int(label == 255), "segmentations": masks})
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(content))
    return content
