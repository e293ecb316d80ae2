"""The model: a recurrent slot encoder, trained through a transformer that predicts a dVAE's tokens from its slots."""

from collections.abc import Callable, Sequence
from functools import partial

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
from statm_models.tracking.unconditioned import GaussianSlots

# Tokens x vocabulary at once: one frame of the paper's size on a CPU, and eight on a GPU.
_CHUNK_LOGITS_CPU = 1 << 22
_CHUNK_LOGITS_GPU = 1 << 25


class STEVE(Tracker[STEVEConfig]):
    """STEVE (Singh et al., 2022). Its masks are the corrector's attention, so neither decoder is needed for them."""

    masks_are_attention = True
    initial_slots: GaussianSlots
    predictor: Predictor

    def __init__(self, config: STEVEConfig) -> None:
        super().__init__(config)
        dim = config.dim
        width = config.model_dim
        stride = 1 if config.size == 64 else 2
        self.initial_slots = GaussianSlots(config.slots, dim)
        self.encoder = PlainEncoder(config.size, stride, config.cnn_dim, width, width, style="centres", signed=False)
        self.corrector = plain_corrector(
            dim, width, config.iterations, config.slot_mlp_dim, epsilon=1e-8, mlp_on_last=False
        )
        self.predictor = Predictor(config)
        self.to_context = Linear(dim, width, bias=False)
        self.dvae = DVAE(config.vocabulary, config.hard)
        self.decoder = TokenDecoder(config)
        _initialize(self)

    def decode(self, tracks: Tracks) -> tuple[Tensor, dict[str, Tensor]]:
        assert tracks.attention is not None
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
        *,
        check_range: bool = True,
    ) -> dict[str, Tensor]:
        """The dVAE's squared error and the tokens' cross-entropy: sums within a frame, averaged over frames.

        Frames are independent in both, so a few are differentiated at a time, and no [frames, L, V] tensor exists.
        If the dVAE or the token decoder has been edited, each is called once on all frames.

        Args:
            video: [B, T, 3, size, size] in [0, 1].
            temperature: of the dVAE's Gumbel softmax.
            counted: bool [B, T]; a frame marked False has no loss.
            parts: which of "mse" and "cross_entropy" to return.
            check_range: as in `track`.
        """
        self._check_video(video, check_range)
        frames = video.flatten(0, 1)
        chunked = all_unmodified(self.dvae, DVAE_LAYERS) and all_unmodified(self.decoder, TOKEN_DECODER_LAYERS)
        frames_per_chunk = self._frames_per_chunk(video) if chunked else len(frames)
        frame_weights = frames.new_ones(len(frames)) if counted is None else counted.flatten()
        chunk_weights = frame_weights.split(frames_per_chunk)
        sizes = [len(weights) for weights in chunk_weights]
        tokens = []  # each chunk's, which the dVAE samples and the token decoder then predicts
        losses = {}

        def squared_error(dvae: Callable, number: int, chunk: Tensor) -> Tensor:
            image, sampled = dvae(chunk, temperature)
            tokens.append(sampled)
            return (image - chunk).square().sum(dim=(1, 2, 3)) * chunk_weights[number]

        def cross_entropy(decoder: Callable, number: int, context: Tensor) -> Tensor:
            logits = decoder(context, tokens[number]).flatten(0, 1)
            per_token = functional.cross_entropy(logits, tokens[number].flatten(), reduction="none")
            return per_token.view(len(context), -1).sum(dim=1) * chunk_weights[number]

        with torch.set_grad_enabled(torch.is_grad_enabled() and "mse" in parts):
            losses["mse"] = _summed(self.dvae, squared_error, frames, sizes, chunked) / len(frames)
        if "cross_entropy" in parts:
            context = self.to_context(self.track(video, check_range=False).slots).flatten(0, 1)
            losses["cross_entropy"] = _summed(self.decoder, cross_entropy, context, sizes, chunked) / len(frames)
        return {name: losses[name] for name in parts}

    @torch.no_grad()
    def render(self, slots: Tensor) -> Tensor:
        """The frames that slots [..., N, D] stand for, [..., 3, size, size], by greedy decoding."""
        config = self._config
        context = self.to_context(slots.reshape(-1, *slots.shape[-2:]))
        grids = self.decoder.greedy(context).unflatten(1, (config.size // PATCH, -1))
        # A frame at a time, as one-hot tokens are large.
        images = [
            self.dvae.image(functional.one_hot(grid, config.vocabulary).to(slots.dtype)) for grid in grids.split(1)
        ]
        return torch.cat(images).clamp(0, 1).view(*slots.shape[:-2], *images[0].shape[1:])

    def _frames_per_chunk(self, video: Tensor) -> int:
        max_logits = _CHUNK_LOGITS_CPU if video.is_cpu else _CHUNK_LOGITS_GPU
        logits_per_frame = self.decoder.length * self._config.vocabulary
        return max(max_logits // logits_per_frame, 1)

    def _enlarged(self, maps: Tensor) -> Tensor:
        """From the encoder's grid to the frame's size, by repeating each cell."""
        times = self._config.size // self.encoder.side
        return maps.repeat_interleave(times, dim=-1).repeat_interleave(times, dim=-2)


def _summed(
    module: nn.Module,
    per_frame: Callable[[Callable, int, Tensor], Tensor],
    rows: Tensor,
    sizes: list[int],
    chunked: bool,
) -> Tensor:
    """The sum of `per_frame(module, chunk number, chunk)`. Unless `chunked`, all rows are one chunk."""
    if not chunked:
        return per_frame(module, 0, rows).sum()
    # Each layer once, by its first name: `functional_call` does not restore a layer that it meets under two.
    parameters = {
        name: x for prefix, layer in module.named_modules() for name, x in layer.named_parameters(prefix, recurse=False)
    }

    def terms(number: int, chunk: Tensor, shared: Sequence[Tensor]) -> Tensor:
        weights = dict(zip(parameters, shared, strict=True))
        with_shared = partial(torch.func.functional_call, module, weights, tie_weights=False)
        return per_frame(lambda *arguments: with_shared(arguments), number, chunk).sum()[None]

    return chunked_sum(terms, rows, sizes, tuple(parameters.values()), repeatable=False)[0]


@torch.no_grad()
def _initialize(model: STEVE) -> None:
    """Kaiming before a ReLU, and otherwise Xavier, scaled down with depth where a branch joins the residual."""
    before_relu = _layers_before_relu(model)
    gains = _residual_gains(model.predictor.blocks, branches=2) | _residual_gains(model.decoder.blocks, branches=3)
    packed = {attention.in_proj for attention in model.predictor.attentions()}
    for layer in model.modules():
        if not isinstance(layer, nn.Linear | nn.Conv2d | Conv):
            continue
        if layer is model.corrector.gru.from_state:
            nn.init.orthogonal_(layer.weight)
        elif layer in before_relu:
            nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
        else:
            # A packed projection is initialised as the square matrices that it is made of.
            matrices = layer.weight.split(layer.weight.shape[1]) if layer in packed else [layer.weight]
            for matrix in matrices:
                nn.init.xavier_uniform_(matrix, gains.get(layer, 1.0))
        if layer.bias is not None:
            layer.bias.zero_()
    for parameter in model.initial_slots.parameters():
        bound = (3 / parameter.numel()) ** 0.5
        parameter.uniform_(-bound, bound)


def _layers_before_relu(model: STEVE) -> set[nn.Module]:
    layers = {model.corrector.get_submodule("mlp.1")}
    layers |= {layer for layer in model.dvae.modules() if isinstance(layer, nn.Conv2d | Conv)}
    for module in model.modules():
        if isinstance(module, ReLUSequential):
            layers |= {module.get_submodule(name) for name in module.relu_after}
    return layers


def _residual_gains(blocks: nn.ModuleList | Sequence[nn.Module], branches: int) -> dict[nn.Module, float]:
    """Xavier's gain for the last layer of each of a block's residual `branches`."""
    gain = (branches * len(blocks)) ** -0.5
    last_layers = ("out", "mlp.2")
    return {layer: gain for block in blocks for name, layer in block.named_modules() if name.endswith(last_layers)}
