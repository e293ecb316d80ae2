"""The folded mixture's forward and backward pass on one chunk, without autograd.

Shapes: S patches of all the chunk's frames, N slots, H a hidden layer's width, C channels. A hidden layer is a matrix
[S * N, H], in which a patch's slots are neighbours, so that mixing them is a batched matmul.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from statm_kernels.ops.mlp_mixture.chunks import Chunk
from statm_kernels.ops.mlp_mixture.folded import Folded
from statm_kernels.ops.mlp_mixture.torch_matmuls import TorchMatmuls, relu_backward_
from statm_kernels.runtime import backend


class Saved(NamedTuple):
    """What a chunk keeps for its backward pass. The first hidden layer is only a sum, and is never kept."""

    masks: Tensor  # [S, N]
    mixed: Tensor | None  # [S, H], the output layer's input; None without features
    hidden: Sequence[Tensor | None]  # the outputs of `Folded.hidden`; None for one that is computed again


class ChunkPasses:
    """The passes over any chunk of one call. Autocast must be off."""

    def __init__(self, folded: Folded) -> None:
        self.folded = folded.in_compute_dtype()
        self.matmuls = _matmuls_type(self.folded)(self.folded)
        self.slots = folded.slot_terms.shape[1]

    def forward(self, chunk: Chunk, masks: Tensor, features: Tensor | None, training: bool) -> Saved:
        """Write the chunk's part of `masks`, [F, N, P], and of `features`, [F, P, C]."""
        hidden: list[Tensor | None] = []
        x = self._first_hidden(chunk)
        for index in range(len(self.folded.hidden)):
            x = self.matmuls.hidden(index, x)
            is_last = index == len(self.folded.hidden) - 1
            hidden.append(x if training and (chunk.keeps_last or not is_last) else None)

        logits = (x @ self.folded.logit_weight).view(-1, self.slots)
        own_masks = logits.softmax(dim=1, dtype=masks.dtype)
        place = masks[chunk.frames, :, chunk.patches].mT
        place.copy_(own_masks.view(place.shape))
        if features is None:
            return Saved(own_masks, None, hidden)
        mixed = torch.bmm(own_masks.to(x.dtype)[:, None], self._by_patch(x)).squeeze(1)
        self.matmuls.output(mixed, out=features[chunk.frames, chunk.patches].flatten(0, 1))
        return Saved(own_masks, mixed, hidden)

    def backward(
        self, chunk: Chunk, saved: Saved, grad_masks: Tensor | None, grad_features: Tensor | None, totals: Folded
    ) -> None:
        """Add the chunk's share to the gradients `totals`. An empty one among them is not wanted."""
        grad = self._backward_through_mixing(chunk, saved, grad_masks, grad_features, totals)
        for index in reversed(range(len(self.folded.hidden))):
            x = self._hidden_input(chunk, saved, index)
            total = totals.hidden[index]
            if total.weight.numel():
                self.matmuls.add_hidden_weight_grad(total.weight, grad, x)
            _add_sum(total.bias, grad, dims=(0,))
            grad = self.matmuls.hidden_input_grad(index, grad, x)

        frame_count = chunk.frames.stop - chunk.frames.start
        grad = self._by_patch(grad).unflatten(0, (frame_count, -1))
        _add_sum(totals.slot_terms[chunk.frames], grad, dims=(1,))
        _add_sum(totals.position_terms[chunk.patches], grad, dims=(0, 2))

    def _backward_through_mixing(
        self, chunk: Chunk, saved: Saved, grad_masks: Tensor | None, grad_features: Tensor | None, totals: Folded
    ) -> Tensor:
        """The gradient of the last hidden layer, before its ReLU."""
        x = self._hidden_input(chunk, saved, len(self.folded.hidden))
        logit_weight = self.folded.logit_weight
        if grad_masks is not None:
            grad_masks = grad_masks[chunk.frames, :, chunk.patches].mT.reshape(-1, self.slots)

        grad_mixed = None
        if grad_features is not None:
            assert saved.mixed is not None
            grad_features = grad_features[chunk.frames, chunk.patches].flatten(0, 1).contiguous()
            if totals.output.weight.numel():
                self.matmuls.add_output_weight_grad(totals.output.weight, grad_features, saved.mixed)
            _add_sum(totals.output.bias, grad_features, dims=(0,))
            grad_mixed = self.matmuls.output_input_grad(grad_features)
            through_features = torch.bmm(grad_mixed[:, None], self._by_patch(x).mT).squeeze(1)
            grad_masks = through_features if grad_masks is None else grad_masks + through_features

        assert grad_masks is not None
        weighted = saved.masks * grad_masks
        grad_logits = torch.addcmul(weighted, saved.masks, weighted.sum(dim=1, keepdim=True), value=-1).to(x.dtype)
        if totals.logit_weight.numel():
            totals.logit_weight.add_(grad_logits.flatten() @ x)

        if grad_mixed is None:
            return relu_backward_(torch.outer(grad_logits.flatten(), logit_weight), x)
        # Two outer products for each patch, in one pass over the result.
        by_slot = torch.stack([saved.masks.to(x.dtype), grad_logits], dim=2)
        by_channel = torch.stack([grad_mixed, logit_weight.expand_as(grad_mixed)], dim=1)
        return relu_backward_(torch.bmm(by_slot, by_channel).view_as(x), x)

    def _first_hidden(self, chunk: Chunk) -> Tensor:
        sums = self.folded.slot_terms[chunk.frames, None] + self.folded.position_terms[chunk.patches, None]
        return sums.relu_().flatten(0, 2)

    def _hidden_input(self, chunk: Chunk, saved: Saved, index: int) -> Tensor:
        """The input of `Folded.hidden[index]`, or one past the end that of the mixing: as kept, or computed again."""
        if index == 0:
            return self._first_hidden(chunk)
        kept = saved.hidden[index - 1]
        if kept is not None:
            return kept
        return self.matmuls.hidden(index - 1, self._hidden_input(chunk, saved, index - 1))

    def _by_patch(self, x: Tensor) -> Tensor:
        return x.unflatten(0, (-1, self.slots))


def runs_own_matmuls(folded: Folded) -> bool:
    """Whether the C++ kernels take this call."""
    return backend.prefers_own_matmul(folded.slot_terms) and backend.runs_cpu_kernels(*folded.flatten())


def _matmuls_type(folded: Folded) -> type[TorchMatmuls]:
    if not runs_own_matmuls(folded):
        return TorchMatmuls
    from statm_kernels.ops.mlp_mixture.cpp_matmuls import CppMatmuls  # only now is the extension known to exist

    return CppMatmuls


def _add_sum(total: Tensor, x: Tensor, dims: tuple[int, ...]) -> None:
    if total.numel():
        total += x.sum(dims)
