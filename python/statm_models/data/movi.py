"""MOVi-A to E, read from the shards that TensorFlow Datasets publishes."""

import hashlib
import io
import re
from collections.abc import Collection
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from statm_models.data.clip import Clip, Videos
from statm_models.data.tfrecord import Example, Record, list_records
from statm_models.util.files import errors_named, json_of
from statm_models.util.progress import log

_SHARD = re.compile(r"(?P<name>movi_[a-e])-(?P<split>\w+)\.tfrecord-(?P<number>\d+)-of-(?P<total>\d+)")
_MAX_OBJECTS = {"movi_a": 10, "movi_b": 10, "movi_c": 10, "movi_d": 23, "movi_e": 23}
_MAX_PIXELS = 1 << 26  # of a video


def find_shards(root: Path) -> dict[Path, re.Match[str]]:
    """The shards of the one data set in or below `root`, such as at `movi_a/128x128/1.0.0`.

    Each comes with the parts of its name: "name", "split", "number" and "total".
    """
    files = (file for depth in range(5) for file in root.glob("*/" * depth + "movi_?-*.tfrecord-*"))
    shards = {file: match for file in sorted(files) if (match := _SHARD.fullmatch(file.name))}
    found = sorted({f"{match['name']} in {file.parent}" for file, match in shards.items()})
    if len(found) > 1:
        raise ValueError(f"{root}: holds more than one data set ({'; '.join(found)}); name the folder of one")
    return shards


class MOVi(Videos):
    """One split of MOVi.

    Args:
        root: a folder that holds the shards of one data set.
        max_objects: later objects count as background. By default, it is the most that the data set has.
    """

    provides = frozenset({"boxes", "labels", "flow", "depth"})
    frames = 24

    def __init__(self, root: Path, split: str, max_objects: int | None = None) -> None:
        every = find_shards(root)
        shards = {file: match for file, match in every.items() if match["split"] == split}
        if not shards:
            splits = ", ".join(sorted({match["split"] for match in every.values()})) or "none"
            raise ValueError(f"{root}: has no MOVi shards of the split {split!r}; its splits are: {splits}")
        file, first = next(iter(shards.items()))
        promised = _promised_lengths(file.parent / "dataset_info.json", split)
        self.records: list[Record] = []
        for file, match in shards.items():
            records = list_records(file)
            expected = promised.get(int(match["number"]), len(records) or "some")
            if len(records) != expected:
                raise ValueError(f"{file}: has {len(records)} videos and should have {expected}; download it again")
            self.records += records
        self.max_objects = max_objects or _MAX_OBJECTS[first["name"]]
        self.description = f"{first['name']} {split}, {len(self):,} videos"
        if len(shards) < int(first["total"]):
            self.description += f" in {len(shards)} of its {int(first['total'])} shards"
            log.info("the download is partial: %s", self.description)
        self.fingerprint = repr([(record.path.name, record.length) for record in self.records])
        # A record is checked against its checksum whenever it is read, so that stands for its content.
        self.digests = [record.checksum.hex() for record in self.records]
        self.content = hashlib.sha256("".join(self.digests).encode()).hexdigest()

    def __len__(self) -> int:
        return len(self.records)

    def read(self, index: int, frames: int, wanted: Collection[str], start: int = 0) -> Clip:
        record = self.records[index]
        payload = record.read()
        verdict = f"record {record.number} is not a MOVi video: {{}}"
        with errors_named(record.path, verdict, OSError, SyntaxError, Image.DecompressionBombError):
            return _Video(Example(payload), start, frames).clip(wanted, self.max_objects).padded(frames)


def _promised_lengths(info: Path, split: str) -> dict[int, int]:
    """The videos in each shard. Scripts that fetch a few shards often leave this file out."""
    if not info.exists():
        return {}
    with json_of(info, "is damaged ({}); download it again, or delete it") as content:
        splits = {each["name"]: each["shardLengths"] for each in content["splits"]}
        return dict(enumerate(map(int, splits.get(split, []))))


class _Video:
    """Decodes a window of a record, and nothing else of it."""

    def __init__(self, example: Example, start: int, frames: int) -> None:
        self._length = int(example.integers("metadata/num_frames")[0])
        self._height = int(example.integers("metadata/height")[0])
        self._width = int(example.integers("metadata/width")[0])
        if not (start < self._length and 0 < self._length * self._height * self._width <= _MAX_PIXELS):
            raise ValueError(f"it has {self._length} frames of {self._width}x{self._height}")
        self._example = example
        self._window = slice(start, min(start + frames, self._length))
        self._frames = self._window.stop - start

    def clip(self, wanted: Collection[str], max_objects: int) -> Clip:
        video = self._images("video", "RGB").permute(0, 3, 1, 2) / 255
        clip = Clip(video, torch.ones(self._frames, dtype=torch.bool))
        if "boxes" in wanted:
            clip = clip._replace(boxes=self._boxes(max_objects))
        if "labels" in wanted:
            labels = self._images("segmentations", "L")
            clip = clip._replace(labels=labels * (labels <= max_objects))
        if "depth" in wanted:
            clip = clip._replace(depth=self._dequantized("depth", self._images("depth", "I;16"))[:, None])
        if "flow" in wanted:
            size = self._height * self._width * 2
            stored = self._example.integers("backward_flow", self._window.start * size, self._frames * size)
            pairs = torch.from_numpy(stored).view(self._frames, self._height, self._width, 2)
            clip = clip._replace(flow=self._dequantized("backward_flow", pairs.permute(0, 3, 1, 2).contiguous()))
        return clip

    def _images(self, key: str, mode: str) -> Tensor:
        images = [Image.open(io.BytesIO(png), formats=["PNG"]) for png in self._example.strings(key)[self._window]]
        if [(image.mode, image.size) for image in images] != [(mode, (self._width, self._height))] * self._frames:
            raise ValueError(f"its {key} is not {self._length} {mode} images of {self._width}x{self._height}")
        return torch.from_numpy(np.stack([np.asarray(image) for image in images]))

    def _dequantized(self, key: str, stored: Tensor) -> Tensor:
        low, high = self._example.floats(f"metadata/{key}_range")
        return stored.float().div_(65535).mul_(float(high - low)).add_(float(low))

    def _boxes(self, max_objects: int) -> Tensor:
        counts = self._example.integers("instances/bboxes/ragged_row_lengths_0")
        frames = self._example.integers("instances/bbox_frames/ragged_flat_values")
        values = self._example.floats("instances/bboxes/ragged_flat_values").reshape(-1, 4)
        if not counts.sum() == len(frames) == len(values):
            raise ValueError("its boxes and their frames differ in number")
        owners = np.arange(len(counts)).repeat(counts)
        fits = owners < max_objects
        boxes = np.zeros((self._length, max_objects, 4), np.float32)
        boxes[frames[fits], owners[fits]] = values[fits]
        return torch.from_numpy(boxes[self._window])
