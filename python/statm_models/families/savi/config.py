"""The settings of a SAVi model."""

from dataclasses import dataclass

from statm_kernels.toolkit import expect_choice, expect_positive, expect_probability

TARGET_CHANNELS = {"depth": 1, "flow": 3, "rgb": 3}
# The values of `first_slots` that condition the slots on the first frame's objects, and those that do not.
_CONDITIONED = ("boxes", "centres", "masks")
_UNCONDITIONED = ("learned", "noise", "gaussian")


@dataclass(frozen=True)
class SAViConfig:
    """The defaults are the paper's small STATM-SAVi. Each field is an override of `create`."""

    size: int = 64
    dim: int = 128
    # Centre and scale pixels, positions and boxes, which shortens the start of training.
    standardize: bool = False
    # See and reconstruct frames in colours that stress hue over brightness, which suits natural video.
    emphasize_hue: bool = False

    # From the first frame's "boxes", "centres" or "masks"; or `slots` of "learned" vectors, of unit "noise", or of
    # draws from a learned "gaussian".
    first_slots: str = "boxes"
    slots: int = 11
    # The share of the learned slots that is mixed into every prediction. It keeps slots apart over long clips.
    anchor: float = 0.0
    box_mlp_dim: int = 256

    backbone: str = "cnn"
    # For "cnn": (channels, kernel, stride) of each convolution.
    encoder_layers: tuple[tuple[int, int, int], ...] = ((32, 5, 1),) * 4
    # For "resnet": the blocks of each stage.
    resnet_stages: tuple[int, ...] = (3, 4, 6, 3)
    encoder_mlp_dim: int = 64
    # SAVi++ ends its encoder with a transformer.
    transformer_layers: int = 0
    transformer_heads: int = 4
    transformer_dim: int = 64
    transformer_mlp_dim: int = 1024

    iterations: int = 1
    corrector_qkv_dim: int = 128

    # The STATM "block", whose arguments follow; or a whole "dynamics" model, or "slotformer".
    predictor: str = "block"
    heads: int = 4
    qkv_dim: int = 128
    mlp_dim: int = 256
    capacity: int | None = None
    fusion: str = "t+s"
    temporal: str | None = "cs"
    norm: str = "post"
    residual: str = "per_branch"

    decoder: str = "conv"
    decoder_dim: int = 64
    # For "conv": a layer of stride 2 is transposed, and doubles each side.
    decoder_strides: tuple[int, ...] = (2, 2, 2, 1)
    targets: tuple[str, ...] = ("flow",)

    @property
    def conditioned(self) -> bool:
        """Whether the slots are conditioned on the first frame's objects."""
        return self.first_slots in _CONDITIONED

    def unused(self) -> dict[str, str]:
        """The fields that have no effect beside the others, each with the reason."""
        unused = {}
        if self.conditioned:
            unused["slots"] = f"with first_slots={self.first_slots!r} there is one slot for each object shown"
        else:
            unused["box_mlp_dim"] = f"first_slots={self.first_slots!r} takes no boxes or masks"
        unused["resnet_stages" if self.backbone == "cnn" else "encoder_layers"] = f"the backbone is {self.backbone!r}"
        if not self.transformer_layers:
            names = ["transformer_heads", "transformer_dim", "transformer_mlp_dim"]
            unused |= dict.fromkeys(names, "transformer_layers is 0")
        if self.predictor != "block":
            names = ["fusion", "temporal", "norm", "residual"]
            unused |= dict.fromkeys(names, f"the predictor is {self.predictor!r}, and not the block")
        elif self.fusion == "none":
            unused |= dict.fromkeys(["capacity", "temporal", "residual"], "fusion='none' has no memory")
        if self.decoder == "pixel":
            unused["decoder_strides"] = "the pixel decoder has no convolutions"
        return unused

    def __post_init__(self) -> None:
        sizes: tuple[str, ...] = ("size", "dim", "box_mlp_dim", "encoder_mlp_dim", "corrector_qkv_dim", "decoder_dim")
        sizes += ("transformer_heads", "transformer_dim", "transformer_mlp_dim")
        expect_positive(**{name: getattr(self, name) for name in sizes})
        expect_choice("size", self.size, range(1, 4097))
        expect_choice("slots", self.slots, range(1, 257))
        expect_choice("first_slots", self.first_slots, _CONDITIONED + _UNCONDITIONED)
        expect_choice("predictor", self.predictor, ("block", "dynamics", "slotformer"))
        expect_choice("backbone", self.backbone, ("cnn", "resnet"))
        expect_choice("transformer_layers", self.transformer_layers, range(65))
        if self.transformer_dim % self.transformer_heads:
            raise ValueError("transformer_heads must divide transformer_dim")
        if not isinstance(self.resnet_stages, tuple | list) or len(self.resnet_stages) > 6:
            raise ValueError(f"resnet_stages must be a tuple of at most 6 block counts, got {self.resnet_stages!r}")
        for blocks in self.resnet_stages:
            expect_choice("each of resnet_stages", blocks, range(1, 65))
        expect_probability("anchor", self.anchor)
        if self.anchor and self.first_slots != "learned":
            raise ValueError('anchor needs first_slots="learned"')
        expect_choice("standardize", self.standardize, (False, True))
        expect_choice("emphasize_hue", self.emphasize_hue, (False, True))
        expect_choice("decoder", self.decoder, ("conv", "pixel"))
        for name in ("encoder_layers", "decoder_strides", "targets"):
            items = getattr(self, name)
            if not isinstance(items, tuple | list) or not items:
                raise ValueError(f"{name} must be a tuple of at least one item, got {items!r}")
        for layer in self.encoder_layers:
            if not isinstance(layer, tuple | list) or len(layer) != 3:
                raise ValueError(f"each of encoder_layers must be (channels, kernel, stride), got {layer!r}")
            channels, kernel, stride = layer
            expect_positive(encoder_channels=channels, encoder_kernel=kernel, encoder_stride=stride)
        for stride in self.decoder_strides:
            expect_choice("each of decoder_strides", stride, (1, 2))
        for target in self.targets:
            expect_choice("each of targets", target, tuple(TARGET_CHANNELS))
