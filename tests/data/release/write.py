"""Wrote the files beside it, with the package as it was at commit f818144. They must never be written again.

Paths are relative to a copy of this folder that also holds `clevrer` and `h264.mp4`, from the folder above.
"""

import inspect
import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch

import statm_models
from statm_kernels import STATM

HERE = Path(__file__).parent
STEPS, STOPPED_AT = 4, 2

_SAVI = {"size": 16, "dim": 8, "qkv_dim": 8, "mlp_dim": 8, "corrector_qkv_dim": 8, "decoder_dim": 4}
_SAVI |= {"encoder_layers": [[4, 4, 4]], "encoder_mlp_dim": 8}
_STEVE = {"size": 16, "slots": 3, "dim": 8, "slot_mlp_dim": 8, "cnn_dim": 4, "model_dim": 8, "vocabulary": 8}
_STEVE |= {"decoder_blocks": 1, "decoder_heads": 2}
_EXTRACTOR = {"size": 16, "slots": 3, "dim": 8, "cnn_dim": 4, "feature_dim": 8, "slot_mlp_dim": 8, "decoder_dim": 4}
_DYNAMICS = {"dim": 8, "heads": 2, "mlp_dim": 8, "layers": 1, "horizon": 2, "slots": "slots"}
_ALOE = {"embedding_dim": 2, "heads": 2, "mlp_dim": 8, "layers": 1, "answer_dim": 8, "frames": 3, "slots": "slots"}
_STKET = {"feature_dim": 6, "union_channels": 2, "part_dim": 4, "embedding_dim": 2, "heads": 2, "ffn_dim": 8}
_STKET |= {"mask_channels": [2, 2], "classifier_dims": [4, 4], "knowledge_dims": [4], "object_classes": 4}
_STKET |= {"predicates": [2, 2, 2], "not_contacting": None, "skel_layers": 1, "tkel_layers": 1, "sta_layers": 1}

# By the run's folder: the preset, the data and the overrides.
RUNS = {
    "shapes": ("statm_savi_tiny", "builtin:shapes", _SAVI | {"box_mlp_dim": 8}),
    # With no boxes, box_mlp_dim has no effect, which the release accepted.
    "own_video": ("statm_savi_tiny", "h264.mp4", _SAVI | {"box_mlp_dim": 8}),
    "extractor": ("statm_savi_clevrer", "clevrer", _EXTRACTOR),
    "dynamics": ("statm_dynamics", "clevrer", _DYNAMICS),
    # At this burn-in and stride, the release chose other clips than SlotFormer does.
    "dynamics_long_burn_in": ("slotformer", "clevrer", _DYNAMICS | {"capacity": 12, "stride": 3}),
    "aloe": ("aloe", "clevrer", _ALOE),
    "stket": ("stket", "detections", _STKET),
}


def train(name, **how):
    preset, data, overrides = RUNS[name]
    settings = {"steps": STEPS, "batch_size": 2, "learning_rate": 0.01}
    return statm_models.train(preset, data, Path("runs", name), device="cpu", **settings, **overrides, **how)


def extract(out):
    return statm_models.extract("checkpoints/extractor.safetensors", out, data="clevrer", device="cpu")


def extract_movi(movi, out):
    return statm_models.extract("checkpoints/savi.safetensors", out, data=movi, splits=["validation"], device="cpu")


def drawn(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


def detections():
    """Three frames, each with a person and two objects."""
    labels = torch.tensor([1, 2, 3] * 3)
    pairs = torch.tensor([[3 * frame, 3 * frame + other] for frame in range(3) for other in (1, 2)])
    corners = 200 * drawn(9, 2)
    boxes = torch.cat([corners, corners + 50], dim=1)
    return statm_models.Detections(drawn(9, 6), drawn(6, 2, 7, 7), boxes, torch.arange(9) // 3, labels, pairs)


@torch.no_grad()
def output(family, model):
    torch.manual_seed(0)
    video = drawn(1, 3, 3, 16, 16)
    if family == "savi":
        return model(video, torch.tensor([[[0.1, 0.2, 0.5, 0.6]]])).masks
    if family in ("steve", "extractor"):
        return model(video).masks
    if family == "dynamics":
        return model.decode(model.rollout(drawn(1, 6, 3, 8), 2))[1]
    if family == "aloe":
        question = torch.zeros(1, dtype=torch.int64)
        return model(
            inspect.getmodule(model).Sequences(drawn(1, 3, 3, 8), torch.arange(1, 33)[None], question, question > 0)
        )[0]
    return model(detections()).scores


def block():
    return STATM(dim=8, heads=2, qkv_dim=8, mlp_dim=8, capacity=3).eval()


def add_data(folder):
    shutil.copytree(HERE.parent / "clevrer", folder / "clevrer")
    shutil.copy(HERE.parent / "videos/h264.mp4", folder)


def _write_runs(names):
    """Each is trained to its end for its losses, and then cut back to its first checkpoint."""
    losses = {}
    for name in names:
        run = train(name, checkpoint_every=STOPPED_AT)
        losses[name] = run.loss
        family = {"shapes": "savi"}.get(name, name)
        if name not in ("own_video", "dynamics_long_burn_in"):
            shutil.copy(run.checkpoint, f"checkpoints/{family}.safetensors")
        for entry in run.folder.iterdir():
            if entry.name not in ("run.json", f"checkpoint-{STOPPED_AT:07}.safetensors"):
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    return losses


def _write_all():
    Path("checkpoints").mkdir()
    Path("detections/train").mkdir(parents=True)
    for number in range(5):
        targets = torch.eye(2)[(torch.arange(18) // (number + 1)) % 2].view(6, 6)
        arrays = detections().tensors() | {"targets": targets}
        np.savez(f"detections/train/{number}.npz", **{name: x.numpy() for name, x in arrays.items()})
    losses = _write_runs(["shapes", "own_video", "extractor", "stket"])
    extract("slots")
    losses |= _write_runs(["dynamics", "dynamics_long_burn_in", "aloe"])
    Path("last_losses.json").write_text(json.dumps(losses, indent=1) + "\n")

    torch.manual_seed(0)
    statm_models.save(statm_models.create("statm_steve", **_STEVE), "checkpoints/steve.safetensors")
    shutil.unpack_archive(HERE.parent / "movi_a.tar.xz", "movi")
    extract_movi("movi", "movi_slots")
    files = sorted(Path("checkpoints").iterdir())
    outputs = {file.stem: output(file.stem, statm_models.load(file)).numpy() for file in files}
    torch.save(statm_models.load("checkpoints/savi.safetensors").state_dict(), "savi_state_dict.pt")

    layer, memory = block(), None
    with torch.no_grad():
        for slots in drawn(4, 1, 3, 8):
            _, memory = layer(slots, memory)
        torch.save(layer.state_dict(), "block_state_dict.pt")
        torch.save(memory, "ring_memory.pt")
        outputs["block"] = layer(drawn(1, 3, 8), memory)[0].numpy()
    np.savez_compressed("outputs.npz", **outputs)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        add_data(Path(work))
        os.chdir(work)
        _write_all()
        shutil.copytree(
            work, HERE, ignore=shutil.ignore_patterns("clevrer", "h264.mp4", "movi", ".lock"), dirs_exist_ok=True
        )
