"""Whole STATM-SAVi models against plain PyTorch: the training step of `statm train`, and the labels of `statm eval`."""

from collections.abc import Callable
from functools import partial
from itertools import product

import torch
from torch import Tensor

from bench.suite import Case, Contest, Size, Suite
from bench.suites.model_rival import PlainSAVi
from statm_models import create

# The fewest and most objects of MOVi-A to C, and of D and E.
OBJECTS = {"small": (3, 10), "pp": (11, 23)}
TOY = {"size": 16, "dim": 16, "decoder_dim": 16, "encoder_layers": ((16, 5, 1),) * 2}


def cases(device: torch.device, size: Size) -> list[Case]:
    gpu = device.type == "cuda"
    batches = {
        "toy": {"toy": 2},
        "short": {"small": 32 if gpu else 2},
        "full": {"small": 32 if gpu else 4, "pp": 32 if gpu else 1},
    }
    return [
        {"model": model, "work": work, "slots": slots, "batch": batch, "dtype": "bfloat16" if gpu else "float32"}
        for (model, batch), work, slots in product(batches[size].items(), ("training", "inference"), ("all", "movi"))
        if size == "full" or slots == "movi"
    ]


def boxes_for(batch: int, fewest: int, most: int, device: torch.device) -> Tensor:
    """The clips' numbers of objects are spread evenly over that range."""
    counts = (fewest - 0.5 + (most - fewest + 1) * (torch.arange(batch) + 0.5) / batch).round()
    return (torch.rand(batch, most, 4).sort(dim=2).values * (torch.arange(most) < counts[:, None])[..., None]).to(
        device
    )


def contest(case: Case, device: torch.device, compiled: bool) -> Contest:
    torch.manual_seed(0)
    model = (create("statm_savi_small", **TOY) if case["model"] == "toy" else create(f"statm_savi_{case['model']}")).to(
        device
    )
    (fewest, most), side, trains = OBJECTS.get(case["model"], (1, 3)), model.config.size, case["work"] == "training"
    boxes = boxes_for(case["batch"], most if case["slots"] == "all" else fewest, most, device)
    video, target = (torch.rand(case["batch"], 6, c, side, side, device=device) for c in (3, model.decoder.channels))
    targets = dict(zip(model.targets, target.split(list(model.targets.values()), dim=2), strict=True))
    forms: dict[str, Callable] = {
        "ours": lambda: (
            model.loss(model.track(video, boxes), targets)[0] if trains else model.labels(model.track(video, boxes))
        )
    }
    for name in ("plain", "compiled plain")[: 1 + compiled]:
        rival = PlainSAVi(model, name != "plain")
        forms[name] = partial(rival.loss, video, boxes, target) if trains else partial(rival.labels, video, boxes)
    # A rate of 0 does the same work, and leaves the weights the same for every turn.
    optimizer = torch.optim.Adam(model.parameters(), 0.0, fused=True, capturable=device.type == "cuda")

    def run(form: Callable) -> Tensor:
        with (
            torch.set_grad_enabled(trains),
            torch.autocast(device.type, torch.bfloat16, case["dtype"] == "bfloat16", False),
        ):
            result = form()
        if trains:
            result.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
        return result.detach()

    calls = {name: partial(run, form) for name, form in forms.items()}
    return Contest(calls, video.nbytes, tracks_memory=True, ungraphed=("ours",))  # type: ignore[arg-type]


SUITE = Suite(cases, contest, groups=("model", "work", "slots"))
