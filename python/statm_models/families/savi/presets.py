"""The paper's four sizes of SAVi, with and without STATM's memory, and a tiny one for CPUs."""

from dataclasses import replace

from statm_models.families.record import Preset
from statm_models.families.savi.config import SAViConfig
from statm_models.families.savi.settings import SAViSettings

_MEDIUM = SAViConfig(size=128, encoder_layers=((64, 5, 2), *[(64, 5, 1)] * 3), decoder_strides=(2, 2, 2, 2))
_LARGE = SAViConfig(size=128, backbone="resnet", decoder_strides=(2, 2, 2, 2))
_PP = replace(_LARGE, transformer_layers=4, corrector_qkv_dim=256, qkv_dim=256, mlp_dim=1024, targets=("depth", "flow"))
_TINY = SAViConfig(
    dim=64,
    standardize=True,
    box_mlp_dim=128,
    encoder_layers=((32, 4, 4), (32, 3, 1)),
    iterations=2,
    corrector_qkv_dim=64,
    qkv_dim=64,
    mlp_dim=128,
    capacity=6,
    decoder="pixel",
    decoder_dim=32,
    targets=("rgb",),
)
_TINY_SETTINGS = SAViSettings(
    steps=1800, batch_size=8, learning_rate=3e-3, max_grad_norm=0.1, warmup_steps=40, frames=12, early_frames=6
)
_SIZES = {"small": SAViConfig(), "medium": _MEDIUM, "large": _LARGE, "pp": _PP}

PRESETS = {
    f"{prefix}_{size}": Preset(replace(config, fusion=fusion), SAViSettings(crop=size == "pp"))
    for prefix, fusion in (("savi", "none"), ("statm_savi", "t+s"))
    for size, config in _SIZES.items()
}
PRESETS["statm_savi_tiny"] = Preset(_TINY, _TINY_SETTINGS)
