"""A backbone's features on disk, so that training encodes each clip once.

An entry is named by a digest of the clip's pixels and of all else that its features depend on. So it cannot go stale,
and runs can share a folder. Entries hold float32, which makes a run's result the same with and without them.
"""

import hashlib
import shutil
import zlib
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor

from statm_models.util.files import NPY_ERRORS, atomic, errors_named
from statm_models.util.progress import log

_VERSION = 1
# Batches from a GPU that may wait for the disk. Further ones are cached when they come up again.
_MAX_WAITING = 4


@dataclass(frozen=True)
class FeatureCache:
    """Names and reads entries. Loader workers get a copy.

    Attributes:
        folder: holds the entries of every backbone and size.
        encoding: all but the pixels that the features depend on, such as the backbone's fingerprint and the precision.
    """

    folder: Path
    encoding: str

    def entry(self, video: Tensor) -> Path:
        """The file for the features of these frames, [T, 3, H, W]."""
        digest = hashlib.sha256(f"{_VERSION} {self.encoding} {video.dtype} {list(video.shape)}".encode())
        digest.update(video.contiguous().numpy().data)
        name = digest.hexdigest()[:32]
        return self.folder / name[:2] / f"{name}.npz"

    @staticmethod
    def read(entry: Path) -> Tensor | None:
        """None if it is missing or fails its checksum. The clip is then encoded and written again."""
        damage = (OSError, BadZipFile, RuntimeError, zlib.error, *NPY_ERRORS)
        try:
            with errors_named(entry, "{}", *damage), entry.open("rb") as file, np.load(file) as archive:
                return torch.from_numpy(archive["features"])
        except ValueError:
            return None


class _Download(NamedTuple):
    """Features on their way from a GPU."""

    entries: Sequence[Path]
    features: Tensor
    arrived: torch.cuda.Event


class FeatureWriter:
    """Adds entries until the folder holds `max_bytes`, or half of the free disk space. It never makes a GPU wait.

    Args:
        writers: how many processes fill the folder side by side. Each takes its share of the room that is left.
    """

    def __init__(self, folder: Path, max_bytes: float, writers: int = 1) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        used = sum(entry.stat().st_size for entry in folder.glob("*/*.npz"))
        half_of_disk = (used + shutil.disk_usage(folder).free) / 2
        self._room = (min(max_bytes, half_of_disk) - used) / writers
        self._stopped = False
        self._downloads: deque[_Download] = deque()
        self._writes: deque[Future] = deque()
        self._thread = ThreadPoolExecutor(1)

    def add(self, entries: Sequence[Path], features: Tensor) -> None:
        """Store each clip's features, [clips, T, P, F]. Those on a GPU are stored by a later call of `poll`."""
        if features.is_cpu:
            self._write(entries, features)
        elif not self._stopped and len(self._downloads) + len(self._writes) < _MAX_WAITING:
            on_host = torch.empty(features.shape, dtype=features.dtype, pin_memory=True)
            on_host.copy_(features, non_blocking=True)
            arrived = torch.cuda.Event()
            arrived.record()
            self._downloads.append(_Download(entries, on_host, arrived))

    def poll(self) -> None:
        """Start writing what has arrived from a GPU."""
        while self._writes and self._writes[0].done():
            self._writes.popleft().result()
        while self._downloads and self._downloads[0].arrived.query():
            download = self._downloads.popleft()
            self._writes.append(self._thread.submit(self._write, download.entries, download.features))

    def _write(self, entries: Sequence[Path], features: Tensor) -> None:
        for entry, clip in zip(entries, features, strict=True):
            if self._stopped:
                return
            try:
                self._write_entry(entry, clip)
            except OSError as error:
                self._stopped = True
                log.warning(f"{self._folder}: takes no more features ({error}); other clips are encoded at every step")

    def _write_entry(self, entry: Path, features: Tensor) -> None:
        # Workers read ahead, so they miss an entry that is still to be written.
        if FeatureCache.read(entry) is not None:
            return
        if features.nbytes > self._room:
            raise OSError("it has reached feature_cache_gb, or half of the free disk space")
        entry.parent.mkdir(parents=True, exist_ok=True)
        with atomic(entry) as partial, partial.open("wb") as file:
            np.savez(file, features=features.numpy())
            self._room -= file.tell()
