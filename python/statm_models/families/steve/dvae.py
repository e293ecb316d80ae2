"""The discrete VAE, which turns each 4x4 patch into a token. Activations are channels-last."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from statm_kernels.toolkit import Conv, Linear, ReLUSequential, then_relu
from statm_models.families.steve.config import PATCH

_WIDTH = 64


def gumbel_like(x: Tensor) -> Tensor:
    """Gumbel noise of the shape of `x`. It comes from uniforms, as `exponential_` is several times slower on a CPU."""
    return torch.rand_like(x).clamp_(min=torch.finfo(x.dtype).tiny).log_().neg_().log_().neg_()


class _Doubling(nn.Module):
    """Doubles each side of [F, rows, columns, C], by a pixel shuffle."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = Conv(_WIDTH, _WIDTH, 3)
        self.mlp = ReLUSequential(
            *(Linear(_WIDTH, width) for width in (_WIDTH, _WIDTH, 4 * _WIDTH)), relu_after=range(3)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = then_relu(self.conv, x.permute(0, 3, 1, 2))
        x = self.mlp(x.permute(0, 2, 3, 1))
        return functional.pixel_shuffle(x.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1)


class DVAE(nn.Module):
    """An encoder from frames to tokens, and a decoder back.

    Args:
        vocabulary: V, the number of distinct tokens.
        hard: whether the decoder gets one-hot tokens, with a straight-through gradient.
    """

    def __init__(self, vocabulary: int, hard: bool) -> None:
        super().__init__()
        self.hard = hard
        self.patches = nn.Conv2d(3, _WIDTH, PATCH, stride=PATCH)
        hidden = [Linear(_WIDTH, _WIDTH) for _ in range(6)]
        self.encoder = ReLUSequential(*hidden, Linear(_WIDTH, vocabulary), relu_after=range(len(hidden)))
        self.decoder = ReLUSequential(
            Linear(vocabulary, _WIDTH), _Doubling(), _Doubling(), Linear(_WIDTH, 3), relu_after=[0]
        )

    def logits(self, frames: Tensor) -> Tensor:
        """Each patch's token logits: [F, 3, size, size] to [F, rows, columns, V]."""
        return self.encoder(self.patches(frames).relu().permute(0, 2, 3, 1)).float()

    def image(self, codes: Tensor) -> Tensor:
        """Decode one-hot or soft tokens: [F, rows, columns, V] to [F, 3, size, size]."""
        return self.decoder(codes).permute(0, 3, 1, 2)

    def forward(self, frames: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        """The frames as decoded from soft tokens; and tokens [F, L], which are a sample of their own."""
        logits = self.logits(frames)  # a log-softmax would shift them, which changes neither result
        codes = ((logits + gumbel_like(logits)) / temperature).softmax(dim=3)
        if self.hard:
            one_hot = functional.one_hot(codes.argmax(dim=3), codes.shape[3])
            codes = one_hot + (codes - codes.detach())
        image = self.image(codes)
        tokens = (logits.detach() + gumbel_like(logits)).argmax(dim=3)
        return image, tokens.flatten(1)


# The classes that a dVAE is built of.
DVAE_LAYERS = (DVAE, _Doubling, ReLUSequential, Linear, Conv, nn.Conv2d)
