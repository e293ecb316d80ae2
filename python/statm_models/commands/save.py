"""`save`: a model as one of our checkpoints."""

import os

from torch import nn

from statm_models.commands.rebuild import rebuilt
from statm_models.registry import family_of
from statm_models.storage.checkpoint import write_checkpoint


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write a model from `create` or `load`, with its config. The file is replaced whole or not at all.

    The wrappers of `torch.compile`, `DataParallel` and `DistributedDataParallel` are left out.

    Raises:
        ValueError: if `load` would give another model, as after a layer was swapped, edited, tied, pruned or adapted.
    """
    try:
        plain = rebuilt(model)
    except ValueError as error:
        raise ValueError(
            f"{path} was not written, as it would not load as this model: {error}. "
            "Undo the edit, or keep the weights with torch.save(model.state_dict(), ...)"
        ) from None
    write_checkpoint(plain, path, family=family_of(plain.config).name)
