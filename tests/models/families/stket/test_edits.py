"""STKET runs as its user has edited it, and its folded copy is a model of its own."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

from statm_models import create, load_weights
from statm_models.families.stket.folding import folded_if_unmodified
from tests.support.small_models import SMALL_STKET
from tests.support.stket import PAIRS_PER_FRAME, examples, gradients, model_with_knowledge


def assert_close(got, expected, **keywords):
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5, **keywords)


def scores(model, videos):
    with torch.no_grad():
        return model(videos).scores


class Doubled(nn.Module):
    def forward(self, x):
        return 2 * x


class Wrapped(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *arguments):
        return self.inner(*arguments)


def fused_step(model):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.AdamW(model.parameters(), 0.01, fused=True).step()


@pytest.mark.parametrize(
    "write",
    [
        fused_step,
        lambda model: model.tkel.layers[1].value.first_weight.data[3, 5].add_(2),
        lambda model: model.sta.codes.detach().numpy().fill(0),
        lambda model: model.load_state_dict(model_with_knowledge().state_dict(), assign=True),
    ],
)
def test_a_write_reaches_the_model_and_no_part_of_its_folded_copy(write):
    model = model_with_knowledge().eval()
    videos, _ = examples(model)
    folded = model.folded()
    before = scores(folded, videos)
    assert_close(scores(model, videos), before)
    write(model)
    assert not torch.allclose(scores(model, videos), before, atol=1e-4)
    assert_close(scores(model, videos), scores(model.folded(), videos))
    assert torch.equal(scores(folded, videos), before)


def test_a_folded_copy_has_no_factors_to_write_to():
    model = model_with_knowledge()
    folded = model.folded()
    assert model.training
    assert not folded.training
    assert folded.sta.codes is None
    with pytest.raises(RuntimeError, match="first_weight"):
        folded.load_state_dict(model.state_dict())
    with pytest.raises(ValueError, match="folded"):
        load_weights(folded, {})


def test_shared_layers_fold_with_each_stacks_positions_in_full_precision(device):
    model = model_with_knowledge().to(device).eval()
    model.sta.layers[1] = model.tkel.layers[0]
    model.tkel.layers[1].value = model.tkel.layers[1].key
    videos, _ = examples(model, PAIRS_PER_FRAME[:2])
    with torch.autocast(torch.device(device).type, torch.bfloat16):
        folded = model.folded()
    assert_close(scores(folded, videos), scores(model, videos))


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("pairs.union", lambda module: module.register_forward_hook(lambda *_: None)),
        ("sta.layers.1.key", lambda module: prune.l1_unstructured(module, "weight", 0.5)),
        ("sta.layers.1.key", lambda module: parametrize.register_parametrization(module, "weight", Doubled())),
        ("tkel", lambda module: parametrize.register_parametrization(module, "codes", Doubled())),
    ],
)
def test_an_edited_model_is_not_folded(name, edit):
    model = model_with_knowledge()
    assert folded_if_unmodified(model) is not model
    edit(model.get_submodule(name))
    assert folded_if_unmodified(model) is model
    with pytest.raises(ValueError, match=f"{name} is hooked, pruned"):
        model.folded()


def test_every_module_is_called_and_may_be_wrapped():
    model = model_with_knowledge(protocol="sgcls")
    given, called = examples(model), set()
    expected = model.losses(*given)
    containers = nn.ModuleList | nn.ModuleDict | nn.Dropout
    names = [name for name, module in model.named_modules() if name and not isinstance(module, containers)]
    for name in reversed(names):
        model.get_submodule(name).register_forward_hook(lambda *_, name=name: called.add(name))
        model.set_submodule(name, Wrapped(model.get_submodule(name)))
    assert_close(model.losses(*given), expected)
    assert called == set(names)


def test_pruned_weights_train_as_zeroed_ones_do():
    model = model_with_knowledge(protocol="sgcls")
    zeroed, given = copy.deepcopy(model), examples(model)
    for name, parameter in zeroed.named_parameters():
        owner, _, key = name.rpartition(".")
        mask = torch.rand_like(parameter) > 0.3
        prune.custom_from_mask(model.get_submodule(owner), key, mask)
        model.get_parameter(f"{name}_orig").data *= 1.1  # as a step after the pruning
        parameter.data *= 1.1 * mask
    assert_close(model.losses(*given), zeroed.losses(*given))
    assert len(gradients(model, *given)) == len(gradients(zeroed, *given))


def test_an_adapter_on_any_linear_layer_equals_merging_it():
    model = model_with_knowledge(protocol="sgcls").eval()
    merged, given = copy.deepcopy(model), examples(model)
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear):
            change = 0.05 * torch.randn_like(layer.weight)
            layer.register_forward_hook(lambda _, inputs, out, change=change: out + inputs[0] @ change.T)
            merged.get_submodule(name).weight.data += change
    assert_close(model.losses(*given), merged.losses(*given))


def test_dropout_follows_its_own_module():
    model = model_with_knowledge(dropout=0.5)
    videos, _ = examples(model)
    expected = scores(model.eval(), videos)
    for stack in (model.skel, model.tkel, model.sta):
        stack.train()
        stack.layers[0].dropout = nn.Identity()
        stack.layers[1].dropout.eval()
    assert torch.equal(scores(model, videos), expected)


def test_a_lone_box_trains_on_the_running_statistics():
    model = model_with_knowledge(protocol="sgcls")
    (many, lone), targets = examples(model, [(2, 2), (0,)])
    expected = model.eval().classifier([lone])
    assert_close(model.train().classifier([many, lone])[-1:], expected)
    assert model.classifier.norm.training
    assert gradients(model, [lone, many], targets[::-1])["classifier.norm.weight"].any()


def test_a_model_built_on_the_meta_device_needs_only_its_state_dict():
    model = model_with_knowledge().eval()
    with torch.device("meta"):
        empty = create("stket", **SMALL_STKET)
    empty.to_empty(device="cpu").eval().load_state_dict(model.state_dict())
    videos, _ = examples(model)
    assert torch.equal(scores(empty, videos), scores(model, videos))


def test_export_is_refused_and_compiling_works():
    model = model_with_knowledge(skel_layers=1, tkel_layers=0, sta_layers=0).eval()
    videos, _ = examples(model, PAIRS_PER_FRAME[:1])

    class Program(nn.Module):
        def forward(self, features):
            return model(replace(videos[0], features=features)).scores

    with pytest.raises(NotImplementedError, match="cannot be exported"):
        torch.export.export(Program(), (videos[0].features,))
    assert_close(scores(torch.compile(model, backend="eager"), videos), scores(model, videos))
