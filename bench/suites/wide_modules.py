"""Training steps of the layers and models that the suites `wide` and `families` time."""

import json
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bench.stket import example_video
from statm_kernels import STATM, TimeSpaceAttention
from statm_kernels.diagnostics.bench.suite import Contest
from statm_kernels.diagnostics.bench.suites.training_step import TrainingStep, loss_and_grads
from statm_kernels.diagnostics.timing import Call
from statm_models import create
from statm_models.families.aloe.model import Aloe, Sequences
from statm_models.families.slotcontrast.contrast import contrast_loss
from statm_models.families.slotcontrast.model import SlotContrast


def _loss_over_frames(layer: nn.Module, clip: Tensor) -> Tensor:
    memory = None
    outputs = []
    for slots in clip.unbind(1):
        out, memory = layer(slots, memory)
        outputs.append(out)
    return torch.stack(outputs).square().sum()


def block(build: Callable[..., STATM]) -> TrainingStep:
    """A variant of the block, from `build(capacity=...)`, over three frames."""
    return TrainingStep(build(capacity=3), _loss_over_frames, [torch.randn(20, 3, 13, 128)])


def attention() -> TrainingStep:
    """The attention layer alone, over three frames."""
    return TrainingStep(TimeSpaceAttention(120, 5, capacity=3), _loss_over_frames, [torch.randn(20, 3, 13, 120)])


def _total(losses: Mapping[str, Tensor]) -> Tensor:
    return torch.stack(list(losses.values())).sum()


def extractor(examples: int, frames: int, **overrides: Any) -> TrainingStep:
    """CLEVRER's slot extractor."""
    model = create("statm_savi_clevrer", **overrides)
    video = torch.rand(examples, frames, 3, model.config.size, model.config.size)
    return TrainingStep(model, lambda model, video: _total(model.losses(video, check_range=False)), [video])


def steve(examples: int, frames: int, **overrides: Any) -> TrainingStep:
    """STATM-STEVE."""
    model = create("statm_steve", **overrides)
    video = torch.rand(examples, frames, 3, model.config.size, model.config.size)
    return TrainingStep(
        model, lambda model, video: _total(model.losses(video, temperature=1.0, check_range=False)), [video]
    )


def slotcontrast(examples: int, frames: int, **overrides: Any) -> TrainingStep:
    """STATM-SlotContrast from cached features. Its backbone never runs, so a random one spares the download."""
    import timm

    def loss(model: SlotContrast, features: Tensor) -> Tensor:
        slots = model.track_features(features).slots
        return model.feature_loss(slots, features) + 0.5 * contrast_loss(slots, temperature=0.1)

    architecture = "vit_small_patch14_dinov2"
    with tempfile.TemporaryDirectory() as folder:
        vit = timm.create_model(architecture, depth=1)
        described = {"architecture": architecture, "model_args": {"depth": 1}, "pretrained_cfg": {"num_classes": 0}}
        Path(folder, "config.json").write_text(json.dumps(described))
        torch.save(vit.state_dict(), Path(folder, "pytorch_model.bin"))
        model = create("statm_slotcontrast", backbone=folder, **overrides)
    features = torch.randn(examples, frames, model.encoder.side**2, model.encoder.backbone.dim)
    return TrainingStep(model, loss, [features])


def dynamics(examples: int, frames: int, **overrides: Any) -> TrainingStep:
    """The STATM dynamics model, which predicts `frames` steps of 7 slots. It has no decoder."""
    model = create("statm_dynamics", size=None, **overrides)
    clip = torch.randn(examples, model.config.capacity + frames, 7, model.config.slot_dim)
    return TrainingStep(model, lambda model, clip: _total(model.losses(clip)), [clip])


def stket(examples: int, frames: int, **overrides: Any) -> TrainingStep:
    """STKET, on videos with two objects in each frame. As in training, they stay on the host."""
    model = create("stket", **overrides)
    videos, targets = zip(*(example_video(model.config, (2,) * frames) for _ in range(examples)), strict=True)
    # The rest of it groups the pairs in NumPy.
    parts = ("pairs", "skel", "skel_knowledge", "tkel", "tkel_knowledge", "sta")
    return TrainingStep(
        model, lambda model: _total(model.losses(videos, targets)), [], capturable=False, compiled_parts=parts
    )


def _unmodified_encoder(model: Aloe, tokens: Tensor, padding: Tensor) -> Tensor:
    return model.encoder(tokens, src_key_padding_mask=padding)[:, 0].square().sum()


def aloe(dtype: str, device: torch.device, compiled: bool, examples: int, frames: int, **overrides: Any) -> Contest:
    """Aloe on questions of two choices. Its rival is `nn.TransformerEncoder` alone, on as many tokens."""
    torch.manual_seed(0)
    model = create("aloe", frames=frames, **overrides).to(device)
    question = torch.arange(2 * examples, device=device) // 2
    is_word = torch.arange(32, device=device) < 10 + 2 * (question[:, None] % 6)
    words = torch.randint(1, 50, is_word.shape, device=device) * is_word
    slots = torch.randn(examples, frames, model.config.slot_count, model.config.slot_dim, device=device)
    sequences = Sequences(slots, words, question, question % 6 > 2)
    answers = question % 2
    tokens = model.positions.detach().repeat(len(words), 1, 1).normal_()
    padding = nn.functional.pad(words == 0, (tokens.shape[1] - words.shape[1], 0))  # the words come last
    forms: dict[str, Callable[[], Tensor]] = {
        "ours": lambda: _total(model.losses(sequences, answers)),
        "unmodified": partial(_unmodified_encoder, model, tokens, padding),
    }
    if compiled:
        forms["compiled unmodified"] = partial(
            torch.compile(_unmodified_encoder, dynamic=False), model, tokens, padding
        )
    calls: dict[str, Call] = {name: partial(loss_and_grads, model, form, dtype) for name, form in forms.items()}
    return Contest(calls, necessary_bytes=tokens.nbytes)
