"""A data set's slots on disk.

slots.json          the format's version, where the slots come from, and each split's video numbers and digests
model.safetensors   the extractor
SPLIT.npy           float32 [videos, frames, N, D]
SPLIT.state.npy     uint8 [videos]: 0 still to do, 1 stored, 2 unreadable
"""

import json
import math
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from statm_models.data.annotated.clips import AnnotatedClips
from statm_models.data.clevrer import Clevrer
from statm_models.data.clip import Videos
from statm_models.data.movi import MOVi
from statm_models.storage.checkpoint_folder import RESULT_NAME
from statm_models.util.files import (
    NPY_ERRORS,
    atomic,
    content_digest,
    errors_named,
    existing,
    expect_free,
    json_of,
    locked,
)
from statm_models.util.validation import validated

FORMAT_VERSION = 1
PENDING, STORED, UNREADABLE = range(3)


@dataclass(frozen=True)
class Header:
    """The content of `slots.json`."""

    source: str  # a digest of the models that made the slots
    data: str
    shape: tuple[int, int, int]  # frames, N, D
    observed: int  # the frames that were seen; any others are predicted
    videos: dict[str, list[int]]
    format_version: int = FORMAT_VERSION
    # Of each video's content, as `videos` lists them. The first release recorded none.
    digests: dict[str, list[str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not 0 < self.observed <= self.shape[0] or min(self.shape) < 1:
            raise ValueError(f"{self.observed} observed frames do not fit the shape {list(self.shape)}")
        if any(len(digests) != len(self.videos.get(split, ())) for split, digests in self.digests.items()):
            raise ValueError("its digests and its videos differ in number")


def video_digests(videos: Videos) -> list[str]:
    """A digest of each video's content. It is empty for built-in scenes, whose name says all."""
    return videos.digests if isinstance(videos, AnnotatedClips | Clevrer | MOVi) else [""] * len(videos)


class SlotStore:
    """A folder of slots that exists. `writing` makes one."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = existing(folder)
        if not (file := self.folder / "slots.json").exists():
            raise ValueError(f"{folder}: is not a folder of slots; statm extract makes one")
        with json_of(file) as values:
            if (version := values.get("format_version")) != FORMAT_VERSION:
                raise ValueError(f"its format is version {version}, and this release reads {FORMAT_VERSION}")
            self.header: Header = validated(Header, values)

    @classmethod
    @contextmanager
    def writing(cls, folder: Path, header: Header, save_extractor: Callable[[Path], None]) -> Iterator["SlotStore"]:
        """Lock and give a new store, or the same one half done. `save_extractor` writes a checkpoint to its path."""
        if not (folder / "slots.json").exists():
            if folder.is_dir() and any(folder.iterdir()):
                raise FileExistsError(f"{folder}: is not empty, and holds no slots; choose another output")
            expect_free(folder)
            with atomic(folder) as partial:
                partial.mkdir()
                _expect_room(partial, header, folder)
                save_extractor(partial / RESULT_NAME)
                for split, numbers in header.videos.items():
                    np.lib.format.open_memmap(partial / f"{split}.npy", "w+", np.float32, (len(numbers), *header.shape))
                    np.save(partial / f"{split}.state.npy", np.full(len(numbers), PENDING, np.uint8))
                (partial / "slots.json").write_text(json.dumps(asdict(header)))
        with locked(folder, "extracting"):
            store = cls(folder)
            store.adopt(header)
            yield store

    def adopt(self, header: Header) -> None:
        """Raise unless `header` is this store's. A video with no slots yet may have changed, as by a repair."""
        for name, value in vars(header).items():
            if name != "digests" and getattr(self.header, name) != value:
                raise FileExistsError(f"{self.folder}: holds other slots, whose {name} differs; choose another output")
        for split, digests in header.digests.items():
            by_number = dict(zip(header.videos[split], digests, strict=True))
            if (number := self._first_changed(split, by_number)) is not None:
                raise FileExistsError(
                    f"{self.folder}: holds other slots, since {split} video {number} has changed; choose another output"
                )
        if self.header.digests and self.header.digests != header.digests:
            self.header = replace(self.header, digests=header.digests)
            with atomic(self.folder / "slots.json") as partial:
                partial.write_text(json.dumps(asdict(self.header)))

    def expect_made_from(self, name: str) -> None:
        """Raise unless some of the slots are of the data set and split so named, such as "CLEVRER train"."""
        if f"{name}," not in self.header.data:
            raise ValueError(f"{self.folder}: holds the slots of {self.header.data}, and not of {name}")

    def expect_videos(self, split: str, videos: Videos) -> None:
        """Raise unless these are the videos that the split's slots were extracted from."""
        self.expect_made_from(videos.description.partition(",")[0])
        if split in self.header.digests:
            digests = {videos.number(index): digest for index, digest in enumerate(video_digests(videos))}
            if (number := self._first_changed(split, digests)) is not None:
                raise ValueError(
                    f"{self.folder}: its slots of {split} video {number} are of another video than the data's"
                )

    def _first_changed(self, split: str, digests: dict[int, str]) -> int | None:
        """The number of a stored video whose digest is not the one that `digests` has under that number."""
        if split in self.header.digests:
            rows = zip(self.header.videos[split], self.header.digests[split], self.state(split), strict=True)
            for number, digest, state in rows:
                if state == STORED and digests.get(number, digest) != digest:
                    return number
        return None

    def content(self, split: str) -> str:
        """A digest of the split's slots."""
        return content_digest([self.folder / f"{split}.npy", self.folder / f"{split}.state.npy"])

    def state(self, split: str) -> np.ndarray:
        """PENDING, STORED or UNREADABLE for each of the split's videos."""
        if split not in self.header.videos:
            raise ValueError(
                f"{self.folder}: has no slots of the split {split!r}, only of {', '.join(self.header.videos)}"
            )
        return np.array(self._array(f"{split}.state.npy", "uint8", (len(self.header.videos[split]),)))

    def slots(self, split: str) -> np.memmap:
        """The split's slots, [videos, frames, N, D], mapped read-only."""
        return self._array(f"{split}.npy", "float32", (len(self.header.videos[split]), *self.header.shape))

    def rows(self, split: str) -> dict[int, int]:
        """Each stored video's row, by its number."""
        if ((state := self.state(split)) == PENDING).any():
            raise ValueError(f"{self.folder}: its extraction was interrupted; the same command finishes it")
        return {number: row for row, number in enumerate(self.header.videos[split]) if state[row] == STORED}

    def read(self, split: str, row: int, frames: slice) -> Tensor:
        """Those frames of one video, [frames, N, D]."""
        return torch.tensor(self.slots(split)[row, frames])

    def write(self, split: str, by_row: Mapping[int, Tensor | None]) -> None:
        """Store each row's slots, [frames, N, D]. None marks its video as unreadable."""
        slots = self.slots(split)
        state = self.state(split)
        # Through the file and not the memory map, where a full disk would kill the process.
        with (self.folder / f"{split}.npy").open("r+b") as file:
            for row, video in by_row.items():
                state[row] = UNREADABLE if video is None else STORED
                if video is not None:
                    if not video.isfinite().all():
                        raise FloatingPointError(f"the slots of video {self.header.videos[split][row]} are not finite")
                    file.seek(slots.offset + row * slots.strides[0])
                    file.write(video.float().cpu().numpy().tobytes())
            file.flush()
            os.fsync(file.fileno())
        with atomic(self.folder / f"{split}.state.npy") as partial, partial.open("wb") as file:
            np.save(file, state)

    def _array(self, name: str, dtype: str, shape: tuple[int, ...]) -> np.memmap:
        with errors_named(self.folder / name, "is damaged ({})", *NPY_ERRORS):
            array = np.lib.format.open_memmap(self.folder / name, "r")
            if (array.shape, array.dtype, array.flags.c_contiguous) != (shape, dtype, True):
                raise ValueError(f"it is not {dtype} of shape {list(shape)}")
        return array


def _expect_room(partial: Path, header: Header, folder: Path) -> None:
    """The arrays start as holes, so a small disk would otherwise show only part of the way through."""
    needed = 4 * math.prod(header.shape) * sum(map(len, header.videos.values()))
    if needed > (free := shutil.disk_usage(partial).free):
        raise OSError(f"{folder}: the slots take {needed / 1e9:.3g} GB, and its disk has {free / 1e9:.3g} GB free")
