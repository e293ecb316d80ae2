"""Other people's models, built from clones of their repositories with their own settings, on random data."""

import importlib
import runpy
import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Host(NamedTuple):
    """A model, and its loss on one batch."""

    model: nn.Module
    loss: Callable[[nn.Module], Tensor]
    batch: str  # in words


def _stand_in(name: str, folder: Path | None = None, **members: object) -> None:
    """Make `name` importable: as a package whose `__init__.py` is skipped, or as a module of these `members`."""
    module = ModuleType(name)
    vars(module).update(members, __path__=[] if folder is None else [str(folder)])
    sys.modules[name] = module


def _convolution_block(transposed: bool) -> Callable[..., nn.Module]:
    def block(inputs: int, outputs: int, kernel_size: int, stride: int, norm: str, act: str) -> nn.Module:
        if norm:
            raise ValueError(f"this stand-in for nerv has no norm {norm!r}")
        sizes = (inputs, outputs, kernel_size, stride, kernel_size // 2)
        convolution = nn.ConvTranspose2d(*sizes, output_padding=stride - 1) if transposed else nn.Conv2d(*sizes)
        return nn.Sequential(convolution, nn.Identity(), nn.ReLU() if act else nn.Identity())

    return block


def _transposed_size(size: int, stride: int, padding: int, kernel_size: int, output_padding: int) -> int:
    return (size - 1) * stride - 2 * padding + kernel_size + output_padding


def savi(folder: Path, device: torch.device, scale: int) -> Host:
    """SlotFormer's SAVi, as for OBJ3D. Its training library, nerv, is stood in for."""
    _stand_in("nerv")
    _stand_in("nerv.training", BaseModel=nn.Module, BaseParams=object)
    _stand_in(
        "nerv.models",
        conv_norm_act=_convolution_block(transposed=False),
        deconv_norm_act=_convolution_block(transposed=True),
        deconv_out_shape=_transposed_size,
    )
    base = folder / "SlotFormer/slotformer/base_slots"
    _stand_in("slotformer_models", base / "models")
    settings = runpy.run_path(str(base / "configs/savi_obj3d_params.py"))["SlotFormerParams"]
    sections = ("slot_dict", "enc_dict", "dec_dict", "pred_dict", "loss_dict")
    model = importlib.import_module("slotformer_models.savi").StoSAVi(
        settings.resolution, settings.input_frames, **{name: getattr(settings, name) for name in sections}
    )
    clips = 2 * scale
    batch = {"img": torch.rand(clips, settings.input_frames, 3, *settings.resolution, device=device) * 2 - 1}

    def loss(model: Any) -> Tensor:
        return torch.stack([*model.calc_train_loss(batch, model(batch)).values()]).sum()

    return Host(model.to(device), loss, f"{clips} x {settings.input_frames} frames")


class _CachedBackbone(nn.Module):
    """Stands in for the frozen ViT. Its features come in as the video, with a last axis of one."""

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        return {"vit_block12": features[..., 0], "vit_block_keys12": features[..., 0]}


def _after_backbone(package: str, config_name: str, folder: Path, device: torch.device, clips: int) -> Host:
    sys.path.append(str(folder / package))
    importlib.import_module("omegaconf").OmegaConf.clear_resolvers()  # both packages register the same names
    _stand_in(f"{package}.data", folder / package / package / "data")  # its `__init__.py` needs the data loaders
    importlib.import_module(f"{package}.modules.encoders").TimmExtractor = lambda **_: _CachedBackbone()  # type: ignore[attr-defined]
    config = importlib.import_module(f"{package}.configuration").load_config(folder / package / config_name)
    model = importlib.import_module(f"{package}.models").build(config.model, config.optimizer)
    frames = 4
    batch = {"video": torch.randn(clips, frames, config.globals.NUM_PATCHES, config.globals.FEAT_DIM, 1, device=device)}

    def loss(model: Any) -> Tensor:
        return model.compute_loss(model(batch))[0]

    return Host(model.to(device), loss, f"{clips} x {frames} frames")


def slotcontrast(folder: Path, device: torch.device, scale: int) -> Host:
    """SlotContrast after its backbone, as for MOVi-C."""
    return _after_backbone("slotcontrast", "configs/slotcontrast/movi_c.yaml", folder, device, scale)


def videosaur(folder: Path, device: torch.device, scale: int) -> Host:
    """VideoSAUR after its backbone, as for MOVi-C."""
    return _after_backbone("videosaur", "configs/videosaur/movi_c.yml", folder, device, scale)


def steve(folder: Path, device: torch.device, scale: int) -> Host:
    """STEVE with its training script's defaults, at 64 x 64."""
    sys.path.append(str(folder / "steve"))
    settings = Namespace(
        image_size=64,
        img_channels=3,
        num_iterations=2,
        num_slots=15,
        cnn_hidden_size=64,
        slot_size=192,
        mlp_hidden_size=192,
        num_predictor_blocks=1,
        num_predictor_heads=4,
        predictor_dropout=0.0,
        vocab_size=4096,
        num_decoder_blocks=8,
        num_decoder_heads=4,
        d_model=192,
        dropout=0.1,
    )
    model = importlib.import_module("steve").STEVE(settings)
    frames = 3
    video = torch.rand(scale, frames, 3, 64, 64, device=device)

    def loss(model: nn.Module) -> Tensor:
        _, cross_entropy, squared_error, _ = model(video, tau=1.0, hard=False)
        return cross_entropy + squared_error

    return Host(model.to(device), loss, f"{scale} x {frames} frames")


def slot_attention(folder: Path, device: torch.device, scale: int) -> Host:
    """lucidrains' layer alone, at the sizes of its README."""
    _stand_in("lucidrains", folder / "slot-attention/slot_attention")
    model = importlib.import_module("lucidrains.slot_attention").SlotAttention(num_slots=5, dim=512, iters=3)
    features = torch.randn(8 * scale, 1024, 512, device=device)

    def loss(model: nn.Module) -> Tensor:
        return model(features.detach().requires_grad_()).square().mean()

    return Host(model.to(device), loss, f"{len(features)} images")


HOSTS = {build.__name__: build for build in (savi, slotcontrast, videosaur, steve, slot_attention)}
