"""`extract`: store the slots of a data set, or lengthen stored slots by a rollout."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from statm_kernels.toolkit import expect_positive
from statm_models.commands.load import load
from statm_models.data.clevrer import report_skipped
from statm_models.data.clip import Videos
from statm_models.data.sources import data_set, splits_of
from statm_models.families.dynamics.model import Dynamics
from statm_models.storage.digests import model_digest, weights_digest
from statm_models.storage.slot_store import STORED, Header, SlotStore, video_digests
from statm_models.tracking.inputs import expect_provided, hint_fields, hints, model_inputs
from statm_models.tracking.tracker import Tracker
from statm_models.util.devices import device_named, inference, reseed
from statm_models.util.prefetch import default_workers, read_ahead
from statm_models.util.progress import tracked

# For questions about what happens next.
EXTRA_FRAMES = 32
PathLike = str | os.PathLike[str]


def extract(
    checkpoint: PathLike,
    out: PathLike,
    *,
    data: PathLike | None = None,
    slots: PathLike | None = None,
    splits: Sequence[str] | None = None,
    batch_size: int | None = None,
    device: str | None = None,
    precision: str = "float32",
    workers: int | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Write a folder of slots. Returns a summary.

    The same call again finishes one that was interrupted, and tries the videos that were unreadable once more.

    A tracker's checkpoint takes `data`. A dynamics model's takes `slots`, and adds 32 predicted frames to each video.
    """
    target, model = device_named(device), load(checkpoint, **overrides or {})
    batch_size = (32 if target.type == "cuda" else 4) if batch_size is None else batch_size
    expect_positive(batch_size=batch_size)
    with inference(target, precision):
        if isinstance(model, Dynamics) and slots is not None and data is None:
            store = _lengthen(model.to(target), SlotStore(slots), Path(out), splits, batch_size)
        elif isinstance(model, Tracker) and data is not None and slots is None:
            sets = {split: data_set(data, split, model.config.size) for split in splits or splits_of(data)}
            workers = default_workers(target) if workers is None else workers
            store = _track(model.to(target), sets, Path(out), batch_size, workers)
        else:
            raise ValueError(
                f"{checkpoint}: holds a {type(model).__name__}; a tracker takes data, and dynamics take slots"
            )
    stored = {split: len(store.rows(split)) for split in store.header.videos}
    skipped = sum(map(len, store.header.videos.values())) - sum(stored.values())
    return {"folder": os.fspath(out), "videos": stored, "skipped": skipped, "shape": list(store.header.shape)}


def _track(model: Tracker, sets: Mapping[str, Videos], out: Path, batch_size: int, workers: int) -> SlotStore:
    config, device, first = model.config, next(model.parameters()).device, next(iter(sets.values()))
    expect_provided(first, hint_fields(config))
    shape = first.frames, first.max_objects + 1 if config.hinted else config.slots, config.dim
    numbers = {split: [videos.number(index) for index in range(len(videos))] for split, videos in sets.items()}
    header = Header(
        source=_source(model, out),
        data="; ".join(videos.description for videos in sets.values()),
        shape=shape,
        observed=shape[0],
        videos=numbers,
        digests={split: video_digests(videos) for split, videos in sets.items()},
    )
    # Noise goes by the video's number, so that its slots do not depend on its batch.
    batch_size = 1 if config.first_slots in ("noise", "gaussian") else batch_size
    with SlotStore.writing(out, header, model) as store:
        for split, videos in sets.items():
            rows = np.flatnonzero(store.state(split) != STORED).tolist()
            read, count = partial(_batch, videos, config, rows, batch_size), math.ceil(len(rows) / batch_size)
            with closing(read_ahead(read, count, workers, device)) as batches:
                for read_rows, batch, failures in tracked(batches, f"Extracting {split}", count):
                    for error in failures.values():
                        report_skipped(ValueError(error))
                    found: dict[int, Tensor | None] = dict.fromkeys(failures)
                    if read_rows:
                        batch = {name: x.to(device, non_blocking=True) for name, x in batch.items()}
                        seeds = [torch.Generator().manual_seed(numbers[split][row]) for row in read_rows]
                        noise = torch.stack([torch.randn(shape, generator=seed) for seed in seeds]).to(device)
                        reseed(numbers[split][read_rows[0]], device)
                        tracks = model.track(batch["video"], noise=noise, **hints(batch, config))
                        found |= zip(read_rows, tracks.slots, strict=True)
                    store.write(split, found)
    return store


def _source(model: Tracker, out: Path) -> str:
    """A model's digest changes when its config gains a field, so a folder begun by this very model keeps its own."""
    if (out / "slots.json").exists():
        header, first = SlotStore(out).header, load(out)
        extended = header.observed != header.shape[0]
        if not extended and first.config == model.config and weights_digest(first) == weights_digest(model):
            return header.source
    return model_digest(model)


def _batch(videos: Videos, config: Any, rows: list[int], batch_size: int, number: int) -> tuple:
    examples, failures = {}, {}
    for row in rows[number * batch_size : (number + 1) * batch_size]:
        try:
            examples[row] = model_inputs(
                videos.read(row, videos.frames, hint_fields(config)).resized(config.size), config
            )
        except ValueError as error:
            if not videos.skips_unreadable:
                raise
            failures[row] = str(error)
    return list(examples), default_collate(list(examples.values())) if examples else {}, failures


def _lengthen(
    model: Dynamics, source: SlotStore, out: Path, splits: Sequence[str] | None, batch_size: int
) -> SlotStore:
    extractor, old, device = load(source.folder), source.header, next(model.parameters()).device
    model.expect_slots_of(extractor, source.folder)
    rows = {split: source.rows(split) for split in splits or old.videos}
    if old.shape[2] != model.config.slot_dim:
        raise ValueError(f"{source.folder}: its slots are {old.shape[2]} wide, and the model's {model.config.slot_dim}")
    header = replace(
        old,
        source=old.source + model_digest(model),
        shape=(old.observed + EXTRA_FRAMES, *old.shape[1:]),
        videos={split: old.videos[split] for split in rows},
        digests={split: old.digests[split] for split in rows if split in old.digests},
    )
    with SlotStore.writing(out, header, extractor) as store:
        for split in rows:
            pending, readable = np.flatnonzero(store.state(split) != STORED), source.state(split) == STORED
            store.write(split, dict.fromkeys(pending[~readable[pending]].tolist()))
            pending = pending[readable[pending]]
            starts = range(0, len(pending), batch_size)
            for some in (
                pending[start : start + batch_size] for start in tracked(starts, f"Extending {split}", len(starts))
            ):
                observed = torch.tensor(source.slots(split)[some, : old.observed]).to(device)
                longer = torch.cat([observed, model.extension(observed, EXTRA_FRAMES)], dim=1)
                store.write(split, dict(zip(some.tolist(), longer, strict=True)))
    return store
