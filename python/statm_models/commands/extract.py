"""`extract`: store the slots of a data set, or lengthen stored slots by a rollout."""

import json
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from statm_kernels.toolkit import expect_positive
from statm_models.commands.load import load_model
from statm_models.commands.overrides import Overrides
from statm_models.commands.save import save
from statm_models.data.annotated.clips import AnnotatedClips
from statm_models.data.clip import ResizeMode, Videos
from statm_models.data.sources import CLIP_FRAMES, data_set, kind_of, splits_of
from statm_models.families.dynamics.model import Dynamics
from statm_models.storage.config import config_of
from statm_models.storage.digests import model_digest, weights_digest
from statm_models.storage.slot_store import STORED, Header, SlotStore, video_digests
from statm_models.tracking.first_masks import annotated_sights, entrances
from statm_models.tracking.inputs import conditioning, conditioning_fields, expect_provided, model_inputs
from statm_models.tracking.streaming import track_frames
from statm_models.tracking.tracker import Tracker, TrackerConfig
from statm_models.training.scoring import Batches, map_batches
from statm_models.util.devices import device_named, inference, reseed
from statm_models.util.files import atomic
from statm_models.util.prefetch import default_workers
from statm_models.util.progress import with_progress

# The frames that a rollout adds, for questions about what happens next.
EXTRA_FRAMES = 32
PathLike = str | os.PathLike[str]


def extract(
    checkpoint: PathLike,
    out: PathLike,
    *,
    data: PathLike | None = None,
    slots: PathLike | None = None,
    splits: Sequence[str] | None = None,
    frames: int | None = None,
    batch_size: int | None = None,
    device: str | None = None,
    precision: str = "float32",
    workers: int | None = None,
    overrides: Overrides | None = None,
) -> dict[str, Any]:
    """Write a folder of slots. Returns a summary.

    The same call again finishes one that was interrupted, and tries the videos that were unreadable once more.

    A tracker's checkpoint takes `data`. A dynamics model's takes `slots`, and adds 32 predicted frames to each video.

    An annotated data set's videos are tracked whole, and stored as clips of so many `frames`, 24 by default.
    """
    target = device_named(device)
    model = load_model(checkpoint, overrides)
    if batch_size is None:
        batch_size = 32 if target.type == "cuda" else 4
    expect_positive(batch_size=batch_size, frames=CLIP_FRAMES if frames is None else frames)
    if frames is not None and (data is None or kind_of(data) != "annotated"):
        raise ValueError("frames applies only to the layouts of DAVIS, YouTube-VOS and YouTube-VIS")
    with inference(target, precision):
        if isinstance(model, Dynamics) and slots is not None and data is None:
            store = _lengthen(model.to(target), SlotStore(slots), Path(out), splits, batch_size)
        elif isinstance(model, Tracker) and data is not None and slots is None:
            sets = {
                split.replace("/", "-"): data_set(data, split, model.config.size, clip_frames=frames or CLIP_FRAMES)
                for split in splits or splits_of(data)
            }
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
    """Store the slots that the model finds in each split's videos."""
    config = model.config
    first = next(iter(sets.values()))
    for videos in sets.values():
        expect_provided(videos, conditioning_fields(config))
    fields = vars(config)
    if config.conditioned:
        slot_count = max(_slots_for_objects(videos, config) for videos in sets.values())
    else:
        slot_count = fields["slots"]
    header = Header(
        source=_source(model, out),
        data="; ".join(videos.description for videos in sets.values()),
        shape=(first.frames, slot_count, fields["dim"]),
        observed=first.frames,
        videos={split: [videos.number(index) for index in range(len(videos))] for split, videos in sets.items()},
        digests={split: video_digests(videos) for split, videos in sets.items()},
    )
    # Random first slots are seeded by the video's number, so that they do not depend on its batch.
    if config.first_slots in ("noise", "gaussian"):
        batch_size = 1
    with SlotStore.writing(out, header, partial(save, model)) as store:
        for split, videos in sets.items():
            if isinstance(videos, AnnotatedClips):
                _track_whole_videos(model, store, split, videos)
            else:
                _track_split(model, store, split, videos, batch_size, workers)
    return store


def _slots_for_objects(videos: Videos, config: TrackerConfig) -> int:
    """How many slots a conditioned model needs for any of the videos."""
    if not isinstance(videos, AnnotatedClips):
        return videos.max_objects + 1
    return max(len(entrances(annotated_sights(video, config.size), config).objects) for video in videos.videos)


def _track_whole_videos(model: Tracker, store: SlotStore, split: str, clips: AnnotatedClips) -> None:
    """A slot keeps its object from one of a video's clips to the next. SPLIT.clips.json says where each is from."""
    config = model.config
    _, slot_count, _ = store.header.shape
    sources = [{"video": clips.videos[window.video].name, "first_frame": window.start} for window in clips.windows]
    with atomic(store.folder / f"{split}.clips.json") as file:
        file.write_text(json.dumps(sources))
    pending = defaultdict(list)  # the rows of each video
    for row in np.flatnonzero(store.state(split) != STORED).tolist():
        pending[clips.windows[row].video].append(row)
    for number, rows in with_progress(pending.items(), f"Extracting {split}", len(pending)):
        video = clips.videos[number]
        conditioning = {}
        if config.conditioned:
            conditioning = entrances(annotated_sights(video, config.size), config, slot_count).by_frame
        reseed(0, next(model.parameters()).device)
        slots = torch.cat([tracks.slots[0] for _, tracks in track_frames(model, video.iter_frames(), conditioning)])
        store.write(split, {row: slots[clips.windows[row].start :][: clips.frames] for row in rows})


def _track_split(model: Tracker, store: SlotStore, split: str, videos: Videos, batch_size: int, workers: int) -> None:
    config = model.config
    device = next(model.parameters()).device
    numbers = store.header.videos[split]

    def track(batch: dict[str, Tensor], rows: list[int]) -> None:
        batch = {name: x.to(device, non_blocking=True) for name, x in batch.items()}
        generators = [torch.Generator().manual_seed(numbers[row]) for row in rows]
        noise = torch.stack([torch.randn(store.header.shape, generator=generator) for generator in generators])
        reseed(numbers[rows[0]], device)
        tracks = model.track(batch["video"], noise=noise.to(device), **conditioning(batch, config))
        store.write(split, dict(zip(rows, tracks.slots, strict=True)))

    pending = np.flatnonzero(store.state(split) != STORED).tolist()
    batches = Batches(
        pending, partial(_read, videos, config, model.resize_mode), default_collate, batch_size, videos.skips_unreadable
    )
    map_batches(
        track,
        batches,
        device=device,
        workers=workers,
        description=f"Extracting {split}",
        on_unreadable=lambda rows: store.write(split, dict.fromkeys(rows)),
    )


def _read(videos: Videos, config: TrackerConfig, resize_mode: ResizeMode, row: int) -> dict[str, Tensor]:
    clip = videos.read(row, videos.frames, conditioning_fields(config))
    return model_inputs(clip.resized(config.size, resize_mode), config)


def _source(model: Tracker, out: Path) -> str:
    """A model's digest changes when its config gains a field, so a folder begun by this very model keeps its own."""
    if (out / "slots.json").exists():
        header = SlotStore(out).header
        stored_model = load_model(out)
        extended = header.observed != header.shape[0]
        if (
            not extended
            and config_of(stored_model) == model.config
            and weights_digest(stored_model) == weights_digest(model)
        ):
            return header.source
    return model_digest(model)


def _lengthen(
    model: Dynamics, source: SlotStore, out: Path, splits: Sequence[str] | None, batch_size: int
) -> SlotStore:
    """Store the slots of `source`, each video's followed by predicted ones."""
    extractor = load_model(source.folder)
    old = source.header
    device = next(model.parameters()).device
    model.expect_slots_of(extractor, source.folder)
    rows = {split: source.rows(split) for split in splits or old.videos}
    _, slot_count, slot_dim = old.shape
    if slot_dim != model.config.slot_dim:
        raise ValueError(f"{source.folder}: its slots are {slot_dim} wide, and the model's {model.config.slot_dim}")
    header = replace(
        old,
        source=old.source + model_digest(model),
        shape=(old.observed + EXTRA_FRAMES, slot_count, slot_dim),
        videos={split: old.videos[split] for split in rows},
        digests={split: old.digests[split] for split in rows if split in old.digests},
    )
    with SlotStore.writing(out, header, partial(save, extractor)) as store:
        for split in rows:
            pending = np.flatnonzero(store.state(split) != STORED)
            readable = source.state(split) == STORED
            store.write(split, dict.fromkeys(pending[~readable[pending]].tolist()))
            pending = pending[readable[pending]]
            starts = range(0, len(pending), batch_size)
            for start in with_progress(starts, f"Extending {split}", len(starts)):
                batch_rows = pending[start : start + batch_size]
                observed = torch.tensor(source.slots(split)[batch_rows, : old.observed]).to(device)
                longer = torch.cat([observed, model.extension(observed, EXTRA_FRAMES)], dim=1)
                store.write(split, dict(zip(batch_rows.tolist(), longer, strict=True)))
    return store
