import json
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from statm_models.data.clip import Crop, flow_to_rgb, random_crop
from tests.support.recorded import load_case
from tests.support.shards import FIRST_SHARD, framed

pytest.importorskip("google_crc32c")
pytest.importorskip("PIL")
from statm_models.data.movi import MOVi
from statm_models.data.tfrecord import Example
from statm_models.families.savi.config import SAViConfig
from statm_models.tracking.windows import Windows

PLACES = {"104": 0, "101": 1, "102": 2, "103": 3, "201": 0, "202": 1}


def videos_with(name, root, max_objects=None):
    return MOVi(root, "train" if name < "2" else "validation", max_objects)


def test_records_decode_as_tfds_does(movi):
    case = load_case("movi", "records")
    for name, arrays in case.config["decoded"].items():
        videos = videos_with(name, movi)
        clip, example = videos.read(PLACES[name], 24, MOVi.provides), Example(videos.records[PLACES[name]].read())
        decoded = {
            "video": (255 * clip.video).round().byte().permute(0, 2, 3, 1).numpy(),
            "segmentations": clip.labels.numpy(),
            "backward_flow": example.integers("backward_flow").astype("<u2"),
        }
        assert {key: zlib.crc32(x.tobytes()) for key, x in decoded.items()} == {k: arrays[k]["crc32"] for k in decoded}


@pytest.mark.parametrize(
    ("name", "objects", "frames", "size"),
    [
        ("eval_64", 10, 24, 64),
        ("eval_128", 10, 24, 128),
        ("eval_48_pixel_flow", 10, 24, 48),
        ("eval_too_many_objects", 4, 26, 64),
        ("train_64", 10, 6, 64),
        ("train_crop_128", 10, 6, 128),
        ("train_crop_pixel_flow", 10, 6, 128),
    ],
)
def test_recorded_pipeline(name, objects, frames, size, movi):
    case, in_pixels = load_case("movi", name), name.endswith("pixel_flow")
    for number, item in enumerate(case.config["items"]):
        videos, recorded = videos_with(item["video_name"], movi, objects), case.under(f"{number}/")
        clip = videos.read(PLACES[item["video_name"]], frames, MOVi.provides, item.get("window_start", 0))
        if crop := item.get("crop_top_left_height_width"):
            clip = clip.cropped(Crop(*crop))
        clip = clip.resized(size)
        images = {key: getattr(clip, key) if in_pixels else clip.target(key) for key in ("flow", "depth")}
        got = {key: x[case.config["frames"]].movedim(1, 3) for key, x in (images | {"video": clip.video}).items()}
        got |= {"boxes": clip.boxes, "segmentations": clip.labels}
        got["padding_mask"] = clip.counted[:, None, None].expand_as(clip.labels)
        for key, expected in recorded.items():
            error = np.abs(got[key].float().numpy() - expected.reshape(got[key].shape))
            if key == "flow" and not in_pixels:  # floored to 8 bits
                assert error.max() < 1.01 / 255
                assert (error > 1e-5).mean() < 1e-3
            else:
                assert error.max() <= 1e-5 * max(np.abs(expected).max(), 1), key


@pytest.mark.parametrize("name", ["flow_square", "flow_wide", "flow_axes"])
def test_flow_colours(name):
    case = load_case("movi", "flow_to_rgb")
    error = (flow_to_rgb(case.tensor(name).movedim(-1, -3)).movedim(-3, -1) - case.tensor(f"{name}_rgb")).abs()
    assert error.max() < 1.01 / 255
    assert (error > 1e-5).float().mean() < 0.01


def test_crops_are_distributed_as_the_authors():
    rng, recorded = np.random.default_rng(0), load_case("movi", "crop_samples").arrays["crops"]
    crops = np.array([random_crop(128, 128, rng) for _ in range(4000)])
    for statistic in (np.mean, np.std):
        assert statistic(crops, axis=0) == pytest.approx(statistic(recorded, axis=0), abs=0.5)
    assert (crops[:, :2] + crops[:, 2:]).max() == 128


def test_training_windows_do_not_overlap(movi):
    videos = MOVi(movi, "train")
    frames, windows = videos.read(0, 24, ()).video, Windows(videos, SAViConfig(size=128), 6)
    firsts = (windows.example(0, np.random.default_rng(seed))["video"][0] for seed in range(20))
    assert {int((frames == first).flatten(1).all(1).nonzero()) for first in firsts} == {0, 6, 12, 18}


def varint(n):
    return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + varint(n >> 7)


def field(number, data):
    return varint(number << 3 | 2) + varint(len(data)) + data


@settings(max_examples=50)
@given(numbers=st.lists(st.integers(0, 2**28 - 1), max_size=30), repeats=st.sampled_from([1, 700]), data=st.data())
def test_any_run_of_integers_is_read(numbers, repeats, data):
    packed, numbers = b"".join(map(varint, numbers)) * repeats, numbers * repeats
    example = Example(field(1, field(1, field(1, b"x") + field(2, field(3, field(1, packed))))))
    start = data.draw(st.integers(0, len(numbers)))
    count = data.draw(st.integers(0, len(numbers) - start))
    assert example.integers("x", start, count).tolist() == numbers[start : start + count]
    with pytest.raises(ValueError, match="too short"):
        example.integers("x", start, len(numbers) - start + 1)


def test_a_partial_download_is_read_and_says_so(own_shards, movi):
    (own_shards / FIRST_SHARD).rename(own_shards / f"{FIRST_SHARD}_.gstmp")
    (own_shards / "dataset_info.json").unlink()
    videos = MOVi(own_shards, "train")
    assert videos.description == "movi_a train, 2 videos in 1 of its 2 shards"
    assert torch.equal(videos.read(0, 2, ()).video, MOVi(movi, "train").read(2, 2, ()).video)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda shard: shard[:-100], "is cut short in record 1"),
        (lambda shard: shard + b"\1", "is cut short in record 2"),
        (lambda shard: b"", "has 0 videos and should have 2"),
        (lambda shard: b"<html>" + shard, "record 0 has a corrupt header"),
        (lambda shard: shard[:9000] + bytes([shard[9000] ^ 1]) + shard[9001:], "record 0 fails its checksum"),
        (lambda shard: framed(b"\xff" * 20) * 2, "record 0 is not a MOVi video: it is not an Example"),
        (lambda shard: framed(b"") * 2, "record 0 is not a MOVi video: it has no metadata/num_frames"),
    ],
)
def test_a_damaged_shard_is_named(damage, message, own_shards):
    shard = own_shards / FIRST_SHARD
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.raises(ValueError, match=f"{FIRST_SHARD}: {message}"):
        MOVi(own_shards, "train").read(0, 6, ())


def test_a_wrong_folder_is_named(own_shards):
    with pytest.raises(ValueError, match="split 'test'; its splits are: train, validation"):
        MOVi(own_shards, "test")
    (own_shards / "dataset_info.json").write_text(json.dumps({"splits": 3}))
    with pytest.raises(ValueError, match=r"dataset_info\.json: is damaged"):
        MOVi(own_shards, "train")
    (own_shards / "movi_e-train.tfrecord-00000-of-01024").touch()
    with pytest.raises(ValueError, match="more than one data set"):
        MOVi(own_shards.parent, "train")
