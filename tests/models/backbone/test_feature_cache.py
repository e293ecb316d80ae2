"""The feature cache's entries: their names, damage, limits, and writers side by side."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from statm_models.backbone.feature_cache import FeatureCache, FeatureWriter

VIDEOS = torch.rand(4, 2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
FEATURES = torch.randn(4, 2, 16, 32, generator=torch.Generator().manual_seed(0))


def entries_in(folder):
    return [FeatureCache(folder, "vit").entry(video) for video in VIDEOS]


def test_an_entry_is_named_by_the_pixels_and_the_encoding(tmp_path):
    cache = FeatureCache(tmp_path, "vit")
    video = VIDEOS[0]
    edited = video.clone()
    edited[1, 2, 7, 7] += 1 / 255
    assert cache.entry(video.clone()) == cache.entry(video)
    others = [cache.entry(x) for x in (video, edited, video.flip(-1), video.view(2, 3, 4, 16))]
    assert len({*others, FeatureCache(tmp_path, "another vit").entry(video)}) == 5


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-40], lambda data: data[:999] + bytes([data[999] ^ 1]) + data[1000:]],
    ids=["empty", "cut", "one bit"],
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(damage, tmp_path):
    entries = entries_in(tmp_path)
    FeatureWriter(tmp_path, 1e6).add(entries, FEATURES)
    entries[0].write_bytes(damage(entries[0].read_bytes()))
    assert FeatureCache.read(entries[0]) is None
    FeatureWriter(tmp_path, 1e6).add(entries, FEATURES)
    assert torch.equal(torch.stack([FeatureCache.read(entry) for entry in entries]), FEATURES)


def test_writers_side_by_side_leave_whole_entries_and_clear_a_killed_ones_file(tmp_path):
    entries = entries_in(tmp_path)
    entries[0].parent.mkdir()
    entries[0].with_name(f".{entries[0].name}.abc.partial").write_bytes(b"half")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: FeatureWriter(tmp_path, 1e6).add(entries, FEATURES), range(8)))
    assert set(tmp_path.glob("*/*")) == set(entries)
    assert torch.equal(torch.stack([FeatureCache.read(entry) for entry in entries]), FEATURES)


def test_the_limit_counts_what_earlier_runs_wrote(tmp_path, caplog):
    entries = entries_in(tmp_path)
    for _ in range(2):
        FeatureWriter(tmp_path, 2.5 * FEATURES[0].nbytes).add(entries, FEATURES)
    assert [entry.exists() for entry in entries] == [True, True, False, False]
    assert caplog.text.count("reached feature_cache_gb") == 2


def test_half_of_the_free_disk_space_is_left(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=3 * FEATURES[0].nbytes))
    FeatureWriter(tmp_path, 1e6).add(entries_in(tmp_path), FEATURES)
    assert len(list(tmp_path.glob("*/*"))) == 1
