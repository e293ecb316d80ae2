"""`MLPDecoder`, the decoder of DINOSAUR (Seitzer et al., 2023), VideoSAUR and SlotContrast.

Shapes: F frames, N slots in a frame, D slot size, P patches, C channels.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from statm_kernels.layers.linear import Linear, is_unmodified_linear
from statm_kernels.ops.mlp_mixture.op import is_too_small, mlp_mixture, mlp_mixture_loss, mlp_mixture_masks
from statm_kernels.ops.mlp_mixture.reference import mlp_mixture_reference
from statm_kernels.runtime import paths
from statm_kernels.runtime.backend import REFERENCE_CHOSEN, shortcuts_allowed
from statm_kernels.runtime.checks import expect_positive
from statm_kernels.runtime.unmodified import only_hooks_differ


class _Weights(NamedTuple):
    """Those of all the layers."""

    weights: list[Tensor]
    biases: list[Tensor | None]


class MLPDecoder(nn.Module):
    """Adds each slot to each patch's learned position, and decodes that with a ReLU MLP into features and a logit.

    The softmax of the logits over the slots gives the masks, which mix the slots' features. If a layer has been edited,
    under `use_backend("reference")`, and in a CPU call too small to gain, it runs just so. Otherwise it folds its first
    and last layer, and works in chunks.

    Every method takes `slots`, [..., N, D], and `absent`, bool and broadcastable to [..., N]. That marks slots which
    are copies of their frame's slot 0, as those of absent objects are. They tie with it exactly, and it gets their
    gradients.

    Args:
        dim: the slot size D.
        patches: P, the number of positions.
        channels: C, of the features.
        hidden: the width of each hidden layer.

    Attributes:
        position: [P, D].
        layers: the linear layers. The last gives C features and then the logit.
    """

    def __init__(self, dim: int, patches: int, channels: int, hidden: Sequence[int] = (1024, 1024, 1024)) -> None:
        expect_positive(dim=dim, patches=patches, channels=channels)
        if not isinstance(hidden, Sequence) or not hidden:
            raise ValueError(f"hidden must list the width of each hidden layer, one at least, got {hidden!r}")
        expect_positive(**{f"hidden[{index}]": width for index, width in enumerate(hidden)})
        super().__init__()
        self.dim = dim
        self.patches = patches
        self.channels = channels
        self.position = nn.Parameter(torch.empty(patches, dim))
        self.layers = nn.ModuleList(
            Linear(inputs, outputs) for inputs, outputs in pairwise([dim, *hidden, channels + 1])
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the positions and zero the biases, as SlotContrast does. The layers draw their own weights."""
        nn.init.normal_(self.position, std=self.dim**-0.5)
        for layer in self.layers:
            if isinstance(layer, nn.Linear) and layer.bias is not None:
                nn.init.zeros_(layer.bias)

    def forward(self, slots: Tensor, absent: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The masks, [..., N, P], and the features, [..., P, C]."""
        frames = self._as_frames(slots, absent)
        weights = self._readable_weights(slots)
        if weights is None:
            masks, features = mlp_mixture_reference(frames, self.position, list(self.layers))
        else:
            masks, features = mlp_mixture(frames, self.position, *weights)
        return _shaped_masks(masks, slots, absent), features.reshape(*slots.shape[:-2], *features.shape[1:])

    def masks(self, slots: Tensor, absent: Tensor | None = None) -> Tensor:
        """The masks alone, [..., N, P]."""
        weights = self._weights_unless_hooked(slots)
        if weights is None:
            masks, _ = self._call(slots, absent)
            return masks
        masks = mlp_mixture_masks(self._as_frames(slots, absent), self.position, *weights)
        return _shaped_masks(masks, slots, absent)

    @torch.no_grad()
    def labels(self, slots: Tensor, absent: Tensor | None = None) -> Tensor:
        """Each patch's slot, [..., P]. A tie goes to the lowest."""
        return self.masks(slots, absent).max(dim=-2).indices

    def squared_error(
        self, slots: Tensor, target: Tensor, absent: Tensor | None = None, counted: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The features' squared error summed over everything; and its sum in each channel, which has no gradient.

        A few frames are differentiated as soon as they are decoded. The sums are in float32 at least.

        Args:
            target: [..., P, C], in any floating-point dtype. It gets no gradient.
            counted: bool [...]; leaves out the frames marked False.
        """
        frames = self._as_frames(slots, absent)
        leading = slots.shape[:-2]
        frame_shape = (self.position.shape[0], self.channels)
        if target.shape != (*leading, *frame_shape):
            raise ValueError(f"target must have shape {[*leading, *frame_shape]}, got {list(target.shape)}")
        target = target.detach().reshape(-1, *frame_shape)
        if counted is not None:
            counted = _expanded_mask("counted", counted, leading, slots.device).reshape(-1, 1, 1)

        def channel_errors(features: Tensor, which: slice) -> Tensor:
            error = features.to(torch.promote_types(features.dtype, torch.float32)) - target[which]
            if counted is not None:
                error = torch.where(counted[which], error, 0)
            return error.square().sum((0, 1))

        weights = self._weights_unless_hooked(slots)
        if weights is None:
            _, features = self._call(slots, absent)
            by_channel = channel_errors(features.reshape(target.shape), slice(None))
            return by_channel.sum(), by_channel.detach()
        return mlp_mixture_loss(frames, self.position, weights.weights, weights.biases, channel_errors)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, patches={self.patches}, channels={self.channels}"

    def _call(self, slots: Tensor, absent: Tensor | None) -> tuple[Tensor, Tensor]:
        """`forward` with its hooks. A subclass's `forward` may itself call the other methods, so they never call it."""
        return self(slots, absent) if only_hooks_differ(self, MLPDecoder) else MLPDecoder.forward(self, slots, absent)

    def _as_frames(self, slots: Tensor, absent: Tensor | None) -> Tensor:
        """Check the arguments, and give the slots as [F, N, D], with slot 0 in place of each absent one."""
        if slots.ndim < 2 or slots.shape[-1] != self.dim or slots.shape[-2] == 0:
            raise ValueError(f"slots must have shape [..., N, D={self.dim}] with N >= 1, got {list(slots.shape)}")
        return _copy_first_slot(slots, absent).reshape(-1, *slots.shape[-2:])

    def _weights_unless_hooked(self, slots: Tensor) -> _Weights | None:
        """`_readable_weights`, for the methods that would bypass the hooks around `forward`."""
        if only_hooks_differ(self, MLPDecoder):
            paths.note(self, "through forward", "the decoder is hooked, so it decodes the features of all frames")
            return None
        return self._readable_weights(slots)

    def _readable_weights(self, slots: Tensor) -> _Weights | None:
        """The layers' tensors, or None if the layers are to be called."""
        if not shortcuts_allowed():
            paths.note(self, "layer by layer", REFERENCE_CHOSEN)
            return None
        weights = _Weights([], [])
        for index, layer in enumerate(self.layers):
            # A quantized or sharded weight is a subclass that may know no op but `linear`.
            if not is_unmodified_linear(layer) or not _is_plain(layer.weight):
                paths.note(self, "layer by layer", f"layers.{index} is hooked or replaced")
                return None
            weights.weights.append(layer.weight)
            weights.biases.append(layer.bias)
        if is_too_small(slots, self.position, weights.weights):
            paths.note(self, "layer by layer", "this call is too small, or its layers too narrow, to gain from chunks")
            return None
        paths.note(self, "folded, in chunks")
        return weights


def _is_plain(weight: Tensor) -> bool:
    return torch.compiler.is_compiling() or type(weight) in (Tensor, nn.Parameter)


def _shaped_masks(masks: Tensor, slots: Tensor, absent: Tensor | None) -> Tensor:
    """From [F, N, P] to [..., N, P]. A matmul may round equal rows apart, so the ties are made here."""
    return _copy_first_slot(masks.reshape(*slots.shape[:-1], masks.shape[-1]), absent)


def _copy_first_slot(x: Tensor, absent: Tensor | None) -> Tensor:
    """`x`, [..., N, any], with the values of slot 0 in each slot that is `absent`."""
    if absent is None:
        return x
    absent = _expanded_mask("absent", absent, x.shape[:-1], x.device)
    return torch.where(absent[..., None], x[..., :1, :], x)


def _expanded_mask(name: str, mask: Tensor, shape: torch.Size, device: torch.device) -> Tensor:
    if mask.dtype != torch.bool:
        raise TypeError(f"{name} must be torch.bool, got {mask.dtype}")
    sizes = zip(reversed(mask.shape), reversed(shape), strict=False)
    if mask.ndim > len(shape) or any(size != 1 and size != wanted for size, wanted in sizes):
        raise ValueError(f"{name} must be broadcastable to {list(shape)}, got {list(mask.shape)}")
    return mask.to(device, non_blocking=mask.is_cpu).expand(shape)
