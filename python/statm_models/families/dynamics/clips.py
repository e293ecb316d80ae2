"""The clips that dynamics are trained and scored on: a burn-in, and then the steps to predict."""

import hashlib
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from statm_kernels.toolkit import expect_choice
from statm_models.data.clevrer import Clevrer, entrances, report_skipped
from statm_models.data.collisions import colliding_discs
from statm_models.data.sources import COLLISIONS, data_set
from statm_models.data.user_dataset import UserDataset, as_tensor, fields_of
from statm_models.families.dynamics.model import Dynamics
from statm_models.storage.slot_store import SlotStore
from statm_models.training.task import DatasetItems, Examples, LoadModel


class _DiscSplit(NamedTuple):
    clips: int
    seed: int


_DISC_SPLITS = {
    "train": _DiscSplit(50_000, seed=0),
    "validation": _DiscSplit(2000, seed=1),
    "test": _DiscSplit(2000, seed=2),
}


def valid_starts(
    entering: Sequence[int], frames: int, length: int, burn_in: int, stride: int, resumes_v0_1: bool = False
) -> list[int]:
    """The first frames of the clips in which no object comes into view too late to be predicted.

    By SlotFormer's rule, an object must show in the burn-in's last three steps.

    Args:
        entering: the frames at which an object comes into view.
        length: the steps of a clip, with the `burn_in`; each is `stride` frames.
        resumes_v0_1: the first release's rule, for the runs that it started. The two agree at the default sizes.
    """
    span = stride * (length - 1)
    latest = burn_in if resumes_v0_1 else (burn_in - 3) * stride
    return [start for start in range(frames - span) if not any(start + latest < e <= start + span for e in entering)]


class StoredClips(Examples[dict[str, Tensor]]):
    """An example has "slots" and, for the predicted steps, the `wanted` ones of "video" and "labels".

    Training, which gives a `cache`, takes every valid clip of a video. Scoring takes the first.
    """

    def __init__(
        self,
        model: Dynamics,
        data: str,
        slots: str | None,
        split: str,
        horizon: int,
        wanted: Collection[str],
        load_model: LoadModel,
        cache: Path | None = None,
        resumes_v0_1: bool = False,
    ) -> None:
        if slots is None:
            raise ValueError(f"dynamics need slots, the folder that statm extract wrote; only {COLLISIONS} has its own")
        config = model.config
        self._store = SlotStore(slots)
        self._split = split
        self._wanted = wanted
        self._burn_in = config.capacity
        self._stride = config.stride
        self._length = config.capacity + horizon
        self._size = config.size or 64
        model.expect_slots_of(load_model(Path(slots)), slots)
        self._videos = data_set(data, split, self._size, cache if wanted else None, self._store.header.observed)
        rows = self._store.rows(split)
        self._store.expect_videos(split, self._videos)

        clips = []  # (the video's index, its row of slots, the first frame)
        for index in range(len(self._videos)):
            number = self._videos.number(index)
            if number not in rows:
                continue
            try:
                entering = entrances(Path(data), number) if isinstance(self._videos, Clevrer) else []
            except ValueError as error:
                report_skipped(error)
                continue
            frames = self._store.header.observed
            starts = valid_starts(entering, frames, self._length, self._burn_in, self._stride, resumes_v0_1)
            if split != "train" or cache is None:
                starts = starts[:1]
            clips += [(index, rows[number], start) for start in starts]
        if not clips:
            raise ValueError(
                f"no {split} video has {self._length} steps of stride {self._stride} with no new object in them"
            )
        self.clips = np.array(clips)
        self.description = f"{self._videos.description}, {len(clips):,} clips"
        self.fingerprint = self._store.header.source + self._videos.fingerprint

    @cached_property
    def content(self) -> str:  # type: ignore[override]
        frames = self._videos.content if self._wanted else ""
        return hashlib.sha256((self._store.content(self._split) + frames).encode() + self.clips.tobytes()).hexdigest()

    def __len__(self) -> int:
        return len(self.clips)

    def example(self, index: int, rng: np.random.Generator | None = None) -> dict[str, Tensor]:
        video, row, start = self.clips[index].tolist()
        stride = self._stride
        first_predicted = start + stride * self._burn_in
        end = start + stride * (self._length - 1) + 1
        example = {"slots": self._store.read(self._split, row, slice(start, end, stride))}
        if self._wanted:
            clip = self._videos.read(video, end - first_predicted, self._wanted, first_predicted).resized(self._size)
            example |= {name: getattr(clip, name)[::stride] for name in self._wanted}
        return example


class DiscClips(Examples[dict[str, Tensor]]):
    """An example has "slots", and "after_collision": whether each disc has collided since the burn-in, by step."""

    def __init__(self, model: Dynamics, split: str, horizon: int) -> None:
        expect_choice("split", split, _DISC_SPLITS)
        count, seed = _DISC_SPLITS[split]
        burn_in = model.config.capacity
        self._slots, hit = colliding_discs(count, burn_in + horizon, seed)
        self._after = hit[:, burn_in:].cumsum(dim=1) > 0
        self.description = self.fingerprint = f"built-in collisions {split}, {count:,} clips"

    def __len__(self) -> int:
        return len(self._slots)

    def example(self, index: int, rng: np.random.Generator | None = None) -> dict[str, Tensor]:
        return {"slots": self._slots[index], "after_collision": self._after[index]}


class DatasetClips(DatasetItems):
    """An example has "slots": a random window of `length` steps from an item of the user's Dataset."""

    def __init__(self, dataset: UserDataset, length: int, slot_dim: int) -> None:
        super().__init__(dataset)
        self._length = length
        self._frame = (slots_of(dataset.first).shape[1], slot_dim)

    def example(self, index: int, rng: np.random.Generator) -> dict[str, Tensor]:
        slots = slots_of(self.items[index])
        if len(slots) < self._length or slots.shape[1:] != self._frame:
            raise ValueError(
                f"item {index} of {self.description} has shape {list(slots.shape)}; "
                f"capacity and horizon need at least {self._length} steps of {list(self._frame)}"
            )
        start = rng.integers(len(slots) - self._length + 1)
        return {"slots": slots[start : start + self._length].float()}


def slots_of(item: object) -> Tensor:
    """The slots, [T, N, D], in an item of a user's Dataset."""
    slots = as_tensor(fields_of(item, "slots")["slots"])
    if slots.ndim != 3:
        raise ValueError(f"a Dataset's slots must have shape [T, N, D], got {list(slots.shape)}")
    return slots
