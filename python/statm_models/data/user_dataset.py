"""A user's `torch.utils.data.Dataset`, and its items as a tracker's videos."""

import hashlib
import random
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from statm_models.data.clip import Clip, Videos

# The optional fields of a `Clip`, each with the axes that follow its frames.
_TRUTH_AXES = {"boxes": ("M", 4), "labels": ("H", "W"), "flow": (2, "H", "W"), "depth": (1, "H", "W")}


@contextmanager
def global_streams_seeded(seed: int) -> Iterator[None]:
    """Seed the streams that a Dataset's augmentation draws from, and put them back afterwards."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng([]):
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class UserDataset:
    """Anything with a length and items by index."""

    def __init__(self, items: Any) -> None:
        if isinstance(items, IterableDataset) or not (hasattr(items, "__len__") and hasattr(items, "__getitem__")):
            raise TypeError(
                f"data must be a path, or a Dataset with __len__ and __getitem__, got {type(items).__name__}; "
                "the trainer shuffles, batches and resumes by index"
            )
        if len(items) == 0:
            raise ValueError(f"this {type(items).__name__} is empty")
        self.items = items

    def __str__(self) -> str:
        return f"{len(self.items):,} items of a {type(self.items).__name__}"

    @cached_property
    def first(self) -> Any:
        """Its first item."""
        with global_streams_seeded(0):
            return self.items[0]

    @cached_property
    def content(self) -> str:
        """A digest of its first, middle and last items; empty if they differ from one reading to the next."""
        digest = self._digest()
        return digest if digest == self._digest() else ""

    def _digest(self) -> str:
        digest = hashlib.sha256()
        with global_streams_seeded(0):
            for index in (0, len(self.items) // 2, len(self.items) - 1):
                for array in _arrays_in(self.items[index]):
                    digest.update(array.contiguous().view(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()[:12]


def _arrays_in(item: object) -> Iterator[Tensor]:
    if isinstance(item, Tensor) or (isinstance(item, np.ndarray) and item.dtype.kind in "biuf"):
        yield as_tensor(item)
    elif isinstance(item, Mapping | list | tuple):
        for part in item.values() if isinstance(item, Mapping) else item:
            yield from _arrays_in(part)


def as_tensor(x: object) -> Tensor:
    """On the CPU. An array is copied, as it may be read-only or reversed."""
    return x.detach().cpu() if isinstance(x, Tensor) else torch.from_numpy(np.array(x))


def fields_of(item: object, main: str) -> Mapping[str, object]:
    """An item's parts by name. A lone array, or the first of a tuple, is the `main` one."""
    if isinstance(item, tuple) and item:
        item = item[0]
    fields = item if isinstance(item, Mapping) else {main: item}
    if not isinstance(fields.get(main), Tensor | np.ndarray):
        found = f"the keys {list(item)}" if isinstance(item, Mapping) else f"a {type(item).__name__}"
        raise ValueError(f"a Dataset's item must be a tensor, or a dict with a tensor as {main!r}; got {found}")
    return fields


class DatasetVideos(Videos):
    """Each item is a video, or a dict with a "video" and any of the optional fields of a `Clip`.

    Items may differ in length. So `read` draws its own window, from the stream that the trainer has seeded.
    """

    def __init__(self, dataset: UserDataset) -> None:
        self._items = dataset.items
        self.description = self.fingerprint = str(dataset)
        self.content = dataset.content
        self.provides = frozenset(fields_of(dataset.first, "video").keys() & _TRUTH_AXES.keys())
        first = _clip_of(dataset.first, self.provides)
        self.frames = len(first.video)
        self.max_objects = 0 if first.boxes is None else first.boxes.shape[1]

    def __len__(self) -> int:
        return len(self._items)

    def starts(self, frames: int) -> range:
        return range(1)

    def read(self, index: int, frames: int, wanted: Collection[str], start: int = 0) -> Clip:
        item = self._items[index]
        try:
            clip = _clip_of(item, wanted, window=frames)
            if clip.boxes is not None and clip.boxes.shape[1] != self.max_objects:
                raise ValueError(f"every item needs {self.max_objects} boxes, as the first has; pad them with zeros")
        except ValueError as error:
            raise ValueError(f"item {index} of {self.description}: {error}") from None
        return clip.padded(frames)


def _clip_of(item: object, wanted: Collection[str], window: int | None = None) -> Clip:
    """The item, or a random window of so many of its frames."""
    fields = fields_of(item, "video")
    video = _channels_first(as_tensor(fields["video"]))
    length, _, height, width = video.shape
    start = 0 if window is None else int(torch.randint(max(length - window, 0) + 1, ()))
    frames = slice(start, None if window is None else start + window)
    truth = {}
    for name in wanted:
        if name not in fields:
            raise ValueError(f"it has no {name!r}")
        x = as_tensor(fields[name])
        boxes = x.shape[1] if x.ndim > 1 else 0
        expected = [length, *({"M": boxes, "H": height, "W": width}.get(str(axis), axis) for axis in _TRUTH_AXES[name])]
        if list(x.shape) != expected:
            raise ValueError(f"{name} must have shape {expected}, got {list(x.shape)}")
        truth[name] = _as_labels(x[frames]) if name == "labels" else x[frames].float()
    video = video[frames]
    video = video / 255 if video.dtype == torch.uint8 else video.float()
    return Clip(video, counted=torch.ones(len(video), dtype=torch.bool), **truth)


def _channels_first(video: Tensor) -> Tensor:
    if video.dtype != torch.uint8 and not video.is_floating_point():
        raise ValueError(f"a video must be uint8, or floating point in [0, 1], got {video.dtype}")
    if video.ndim != 4 or not video.numel() or 3 not in (video.shape[1], video.shape[3]):
        raise ValueError(f"a video must have shape [T, 3, H, W] or [T, H, W, 3], got {list(video.shape)}")
    return video if video.shape[1] == 3 else video.permute(0, 3, 1, 2)


def _as_labels(labels: Tensor) -> Tensor:
    if not torch.equal(labels.to(torch.uint8).to(labels.dtype), labels):
        raise ValueError("labels must be whole numbers from 0 to 255")
    return labels.to(torch.uint8)
