"""A data set's slots on disk.

slots.json          the format's version, where the slots come from, and each split's video numbers
model.safetensors   the extractor
SPLIT.npy           float32 [videos, frames, N, D]
SPLIT.state.npy     uint8 [videos]: 0 still to do, 1 stored, 2 unreadable
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from statm_models.files import NPY_ERRORS, atomic, existing, json_of, locked, naming
from statm_models.records import validated
from statm_models.weights.checkpoint import save
from statm_models.weights.load import RESULT_NAME

FORMAT_VERSION = 1
PENDING, STORED, UNREADABLE = range(3)


@dataclass(frozen=True)
class Header:
    source: str  # a digest of the models that made the slots
    data: str
    shape: tuple[int, int, int]  # frames, N, D
    observed: int  # the frames that were seen; any others are predicted
    videos: dict[str, list[int]]
    format_version: int = FORMAT_VERSION

    def __post_init__(self) -> None:
        if not 0 < self.observed <= self.shape[0] or min(self.shape) < 1:
            raise ValueError(f"{self.observed} observed frames do not fit the shape {list(self.shape)}")


class SlotStore:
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
    def writing(cls, folder: Path, header: Header, extractor: torch.nn.Module) -> Iterator["SlotStore"]:
        """A new store, or the same one half done."""
        if not (folder / "slots.json").exists():
            with atomic(folder) as partial:
                if folder.exists() and any(folder.iterdir()):
                    raise FileExistsError(f"{folder}: is not empty, and holds no slots; choose another output")
                partial.mkdir(parents=True)
                save(extractor, partial / RESULT_NAME)
                for split, numbers in header.videos.items():
                    np.lib.format.open_memmap(partial / f"{split}.npy", "w+", np.float32, (len(numbers), *header.shape))
                    np.save(partial / f"{split}.state.npy", np.full(len(numbers), PENDING, np.uint8))
                (partial / "slots.json").write_text(json.dumps(asdict(header)))
        store = cls(folder)
        for name, value in asdict(header).items():
            if getattr(store.header, name) != value:
                raise FileExistsError(f"{folder}: holds other slots, whose {name} differs; choose another output")
        with locked(folder, "extracting"):
            yield store

    def state(self, split: str) -> np.ndarray:
        if split not in self.header.videos:
            raise ValueError(
                f"{self.folder}: has no slots of the split {split!r}, only of {', '.join(self.header.videos)}"
            )
        return np.array(self._array(f"{split}.state.npy", "uint8", (len(self.header.videos[split]),)))

    def slots(self, split: str) -> np.memmap:
        return self._array(f"{split}.npy", "float32", (len(self.header.videos[split]), *self.header.shape))

    def rows(self, split: str) -> dict[int, int]:
        """Each stored video's row, by its number."""
        if ((state := self.state(split)) == PENDING).any():
            raise ValueError(f"{self.folder}: its extraction was interrupted; the same command finishes it")
        return {number: row for row, number in enumerate(self.header.videos[split]) if state[row] == STORED}

    def read(self, split: str, row: int, frames: slice) -> Tensor:
        return torch.tensor(self.slots(split)[row, frames])

    def write(self, split: str, found: dict[int, Tensor | None]) -> None:
        """By row; None for an unreadable video. Through the file, since a full disk would kill a writer to the map."""
        slots, state = self.slots(split), self.state(split)
        with (self.folder / f"{split}.npy").open("r+b") as file:
            for row, video in found.items():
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
        with naming(self.folder / name, "is damaged ({})", *NPY_ERRORS):
            array = np.lib.format.open_memmap(self.folder / name, "r")
            if (array.shape, array.dtype, array.flags.c_contiguous) != (shape, dtype, True):
                raise ValueError(f"it is not {dtype} of shape {list(shape)}")
        return array
