import pytest
import torch
from torch import nn

from statm_kernels import STATM, FallbackWarning, explain
from tests.support.blocks import run_steps
from tests.support.compare import assert_agree, gradients

pytestmark = pytest.mark.filterwarnings("ignore:STATM runs its layers one by one")
SIZES = {"dim": 16, "heads": 2, "qkv_dim": 16, "mlp_dim": 24, "capacity": 3}
METHODS = {
    "steps": lambda block, clip: run_steps(block, clip)[0],
    "sequence": lambda block, clip: block.sequence(clip),
    "rollout": lambda block, clip: block.rollout(clip, 2),
}


@pytest.mark.parametrize("norm", ["pre", "post"])
def test_without_memory_it_is_torchs_layer_with_gelu(norm):
    theirs = nn.TransformerEncoderLayer(16, 2, 24, 0.0, "gelu", 1e-6, batch_first=True, norm_first=norm == "pre")
    block = STATM(**SIZES, fusion="none", norm=norm, activation="gelu")
    block.attention.load_multihead(theirs.self_attn)
    block.mlp[0].load_state_dict(theirs.linear1.state_dict())
    block.mlp[2].load_state_dict(theirs.linear2.state_dict())
    slots = torch.randn(2, 3, 16)
    torch.testing.assert_close(block(slots)[0], theirs(slots))


def test_with_gelu_all_methods_agree(backend, device):
    block, clip = STATM(**SIZES, activation="gelu").to(device), torch.randn(2, 3, 3, 16, device=device)
    stepped = gradients(run_steps(block, clip)[0], block)
    assert_agree(gradients(block.sequence(clip), block), stepped, 2e-5)
    with torch.no_grad():
        torch.testing.assert_close(block.rollout(clip, 1)[:, 0], stepped[0][:, -1])
        block.mlp[1] = nn.ReLU()
        assert not torch.allclose(block.sequence(clip), stepped[0], atol=1e-2)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_dropout_acts_in_training_only_and_follows_the_seed(method, device):
    plain, block = STATM(**SIZES).to(device), STATM(**SIZES, dropout=0.3).to(device)
    block.load_state_dict(plain.state_dict())
    clip = torch.randn(2, 3, 3, 16, device=device)

    def seeded(seed):
        torch.manual_seed(seed)
        return METHODS[method](block, clip)

    assert torch.equal(seeded(0), seeded(0))
    assert not torch.allclose(seeded(0), seeded(1), atol=1e-2)
    block.eval()
    assert torch.equal(seeded(0), METHODS[method](plain, clip))


@pytest.mark.parametrize("fusion", ["t+s", "st", "ts", "none"])
def test_a_dropout_of_one_leaves_only_the_residual(fusion):
    residual = "single" if fusion == "t+s" else "per_branch"
    block, clip = STATM(**SIZES, fusion=fusion, norm="pre", residual=residual, dropout=1.0), torch.randn(2, 3, 3, 16)
    for parameter in block.parameters():
        nn.init.normal_(parameter)
    assert torch.equal(block.sequence(clip), clip)


@pytest.mark.private_api
@pytest.mark.parametrize(("setting", "word"), [({"dropout": 0.1}, "dropout"), ({"activation": "gelu"}, "GELU")])
def test_leaving_the_fused_block_is_said_once(setting, word):
    block, clip = STATM(**SIZES, **setting), torch.randn(2, 3, 3, 16)
    with pytest.warns(FallbackWarning, match=word) as caught:
        run_steps(block, clip)
    assert len(caught) == 1
    assert word in str(explain(lambda: block.sequence(clip)))


@pytest.mark.parametrize("setting", [{"dropout": 1.5}, {"activation": "silu"}])
def test_a_wrong_setting_is_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        STATM(**setting)
