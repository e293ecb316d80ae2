"""Trains SlotContrast with our trainer and with the authors' code, from equal weights on equal batches of DAVIS.

    python -m bench.slotcontrast_curve CLONE DAVIS

It prints both loss curves and their largest gap. The frames and the decoder are small, so that two cores suffice.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from bench.slotcontrast_authors import AuthorsTrainer
from statm_models import save, train
from statm_models.commands.load import load_model
from statm_models.families.slotcontrast.config import SlotContrastSettings
from statm_models.families.slotcontrast.task import SlotContrastTask
from statm_models.training.order import Order
from statm_models.training.task import TaskContext

STEPS = 50
WARMUP_STEPS = 10
BATCH_SIZE = 2
SIZE = 112
DECODER_DIMS = [256, 256, 256]


def main() -> None:
    """Print the curves."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clone", type=Path, help="a clone of martius-lab/slotcontrast")
    parser.add_argument("davis", type=Path)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    authors = AuthorsTrainer(
        arguments.clone,
        [
            f"globals.NUM_PATCHES={(SIZE // 14) ** 2}",
            f"model.decoder.hidden_dims={DECODER_DIMS}",
            f"trainer.max_steps={STEPS}",
            f"optimizer.lr_scheduler.warmup_steps={WARMUP_STEPS}",
        ],
    )
    model = authors.as_ours(size=SIZE, decoder_dims=DECODER_DIMS)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        save(model, folder / "start.safetensors")
        run = train(
            "slotcontrast",
            arguments.davis,
            folder / "run",
            weights=folder / "start.safetensors",
            device="cpu",
            cache=folder / "cache",
            steps=STEPS,
            warmup_steps=WARMUP_STEPS,
            batch_size=BATCH_SIZE,
        )
        ours = [
            event.value for event in EventAccumulator(str(run.folder / "tensorboard")).Reload().Scalars("loss/total")
        ]

        # The same batches again, as pixels.
        context = TaskContext("slotcontrast", str(arguments.davis), folder / "cache", torch.device("cpu"), load_model)
        examples = SlotContrastTask(model, SlotContrastSettings(feature_cache_gb=0), context).examples
        order = Order(examples, seed=0, batch_size=BATCH_SIZE)
        theirs = [authors.step(order.batch(step).video).item() for step in range(STEPS)]

    print("| Step | Authors' loss | Ours | Relative gap |\n| --- | --- | --- | --- |")
    gaps = [abs(our / their - 1) for our, their in zip(ours, theirs, strict=True)]
    for step, (their, our, gap) in enumerate(zip(theirs, ours, gaps, strict=True), start=1):
        print(f"| {step} | {their:.6f} | {our:.6f} | {gap:.1e} |")
    print(f"\nThe largest relative gap is {max(gaps):.1e}.")


if __name__ == "__main__":
    main()
