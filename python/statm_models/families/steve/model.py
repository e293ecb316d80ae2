"""The model: a recurrent slot encoder, trained through a transformer that predicts a dVAE's tokens from its slots."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from statm_kernels.toolkit import Conv, Linear, ReLUSequential, all_unmodified, chunked_sum
from statm_models.families.steve.config import PATCH, STEVEConfig
from statm_models.families.steve.dvae import DVAE, DVAE_LAYERS
from statm_models.families.steve.predictor import Predictor
from statm_models.families.steve.token_decoder import TOKEN_DECODER_LAYERS, TokenDecoder
from statm_models.tracking.plain_encoder import PlainEncoder, plain_corrector
from statm_models.tracking.tracker import Tracker, Tracks
from statm_models.tracking.unhinted import GaussianSlots

# Tokens x vocabulary at once: one frame of the paper's size on a CPU, and eight on a GPU.
_CHUNK_LOGITS = {"cpu": 1 << 22, "other": 1 << 25}


class STEVE(Tracker[STEVEConfig]):
    """Its masks are the corrector's attention, so neither decoder is needed for them."""

    masks_attend = True

    def __init__(self, config: STEVEConfig) -> None:
        super().__init__(config)
        dim, width, stride = config.dim, config.model_dim, 1 if config.size == 64 else 2
        self.initial_slots = GaussianSlots(config.slots, dim)
        self.encoder = PlainEncoder(config.size, stride, config.cnn_dim, width, width, "centres", signed=False)
        self.corrector = plain_corrector(dim, width, config.iterations, config.slot_mlp_dim, 1e-8, mlp_on_last=False)
        self.predictor, self.to_context = Predictor(config), Linear(dim, width, bias=False)
        self.dvae, self.decoder = DVAE(config.vocabulary, config.hard), TokenDecoder(config)
        _initialize(self)

    def decode(self, tracks: Tracks) -> tuple[Tensor, dict[str, Tensor]]:
        return self._enlarged(tracks.attention), {}

    def labels(self, tracks: Tracks) -> Tensor:
        assert tracks.attention is not None
        return self._enlarged(tracks.attention.max(dim=2).indices)

    def losses(
        self,
        video: Tensor,
        temperature: float,
        counted: Tensor | None = None,
        parts: Sequence[str] = ("mse", "cross_entropy"),
    ) -> dict[str, Tensor]:
        """The dVAE's squared error and the tokens' cross-entropy: sums within a frame, averaged over frames.

        Frames are independent in both, so a few are differentiated at a time, and no [frames, L, V] tensor exists.
        If the dVAE or the token decoder has been edited, each is called once on all frames.
        `counted`, bool [B, T], gives the frames marked False no loss.
        """
        self._check_video(video)
        frames, config = video.flatten(0, 1), self._config
        at_once = max(_CHUNK_LOGITS["cpu" if video.is_cpu else "other"] // (self.decoder.length * config.vocabulary), 1)
        chunked = all_unmodified(self.dvae, DVAE_LAYERS) and all_unmodified(self.decoder, TOKEN_DECODER_LAYERS)
        at_once = at_once if chunked else len(frames)
        shares = (frames.new_ones(len(frames)) if counted is None else counted.flatten()).split(at_once)
        sizes, tokens, losses = [len(each) for each in shares], [], {}

        def squared_error(dvae: Callable, number: int, some: Tensor) -> Tensor:
            image, sampled = dvae(some, temperature)
            tokens.append(sampled)
            return (image - some).square().sum(dim=(1, 2, 3)) * shares[number]

        def cross_entropy(decoder: Callable, number: int, context: Tensor) -> Tensor:
            logits = decoder(context, tokens[number]).flatten(0, 1)
            each = functional.cross_entropy(logits, tokens[number].flatten(), reduction="none")
            return each.view(len(context), -1).sum(dim=1) * shares[number]

        with torch.set_grad_enabled(torch.is_grad_enabled() and "mse" in parts):
            losses["mse"] = _summed(self.dvae, squared_error, frames, sizes, chunked) / len(frames)
        if "cross_entropy" in parts:
            context = self.to_context(self.track(video).slots).flatten(0, 1)
            losses["cross_entropy"] = _summed(self.decoder, cross_entropy, context, sizes, chunked) / len(frames)
        return {name: losses[name] for name in parts}

    @torch.no_grad()
    def render(self, slots: Tensor) -> Tensor:
        """The frames that slots [..., N, D] stand for, [..., 3, size, size], by greedy decoding."""
        tokens = self.decoder.greedy(self.to_context(slots.reshape(-1, *slots.shape[-2:])))
        grids = tokens.unflatten(1, (self._config.size // PATCH, -1)).split(1)
        images = [self.dvae.image(functional.one_hot(grid, self._config.vocabulary).to(slots.dtype)) for grid in grids]
        return torch.cat(images).clamp(0, 1).view(*slots.shape[:-2], *images[0].shape[1:])

    def _enlarged(self, maps: Any) -> Tensor:
        times = self._config.size // self.encoder.side
        return maps.repeat_interleave(times, dim=-1).repeat_interleave(times, dim=-2)


def _summed(module: nn.Module, per_frame: Callable, rows: Tensor, sizes: list[int], chunked: bool) -> Tensor:
    """The sum of `per_frame(module, chunk number, chunk)`. Unless `chunked`, all rows are one chunk."""
    if not chunked:
        return per_frame(module, 0, rows).sum()
    names, weights = zip(*module.named_parameters(), strict=True)

    def terms(number: int, some: Tensor, shared: Sequence[Tensor]) -> Tensor:
        def call(*arguments: Any) -> Any:
            return torch.func.functional_call(module, dict(zip(names, shared, strict=True)), arguments)

        return per_frame(call, number, some).sum()[None]

    return chunked_sum(terms, rows, sizes, weights, repeatable=False)[0]


@torch.no_grad()
def _initialize(model: STEVE) -> None:
    """Kaiming before a ReLU, and otherwise Xavier, scaled down with depth where a branch joins the residual."""
    corrector: Any = model.corrector
    before_relu = {corrector.mlp[1], *(layer for layer in model.dvae.modules() if isinstance(layer, nn.Conv2d | Conv))}
    for layers in model.modules():
        if isinstance(layers, ReLUSequential):
            before_relu |= {layers.get_submodule(name) for name in layers.relu_after}
    gains: dict[nn.Module, float] = {}
    for blocks, branches in ((model.predictor.blocks, 2), (model.decoder.blocks, 3)):
        ends = (layer for block in blocks for name, layer in block.named_modules() if name.endswith(("out", "mlp.2")))
        gains |= dict.fromkeys(ends, (branches * len(blocks)) ** -0.5)
    packed = {block.attention.in_proj for block in model.predictor.blocks}
    for layer in (layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d | Conv)):
        if layer is corrector.gru.from_state:
            nn.init.orthogonal_(layer.weight)
        elif layer in before_relu:
            nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
        else:
            for square in layer.weight.split(layer.weight.shape[1]) if layer in packed else [layer.weight]:
                nn.init.xavier_uniform_(square, gains.get(layer, 1.0))
        if layer.bias is not None:
            layer.bias.zero_()
    for parameter in model.initial_slots.parameters():
        parameter.uniform_(-((3 / parameter.numel()) ** 0.5), (3 / parameter.numel()) ** 0.5)
