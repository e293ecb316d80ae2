"""Small ViTs with random weights, saved as timm saves them."""

import atexit
import functools
import shutil
import tempfile

import timm
import torch
from timm.models._hub import save_for_hf


def tiny_vit(folder, seed=0, architecture="vit_tiny_patch16_224", safetensors=True, **changes):
    """Saves a ViT with patches of 8 pixels and features of 16, and gives its folder as a string."""
    arguments = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 1, "num_heads": 2} | changes
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        vit = timm.create_model(architecture, **arguments)
    save_for_hf(vit, str(folder), model_args=arguments, safe_serialization=safetensors)
    return str(folder)


@functools.cache
def shared_tiny_vit():
    """One `tiny_vit` for the whole process, for tests that leave its folder as it is."""
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return tiny_vit(folder)
