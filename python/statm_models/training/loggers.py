"""Lightning's loggers for a run: TensorBoard always, and those that the user adds."""

import hashlib
from collections.abc import Sequence

from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger, WandbLogger

from statm_kernels.toolkit import expect_choice
from statm_models.training.run_folder import RunFolder

# A logger, or the name of one that is set up for the run's folder.
LoggerChoice = Logger | str


def expect_loggers(choices: Sequence[LoggerChoice]) -> None:
    """Raise unless each is a logger, or the name of one that can be used."""
    for choice in choices:
        if not isinstance(choice, Logger):
            expect_choice("logger", choice, ("csv", "wandb"))
        if choice == "wandb":
            import wandb  # noqa: F401  # so that its absence is named before the run starts


def loggers_for(folder: RunFolder, choices: Sequence[LoggerChoice], first_step: int) -> list[Logger]:
    """Our TensorBoard logger comes first."""
    # Points past the checkpoint are of steps that are about to be taken again.
    tensorboard = TensorBoardLogger(
        folder.path, name="", version=folder.curves.name, default_hp_metric=False, purge_step=first_step + 1
    )
    return [tensorboard, *(choice if isinstance(choice, Logger) else _named(choice, folder) for choice in choices)]


def _named(name: str, folder: RunFolder) -> Logger:
    if name == "csv":
        return CSVLogger(folder.path, name="csv")
    # The same for each start of this run, so that W&B goes on with its curves.
    run_id = hashlib.sha256(bytes(folder.path.resolve())).hexdigest()[:16]
    return WandbLogger(name=folder.path.name, save_dir=folder.path, id=run_id)
