"""Random calls of `time_space_attention`, and their comparison with float64."""

from dataclasses import dataclass

import torch
from hypothesis import strategies as st

from tests.support.compare import TOLERANCE, assert_agree, evaluate, evaluate_exactly

# The op's tensor arguments, by the branch that reads them.
TIME = ("q_time", "keys", "values")
SPACE = ("q", "k", "v")
AGES = ("age_keys", "age_values")
# Ways to lay a tensor out in memory, which `Case.draw` makes.
LAYOUTS = ("dense", "packed", "odd offset", "heads first", "expanded", "strided columns")


@dataclass(frozen=True)
class Case:
    """The sizes and options of one call."""

    batch: int = 2
    length: int = 5  # frames in the ring memory
    slots: int = 7
    heads: int = 2
    width: int = 32  # head_dim
    dtype: torch.dtype = torch.float32
    branches: tuple = TIME + SPACE
    counts: tuple | None = None  # frames written so far, for each sample
    ages: tuple = ()
    masked: bool = False
    layout: str = "dense"
    temporal: str = "cs"
    scale: float | None = None
    dropout_p: float = 0.0
    separate: bool = False

    def arguments(self, device):
        """Keywords for the op. Positions of the ring that were never written hold NaN."""
        head = (self.heads, self.width)
        frame = (self.batch, self.slots, *head)
        shapes = dict.fromkeys(self.branches, frame)
        if "keys" in shapes:
            shapes |= dict.fromkeys(("keys", "values"), (self.batch, self.length, self.slots, *head))
            shapes |= dict.fromkeys(self.ages, (self.length, *head))
        arguments = dict.fromkeys(TIME + SPACE) | {name: self.draw(shape, device) for name, shape in shapes.items()}
        if self.counts is not None and "keys" in shapes:
            arguments["count"] = torch.tensor(self.counts, dtype=torch.int64, device=device)
            if self.layout != "expanded":
                for sample, count in enumerate(self.counts):
                    arguments["keys"][sample, count:] = arguments["values"][sample, count:] = torch.nan
        for name in shapes:
            arguments[name].requires_grad_()
        if self.masked:
            arguments["slot_mask"] = torch.rand(self.batch, self.slots + 1, device=device)[:, 1:] < 0.6
        options = ("temporal", "scale", "dropout_p", "separate")
        return arguments | {name: getattr(self, name) for name in options}

    def draw(self, shape, device):
        """Return a random tensor in this case's dtype and memory layout."""

        def randn(*sizes):
            return torch.randn(sizes, device=device).to(self.dtype)

        match self.layout:
            case "dense":
                return randn(*shape)
            case "packed":  # one of several projections made together
                return randn(*shape[:-2], 3, *shape[-2:]).select(-3, 1)
            case "odd offset":
                return randn(torch.Size(shape).numel() + 1)[1:].view(shape)
            case "heads first":
                return randn(shape[-2], *shape[:-2], shape[-1]).movedim(0, -2)
            case "expanded":
                return randn(1, *shape[1:]).expand(shape)
            case "strided columns":
                return randn(*shape[:-1], 2 * shape[-1])[..., ::2]


def assert_matches_float64(case, device):
    """Check the case's outputs and gradients on the current backend against float64."""
    arguments = case.arguments(device)
    got = evaluate(arguments)
    assert {x.dtype for x in got.values()} == {case.dtype}
    assert_agree(got, evaluate_exactly(arguments), TOLERANCE[case.dtype])


@st.composite
def time_space_cases(draw):
    """A Hypothesis strategy for `Case`."""
    batch = draw(st.integers(1, 3))
    length = draw(st.integers(0, 19))
    branches = draw(st.sampled_from([TIME + SPACE, TIME + SPACE, TIME, SPACE]))
    return Case(
        batch=batch,
        length=length,
        slots=draw(st.integers(1, 18)),
        heads=draw(st.integers(1, 3)),
        width=draw(st.integers(1, 70)),
        dtype=draw(st.sampled_from(list(TOLERANCE))),
        branches=branches,
        counts=draw(st.none() | st.tuples(*[st.integers(0, 3 * length + 1)] * batch)),
        ages=draw(st.sampled_from([(), AGES, AGES[:1], AGES[1:]])),
        masked=draw(st.booleans()),
        layout=draw(st.sampled_from(LAYOUTS)),
        temporal=draw(st.sampled_from(["cs", "as"])),
        scale=draw(st.sampled_from([None, None, 0.1, -0.2, 0.0])),
        dropout_p=draw(st.sampled_from([0.0, 0.0, 0.3])),
        separate=branches == TIME + SPACE and draw(st.booleans()),
    )
