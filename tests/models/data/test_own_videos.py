"""A user's folder gives its videos and nothing else, and whatever is left out is named."""

import os
import shutil

import numpy as np
import pytest
import torch

import statm_models
from tests.support.recorded import DATA
from tests.support.small_models import save_small_savi
from tests.support.videos import encode

pytest.importorskip("av")
Image = pytest.importorskip("PIL.Image")
from statm_models.data.find_videos import find_videos  # noqa: E402
from statm_models.data.released_videos import released_cache_file  # noqa: E402
from statm_models.data.sources import training_videos  # noqa: E402
from statm_models.data.video_writer import OUTPUT_COMMENT  # noqa: E402

CLIP = DATA / "videos/h264.mp4"


def fill(root, *names):
    """With a copy of one clip for each MP4 or LRV, and otherwise with images, which are masks if named so."""
    for name in names:
        path = root / name.removesuffix(" mask")
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix.lower() in (".mp4", ".lrv", ".part", ""):
            shutil.copy(CLIP, path)
        else:
            Image.new("P" if name.endswith(" mask") else "RGB", (8, 8), "red").save(path)
    return root


def animation(path, **options):
    first, *rest = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue", "green"))
    first.save(path, save_all=True, append_images=rest, **options)


def found(root):
    return [video.path.relative_to(root).as_posix() for video in find_videos(root).videos]


def two(pattern):
    return [pattern.format(number) for number in range(2)]


@pytest.mark.parametrize(
    ("names", "videos", "named"),
    [
        (["a.mp4", "a.jpg", "b.mp4", "b.mp4.png", "cover.png"], ["a.mp4", "b.mp4"], "a.jpg, b.mp4.png"),
        (["1.mp4", "1.jpg", "2.mp4", "2.jpg"], ["1.mp4", "2.mp4"], "1.jpg, 2.jpg"),
        (["GX01.MP4", "GL01.LRV", "b.mp4.part"], ["GX01.MP4"], "GL01.LRV"),
        ([*two("clip/{}.png"), "clip/preview.mp4"], ["clip"], "preview.mp4"),
        ([*two("clip/{}.png"), "clip/other.mp4"], ["clip/other.mp4", "clip"], "2 images count as a video"),
        ([*two("clip/{}.png"), "plot.png"], ["clip"], "a single image"),
        ([*two("clip/{}.gif"), "no_suffix"], ["no_suffix", "clip"], ""),
        ([*two("JPEGImages/bear/{}.jpg"), *two("Annotations/bear/{}.png")], ["JPEGImages/bear"], "Annotations/bear"),
        ([*two("a/rgb/{}.png"), *two("a/depth/{}.png"), *two("a/object_masks/{}.png")], ["a/rgb"], "object_masks"),
        ([*two("a/{}.jpg"), *two("b/{}.png mask")], ["a"], "masks or other labels"),
        ([*two("mask_wearers/{}.png"), *two("water_flow/{}.png")], ["mask_wearers", "water_flow"], ""),
        (["clips/a.mp4", "masks/a.mp4"], ["clips/a.mp4"], "masks/a.mp4"),
        (["a.mp4", "figures/loss.png", "figures/rate.png"], ["a.mp4", "figures"], "loss.png, rate.png count"),
        ([*two("depth/{}.png"), "plot.png"], ["depth"], "a single image"),
        (["a.mp4", "a-predicted.mp4", "statm-demo.gif"], ["a.mp4"], "a-predicted.mp4"),
    ],
)
def test_what_counts_as_a_video(names, videos, named, tmp_path):
    assert found(fill(tmp_path, *names)) == videos
    notices = "\n".join(find_videos(tmp_path).notices)
    assert named in notices if named else not notices


def test_videos_are_found_whatever_their_suffix(tmp_path):
    video = statm_models.read_video(CLIP)
    for name in ("a.m2ts", "b.nut", "c.h264"):
        encode(tmp_path / name, "libx264", video)
    for name in ("d.png", "e.tif", "f.webp"):
        animation(tmp_path / name)
    (tmp_path / "notes.md").write_text("some notes\n" * 500)
    (tmp_path / "weights.bin").write_bytes(np.random.default_rng(0).bytes(5000))
    assert found(tmp_path) == ["a.m2ts", "b.nut", "c.h264", "d.png", "e.tif", "f.webp"]


def test_our_outputs_are_no_data_under_any_name(tmp_path):
    data = fill(tmp_path / "data", "clip.mp4")
    before = training_videos(data, 8, 4, tmp_path / "cache")
    statm_models.segment(save_small_savi(data / "model.safetensors"), data / "clip.mp4", data / "result")
    shutil.copy(data / "result/overlay.mp4", data / "renamed.mp4")
    animation(data / "demo.gif", comment=OUTPUT_COMMENT)
    fill(data, *two("scenes/frames/{}.png"), *two("run/plots/{}.png"))
    for name in ("scenes/graphs.json", "run/run.json", "run/.lock"):
        (data / name).touch()
    after = training_videos(data, 8, 4, tmp_path / "cache")
    assert (after.description, after.fingerprint, after.content) == (
        "1 videos, 12 frames",
        before.fingerprint,
        before.content,
    )


def test_bad_videos_are_named_together_and_left_out(tmp_path, caplog):
    data = fill(tmp_path / "data", "good.mp4", *two("mixed/rgb{}.png"), *two("mixed/depth{}.png"))
    (data / "cut.mp4").write_bytes(CLIP.read_bytes()[:500])
    (data / "link.mp4").symlink_to("gone.mp4")
    assert training_videos(data, 8, 4, tmp_path / "cache").description == "1 videos, 12 frames"
    assert len(caplog.messages) == 1
    assert all(text in caplog.text for text in ("3 of 4", "cut.mp4", "link.mp4", "mixed: holds several"))
    (data / "good.mp4").unlink()
    with pytest.raises(ValueError, match=r"mixed.*cut\.mp4.*link\.mp4"):
        training_videos(data, 8, 4, tmp_path / "cache")


def test_the_cache_and_the_digest_follow_the_content(tmp_path):
    def read(folder):
        videos = training_videos(tmp_path / folder, 8, 2, tmp_path / "cache")
        return videos.content, videos.read(0, 2, ()).video[1, :, 0, 0].tolist()

    fill(tmp_path / "a", *two("{}.bmp"))
    shutil.copytree(tmp_path / "a", tmp_path / "moved", copy_function=shutil.copy)
    red = read("a")
    assert read("moved") == red
    assert len(list((tmp_path / "cache").glob("*.npy"))) == 1

    stamp = (file := tmp_path / "a/1.bmp").stat()
    Image.new("RGB", (8, 8), "blue").save(file)
    os.utime(file, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    content, colour = read("a")
    assert content != red[0]
    assert (red[1], colour) == ([1, 0, 0], [0, 0, 1])


def test_a_released_run_gets_its_own_list_and_frames(tmp_path):
    mixed = [*two("b/rgb{}.bmp"), *two("b/depth{}.bmp")]
    data, cache = fill(tmp_path / "data", "a.mp4", "no_suffix", *mixed, *two("masks/{}.bmp")), tmp_path / "cache"
    videos = training_videos(data, 8, 4, cache, resumes_v0_1=True)
    assert videos.description == "3 videos, 18 frames"
    assert videos.fingerprint == f"[('a.mp4', {CLIP.stat().st_size}), ('b', 984), ('masks', 492)]"

    np.save(released_cache_file(data / "a.mp4", 8, cache), np.full((5, 3, 8, 8), 255, np.uint8))
    stored = training_videos(data, 8, 4, cache, resumes_v0_1=True)
    assert (stored.description, stored.content) == ("3 videos, 11 frames", videos.content)
    assert torch.equal(stored.read(0, 4, ()).video, torch.ones(4, 3, 8, 8))
