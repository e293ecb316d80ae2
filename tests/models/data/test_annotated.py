"""Every layout, and every way of saving masks, gives the same labels or an error that names the cause."""

import json
import shutil

import numpy as np
import pytest
import torch

from tests.support.annotated import (
    DAVIS_PALETTE,
    Image,
    drawn_labels,
    palette_image,
    run_lengths,
    write_davis,
    write_frames,
    write_video,
    write_ytvis,
)

# isort: split
from statm_models.data.annotated.coco_masks import decode
from statm_models.data.annotated.splits import annotated_split
from statm_models.data.sources import kind_of, splits_of, training_videos

LABELS = drawn_labels()
NO_VOID = np.where(LABELS == 255, 0, LABELS).astype(np.uint8)
ONE_OBJECT = (LABELS == 1).astype(np.uint8)  # the first frames are empty


def labels_of(video):
    return np.stack([video.labels(index) for index in video.annotated])


def names(root, split=None):
    return [video.name for video in annotated_split(root, split).videos]


def painted(values, dtype=np.uint8):
    return lambda labels: Image.fromarray(np.array(values, dtype)[labels])


def optimised(labels):
    """With a palette of only the colours in use."""
    used, indices = np.unique(labels, return_inverse=True)
    image = Image.fromarray(indices.reshape(labels.shape).astype(np.uint8))
    image.putpalette(DAVIS_PALETTE[used].tobytes())
    return image


FORMS = {
    "palette": (LABELS, palette_image),
    "optimised palette": (LABELS, optimised),
    "palette as RGB": (LABELS, lambda labels: palette_image(labels).convert("RGB")),
    "grey numbers": (LABELS, Image.fromarray),
    "16-bit numbers": (LABELS, painted([*range(255), 65535], np.uint16)),
    "twice the size": (LABELS, lambda labels: palette_image(labels.repeat(2, 0).repeat(2, 1))),
    "grey levels": (NO_VOID, painted([0, 128, 255])),
    "16-bit ids": (NO_VOID, painted([0, 26001, 26002], np.uint16)),
    "colours": (NO_VOID, painted([(0, 0, 0), (0, 200, 9), (200, 0, 9)])),
    "colours on white": (NO_VOID, painted([(255, 255, 255), (0, 200, 9), (200, 0, 9)])),
    "colours on nothing": (NO_VOID, painted([(9, 9, 9, 0), (0, 0, 0, 255), (200, 0, 9, 255)])),
    "alpha alone": (ONE_OBJECT, painted([(0, 0, 0, 0), (0, 0, 0, 255)])),
    "16-bit white": (ONE_OBJECT, painted([0, 65535], np.uint16)),
} | {
    f"white in mode {mode}": (ONE_OBJECT, lambda labels, mode=mode: Image.fromarray(labels * 255).convert(mode))
    for mode in ("1", "L", "LA", "P", "RGB", "RGBA")
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_mask_gives_the_same_labels_in_every_frame(form, tmp_path):
    labels, as_image = FORMS[form]
    write_video(tmp_path, "clip", labels, as_image=as_image)
    (video,) = annotated_split(tmp_path).videos
    np.testing.assert_array_equal(labels_of(video), labels)


def test_modes_may_differ_within_a_video(tmp_path):
    modes = iter(["L", "1", "LA", "RGB", "P", "RGBA"])
    write_video(tmp_path, "clip", ONE_OBJECT, as_image=lambda x: Image.fromarray(x * 255).convert(next(modes)))
    np.testing.assert_array_equal(labels_of(annotated_split(tmp_path).videos[0]), ONE_OBJECT)


def test_compression_noise_and_stray_values_make_no_objects(tmp_path):
    levels = iter(range(250, 256))

    def through_jpeg(labels):
        Image.fromarray(labels * next(levels)).save(tmp_path / "mask.jpg", quality=90)
        return Image.open(tmp_path / "mask.jpg")

    labels = ONE_OBJECT.repeat(3, 1).repeat(3, 2)
    write_video(tmp_path / "noisy", "clip", labels, as_image=through_jpeg)
    np.testing.assert_array_equal(labels_of(annotated_split(tmp_path / "noisy").videos[0]), labels)
    stray = labels * 255
    stray[3, 0, 0] = 1
    write_video(tmp_path / "stray", "clip", stray, as_image=Image.fromarray)
    with pytest.raises(ValueError, match="255 may be the object or void"):
        labels_of(annotated_split(tmp_path / "stray").videos[0])


def test_a_single_video_needs_no_folder_of_its_own(tmp_path):
    write_video(tmp_path / "clip", "", LABELS)
    assert names(tmp_path / "clip") == ["clip"]
    np.testing.assert_array_equal(labels_of(annotated_split(tmp_path / "clip").videos[0]), LABELS)


def test_davis_splits(tmp_path):
    root = tmp_path / "DAVIS"
    labels = write_davis(root)
    assert (kind_of(root), splits_of(root)) == ("annotated", ["train", "validation"])
    assert names(root) == names(root, "val") == names(tmp_path, "validation") == ["bee", "cow"]
    assert names(root, "train") == ["ant"]
    (cow,) = annotated_split(root, "2016/val").videos
    np.testing.assert_array_equal(labels_of(cow), np.where(labels["cow"] == 2, 1, labels["cow"]))
    with pytest.raises(ValueError, match="no split 'test', only 2016/val, 2017/train, 2017/val, train, val"):
        annotated_split(root, "test")

    shutil.rmtree(root / "ImageSets")
    assert names(root) == names(root, "train") == ["ant", "bee", "cow"]
    with pytest.raises(ValueError, match="no split 'val', only all"):
        annotated_split(root, "val")

    (root / "ImageSets/480p").mkdir(parents=True)
    lines = [f"/JPEGImages/480p/bee/{name}.jpg /Annotations/480p/bee/{name}.png \r\n" for name in ("00010", "00015")]
    (root / "ImageSets/480p/val.txt").write_text("".join(lines), encoding="utf-8-sig")
    assert names(root) == ["bee"]


def test_junk_changes_nothing(tmp_path):
    write_video(tmp_path, "clip", LABELS)
    for part in ("JPEGImages", "Annotations"):
        for junk in (".DS_Store", "clip/._00010.png", "clip/Thumbs.db", "__MACOSX/._clip", ".cache/1.png", "notes.txt"):
            (tmp_path / part / junk).parent.mkdir(exist_ok=True)
            (tmp_path / part / junk).write_bytes(b"junk")
        Image.new("RGB", (4, 4)).save(tmp_path / part / "clip/preview.png")
    (tmp_path / "Annotations/clip/00015.png").rename(tmp_path / "Annotations/clip/mask_15.PNG")
    (video,) = annotated_split(tmp_path).videos
    np.testing.assert_array_equal(labels_of(video), LABELS)


def test_youtube_vos(tmp_path):
    write_video(tmp_path / "train", "a", LABELS, annotated=[0, 5])
    write_frames(tmp_path / "train_all_frames/JPEGImages/a", drawn_labels(9))
    write_video(tmp_path / "valid", "b", LABELS, annotated=[0, 2])
    objects = {"1": {"frames": ["00020", "00025"]}, "2": {"frames": ["00010", "00015"]}}
    (tmp_path / "valid/meta.json").write_text(json.dumps({"videos": {"b": {"objects": objects}}}))
    (video,) = annotated_split(tmp_path, "train_all_frames").videos
    assert (len(video.frames), video.annotated, video.labels(1), video.first_masks_only) == (9, [0, 5], None, False)
    assert annotated_split(tmp_path).videos[0].first_masks_only


MASK = "Annotations/480p/cow/00010.png"
FAULTS = {
    "lists bee, which .* has no folder": lambda root: shutil.rmtree(root / "JPEGImages/480p/bee"),
    "val.txt: lists no videos": lambda root: (root / "ImageSets/2017/val.txt").write_text("\n"),
    "00011.png: is the mask of no frame": lambda root: (root / MASK).rename((root / MASK).with_stem("00011")),
    "are masks of one frame": lambda root: shutil.copy(root / MASK, (root / MASK).with_suffix(".bmp")),
    "00010.png: is JPEG": lambda root: Image.new("L", (40, 24)).save(root / MASK, "JPEG"),
    "00010.png: is 24x40, but the video's frames are 40x24": lambda root: Image.new("P", (24, 40)).save(root / MASK),
    "00010.png: cannot identify": lambda root: (root / MASK).write_bytes(b""),
    "mixes palette masks with black and white": lambda root: Image.new("L", (40, 24), 255).save(root / MASK),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_faults_are_named(cause, tmp_path):
    write_davis(tmp_path)
    FAULTS[cause](tmp_path)
    with pytest.raises(ValueError, match=cause):
        labels_of(annotated_split(tmp_path).videos[-1])


@pytest.mark.parametrize(
    ("file", "images"),
    [
        ("train.json", "train/JPEGImages"),
        ("train/instances.json", "train/JPEGImages"),
        ("annotations/instances_train_sub.json", "train/JPEGImages"),
        ("annotations_train.json", "train"),
    ],
)
def test_youtube_vis_editions(file, images, tmp_path):
    write_ytvis(tmp_path / file, tmp_path / images, {"a": LABELS})
    for split in (annotated_split(tmp_path, "train"), annotated_split(tmp_path / file)):
        np.testing.assert_array_equal(labels_of(split.videos[0]), LABELS)


def test_the_last_videos_validate_unless_the_validation_file_has_labels(tmp_path, monkeypatch):
    write_ytvis(tmp_path / "train.json", tmp_path / "train/JPEGImages", dict.fromkeys("cab", LABELS))
    write_ytvis(tmp_path / "valid.json", tmp_path / "valid/JPEGImages", {"d": LABELS}, labelled=False)
    with pytest.raises(ValueError, match="too few to keep the last 300"):
        annotated_split(tmp_path)
    monkeypatch.setattr("statm_models.data.annotated.ytvis.HELD_OUT", 2)
    assert [names(tmp_path, split) for split in ("train", None, "val", "valid")] == [["c"], *[["a", "b"]] * 2, ["d"]]
    assert not annotated_split(tmp_path, "valid").videos[0].annotated
    write_ytvis(tmp_path / "valid.json", tmp_path / "valid/JPEGImages", {"e": LABELS})
    assert [names(tmp_path, split) for split in ("train", None)] == [["c", "a", "b"], ["e"]]


def test_compressed_run_lengths_and_polygons():
    mask = np.zeros((40, 30), bool)
    mask[3:37, 2:5] = True
    mask[10:12, 5:9] = True
    # From pycocotools.mask.encode.
    np.testing.assert_array_equal(decode({"size": [40, 30], "counts": "c2R160007POi000000ni0"}, 40, 30), mask)
    np.testing.assert_array_equal(decode([[2, 3, 5, 3, 5, 37, 2, 37], [4, 10, 9, 10, 9, 12, 4, 12]], 40, 30), mask)
    np.testing.assert_array_equal(decode([[-1, -1.2, 9, 8.8, -1, 8.8]], 4, 4), np.tri(4, dtype=bool))


def test_the_smaller_of_overlapping_objects_is_on_top(tmp_path):
    content = write_ytvis(tmp_path / "a.json", tmp_path, {"a": LABELS})
    content["annotations"].append({"video_id": 1, "segmentations": [run_lengths(np.ones((24, 40), bool))] * 6})
    (tmp_path / "a.json").write_text(json.dumps(content))
    expected = np.where((LABELS == 0) | (LABELS == 255), 3, LABELS)
    np.testing.assert_array_equal(labels_of(annotated_split(tmp_path).videos[0]), expected)


JSON_FAULTS = {
    "has 6 frames, but one of its objects has 5": lambda content: content["annotations"][0]["segmentations"].pop(),
    "frame 0: .* do not cover 40x24": lambda content: content["annotations"][2]["segmentations"][0]["counts"].pop(),
    "video 9, which is not listed": lambda content: content["annotations"][0].update(video_id=9),
    "must be named relative": lambda content: content["videos"][0]["file_names"].append("../x.jpg"),
    "gone.jpg is missing": lambda content: content["videos"][0]["file_names"].append("a/gone.jpg"),
    "must have 1 to": lambda content: content["videos"][0].update(height=10**9),
    "lacks 'id'": lambda content: content["videos"][0].pop("id"),
}


@pytest.mark.parametrize("cause", JSON_FAULTS)
def test_faults_in_json_are_named(cause, tmp_path):
    content = write_ytvis(tmp_path / "a.json", tmp_path, {"a": LABELS})
    JSON_FAULTS[cause](content)
    (tmp_path / "a.json").write_text(json.dumps(content))
    with pytest.raises(ValueError, match=rf"a\.json: .*{cause}"):
        labels_of(annotated_split(tmp_path).videos[0])


def test_conditioned_training_clips_start_at_a_mask(tmp_path):
    write_video(tmp_path / "data", "a", drawn_labels(8, 40, 40), annotated=[0, 3])
    videos = training_videos(tmp_path / "data", 40, 4, tmp_path / "cache")
    plain, conditioned = (videos.read(1, 4, wanted) for wanted in ((), {"boxes", "labels"}))
    assert torch.equal(conditioned.video[1:], plain.video[:3])
    assert (conditioned.boxes[0, :3] * 40).round().tolist() == [[2, 3, 10, 13], [14, 20, 20, 32], [0, 0, 0, 0]]
    assert (conditioned.labels[1:] == 255).all()
    for seed in range(6):
        clip = videos.read_augmented(0, 2, {"boxes", "labels"}, np.random.default_rng(seed))
        sides = torch.tensor(clip.labels.shape[1:] * 2)
        for number, box in enumerate(clip.boxes[0], start=1):
            pixels = (clip.labels[0] == number).nonzero()
            expected = [*pixels.amin(0).tolist(), *(pixels.amax(0) + 1).tolist()] if len(pixels) else [0] * 4
            assert (box * sides).round().tolist() == expected
