"""Short names for a model's contents, by which stored slots and the models trained on them are matched."""

import hashlib

import torch


def weights_digest(model: torch.nn.Module) -> str:
    """16 hexadecimal digits that follow from the model's weights alone."""
    digest = hashlib.sha256()
    for _, x in sorted(model.state_dict().items()):
        digest.update(x.cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def model_digest(model: torch.nn.Module) -> str:
    """16 hexadecimal digits that follow from the model's weights and its config."""
    return hashlib.sha256(f"{weights_digest(model)}{model.config}".encode()).hexdigest()[:16]
