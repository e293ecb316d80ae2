"""Finding and reading a pretrained vision transformer (ViT) with timm."""

import os
import re
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import torch

from statm_models.storage.budget import outside_budget

if TYPE_CHECKING:
    from timm.models import VisionTransformer

DEFAULT_BACKBONE = "vit_small_patch14_dinov2.lvd142m"

_TIMM_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
_HUB_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w.-]+)?", re.ASCII)


def backbone_name(source: str | os.PathLike[str]) -> str:
    """The name to store for a backbone: a hub name as it is, and a folder as an absolute path."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise TypeError(f"backbone must be a timm name or a folder, got {source!r:.200}")
    name = os.fspath(source)
    folder = os.path.expanduser(name.removeprefix("local-dir:"))
    is_folder = isinstance(source, os.PathLike) or name.startswith("local-dir:") or os.path.isdir(folder)
    return os.path.abspath(folder) if is_folder else name


def read_vit(name: str) -> "VisionTransformer":
    """The ViT of that `backbone_name` on the CPU, without its classifier.

    timm builds only its own architectures and reads only tensors, so no name and no file can run code.
    """
    timm = _import_timm()
    source, repository = _timm_source(timm, name)
    try:
        # timm draws weights before it reads the real ones, which must not move the caller's random stream.
        with torch.random.fork_rng([]), torch.device("cpu"), outside_budget():
            vit = timm.create_model(source, pretrained=True, num_classes=0, dynamic_img_size=True)
    # The hub's client, and the readers of a damaged file, raise classes of their own.
    except Exception as error:
        raise _explained(name, repository, error) from None
    if not all(hasattr(vit, part) for part in ("patch_embed", "num_prefix_tokens", "forward_intermediates")):
        raise _not_a_vit(name)
    return vit


def _import_timm() -> ModuleType:
    try:
        import timm
    except ModuleNotFoundError as error:
        message = f'a pretrained backbone needs {error.name}: pip install "statm-kernels[backbone]"'
        raise ModuleNotFoundError(message, name=error.name) from None
    return timm


def _timm_source(timm: ModuleType, name: str) -> tuple[str, str | None]:
    """The name that `timm.create_model` takes, and the hub repository behind it. A folder has none."""
    if os.path.isdir(name):
        if not Path(name, "config.json").is_file():
            raise FileNotFoundError(f"backbone {name}: has no config.json, which timm saves beside model.safetensors")
        return f"local-dir:{name}", None
    repository = name.removeprefix("hf-hub:")
    # timm knows its own repositories without their config.json, so both spellings share one download.
    own_name = repository.removeprefix("timm/")
    if _TIMM_NAME.fullmatch(own_name) and timm.is_model(own_name):
        try:
            weights = timm.get_pretrained_cfg(own_name)
        except RuntimeError:
            weights = None
        if weights is None or not weights.has_weights:
            known = timm.list_pretrained(f"{own_name.partition('.')[0]}.*")
            raise ValueError(f"backbone {name}: timm has no such weights; it has {', '.join(known) or 'none for it'}")
        return own_name, weights.hf_hub_id or f"timm/{own_name}"
    if _HUB_REPOSITORY.fullmatch(repository) and not os.path.exists(name):
        return f"hf-hub:{repository}", repository
    raise FileNotFoundError(
        f"backbone {name!r:.300} is no folder, and no model that timm knows. Set backbone to a name such as "
        f"{DEFAULT_BACKBONE}, or to a folder with config.json and model.safetensors"
    )


def _explained(name: str, repository: str | None, error: Exception) -> Exception:
    cause = str(error).strip().partition("\n")[0][:300] or type(error).__name__
    if isinstance(error, TypeError) and "dynamic_img_size" in cause:
        return _not_a_vit(name)
    if repository is None:
        return ValueError(f"backbone {name}: is not a readable timm model ({cause})")
    return OSError(
        f"backbone {name}: is no folder here, and could not be downloaded ({cause}). On a machine with a network, run "
        f"`hf download {repository} --local-dir FOLDER`. Then copy that folder here, and set backbone to it"
    )


def _not_a_vit(name: str) -> ValueError:
    return ValueError(f"backbone {name}: is not a vision transformer that takes any frame size")
