import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from statm_kernels import STATM, BroadcastDecoder, SlotAttention, STATMDynamics
from statm_kernels.layers.initializers import lecun_linear_
from statm_kernels.layers.linear import Linear, is_unmodified_linear

# How to build each layer, and how to run it on a clip, [2, 3, 4, 8].
LAYERS = {
    "block": (lambda: STATM(8, 2, 8, 8), lambda layer, clip: layer.rollout(clip, 2)),
    "slot attention": (lambda: SlotAttention(8, 8, 2), lambda layer, clip: layer(clip[:, 0], clip.flatten(1, 2))),
    "decoder": (lambda: BroadcastDecoder(8, 4, 3, 4, (2, 1)), lambda layer, clip: layer.masks(clip)),
    "dynamics": (lambda: STATMDynamics(8, 8, 2, 8, 2).eval(), lambda layer, clip: layer.rollout(clip, 2)),
}


@pytest.mark.parametrize(("init", "initialize"), [("torch", lambda layer: layer), ("lecun", lecun_linear_)])
def test_it_starts_and_computes_as_torchs_layer_does(init, initialize):
    torch.manual_seed(0)
    ours = Linear(5, 3, init=init)
    torch.manual_seed(0)
    theirs = initialize(nn.Linear(5, 3))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    x = torch.randn(2, 4, 5)
    torch.testing.assert_close(ours(x), theirs(x))


def test_an_unknown_init_is_refused():
    with pytest.raises(ValueError, match="init must be one of 'torch', 'lecun'"):
        Linear(5, 3, init="xavier")


@pytest.mark.private_api
@pytest.mark.parametrize("kind", [Linear, nn.Linear])
def test_which_layers_count_as_unmodified(kind):
    for has_bias in (True, False):
        layer = kind(2, 2, has_bias)
        assert is_unmodified_linear(layer)
        assert is_unmodified_linear(layer, bias=has_bias)
        assert not is_unmodified_linear(layer, bias=not has_bias)
    assert not is_unmodified_linear(prune.identity(kind(2, 2), "weight"))
    assert not is_unmodified_linear(type("Subclass", (kind,), {})(2, 2))


@pytest.mark.private_api
@pytest.mark.parametrize("name", LAYERS)
@torch.no_grad()
def test_torchs_layers_in_place_of_ours_keep_the_fast_path(name):
    build, run = LAYERS[name]
    ours = build()
    theirs = copy.deepcopy(ours)
    for layer in theirs.modules():
        if isinstance(layer, nn.Linear):
            assert type(layer) is Linear
            layer.__class__ = nn.Linear
    clip = torch.randn(2, 3, 4, 8)

    called = set()
    forward = nn.Linear.forward
    with pytest.MonkeyPatch.context() as patch:
        # A hook would itself turn the fast path off.
        patch.setattr(nn.Linear, "forward", lambda layer, x: called.add(layer) or forward(layer, x))
        torch.testing.assert_close(run(theirs, clip), run(ours, clip))
    # The fast path, too, embeds the positions by a call.
    assert called == ({theirs.position.project} if name == "decoder" else set())


def test_from_layers_puts_a_copy_of_the_mlp_on_our_matmul():
    mlp = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4))
    parts = {name: nn.Linear(4, 4, bias=False) for name in ("query", "key", "value")}
    parts |= {"slot_norm": nn.LayerNorm(4), "feature_norm": nn.LayerNorm(4), "gru": nn.GRUCell(4, 4)}
    layer = SlotAttention.from_layers(**parts, mlp=mlp, iterations=1, epsilon_on="total")
    assert type(layer.mlp[1]) is Linear
    assert type(mlp[1]) is nn.Linear
    assert torch.equal(layer.mlp[1].weight, mlp[1].weight)
