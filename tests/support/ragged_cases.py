"""Random calls of `ragged_attention`, and their comparison with float64."""

from dataclasses import dataclass

import torch
from hypothesis import strategies as st

from statm_kernels import ragged_attention
from tests.support.compare import TOLERANCE, assert_agree, evaluate, evaluate_exactly
from tests.support.time_space_cases import LAYOUTS, Case


@dataclass(frozen=True)
class Groups:
    """The sizes and options of one call."""

    sizes: tuple = ((2, 3), (0, 0), (1, 4), (0, 2), (3, 0), (20, 37), (1, 1))  # (queries, keys) in each group
    heads: int = 2
    width: int = 18  # head_dim
    dtype: torch.dtype = torch.float32
    index: torch.dtype = torch.int64  # of the offsets
    layout: str = "dense"
    scale: float | None = None
    dropout_p: float = 0.0

    def arguments(self, device):
        offsets = torch.tensor([(0, 0), *self.sizes], device=device).cumsum(0).to(self.index)
        draw = Case(dtype=self.dtype, layout=self.layout).draw
        queries, keys = offsets[-1].tolist()
        rows = {"q": queries, "k": keys, "v": keys}
        tensors = {name: draw((count, self.heads, self.width), device).requires_grad_() for name, count in rows.items()}
        options = {"scale": self.scale, "dropout_p": self.dropout_p}
        return tensors | options | {"q_offsets": offsets[:, 0], "k_offsets": offsets[:, 1]}


def assert_ragged_attention_matches_float64(case, device):
    """Check the case's outputs and gradients on the current backend against float64."""
    arguments = case.arguments(device)
    got = evaluate(arguments, ragged_attention)
    assert {x.dtype for x in got.values()} == {case.dtype}
    assert_agree(got, evaluate_exactly(arguments, ragged_attention), TOLERANCE[case.dtype])


group_sizes = st.sampled_from([0, 1, 1, 2, 3, 5, 9, 17, 70])
ragged_cases = st.builds(
    Groups,
    sizes=st.lists(st.tuples(group_sizes, group_sizes), max_size=6).map(tuple),
    heads=st.integers(1, 2),
    width=st.sampled_from([1, 7, 16, 18, 70]),
    dtype=st.sampled_from(list(TOLERANCE)),
    index=st.sampled_from([torch.int32, torch.int64]),
    layout=st.sampled_from(LAYOUTS),
    scale=st.sampled_from([None, 0.05]),
    dropout_p=st.sampled_from([0.0, 0.3, 1.0]),
)
