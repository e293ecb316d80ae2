"""The loss and gradients of each family beside SAVi, which has the `model` suite. `wide_modules` has their rivals."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch

from bench.suites import wide_modules
from statm_kernels.diagnostics.bench.suite import Case, Contest, Size, Suite, dtypes_for
from statm_kernels.diagnostics.bench.suites import training_step


class Batch(NamedTuple):
    """How much a step takes."""

    examples: int
    frames: int  # of a clip; for dynamics, those predicted


# By family, then by the size of the run. Short ones have few frames, since the compiler unrolls the loop over them.
BATCHES = {
    "steve": {"short": Batch(4, 2), "full": Batch(4, 6)},
    "slotcontrast": {"short": Batch(1, 2), "full": Batch(4, 4)},
    "extractor": {"short": Batch(16, 2), "full": Batch(16, 6)},
    "dynamics": {"short": Batch(32, 2), "full": Batch(32, 10)},
    "aloe": {"short": Batch(16, 25), "full": Batch(32, 25)},
    "stket": {"short": Batch(1, 30), "full": Batch(8, 30)},
}
TOY_BATCH = Batch(1, 2)
_TOY_TRACKER = {"size": 16, "slots": 2, "dim": 16, "cnn_dim": 4, "slot_mlp_dim": 16, "iterations": 1}
TOY_OVERRIDES: dict[str, dict[str, Any]] = {
    "steve": _TOY_TRACKER | {"model_dim": 16, "vocabulary": 8, "decoder_blocks": 1, "decoder_heads": 1},
    "slotcontrast": {"size": 28, "slots": 2, "dim": 16, "projection_dim": 16, "decoder_dims": (16, 16)},
    "extractor": _TOY_TRACKER | {"feature_dim": 16, "decoder_dim": 4},
    "dynamics": {"slot_dim": 16, "dim": 16, "heads": 1, "mlp_dim": 16, "layers": 1, "capacity": 2},
    "aloe": {"embedding_dim": 4, "heads": 2, "mlp_dim": 16, "layers": 1, "answer_dim": 8, "slot_count": 2},
    "stket": {
        "feature_dim": 8,
        "union_channels": 2,
        "part_dim": 8,
        "embedding_dim": 4,
        "heads": 2,
        "ffn_dim": 8,
        "mask_channels": (2, 2),
        "knowledge_dims": (4,),
        "skel_layers": 1,
        "tkel_layers": 1,
        "sta_layers": 1,
    },
}
STEPS: dict[str, Callable[..., training_step.TrainingStep]] = {
    "steve": wide_modules.steve,
    "slotcontrast": wide_modules.slotcontrast,
    "extractor": wide_modules.extractor,
    "dynamics": wide_modules.dynamics,
    "stket": wide_modules.stket,
}


def cases(device: torch.device, size: Size) -> list[Case]:
    """The cases of a run of this size."""
    toy = size == "toy"
    batches_size = "short" if size == "quick" else size
    dtypes = dtypes_for(device, size)
    return [
        {"family": family, "toy": toy, "dtype": dtype} | (TOY_BATCH if toy else BATCHES[family][batches_size])._asdict()
        for family, dtype in product(BATCHES, dtypes)
    ]


def contest(case: Case, device: torch.device, compiled: bool) -> Contest:
    """A preset's model, or a toy one, and its rivals."""
    family = case["family"]
    overrides = TOY_OVERRIDES[family] if case["toy"] else {}
    sizes = {name: case[name] for name in Batch._fields} | overrides
    if family == "aloe":
        return wide_modules.aloe(case["dtype"], device, compiled, **sizes)
    return training_step.contest(partial(STEPS[family], **sizes), case["dtype"], device, compiled)


SUITE = Suite(cases, contest, groups=("family",))
