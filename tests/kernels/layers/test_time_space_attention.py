import pytest
import torch

from statm_kernels import TimeSpaceAttention
from tests.support.blocks import run_steps
from tests.support.compare import assert_agree, gradients


@pytest.mark.parametrize("bias", [True, False])
def test_multihead_attention_can_be_taken_over(bias):
    theirs, ours = torch.nn.MultiheadAttention(16, 2, bias=bias, batch_first=True), TimeSpaceAttention(16, 2)
    for parameter in [*theirs.parameters(), *ours.parameters()]:
        parameter.data.normal_(std=0.3)
    ours.load_multihead(theirs)
    slots, mask = torch.randn(2, 5, 16), torch.rand(2, 5) < 0.7
    torch.testing.assert_close(
        ours.space(slots, slot_mask=mask), theirs(slots, slots, slots, key_padding_mask=~mask)[0]
    )
    ours.load_multihead(theirs, "time")
    frames = slots[:, :, None]  # one slot, over five frames
    torch.testing.assert_close(run_steps(ours.time, frames)[0][:, -1], theirs(slots[:, -1:], slots, slots)[0])
    with pytest.raises(ValueError, match="width 16 and 2 heads, but this layer has dim=16, qkv_dim=16 and heads=4"):
        TimeSpaceAttention(16, 4).load_multihead(theirs)


@pytest.mark.parametrize(
    ("temporal", "frames", "aged"), [("cs", 5, False), ("cs", 5, True), ("as", 4, True), ("cs", 2, True)]
)
def test_the_layers_sequence_equals_its_steps(backend, device, temporal, frames, aged):
    layer, clip = (
        TimeSpaceAttention(16, 2, capacity=3, temporal=temporal).to(device),
        torch.randn(2, frames, 2, 16, device=device),
    )
    codes = torch.randn(3, 16, device=device) if aged else None
    stepped, _ = run_steps(lambda slots, memory: layer(slots, memory, age_codes=codes), clip.requires_grad_())
    assert_agree(gradients(layer.sequence(clip, age_codes=codes), layer, clip), gradients(stepped, layer, clip), 1e-5)
