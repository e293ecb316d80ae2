"""SAVi as one would write it in PyTorch, on the weights of one of our models, channels-last."""

import torch
from torch import Tensor
from torch.nn import functional

from statm_kernels import STATM, BroadcastDecoder, use_backend
from statm_kernels.diagnostics.bench.suites.block_rivals import KVCache, growing_step
from statm_kernels.diagnostics.bench.suites.plain import with_torch_linears
from statm_kernels.diagnostics.bench.suites.slot_attention import usual
from statm_kernels.diagnostics.rivals import einsum
from statm_kernels.layers.conv import Conv
from statm_models.families.savi.initial_slots import BoxSlots
from statm_models.families.savi.model import SAVi


class PlainSAVi:
    """The rival. `compiled` compiles the encoder and the decoder; the loop between them is under 2% of the time."""

    def __init__(self, model: SAVi, compiled: bool) -> None:
        model = with_torch_linears(model)
        self.model = model
        self._encode = torch.compile(model.encoder, dynamic=False) if compiled else model.encoder
        self._loss = torch.compile(self._decoded_loss, dynamic=False) if compiled else self._decoded_loss
        self._labels = torch.compile(self._decoded_labels, dynamic=False) if compiled else self._decoded_labels

    def loss(self, video: Tensor, boxes: Tensor, target: Tensor) -> Tensor:
        """The squared error per clip. `video` and `target` are [B, T, channels, size, size], `boxes` [B, N - 1, 4]."""
        return self._loss(self._slots(video, boxes), target)

    def labels(self, video: Tensor, boxes: Tensor) -> Tensor:
        """Each pixel's slot, [B, T, size, size]."""
        return self._labels(self._slots(video, boxes))

    def _slots(self, video: Tensor, boxes: Tensor) -> Tensor:
        model = self.model
        block = model.predictor
        assert isinstance(block, STATM)
        assert isinstance(model.initial_slots, BoxSlots)
        cache: KVCache | None = None
        corrected: list[Tensor] = []
        with use_backend("reference"):  # which leaves the encoder to torch's own ops
            frames = self._encode(video)
        predicted = model.initial_slots.mlp(functional.pad(boxes, (0, 0, 1, 0)))
        for features in frames.unbind(1):
            (slots,) = usual(model.corrector, predicted, features)
            corrected.append(slots)
            if block.fusion == "none":
                with use_backend("reference"):
                    predicted, _ = block(slots)
            else:
                predicted, cache = growing_step(block, einsum, slots, cache)
        return torch.stack(corrected, dim=1)

    def _decoded(self, slots: Tensor) -> Tensor:
        """Each slot's mask logit and image, [B, T, N, size, size, 1 + channels]."""
        decoder = self.model.decoder
        assert isinstance(decoder, BroadcastDecoder)
        positions = decoder.position.project(decoder.position.grid)
        x = (slots.flatten(0, 2)[:, None, None] + positions).permute(0, 3, 1, 2)
        for conv, stride in zip(decoder.convs, decoder.strides, strict=True):
            assert isinstance(conv, Conv)
            if stride == 1:
                x = functional.conv2d(x, conv.weight, conv.bias, padding=2).relu()
            else:
                weight = conv.weight.flip(2, 3).transpose(0, 1)
                x = functional.conv_transpose2d(x, weight, conv.bias, stride=2, padding=1)[:, :, :-1, :-1].relu()
        return decoder.readout(x.permute(0, 2, 3, 1)).unflatten(0, slots.shape[:3])

    def _decoded_loss(self, slots: Tensor, target: Tensor) -> Tensor:
        decoded = self._decoded(slots).float()
        masks = decoded[..., :1].softmax(dim=2)
        mixed = (masks * decoded[..., 1:]).sum(dim=2)
        return (mixed.movedim(4, 2) - target).square().sum() / len(slots)

    def _decoded_labels(self, slots: Tensor) -> Tensor:
        return self._decoded(slots)[..., 0].max(dim=2).indices
