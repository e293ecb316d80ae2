"""Training steps of modules that have no rival written out. Theirs is the reference backend, eager and compiled."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bench.stket import example_video
from bench.suite import Contest
from bench.suites.plain import with_torch_linears
from statm_kernels import STATM, BroadcastDecoder, TimeSpaceAttention, use_backend
from statm_kernels.diagnostics.timing import Call
from statm_models import create
from statm_models.families.aloe.model import Aloe, Sequences


class TrainingStep(NamedTuple):
    """A module, and how to get a loss from it."""

    module: nn.Module
    loss: Callable[..., Tensor]  # called as `loss(module, *inputs)`
    inputs: list[Tensor]
    capturable: bool = True  # in a CUDA graph
    compiled_parts: tuple[str, ...] = ()  # the submodules that the compiled rival compiles, if not the whole loss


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


def decoder(size: int, hidden: int) -> TrainingStep:
    """The broadcast decoder, for images of `size` pixels a side, with `hidden` channels."""

    def loss(layer: BroadcastDecoder, slots: Tensor, target: Tensor) -> Tensor:
        return layer.squared_error(slots, target)[0]

    slots = torch.randn(3, 9, 80)
    target = torch.rand(3, 3, size, size)
    return TrainingStep(BroadcastDecoder(80, size, hidden=hidden), loss, [slots, target])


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
    calls: dict[str, Call] = {name: partial(_loss_and_grads, model, form, dtype) for name, form in forms.items()}
    return Contest(calls, necessary_bytes=tokens.nbytes)


def _loss_and_grads(module: nn.Module, loss: Callable[[], Tensor], dtype: str) -> tuple[Tensor, ...]:
    leaves = list(module.parameters())
    with torch.autocast(leaves[0].device.type, torch.bfloat16, enabled=dtype == "bfloat16"):
        total = loss()
    return total, *torch.autograd.grad(total, leaves, materialize_grads=True)


def contest(build: Callable[[], TrainingStep], dtype: str, device: torch.device, compiled: bool) -> Contest:
    """The step that `build` gives, on our backend and on the reference."""
    torch.manual_seed(0)
    step = build()
    module = step.module.to(device)
    inputs = [x.to(device) for x in step.inputs]

    def call_of(module: nn.Module, loss: Callable[..., Tensor]) -> Call:
        return partial(_loss_and_grads, module, partial(loss, module, *inputs), dtype)

    calls = {"ours": call_of(module, step.loss), "reference": use_backend("reference")(call_of(module, step.loss))}
    if compiled:
        rival = with_torch_linears(module)
        for name in step.compiled_parts:
            rival.get_submodule(name).compile(dynamic=False)
        loss = step.loss if step.compiled_parts else torch.compile(step.loss, dynamic=False)
        calls["compiled reference"] = use_backend("reference")(call_of(rival, loss))
    necessary_bytes = sum(x.nbytes for x in (*inputs, *module.parameters()))
    return Contest(calls, necessary_bytes=necessary_bytes, ungraphed=() if step.capturable else tuple(calls))
