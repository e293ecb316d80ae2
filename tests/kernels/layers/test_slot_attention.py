import pytest
import torch
from torch import nn

from statm_kernels import FallbackWarning, SlotAttention, use_backend
from statm_models import load_weights
from tests.support.compare import assert_agree, gradients
from tests.support.recorded import case_names, load_case
from tests.support.slot_cases import assert_fused_round_matches_float64


@pytest.mark.parametrize("name", case_names("slot_attention"))
def test_recorded_case(backend, device, name):
    case = load_case("slot_attention", name)
    layer = SlotAttention(**case.config)
    load_weights(layer.to(device), case.weights)
    slots, features = (case.tensor(key).to(device).requires_grad_() for key in ("slots", "inputs"))
    updated, masks = layer(slots, features, return_masks=True)
    updated.backward(case.tensor("cotangent").to(device))
    case.assert_matches("updated", updated, 2e-5)
    case.assert_matches("attention", masks, 2e-5)
    case.assert_matches("grad/slots", slots.grad, 5e-5)
    case.assert_matches("grad/inputs", features.grad, 5e-5)
    case.assert_weight_gradients_match(layer, 5e-5)


class Ordinary(nn.Module):
    """Slot attention as most PyTorch code bases write it."""

    def __init__(self, input_dim, bias, mlp_on_last):
        super().__init__()
        self.mlp_on_last = mlp_on_last
        self.slot_norm, self.feature_norm = nn.LayerNorm(16), nn.LayerNorm(input_dim, eps=0.1)
        self.query, self.key, self.value = (nn.Linear(width, 12, bias) for width in (16, input_dim, input_dim))
        self.gru = nn.GRUCell(12, 16)
        self.mlp = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 8), nn.GELU(), nn.Linear(8, 16))
        for parameter in self.feature_norm.parameters():
            nn.init.normal_(parameter)

    def forward(self, slots, features):
        features = self.feature_norm(features)
        for iteration in range(3):
            weights = (self.query(self.slot_norm(slots)) @ self.key(features).mT * 0.7).softmax(1) + 0.01
            updates = weights / weights.sum(2, keepdim=True) @ self.value(features)
            slots = self.gru(updates.flatten(0, 1), slots.flatten(0, 1)).view_as(slots)
            if self.mlp_on_last or iteration < 2:
                slots = slots + self.mlp(slots)
        return slots


@pytest.mark.parametrize(
    ("input_dim", "bias", "mlp_on_last"), [(6, False, True), (6, True, False), (600, False, False)]
)
@pytest.mark.parametrize("batch", [1, 20])
def test_an_ordinary_layer_can_be_taken_over(input_dim, bias, mlp_on_last, batch):
    theirs = Ordinary(input_dim, bias, mlp_on_last)
    options = {"iterations": 3, "epsilon_on": "weights", "epsilon": 0.01, "scale": 0.7, "mlp_on_last": mlp_on_last}
    ours = SlotAttention.from_layers(**dict(theirs.named_children()), **options)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((batch, 3, 16), (batch, 30, input_dim))]
    got, expected = (
        gradients(layer(*inputs), nn.ModuleList([layer.feature_norm, layer.query, layer.value]), *inputs)
        for layer in (ours, theirs)
    )
    assert_agree(got, expected, 2e-5)


@pytest.mark.filterwarnings("error")
@pytest.mark.private_api
def test_wide_features_are_not_projected(backend, device):
    layer = SlotAttention(16, 768).to(device)
    slots, features = torch.randn(1, 3, 16, device=device), torch.randn(1, 37, 768, device=device)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        layer(slots, features)
    assert features.shape in saved
    assert (1, 37, 16) not in saved


@pytest.mark.parametrize(
    ("batch", "dim", "input_dim", "qkv_dim"), [(1, 128, 64, 128), (30, 21, 7, 70), (2, 9, 768, 70)]
)
def test_the_fused_round_matches_float64(batch, dim, input_dim, qkv_dim):
    assert_fused_round_matches_float64(batch, dim, input_dim, qkv_dim)


def test_the_fused_round_has_second_derivatives_through_its_reference():
    layer, slots, features = SlotAttention(8, 6), torch.randn(2, 4, 8, requires_grad=True), torch.randn(2, 9, 6)

    def second():
        (first,) = torch.autograd.grad(layer(slots, features).square().sum(), slots, create_graph=True)
        return torch.autograd.grad(first.square().sum(), layer.key.weight)

    with pytest.warns(FallbackWarning, match="second derivatives"):
        got = second()
    with use_backend("reference"):
        torch.testing.assert_close(got, second())


def test_hidden_slots_stay_as_they_are_and_take_nothing():
    layer, slots, features = SlotAttention(8, 6, iterations=2, mlp_dim=4), torch.randn(2, 4, 8), torch.randn(2, 9, 6)
    shown = torch.tensor([True, False, True, True])
    updated, masks = layer(slots, features, return_masks=True, slot_mask=shown.expand(2, -1))
    torch.testing.assert_close(
        (updated[:, shown], masks[:, shown]), layer(slots[:, shown], features, return_masks=True)
    )
    assert torch.equal(updated[:, 1], slots[:, 1])


@pytest.mark.parametrize("name", ["query", "key", "value", "feature_norm", "gru.from_input", "gru.from_state"])
def test_hooked_parts_are_called(name):
    layer, slots, features = SlotAttention(8, 6), torch.randn(2, 4, 8), torch.randn(2, 9, 6)
    hook = layer.get_submodule(name).register_forward_hook(lambda _, __, keys: 2 * keys)
    hooked = layer(slots, features)
    hook.remove()
    layer.get_submodule(name).weight.data *= 2
    torch.testing.assert_close(hooked, layer(slots, features))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast(backend, device, dtype):
    layer = SlotAttention(16, 16, iterations=2).to(device)
    slots, features = torch.randn(2, 3, 16, device=device), torch.randn(2, 40, 16, device=device, requires_grad=True)
    with torch.autocast(device, dtype):
        out = layer(slots, features)
    assert_agree(
        gradients(out.float(), layer, features),
        gradients(layer(slots, features), layer, features),
        8 * torch.finfo(dtype).eps,
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_layer_compiles_whole(device):
    layer = SlotAttention(16, 8).to(device)
    slots, features = torch.randn(2, 3, 16, device=device), torch.randn(2, 40, 8, device=device, requires_grad=True)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_agree(
        gradients(compiled(slots, features), layer, features), gradients(layer(slots, features), layer, features), 1e-5
    )


def test_masks_carry_gradients():
    layer = SlotAttention(4, 3, iterations=2).double()
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((1, 2, 4), (1, 5, 3))]
    with use_backend("reference"):
        assert torch.autograd.gradcheck(lambda *x: layer(*x, return_masks=True)[1], inputs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_slot_that_wins_nothing_is_finite_in_half_precision(dtype, autocast):
    case = load_case("slot_attention", "iter1_starved")
    layer, stored = SlotAttention(**case.config), torch.float32 if autocast else dtype
    load_weights(layer.to(stored), case.weights)
    slots, features = (case.tensor(key).to(stored).requires_grad_() for key in ("slots", "inputs"))
    with torch.autocast("cpu", dtype, enabled=autocast):
        updated = layer(slots, features)
    updated.sum().backward()
    assert all(x.isfinite().all() for x in (updated, slots.grad, features.grad))
    assert (updated - case.tensor("updated")).abs().mean() < 0.02


@pytest.mark.parametrize(
    ("slots", "features", "message"),
    [((2, 3, 7), (2, 5, 6), "slots"), ((2, 3, 8), (1, 5, 6), "features"), ((2, 3, 8), (2, 6, 5), "features")],
)
def test_wrong_shapes_are_named(slots, features, message):
    with pytest.raises(ValueError, match=f"{message} must have shape"):
        SlotAttention(8, 6)(torch.zeros(slots), torch.zeros(features))


def test_no_iterations_is_refused():
    with pytest.raises(ValueError, match="iterations"):
        SlotAttention(8, 6, iterations=0)


def test_torchs_gru_cell_can_take_the_place_of_ours():
    layer, cell = SlotAttention(8, 4, 2, gate_biases=True), nn.GRUCell(8, 8)
    slots, features = torch.randn(2, 3, 8), torch.randn(2, 6, 4)
    cell.weight_ih, cell.bias_ih = layer.gru.from_input.weight, layer.gru.from_input.bias
    cell.weight_hh, cell.bias_hh = layer.gru.from_state.weight, layer.gru.state_bias
    expected = layer(slots, features)
    layer.gru = cell
    torch.testing.assert_close(layer(slots, features), expected)
