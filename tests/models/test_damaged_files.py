"""Fuzzing: a damaged file is read, or refused by name, and in bounded memory."""

import io
import json
import os
import pickle
import random
import resource
import shutil
import warnings
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch

import statm_models
from tests.support.backbones import shared_tiny_vit
from tests.support.checkpoints import with_header
from tests.support.recorded import CLEVRER, DATA, SMALL_FLAX
from tests.support.shards import FIRST_SHARD, framed
from tests.support.small_models import (
    SMALL_ALOE,
    SMALL_DYNAMICS,
    SMALL_EXTRACTOR,
    SMALL_SAVI,
    SMALL_SLOTCONTRAST,
    SMALL_STEVE,
    SMALL_STKET,
)
from tests.support.stket import released_state, write_detections

msgpack = pytest.importorskip("msgpack")
from statm_models.data import action_genome, clevrer  # noqa: E402
from statm_models.data.movi import MOVi  # noqa: E402
from statm_models.data.tfrecord import list_records  # noqa: E402
from statm_models.families.aloe.questions import Questions  # noqa: E402
from statm_models.families.stket.given_boxes import read_boxes  # noqa: E402
from statm_models.families.stket.task import SceneFiles  # noqa: E402
from statm_models.storage.slot_store import Header, SlotStore  # noqa: E402
from statm_models.training.run_folder import RunFolder  # noqa: E402

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 25))
JUNK_NUMBERS = [-1, 0, 1, 10**5, 2**31, 10**12, 10**400, 0.5, float("nan"), float("inf")]
JUNK = [None, True, *JUNK_NUMBERS, "", "x", [], [[]], {}, [0] * 99]
MEMORY_LIMIT_KB = 512 * 1024
SMALL_MODELS = {
    "statm_savi_small": SMALL_SAVI,
    "statm_steve": SMALL_STEVE,
    "statm_savi_clevrer": SMALL_EXTRACTOR,
    "statm_slotcontrast": SMALL_SLOTCONTRAST | {"backbone": shared_tiny_vit()},
    "statm_dynamics": SMALL_DYNAMICS | {"size": 16, "decoder_dim": 4},
    "aloe": SMALL_ALOE,
    "stket": SMALL_STKET,
}


def damaged_bytes(data, rng):
    """Overwrite, insert or cut bytes at a few places."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        near = min(len(data), 10 ** rng.randint(1, 8))  # headers lie at either end
        at = rng.choice([rng.randint(0, near), len(data) - rng.randint(0, near)])
        new = rng.choice([rng.randbytes(1), rng.randbytes(4), b"\xff" * 4, b"\x7f", b"\0", b"9", b"[" * 5000])
        end = rng.choice([at + len(new)] * 6 + [at, at + 50, len(data)])  # mostly, the length stays
        data[at:end] = new
    return bytes(data)


def damaged_tree(tree, rng):
    """Delete one entry of nested dicts and lists, or replace it with junk."""
    if not isinstance(tree, dict | list) or not tree or rng.random() < 0.05:
        return rng.choice(JUNK)
    tree = tree.copy()
    key = rng.choice(list(tree)) if isinstance(tree, dict) else rng.randrange(len(tree))
    if rng.random() < 0.05:
        del tree[key]
    else:
        tree[key] = damaged_tree(tree[key], rng)
    return tree


def damaged_json(data, rng):
    if rng.random() < 0.2:
        return damaged_bytes(data, rng)
    return json.dumps(damaged_tree(json.loads(data), rng)).encode()


def damaged_arrays(arrays, rng):
    """Drop one array, or change its shape, dtype or values."""
    arrays = dict(arrays)
    name = rng.choice(list(arrays))
    x = np.asarray(arrays.pop(name))
    changes = [
        x[None],
        x.ravel(),
        x.ravel()[:0],
        x.T,
        x.astype(bool),
        x.astype(">f8"),
        -x,
        x * 99,
        np.zeros(10**5),
        np.array(3),
    ]
    return arrays | rng.choice([{}, *({name: each} for each in changes)])


class Target(NamedTuple):
    """An intact file, and how to read and to damage it."""

    file: Path
    read: Callable
    damage: Callable = damaged_bytes  # from the file's bytes and a random generator to new bytes


TARGETS = {}


def target(*variants):
    """Register a function that makes a `Target` from (variant, folder, movi), once for each variant."""

    def register(make):
        for variant in variants or [""]:
            TARGETS[f"{make.__name__} {variant}".strip()] = (make, variant)
        return make

    return register


@target("framing", "record", "info")
def shard(part, folder, movi):
    shutil.copytree(movi / "movi_a/128x128/1.0.0", folder, dirs_exist_ok=True)
    payload = list_records(folder / FIRST_SHARD)[0].read()

    def read():
        MOVi(folder, "train").read(0, 2, MOVi.provides)

    def near_a_key(_, rng):
        at = payload.index(rng.choice([b"video", b"depth", b"backward_flow", b"bboxes", b"bbox_frames", b"metadata/"]))
        return framed(payload[:at] + damaged_bytes(payload[at : at + 200], rng)[:200] + payload[at + 200 :]) * 2

    if part == "info":
        return Target(folder / "dataset_info.json", read, damaged_json)
    return Target(folder / FIRST_SHARD, read, damaged_bytes if part == "framing" else near_a_key)


@target("bytes", *SMALL_MODELS)
def checkpoint(preset, folder, movi):
    file = folder / "model.safetensors"
    name = "aloe" if preset == "bytes" else preset
    model = statm_models.create(name, **SMALL_MODELS[name])
    statm_models.save(model, file)
    whole = shutil.copy(file, folder / "whole")
    config = json.loads(json.dumps(asdict(model.config)))

    def in_config(_, rng):
        field = rng.choice(list(config))
        return with_header(whole, config={field: damaged_tree(config[field], rng)})

    def read():
        loaded = statm_models.load(file)
        if preset == "bytes":  # whatever passes the checksum is unharmed
            assert loaded.config == model.config
            torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)

    return Target(file, read, damaged_bytes if preset == "bytes" else in_config)


@target("bytes", "shapes")
def flax(part, folder, movi):
    def reshaped(tree, rng):
        if isinstance(tree, dict):
            key = next((key for key in ("optimizer", "target") if key in tree), rng.choice(list(tree)))
            return tree | {key: reshaped(tree[key], rng)}
        shape, _, _ = msgpack.unpackb(tree.data)
        x = damaged_arrays({"": np.ones(shape)}, rng).get("", np.ones(1)).astype("<f4")
        return msgpack.ExtType(1, msgpack.packb([x.shape, "float32", x.tobytes()]))

    def in_shapes(data, rng):
        return msgpack.packb(reshaped(msgpack.unpackb(data), rng))

    file = Path(shutil.copy(SMALL_FLAX, folder))
    return Target(file, lambda: statm_models.load(file), damaged_bytes if part == "bytes" else in_shapes)


@target("bytes", "shapes")
def released_stket(part, folder, movi):
    file = folder / "model_1.tar"
    state = released_state(statm_models.create("stket", **SMALL_STKET))
    torch.save({"state_dict": state}, file)

    def reshaped(_, rng):
        arrays = damaged_arrays({name: x.numpy() for name, x in state.items()}, rng)
        tensors = {name: torch.tensor(np.array(x, np.float32)) for name, x in arrays.items()}
        torch.save({"state_dict": tensors}, buffer := io.BytesIO())
        return buffer.getvalue()

    return Target(file, lambda: statm_models.load(file), damaged_bytes if part == "bytes" else reshaped)


@target("objects", "persons", "entries")
def annotations(part, folder, movi):
    shutil.copytree(DATA / "action_genome/annotations", folder / "annotations")

    def read():
        action_genome._read.cache_clear()
        action_genome.read_split(folder, "train", True)

    def in_entries(data, rng):
        return pickle.dumps(damaged_tree(pickle.loads(data), rng), 3)

    file = folder / (action_genome.PERSONS_FILE if part == "persons" else action_genome.OBJECTS_FILE)
    return Target(file, read, in_entries if part == "entries" else damaged_bytes)


@target("bytes", "arrays")
def detections(part, folder, movi):
    config = statm_models.create("stket", **SMALL_STKET).config
    write_detections(folder / "train", config, [(2, 1, 2)])
    file = folder / "train/0.npz"

    def in_arrays(data, rng):
        np.savez(buffer := io.BytesIO(), **damaged_arrays(np.load(io.BytesIO(data)), rng))
        return buffer.getvalue()

    return Target(
        file,
        lambda: SceneFiles([file], config, "", "").example(0, None),
        damaged_bytes if part == "bytes" else in_arrays,
    )


def write_slots(folder):
    extractor = statm_models.create("savi_clevrer", **SMALL_EXTRACTOR)
    header = Header("", "CLEVRER train, 1 videos", (128, 3, 8), 128, {"train": [0]})
    with SlotStore.writing(folder / "slots", header, lambda path: statm_models.save(extractor, path)) as store:
        store.write("train", {0: torch.zeros(128, 3, 8)})
    return store.folder


@target("slots.json", "train.npy", "train.state.npy")
def slots(name, folder, movi):
    def read():
        store = SlotStore(folder / "slots")
        for row in store.rows("train").values():
            store.read("train", row, slice(4))

    return Target(write_slots(folder) / name, read, damaged_json if name.endswith("json") else damaged_bytes)


@target("annotation_00000.json", "proposal_00000.json", "train.json")
def clevrer_file(name, folder, movi):
    file = Path(shutil.copy(next(CLEVRER.rglob(name)), folder))
    stored = write_slots(folder)
    config = statm_models.create("aloe", **SMALL_ALOE | {"slot_count": 3, "slot_dim": 8}).config

    def ask():
        questions = Questions(folder, stored, "train", config, statm_models.load)
        questions.collate([questions.example(index) for index in range(len(questions))])

    readers = {
        "annotation_00000.json": lambda: clevrer.entrances(folder, 0),
        "proposal_00000.json": lambda: clevrer.true_ids(file, 0, 128, 4),
        "train.json": ask,
    }
    return Target(file, readers[name], damaged_json)


@target()
def run_record(_, folder, movi):
    RunFolder(folder).record({"steps": 3})
    return Target(folder / "run.json", lambda: RunFolder(folder).expect({"steps": 3}), damaged_json)


@target()
def given_boxes(_, folder, movi):
    file = folder / "boxes.json"
    config = statm_models.create("stket", **SMALL_STKET).config
    file.write_text(json.dumps([{"frame": 0, "box": [1, 2, 30, 40], "label": name} for name in ("person", "cup")]))
    return Target(file, lambda: read_boxes(file, config), damaged_json)


def peak_memory_kb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


@pytest.mark.parametrize("name", TARGETS)
def test_a_damaged_file_is_read_or_named(name, movi, tmp_path):
    make, variant = TARGETS[name]
    file, read, damage = make(variant, tmp_path, movi)
    read()
    whole = file.read_bytes()
    refusals = []
    peak_before = peak_memory_kb()
    for seed in range(ROUNDS):
        file.write_bytes(damage(whole, random.Random(seed)))
        try:
            with warnings.catch_warnings(action="ignore"):
                read()
        except (ValueError, OSError) as error:
            refusals.append(str(error))
    assert refusals
    assert [message for message in refusals if str(tmp_path) not in message or len(message) > 2000] == []
    assert peak_memory_kb() - peak_before < MEMORY_LIMIT_KB


def test_a_pickles_numbering_cannot_claim_memory(tmp_path):
    (tmp_path / "a.pkl").write_bytes(b"\x80\x03]r\xff\xff\xff\x7f.")
    with pytest.raises(ValueError, match="numbers more objects"):
        action_genome.read_pickle(tmp_path / "a.pkl")
