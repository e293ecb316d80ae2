"""The mixture in plain PyTorch. This defines what the other files compute.

Shapes: F frames, N slots, D slot size, P patches, C channels.
"""

from collections.abc import Callable, Sequence

from torch import Tensor


def mlp_mixture_reference(
    slots: Tensor, position: Tensor, layers: Sequence[Callable[[Tensor], Tensor]]
) -> tuple[Tensor, Tensor]:
    """The masks, [F, N, P], and the features, [F, P, C].

    Args:
        slots: [F, N, D].
        position: [P, D].
        layers: called in turn on every sum of a slot and a position, with ReLUs between them. The last gives C
            features and then the mask's logit.
    """
    x = slots[:, :, None] + position
    for layer in layers[:-1]:
        x = layer(x).relu()
    outputs = layers[-1](x)
    features, logits = outputs.split([outputs.shape[-1] - 1, 1], dim=-1)
    masks = logits.softmax(dim=1)
    return masks.squeeze(-1), (masks * features).sum(dim=1)
