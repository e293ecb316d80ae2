"""Random calls of slot attention, and their comparison with float64."""

from dataclasses import dataclass

import torch
from hypothesis import strategies as st

from statm_kernels import SlotAttention, slot_attention, use_backend
from tests.support.compare import TOLERANCE, assert_agree, evaluate, evaluate_exactly, gradients
from tests.support.time_space_cases import LAYOUTS, Case


def assert_fused_round_matches_float64(batch, dim, input_dim, qkv_dim):
    """Check two iterations of the `SlotAttention` layer in C++ against the reference in float64."""
    layer = SlotAttention(dim, input_dim, 2, qkv_dim, epsilon_on="weights", epsilon=0.01)
    for parameter in layer.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    # Neither input is contiguous.
    slots = torch.randn(1, 5, dim).expand(batch, -1, -1)
    features = torch.randn(batch, 3, 40, input_dim)[:, 1]
    slot_mask = torch.rand(batch, 5) < 0.8
    results = []
    for dtype, backend in ((torch.float32, "cpp"), (torch.float64, "reference")):
        inputs = [x.detach().to(dtype).requires_grad_() for x in (slots, features)]
        with use_backend(backend):
            updated, masks = layer.to(dtype)(*inputs, return_masks=True, slot_mask=slot_mask)
        results.append(gradients(torch.cat([updated, masks], 2).float(), layer, *inputs))
    assert_agree(*results, 2e-5)


@dataclass(frozen=True)
class SlotCase:
    """The sizes and options of one call of the `slot_attention` op."""

    batch: int = 2
    slots: int = 7
    positions: int = 70
    width: int = 32
    dtype: torch.dtype = torch.float32
    form: str = "keys and values"
    masked: bool = False
    layout: str = "dense"
    epsilon: float = 1e-8
    epsilon_on: str = "total"
    return_masks: bool = False

    def arguments(self, device):
        shapes = {"q": (self.batch, self.slots, self.width), "k": (self.batch, self.positions, self.width)}
        if self.form == "keys and values":
            shapes["v"] = shapes["k"]
        draw = Case(dtype=self.dtype, layout=self.layout).draw
        drawn = {name: draw(shape, device) for name, shape in shapes.items()}
        if self.form == "normed":
            drawn["norm_weight"] = torch.rand(self.width, device=device).to(self.dtype) + 0.5
            drawn["norm_bias"] = torch.rand(self.width, device=device).to(self.dtype) - 0.5
        arguments = {name: x.requires_grad_() for name, x in drawn.items()}
        if self.masked:
            arguments["slot_mask"] = torch.rand(self.batch, self.slots + 1, device=device)[:, 1:] < 0.6
        return arguments | {name: getattr(self, name) for name in ("epsilon", "epsilon_on", "return_masks")}


# Separate values; keys that serve as values too; or those, behind a layer norm inside the op.
FORMS = ("keys and values", "tied", "normed")
slot_cases = st.builds(
    SlotCase,
    batch=st.integers(1, 3),
    slots=st.integers(1, 18),
    positions=st.integers(1, 150),
    width=st.integers(8, 70),
    dtype=st.sampled_from(list(TOLERANCE)),
    form=st.sampled_from(FORMS),
    masked=st.booleans(),
    layout=st.sampled_from(LAYOUTS),
    epsilon=st.sampled_from([1e-8, 0.1]),
    epsilon_on=st.sampled_from(["total", "weights"]),
    return_masks=st.booleans(),
)


def assert_slot_attention_matches_float64(arguments):
    """Check the op's outputs and gradients against float64, and return both sets."""
    got = evaluate(arguments, slot_attention)
    expected = evaluate_exactly(arguments, slot_attention)
    assert {x.dtype for x in got.values()} == {arguments["q"].dtype}
    assert_agree(got, expected, TOLERANCE[arguments["q"].dtype])
    return got, expected
