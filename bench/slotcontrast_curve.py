"""Trains SlotContrast with our trainer and with the authors' code, from equal weights on equal batches of DAVIS.

    python -m bench.slotcontrast_curve CLONE DAVIS

It prints both loss curves and their largest gap. Training amplifies rounding, so it also runs the authors' code from
weights that differ in their last bit. The frames and the decoder are small, so that two cores suffice.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import Tensor

from bench.slotcontrast_authors import AuthorsTrainer
from statm_models import save, train
from statm_models.commands.load import load_model
from statm_models.families.slotcontrast.config import SlotContrastSettings
from statm_models.families.slotcontrast.model import SlotContrast
from statm_models.families.slotcontrast.task import SlotContrastTask
from statm_models.training.order import Order
from statm_models.training.task import TaskContext

STEPS = 50
BATCH_SIZE = 2
SIZE = 112
DECODER_DIMS = [256, 256, 256]


def authors_trainer(clone: Path, warmup_steps: int, nudged: bool = False) -> AuthorsTrainer:
    """With the same weights at every call. `nudged` moves each trained weight to the next float32."""
    torch.manual_seed(0)
    overrides = [
        f"globals.NUM_PATCHES={(SIZE // 14) ** 2}",
        f"model.decoder.hidden_dims={DECODER_DIMS}",
        f"trainer.max_steps={STEPS}",
        f"optimizer.lr_scheduler.warmup_steps={warmup_steps}",
    ]
    authors = AuthorsTrainer(clone, overrides)
    for weight in authors.model.parameters():
        if nudged and weight.requires_grad:
            weight.data = weight.data.nextafter(2 * weight.data)
    return authors


def our_curve(model: SlotContrast, davis: Path, folder: Path, warmup_steps: int) -> list[float]:
    """The loss of each step, as `train` logs it."""
    start = folder / "start.safetensors"
    save(model, start)
    settings = {"steps": STEPS, "warmup_steps": warmup_steps, "batch_size": BATCH_SIZE}
    run = train("slotcontrast", davis, folder / "run", weights=start, device="cpu", overrides=settings)
    curves = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    return [event.value for event in curves.Scalars("loss/total")]


def batches_of(model: SlotContrast, davis: Path, folder: Path) -> list[Tensor]:
    """The clips that `our_curve` trained on, as pixels."""
    context = TaskContext("slotcontrast", str(davis), folder / "run/cache", torch.device("cpu"), load_model)
    examples = SlotContrastTask(model, SlotContrastSettings(feature_cache_gb=0), context).examples
    order = Order(examples, seed=0, batch_size=BATCH_SIZE)
    return [order.batch(step).video for step in range(STEPS)]


def main() -> None:
    """Print the curves."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clone", type=Path, help="a clone of martius-lab/slotcontrast")
    parser.add_argument("davis", type=Path)
    parser.add_argument("--warmup-steps", type=int, default=2500, help="the default is the authors'")
    arguments = parser.parse_args()

    authors = authors_trainer(arguments.clone, arguments.warmup_steps)
    nudged = authors_trainer(arguments.clone, arguments.warmup_steps, nudged=True)
    model = authors.as_ours(size=SIZE, decoder_dims=DECODER_DIMS)
    with tempfile.TemporaryDirectory() as folder:
        ours = torch.tensor(our_curve(model, arguments.davis, Path(folder), arguments.warmup_steps))
        batches = batches_of(model, arguments.davis, Path(folder))
    theirs = torch.stack([authors.step(video) for video in batches])
    theirs_nudged = torch.stack([nudged.step(video) for video in batches])

    print("| Step | Authors' loss | Ours | Theirs, nudged |\n| --- | --- | --- | --- |")
    for step, losses in enumerate(zip(theirs, ours, theirs_nudged, strict=True), start=1):
        print(f"| {step} | {' | '.join(f'{loss:.6f}' for loss in losses)} |")
    for name, curve in {"ours": ours, "theirs, nudged": theirs_nudged}.items():
        print(f"Largest relative gap of {name}: {(curve / theirs - 1).abs().max():.1e}")


if __name__ == "__main__":
    main()
