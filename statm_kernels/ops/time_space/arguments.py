"""The arguments of `time_space_attention`, as the backends receive them."""

from typing import NamedTuple

import torch
from torch import Tensor

from statm_kernels.runtime.checks import expect_choice, expect_probability, expect_shape


class Inputs(NamedTuple):
    """The tensors of `time_space_attention`, and the seed of its dropout. `counts` is its `count`."""

    # Time: each slot asks the memory.
    q_time: Tensor | None = None  # [B, N, H, E]
    keys: Tensor | None = None  # [B, L, N, H, E], the ring
    values: Tensor | None = None
    # Space: each slot asks the slots of its frame.
    q: Tensor | None = None  # [B, N, H, E]
    k: Tensor | None = None
    v: Tensor | None = None
    age_keys: Tensor | None = None  # [L, H, E]
    age_values: Tensor | None = None
    counts: Tensor | None = None  # [B]
    slot_mask: Tensor | None = None  # bool [B, N]
    seed: Tensor | None = None

    @property
    def query(self) -> Tensor:
        """Either branch's query, which has the shape and dtype of the output."""
        query = self.q if self.q_time is None else self.q_time
        if query is None:
            raise ValueError("pass q_time, keys and values, or q, k and v, or all six")
        return query


class Options(NamedTuple):
    """The other arguments of `time_space_attention`, and a window for whole clips."""

    temporal: str = "cs"  # "cs" is corresponding slots, a slot's own past; "as" is all slots
    scale: float | None = None
    dropout_p: float = 0.0
    separate: bool = False
    # Above 0, the spatial branch lets row i see only rows i - window + 1 to i. Its rows are then the frames of a clip.
    window: int = 0

    def scale_for(self, head_dim: int) -> float:
        """What multiplies the logits."""
        return head_dim**-0.5 if self.scale is None else float(self.scale)


def check(inputs: Inputs, options: Options) -> None:
    """Raise if the arguments are wrong."""
    present = {name: x for name, x in zip(inputs._fields, inputs, strict=True) if x is not None}
    for branch in (("q_time", "keys", "values"), ("q", "k", "v")):
        missing = [name for name in branch if name not in present]
        if missing and (len(missing) < 3 or options.separate):
            reason = "separate=True needs both branches" if len(missing) == 3 else f"{', '.join(branch)} go together"
            raise ValueError(f"{missing[0]} is None, but {reason}")
    expect_choice("temporal", options.temporal, ("cs", "as"))
    if isinstance(options.scale, Tensor):
        raise TypeError("scale must be a number, not a tensor; to learn it, multiply the queries by it")
    expect_probability("dropout_p", options.dropout_p)
    if options.window and (options.window < 0 or "q_time" in present or "slot_mask" in present):
        raise ValueError("window must be positive, and goes with q, k and v alone")
    if (options.dropout_p > 0) != ("seed" in present):
        raise ValueError("a seed goes with dropout_p above 0, and only with that")

    expect_shape("q" if inputs.q_time is None else "q_time", inputs.query, "BNHE", [None] * 4)
    sizes: dict[str, int | None] = dict(zip("BNHE", inputs.query.shape, strict=True), L=None, S=2)
    if sizes["E"] == 0:
        raise ValueError("the head width E must be at least 1")
    for name, x in present.items():
        axes, dtypes = _EXPECTED[name]
        label = "count" if name == "counts" else name
        if inputs.keys is None and name in ("age_keys", "age_values", "counts"):
            raise ValueError(f"{label} describes the memory, but keys is None")
        expect_shape(label, x, axes, [sizes[axis] for axis in axes])
        if x.dtype not in dtypes:
            raise TypeError(f"{label} must be {' or '.join(map(str, dtypes))}, got {x.dtype}")
        if name == "keys":
            sizes["L"] = x.shape[1]


# Each tensor's axes and dtypes.
_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_EXPECTED: dict[str, tuple[str, tuple[torch.dtype, ...]]] = {
    **dict.fromkeys(("q_time", "q", "k", "v"), ("BNHE", _FLOATS)),
    **dict.fromkeys(("keys", "values"), ("BLNHE", _FLOATS)),
    **dict.fromkeys(("age_keys", "age_values"), ("LHE", _FLOATS)),
    "counts": ("B", (torch.int64, torch.int32)),
    "slot_mask": ("BN", (torch.bool,)),
    "seed": ("S", (torch.int64,)),
}
