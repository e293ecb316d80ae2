"""The folded mixture's forward and backward pass on one chunk, without autograd.

Shapes: S patches of all the chunk's frames, N slots, H a hidden layer's width, C channels. A hidden layer is a matrix
[S * N, H], in which a patch's slots are neighbours, so that mixing them is a batched matmul.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from statm_kernels.ops.mlp_mixture.chunks import Chunk
from statm_kernels.ops.mlp_mixture.folded import Folded
from statm_kernels.ops.mlp_mixture.torch_matmuls import TorchMatmuls, relu_backward_, relu_gate
from statm_kernels.ops.mlp_mixture.totals import Totals
from statm_kernels.runtime import backend


class Saved(NamedTuple):
    """What a chunk keeps for its backward pass. The first hidden layer is only a sum, and is never kept."""

    masks: Tensor  # [S, N]
    mixed: Tensor | None  # [S, H], the output layer's input; None without features
    hidden: list[Tensor]  # the outputs of the first few of `Folded.hidden`. The backward pass empties this list


class ChunkPasses:
    """The passes over any chunk of one call. Autocast must be off."""

    def __init__(self, folded: Folded) -> None:
        self.folded = Folded.unflatten([x.contiguous() for x in folded.flatten()])
        self.matmuls = _matmuls_type(self.folded)(self.folded)
        self.slots = folded.slot_terms.shape[1]

    def forward(self, chunk: Chunk, masks: Tensor, features: Tensor | None, kept_layers: int) -> Saved:
        """Write the chunk's part of `masks`, [F, N, P], and of `features`, [F, P, C]."""
        hidden = []
        x = self._first_hidden(chunk)
        for index in range(len(self.folded.hidden)):
            x = self.matmuls.hidden(index, x)
            if index < kept_layers:
                hidden.append(x)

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
        self, chunk: Chunk, saved: Saved, grad_masks: Tensor | None, grad_features: Tensor | None, totals: Totals
    ) -> None:
        """Add the chunk's share to `totals`. Each layer is freed before its gradient is allocated."""
        x = self._take_hidden(chunk, saved, len(self.folded.hidden))
        by_slot, by_channel = self._backward_through_mixing(chunk, saved, x, grad_masks, grad_features, totals)
        gate = relu_gate(x)
        del x
        grad = relu_backward_(torch.bmm(by_slot, by_channel).flatten(0, 1), gate)
        del by_slot, by_channel, gate

        for index in reversed(range(len(self.folded.hidden))):
            x = self._take_hidden(chunk, saved, index)
            if totals.hidden_weights[index].wanted:
                self.matmuls.add_hidden_weight_grad(totals.hidden_weights[index], grad, x)
            totals.hidden_biases[index].add_sum(grad, dims=(0,))
            gate = relu_gate(x)
            del x
            grad = self.matmuls.hidden_input_grad(index, grad, gate)
            del gate

        frame_count = chunk.frames.stop - chunk.frames.start
        grad = self._by_patch(grad).unflatten(0, (frame_count, -1))
        totals.slot_terms.add_sum(grad, dims=(1,), rows=chunk.frames)
        totals.position_terms.add_sum(grad, dims=(0, 2), rows=chunk.patches)

    def _backward_through_mixing(
        self,
        chunk: Chunk,
        saved: Saved,
        x: Tensor,
        grad_masks: Tensor | None,
        grad_features: Tensor | None,
        totals: Totals,
    ) -> tuple[Tensor, Tensor]:
        """The gradient of the last hidden layer `x`, as two factors: [S, N, terms] and [S, terms, H].

        One term comes through the logits, and a second through the features, if they have a gradient.
        """
        if grad_masks is not None:
            grad_masks = grad_masks[chunk.frames, :, chunk.patches].mT.reshape(-1, self.slots)

        grad_mixed = None
        if grad_features is not None:
            assert saved.mixed is not None
            grad_features = grad_features[chunk.frames, chunk.patches].flatten(0, 1).contiguous()
            if totals.output_weight.wanted:
                self.matmuls.add_output_weight_grad(totals.output_weight, grad_features, saved.mixed)
            totals.last_bias.add_sum(grad_features, dims=(0,), rows=slice(-1))
            grad_mixed = self.matmuls.output_input_grad(grad_features)
            through_features = torch.bmm(grad_mixed[:, None], self._by_patch(x).mT).squeeze(1)
            grad_masks = through_features if grad_masks is None else grad_masks + through_features

        assert grad_masks is not None
        weighted = saved.masks * grad_masks
        grad_logits = torch.addcmul(weighted, saved.masks, weighted.sum(dim=1, keepdim=True), value=-1).to(x.dtype)
        if totals.logit_weight.wanted:
            totals.logit_weight.add(grad_logits.flatten() @ x)

        logit_weight = self.folded.logit_weight.expand(len(grad_logits), -1)
        if grad_mixed is None:
            return grad_logits[:, :, None], logit_weight[:, None]
        by_slot = torch.stack([grad_logits, saved.masks.to(x.dtype)], dim=2)
        return by_slot, torch.stack([logit_weight, grad_mixed], dim=1)

    def _first_hidden(self, chunk: Chunk) -> Tensor:
        sums = self.folded.slot_terms[chunk.frames, None] + self.folded.position_terms[chunk.patches, None]
        return sums.relu_().flatten(0, 2)

    def _take_hidden(self, chunk: Chunk, saved: Saved, depth: int) -> Tensor:
        """The output of the first `depth` of `Folded.hidden`, which leaves `saved`. The deepest must be taken first."""
        if depth == 0:
            return self._first_hidden(chunk)
        while len(saved.hidden) < depth:  # it was not kept, or an earlier backward pass has taken it
            x = saved.hidden[-1] if saved.hidden else self._first_hidden(chunk)
            saved.hidden.append(self.matmuls.hidden(len(saved.hidden), x))
        return saved.hidden.pop()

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
