import copy

import pytest
import torch
from torch import nn

from statm_kernels import SlotAttention
from statm_kernels.layers.slot_rounds import SlotParts, SlotSettings, run_slot_rounds
from tests.support.compare import assert_agree

SETTINGS = SlotSettings(iterations=2, scale=0.4, epsilon=0.05, epsilon_on="weights")


def make_layers(bias=False, affine=True, gru=True, gru_bias=True, output=False):
    layers = nn.ModuleDict(
        {
            "slot_norm": nn.LayerNorm(16),
            "feature_norm": nn.LayerNorm(24, elementwise_affine=affine),
            "query": nn.Linear(16, 16, bias),
            "key": nn.Linear(24, 16, bias),
            "value": nn.Linear(24, 16, bias),
            "gru": nn.GRUCell(16, 16, gru_bias) if gru else None,
            "mlp": nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 16)),
            "output": nn.Linear(16, 16) if output else None,
        }
    )
    for parameter in layers.parameters():
        if parameter.ndim == 1:
            nn.init.normal_(parameter)
    return layers


def published(layers, settings, slots, features):
    def heads(x):
        return x.unflatten(2, (settings.heads, -1)).transpose(1, 2)

    features = layers.feature_norm(features)
    for iteration in range(settings.iterations):
        if settings.implicit and iteration == settings.iterations - 1:
            slots = slots.detach()
        normed = layers.slot_norm(slots)
        masks = (heads(layers.query(normed)) @ heads(layers.key(features)).mT * settings.scale).softmax(2)
        if settings.epsilon_on == "weights":
            weights = (masks + settings.epsilon) / (masks + settings.epsilon).sum(3, keepdim=True)
        else:
            weights = masks / (masks.sum(3, keepdim=True) + settings.epsilon)
        updates = (weights @ heads(layers.value(features))).transpose(1, 2).flatten(2)
        if layers.output is not None:
            updates = layers.output(updates)
        state = normed if settings.gru_state == "normed" else slots
        if layers.gru is None:
            slots = state + updates
        else:
            slots = layers.gru(updates.flatten(0, 1), state.flatten(0, 1)).view_as(slots)
        slots = slots + layers.mlp(slots)
    return slots, masks.squeeze(1)


def ours(layers, settings, slots, features):
    return run_slot_rounds(layers, SlotParts(**layers), settings, slots, features, return_masks=True)


def results(run, layers, settings, device, dtype=torch.float32, autocast=False):
    """Both outputs, and the gradients of all inputs and weights."""
    layers = copy.deepcopy(layers).to(device, dtype)
    random = torch.Generator().manual_seed(0)
    shapes = [(2, 3, 16), (2, 37, 24)]
    inputs = [torch.randn(shape, generator=random).to(device, dtype).requires_grad_() for shape in shapes]
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        outputs = run(layers, settings, *inputs)
    loss = sum((x * torch.randn(x.shape, generator=random).to(device)).sum() for x in outputs)
    grads = torch.autograd.grad(loss, [*inputs, *layers.parameters()], materialize_grads=True)
    return {index: x.detach().cpu().float() for index, x in enumerate((*outputs, *grads))}


VARIANTS = {
    "normed state": ({}, {"gru_state": "normed"}),
    "biases": ({"bias": True}, {"gru_state": "normed"}),
    "biases, epsilon on the total": ({"bias": True}, {"epsilon_on": "total", "epsilon": 2.0}),
    "absent parameters": ({"bias": True, "affine": False, "gru_bias": False}, {}),
    "implicit": ({}, {"implicit": True}),
    "no GRU": ({"gru": False}, {"gru_state": "normed"}),
    "heads": ({"bias": True, "output": True}, {"heads": 2}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_match_their_published_form(backend, device, variant):
    layer_options, changes = VARIANTS[variant]
    layers = make_layers(**layer_options)
    settings = SETTINGS._replace(**changes)
    expected = results(published, layers, settings, "cpu", torch.float64)
    assert_agree(results(ours, layers, settings, device), expected, 5e-5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_folded_biases_and_implicit_gradients_are_as_accurate_as_torch_under_autocast(device):
    layers = make_layers(bias=True)
    settings = SETTINGS._replace(implicit=True, gru_state="normed")
    exact = results(published, layers, settings, "cpu", torch.float64)

    def error(run):
        got = results(run, layers, settings, device, autocast=True)
        return max((got[index] - x).norm() / x.norm().clamp(min=1e-3) for index, x in exact.items())

    assert error(ours) < 3 * error(published)


@pytest.mark.private_api
def test_projections_with_biases_form_no_keys(backend, device):
    layer = SlotAttention(16, 24, bias=True).to(device)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        layer(torch.randn(1, 3, 16, device=device), torch.randn(1, 37, 24, device=device))
    assert (1, 37, 24) in saved
    assert (1, 37, 16) not in saved


def from_layers(layers, **options):
    parts = {name: layer for name, layer in layers.items() if name != "output"}
    return SlotAttention.from_layers(**parts, iterations=5, scale=0.4, epsilon=0.05, epsilon_on="weights", **options)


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
