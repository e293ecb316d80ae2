"""SAVi as one would write it in PyTorch, on the weights of one of our models, channels-last."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bench.suites.block_rivals import growing_step
from bench.suites.slot_attention import usual
from statm_kernels import use_backend
from statm_kernels.diagnostics.rivals import einsum


class PlainSAVi:
    """Compiled, the encoder and the decoder are; the loop between them is under 2% of the time."""

    def __init__(self, model: Any, compiled: bool) -> None:
        self.model = model
        prepare: Callable = (lambda part: torch.compile(part, dynamic=False)) if compiled else lambda part: part
        self._encode, self._loss, self._labels = map(prepare, (model.encoder, self._decoded_loss, self._decoded_labels))

    def loss(self, video: Tensor, boxes: Tensor, target: Tensor) -> Tensor:
        return self._loss(self._slots(video, boxes), target)

    def labels(self, video: Tensor, boxes: Tensor) -> Tensor:
        return self._labels(self._slots(video, boxes))

    def _slots(self, video: Tensor, boxes: Tensor) -> Tensor:
        model, cache = self.model, ()
        found: list[Tensor] = []
        with use_backend("reference"):  # which leaves the encoder to torch's own ops
            frames = self._encode(video)
        predicted = model.initial_slots.mlp(functional.pad(boxes, (0, 0, 1, 0)))
        for features in frames.unbind(1):
            found += usual(model.corrector, predicted, features)
            if model.predictor.fusion == "none":
                with use_backend("reference"):
                    predicted, _ = model.predictor(found[-1])
            else:
                predicted, cache = growing_step(model.predictor, einsum, found[-1], cache)
        return torch.stack(found, dim=1)

    def _decoded(self, slots: Tensor) -> Tensor:
        """[B, T, N, size, size, 1 + channels]."""
        decoder = self.model.decoder
        x = (slots.flatten(0, 2)[:, None, None] + decoder.position.project(decoder.position.grid)).permute(0, 3, 1, 2)
        for conv, stride in zip(decoder.convs, decoder.strides, strict=True):
            if stride == 1:
                x = functional.conv2d(x, conv.weight, conv.bias, padding=2).relu()
            else:
                weight = conv.weight.flip(2, 3).transpose(0, 1)
                x = functional.conv_transpose2d(x, weight, conv.bias, 2, 1)[:, :, :-1, :-1].relu()
        return decoder.readout(x.permute(0, 2, 3, 1)).unflatten(0, slots.shape[:3])

    def _decoded_loss(self, slots: Tensor, target: Tensor) -> Tensor:
        decoded = self._decoded(slots).float()
        mixed = (decoded[..., :1].softmax(dim=2) * decoded[..., 1:]).sum(dim=2)
        return (mixed.movedim(4, 2) - target).square().sum() / len(slots)

    def _decoded_labels(self, slots: Tensor) -> Tensor:
        return self._decoded(slots)[..., 0].max(dim=2).indices
