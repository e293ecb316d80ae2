"""Whole STATM-SAVi models against plain PyTorch: the training step of `statm train`, and the labels of `statm eval`."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from bench.suites.model_rival import PlainSAVi
from statm_kernels.diagnostics.bench.suite import Case, Contest, Size, Suite, dtypes_for
from statm_kernels.diagnostics.timing import Call
from statm_models import create
from statm_models.families.savi.initial_slots import absent_slots


class ObjectCounts(NamedTuple):
    """The range of the number of objects in a clip."""

    fewest: int
    most: int


# By model: those of MOVi-A to C, and of MOVi-D and E.
OBJECTS = {"small": ObjectCounts(3, 10), "pp": ObjectCounts(11, 23)}
TOY_OBJECTS = ObjectCounts(1, 3)
TOY_OVERRIDES = {"size": 16, "decoder_dim": 16, "encoder_layers": ((16, 5, 2),) * 2}
TOY_OVERRIDES |= {"dim": 16, "qkv_dim": 16, "corrector_qkv_dim": 16, "mlp_dim": 16}
FRAMES = 6


def cases(device: torch.device, size: Size) -> list[Case]:
    """The cases of a run of this size. Their "slots" are "all" in use, or as many as in "movi"."""
    gpu = device.type == "cuda"
    batch_by_model = {
        "toy": {"toy": 2},
        "short": {"small": 32 if gpu else 2},
        "full": {"small": 32 if gpu else 4, "pp": 32 if gpu else 1},
    }["short" if size == "quick" else size]
    dtypes = dtypes_for(device, size)
    slots_in_use = ("all", "movi") if size == "full" else ("movi",)
    return [
        {"model": model, "work": work, "slots": slots, "batch": batch_by_model[model], "dtype": dtype}
        for model, work, slots, dtype in product(batch_by_model, ("training", "inference"), slots_in_use, dtypes)
    ]


def boxes_for(batch: int, objects: ObjectCounts, device: torch.device) -> Tensor:
    """Random boxes [batch, objects.most, 4], zero where absent. The clips' counts are spread evenly over the range."""
    fewest, most = objects
    counts = (fewest - 0.5 + (most - fewest + 1) * (torch.arange(batch) + 0.5) / batch).round()
    present = torch.arange(most) < counts[:, None]
    boxes = torch.rand(batch, most, 4).sort(dim=2).values
    return (boxes * present[..., None]).to(device)


def contest(case: Case, device: torch.device, compiled: bool) -> Contest:
    """A training step or a segmentation, by our model and by `PlainSAVi` on its weights."""
    torch.manual_seed(0)
    if case["model"] == "toy":
        model = create("statm_savi_small", **TOY_OVERRIDES).to(device)
        objects = TOY_OBJECTS
    else:
        model = create(f"statm_savi_{case['model']}").to(device)
        objects = OBJECTS[case["model"]]
    if case["slots"] == "all":
        objects = objects._replace(fewest=objects.most)
    training = case["work"] == "training"
    side = model.config.size
    boxes = boxes_for(case["batch"], objects, device)
    video = torch.rand(case["batch"], FRAMES, 3, side, side, device=device)
    target = torch.rand(case["batch"], FRAMES, model.decoder.channels, side, side, device=device)
    targets = dict(zip(model.targets, target.split(list(model.targets.values()), dim=2), strict=True))

    host_boxes = boxes.cpu()

    def ours() -> Tensor:
        if not training:
            return model.labels(model.track(video, boxes))
        tracked = model.track(video, host_boxes, check_range=False)
        return model.loss(tracked, targets, absent=absent_slots(host_boxes))[0]

    rivals = {"plain": PlainSAVi(model, compiled=False)}
    if compiled:
        rivals["compiled plain"] = PlainSAVi(model, compiled=True)
    forms: dict[str, Callable[[], Tensor]] = {"ours": ours}
    for name, rival in rivals.items():
        forms[name] = partial(rival.loss, video, boxes, target) if training else partial(rival.labels, video, boxes)
    # A learning rate of 0 does the same work, and leaves the weights the same for every turn.
    optimizer = torch.optim.Adam(model.parameters(), lr=0.0, fused=True, capturable=device.type == "cuda")

    def run(form: Callable[[], Tensor]) -> Tensor:
        with (
            torch.set_grad_enabled(training),
            torch.autocast(device.type, torch.bfloat16, enabled=case["dtype"] == "bfloat16", cache_enabled=False),
        ):
            result = form()
        if training:
            result.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm=0.05, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
        return result.detach()

    calls: dict[str, Call] = {name: partial(run, form) for name, form in forms.items()}
    return Contest(calls, necessary_bytes=video.nbytes, ungraphed=("ours",))


SUITE = Suite(cases, contest, groups=("model", "work", "slots", "dtype"))
