import copy
from functools import partial

import pytest
import torch
from torch import nn

from statm_kernels import SlotAttention
from statm_kernels.layers.slot_rounds import SlotSettings
from tests.support.compare import assert_agree

SETTINGS = SlotSettings(
    iterations=2, scale=0.4, epsilon=0.05, epsilon_on="weights", gru_state="raw", mlp_on_last=True, implicit=False
)


def make_layers(bias=False, affine=True, gru_bias=True):
    layers = nn.ModuleDict(
        {
            "slot_norm": nn.LayerNorm(16),
            "feature_norm": nn.LayerNorm(24, elementwise_affine=affine),
            "query": nn.Linear(16, 16, bias),
            "key": nn.Linear(24, 16, bias),
            "value": nn.Linear(24, 16, bias),
            "gru": nn.GRUCell(16, 16, gru_bias),
            "mlp": nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 16)),
        }
    )
    for parameter in layers.parameters():
        if parameter.ndim == 1:
            nn.init.normal_(parameter)
    return layers


def published(layers, settings, slots, features):
    features = layers.feature_norm(features)
    for iteration in range(settings.iterations):
        if settings.implicit and iteration == settings.iterations - 1:
            slots = slots.detach()
        normed = layers.slot_norm(slots)
        masks = (layers.query(normed) @ layers.key(features).mT * settings.scale).softmax(1)
        if settings.epsilon_on == "weights":
            weights = (masks + settings.epsilon) / (masks + settings.epsilon).sum(2, keepdim=True)
        else:
            weights = masks / (masks.sum(2, keepdim=True) + settings.epsilon)
        updates = weights @ layers.value(features)
        state = normed if settings.gru_state == "normed" else slots
        slots = layers.gru(updates.flatten(0, 1), state.flatten(0, 1)).view_as(slots)
        slots = slots + layers.mlp(slots)
    return slots, masks


def published_form(layers, settings):
    return partial(published, layers, settings), list(layers.parameters())


def our_form(layers, settings):
    layer = SlotAttention.from_layers(**layers, **settings._asdict())
    gru = layer.gru
    in_cells_order = [gru.from_input.weight, gru.from_state.weight, gru.from_input.bias, gru.state_bias]
    parameters = {name: getattr(layer, name).parameters() for name in layers} | {"gru": in_cells_order}
    return partial(layer, return_masks=True), [x for part in parameters.values() for x in part if x is not None]


def results(form, layers, settings, device, dtype=torch.float32, autocast=False):
    """Both outputs, and the gradients of all inputs and weights."""
    run, parameters = form(copy.deepcopy(layers).to(device, dtype), settings)
    random = torch.Generator().manual_seed(0)
    shapes = [(2, 3, 16), (2, 37, 24)]
    inputs = [torch.randn(shape, generator=random).to(device, dtype).requires_grad_() for shape in shapes]
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        outputs = run(*inputs)
    loss = sum((x * torch.randn(x.shape, generator=random).to(device)).sum() for x in outputs)
    grads = torch.autograd.grad(loss, [*inputs, *parameters], materialize_grads=True)
    return {index: x.detach().cpu().float() for index, x in enumerate((*outputs, *grads))}


VARIANTS = {
    "normed state": ({}, {"gru_state": "normed"}),
    "biases": ({"bias": True}, {"gru_state": "normed"}),
    "biases, epsilon on the total": ({"bias": True}, {"epsilon_on": "total", "epsilon": 2.0}),
    "absent parameters": ({"bias": True, "affine": False, "gru_bias": False}, {}),
    "implicit": ({}, {"implicit": True}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_match_their_published_form(backend, device, variant):
    layer_options, changes = VARIANTS[variant]
    layers = make_layers(**layer_options)
    settings = SETTINGS._replace(**changes)
    expected = results(published_form, layers, settings, "cpu", torch.float64)
    assert_agree(results(our_form, layers, settings, device), expected, 5e-5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_folded_biases_and_implicit_gradients_are_as_accurate_as_torch_under_autocast(device):
    layers = make_layers(bias=True)
    settings = SETTINGS._replace(implicit=True, gru_state="normed")
    exact = results(published_form, layers, settings, "cpu", torch.float64)

    def error(form):
        got = results(form, layers, settings, device, autocast=True)
        return max((got[index] - x).norm() / x.norm().clamp(min=1e-3) for index, x in exact.items())

    assert error(our_form) < 3 * error(published_form)


@pytest.mark.private_api
def test_projections_with_biases_form_no_keys(backend, device):
    layer = SlotAttention(16, 24, bias=True).to(device)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        layer(torch.randn(1, 3, 16, device=device), torch.randn(1, 37, 24, device=device))
    assert (1, 37, 24) in saved
    assert (1, 37, 16) not in saved


def from_layers(layers, **options):
    return SlotAttention.from_layers(**layers, iterations=5, scale=0.4, epsilon=0.05, epsilon_on="weights", **options)


def test_the_layer_takes_its_options_and_iterations_per_call():
    layers = make_layers(bias=True)
    layer = from_layers(layers, gru_state="normed", implicit=True)
    slots, features = torch.randn(2, 3, 16, requires_grad=True), torch.randn(2, 9, 24)
    got = layer(slots, features, return_masks=True, iterations=2)
    torch.testing.assert_close(tuple(got), published(layers, SETTINGS._replace(gru_state="normed"), slots, features))
    got[0].sum().backward()
    assert slots.grad is None
    assert layer.iterations == 5
    with pytest.raises(ValueError, match="iterations must be a positive integer"):
        layer(slots, features, iterations=0)
    with pytest.raises(ValueError, match="gru_state must be one of"):
        SlotAttention(8, 8, gru_state="normalised")


def test_from_layers_keeps_frozen_tied_and_absent_parameters():
    layers = make_layers(gru_bias=False)
    layers.value.weight = layers.key.weight
    layers.mlp[0] = layers.slot_norm
    layers.gru.weight_hh.requires_grad_(False)
    layer = from_layers(layers)
    assert layer.value.weight is layer.key.weight is not layers.key.weight
    assert layer.mlp[0] is layer.slot_norm
    assert [name for name, x in layer.named_parameters() if not x.requires_grad] == ["gru.from_state.weight"]
    assert sum(x.numel() for x in layer.parameters()) == sum(x.numel() for x in layers.parameters())
    slots, features = torch.randn(2, 3, 16), torch.randn(2, 9, 24)
    torch.testing.assert_close(layer(slots, features, True, iterations=2), published(layers, SETTINGS, slots, features))
