"""`explain` and the profiler say what ran, and change nothing."""

import pytest
import torch
from torch import nn

from statm_kernels import STATM, BroadcastDecoder, FallbackWarning, STATMDynamics, explain, use_backend
from statm_kernels import time_space_attention as attention


class Model(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.parts = nn.ModuleDict({"predictor": STATM(dim=16, heads=2, qkv_dim=16, mlp_dim=16, **options)})

    def forward(self, clip):
        memory = None
        for slots in clip.unbind(1):
            slots, memory = self.parts["predictor"](slots, memory)
        return slots


def only_layer(run):
    (layer,) = explain(run).layers
    return layer


@pytest.mark.private_api
def test_a_fused_block_is_named_and_stays_fused():
    model, clip = Model(), torch.randn(2, 3, 4, 16)
    results = []
    layer = only_layer(lambda: results.append(model(clip)))
    assert (layer.name, layer.paths, layer.reasons) == ("parts.predictor (STATM)", {"fused": 3}, {})
    assert torch.equal(results[0], model(clip))
    assert "path: fused (x3)" in str(layer)


@pytest.mark.private_api
@pytest.mark.parametrize(
    ("options", "edit", "reason"),
    [
        ({"fusion": "st"}, lambda block: None, 'only fusion="t+s"'),
        ({"temporal": "as"}, lambda block: None, 'only temporal="cs"'),
        ({"norm": "pre"}, lambda block: None, 'norm="post"'),
        ({}, lambda block: block.mlp[0].register_forward_hook(lambda *_: None), "mlp.0 is hooked"),
        ({}, lambda block: setattr(block.mlp_norm, "eps", 0.1), "differ in eps"),
        ({}, lambda block: block.bfloat16(), "torch.bfloat16 weights on cpu"),
    ],
)
def test_a_composed_block_says_why(options, edit, reason):
    model = Model(**options)
    edit(model.parts["predictor"])
    clip = torch.randn(2, 2, 4, 16, dtype=next(model.parameters()).dtype)
    layer = only_layer(lambda: model(clip))
    assert layer.paths == {"composed": 2}
    assert "time_space_attention on cpp" in layer.ops
    assert reason in str(layer)


def test_an_op_on_its_reference_says_why_each_time():
    q = torch.randn(1, 65, 1, 8)
    with pytest.warns(FallbackWarning):
        attention(None, None, None, q, q, q)
    layer = only_layer(lambda: attention(None, None, None, q, q, q))
    assert layer.ops == {"time_space_attention on reference": 1}
    assert "64" in next(iter(layer.reasons))


def test_the_reference_backend_is_a_reason():
    decoder = BroadcastDecoder(dim=8, size=8, hidden=8, strides=(2, 1))
    with use_backend("reference"):
        layer = explain(lambda: decoder(torch.randn(1, 2, 8))).layers[0]
    assert layer.name == "BroadcastDecoder"
    assert 'use_backend("reference")' in str(layer)


@pytest.mark.private_api
def test_a_rollout_says_what_keeps_it_from_one_op():
    dynamics = STATMDynamics(slot_dim=8, dim=16, heads=2, mlp_dim=16, layers=1).eval()
    clip = torch.randn(1, 2, 3, 8)
    assert "without gradients" in str(only_layer(lambda: dynamics.rollout(clip, 2)))
    with torch.no_grad():
        layer = only_layer(lambda: dynamics.rollout(clip, 2))
    assert (layer.paths, layer.ops) == ({"fused": 1}, {"dynamics_rollout on cpp": 1})


def test_a_compiled_model_shows_its_ops_and_is_not_compiled_again():
    compiled, clip = torch.compile(Model(), backend="aot_eager", fullgraph=True), torch.randn(2, 2, 4, 16)
    compiled(clip)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert "time_space_attention on cpp" in str(explain(lambda: compiled(clip)))


def test_nothing_ran_or_the_run_is_wrong():
    assert str(explain(lambda: None)) == "No layer or op of statm_kernels ran."
    with pytest.raises(TypeError, match="function of no arguments"):
        explain(Model())
    with pytest.raises(ZeroDivisionError):
        explain(lambda: 1 / 0)


def profiled_names(run):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run()
    return " ".join(event.key for event in profile.key_averages() if event.key.startswith("statm::"))


@pytest.mark.parametrize("grad", [False, True])
def test_an_op_shows_in_the_profiler(grad):
    q = torch.randn(1, 3, 1, 8, requires_grad=grad)
    assert "statm::time_space_attention" in profiled_names(lambda: attention(None, None, None, q, q, q))
    if grad:
        out = attention(None, None, None, q, q, q)
        assert "statm::time_space_attention_backward" in profiled_names(out.sum().backward)


@pytest.mark.private_api
def test_the_fused_block_shows_in_the_profiler():
    model, clip = Model(), torch.randn(2, 2, 4, 16)
    names = profiled_names(lambda: model(clip).sum().backward())
    assert "statm::block_training_step[cpp]" in names
    assert "statm::block_backward[cpp]" in names
    with torch.no_grad():
        assert "statm::block_step[cpp]" in profiled_names(lambda: model(clip))


@pytest.mark.gpu
def test_the_check_at_first_use_is_left_out():
    model, clip = Model().cuda(), torch.randn(2, 2, 4, 16, device="cuda")
    layer = only_layer(lambda: model(clip))
    assert (layer.paths, layer.ops) == ({"fused": 2}, {"block_training_step on triton": 2})
