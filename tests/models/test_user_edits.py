"""The model that runs is the model that the user built: each edit, on every layer and family.

An edit goes on one sublayer at a time, since with all of them edited no fast path would be left to guess.
"""

import copy
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.modules import module as every_module
from torch.nn.utils import parametrize, prune

from bench.stket import example_video
from statm_kernels import (
    STATM,
    BroadcastDecoder,
    MLPDecoder,
    SlotAttention,
    StatefulPredictor,
    STATMDynamics,
    TimeSpaceAttention,
    use_backend,
)
from statm_kernels.layers.conv import Conv
from statm_models import create
from statm_models.families.aloe.model import Sequences
from tests.support.backbones import shared_tiny_vit

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*weight_norm.*is deprecated", "ignore:Full backward hook", "ignore:For backward hooks"
)

FACTOR = 1.5
WEIGHTED = (nn.Linear, nn.Conv2d, Conv, nn.LayerNorm, nn.GroupNorm, nn.Embedding)


def seeded_rand(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(len(shape)))


CLIP = seeded_rand(2, 3, 3, 8)  # slots: [B, T, N, D]
FEATURES = seeded_rand(2, 6, 4)
VIDEO = seeded_rand(1, 2, 3, 8, 8)
BOXES = seeded_rand(1, 2, 4).sort().values
MASKS = seeded_rand(1, 2, 8, 8) > 0.5


def run_attention(layer):
    _, memory = layer(CLIP[:, 0])
    return layer(CLIP[:, 1], memory)[0], layer.sequence(CLIP), layer.space(CLIP[:, 0]), layer.time(CLIP[:, 0])[0]


def run_block(block):
    return block(CLIP[:, 0])[0], block.sequence(CLIP), block.rollout(CLIP, 2)


def run_stateful(predictor):
    predictor.reset()
    predicted = [predictor(slots) for slots in CLIP[:, :2].unbind(1)]
    predictor.reset()
    return predicted


def run_corrector(layer):
    return layer(CLIP[:, 0], FEATURES, return_masks=True)


def run_decoder(decoder):
    slots = CLIP[:, 0]
    return *decoder(slots), decoder.masks(slots), decoder.squared_error(slots, seeded_rand(2, 3, 4, 4))[0]


def run_mlp_decoder(decoder):
    slots = CLIP[:, 0]
    return *decoder(slots), decoder.masks(slots), decoder.squared_error(slots, FEATURES)[0]


def conditioning(model):
    """The keyword that this tracker starts its slots from, if it takes one."""
    return {"boxes": {"boxes": BOXES}, "masks": {"masks": MASKS}}.get(model.config.first_slots, {})


def run_savi(model):
    tracks = model.track(VIDEO, **conditioning(model))
    return tracks.predicted, model.loss(tracks, {"flow": VIDEO})[0]


def run_sampled_savi(model):
    return *run_savi(model), model.decoder.at(CLIP, seeded_rand(2, 3, 5, 2))


def run_aloe(model, slots=CLIP):
    words = torch.tensor([[3, 4, 0, 0], [5, 0, 6, 7]])
    return model(Sequences(slots, words, torch.tensor([0, 1]), torch.tensor([False, True])))


def run_stket(model):
    video, targets = example_video(model.config, (2, 1, 2))
    return model(video).scores, *model.losses([video], [targets]).values()


class Subject(NamedTuple):
    """A layer or model to edit."""

    build: Callable
    run: Callable  # from the model to its outputs


def preset(name, **settings):
    return lambda: create(name, **settings)


SAVI = {"size": 8, "dim": 8, "heads": 2, "qkv_dim": 8, "mlp_dim": 8, "corrector_qkv_dim": 8}
SAVI |= {"encoder_mlp_dim": 8, "decoder_dim": 4}
# A setting is refused by a model that lacks its part, so each part has its own.
CNN = {"encoder_layers": ((4, 3, 2),)}
RESNET = {"backbone": "resnet", "resnet_stages": (1,)}
FROM_BOXES = {"box_mlp_dim": 8}
CONV_DECODER = {"decoder_strides": (2, 1)}
TRANSFORMER = {"transformer_layers": 1, "transformer_dim": 8, "transformer_heads": 2, "transformer_mlp_dim": 8}
PLAIN = {"size": 8, "slots": 2, "dim": 8, "cnn_dim": 4, "slot_mlp_dim": 8, "iterations": 1}
STEVE = PLAIN | {"heads": 2, "model_dim": 8, "vocabulary": 6, "decoder_blocks": 1, "decoder_heads": 2}
SLOTCONTRAST = {"size": 16, "slots": 2, "dim": 8, "heads": 2, "mlp_dim": 8, "decoder_dims": (8, 8)}
DYNAMICS = {"slot_dim": 8, "dim": 8, "heads": 2, "mlp_dim": 8, "layers": 1, "capacity": 2}
DYNAMICS |= {"size": 4, "decoder_dim": 4, "decoder_strides": (2, 1)}
ALOE = {"slot_count": 3, "slot_dim": 8, "frames": 3, "question_words": 2, "choice_words": 2, "embedding_dim": 2}
ALOE |= {"heads": 2, "mlp_dim": 8, "layers": 2, "answer_dim": 8}
STKET = {"feature_dim": 6, "union_channels": 2, "part_dim": 8, "embedding_dim": 4, "mask_channels": (2, 2)}
STKET |= {"classifier_dims": (4, 4), "knowledge_dims": (4, 4), "ffn_dim": 8, "protocol": "sgcls"}
STKET |= {"skel_layers": 1, "tkel_layers": 1, "sta_layers": 1}


def run_dynamics(model):
    return model.losses(CLIP, seeded_rand(2, 1, 3, 4, 4)).values()


SUBJECTS = {
    "attention": Subject(lambda: TimeSpaceAttention(8, 2, capacity=2), run_attention),
    "block": Subject(lambda: STATM(8, 2, 8, 8, 2), run_block),
    "pre-norm block": Subject(lambda: STATM(8, 2, 8, 8, 2, norm="pre"), run_block),
    "serial block": Subject(lambda: STATM(8, 2, 8, 8, 2, fusion="ts"), run_block),
    "stateful predictor": Subject(lambda: StatefulPredictor(STATM(8, 2, 8, 8, 2)), run_stateful),
    "slot attention": Subject(lambda: SlotAttention(8, 4, 2, mlp_dim=8, gate_biases=True), run_corrector),
    "decoder": Subject(lambda: BroadcastDecoder(8, 4, 3, 4, (2, 1, 1)), run_decoder),
    "mlp decoder": Subject(lambda: MLPDecoder(8, 6, 4, (8, 8, 8)), run_mlp_decoder),
    "dynamics stack": Subject(lambda: STATMDynamics(8, 8, 2, 8, 2, 2), lambda model: [model.rollout(CLIP, 2)]),
    "savi": Subject(preset("statm_savi_small", **SAVI, **CNN, **FROM_BOXES, **CONV_DECODER), run_savi),
    "savi++": Subject(
        preset("statm_savi_small", **SAVI, **RESNET, **TRANSFORMER, **FROM_BOXES, **CONV_DECODER), run_savi
    ),
    "pixel savi": Subject(
        preset("statm_savi_small", **SAVI, **CNN, decoder="pixel", first_slots="masks"), run_sampled_savi
    ),
    "steve": Subject(preset("statm_steve", **STEVE), lambda model: model.losses(VIDEO, 1.0).values()),
    "extractor": Subject(
        preset("savi_clevrer", **PLAIN, feature_dim=8, decoder_dim=4, decoder_strides=(2, 1)),
        lambda model: model.losses(VIDEO).values(),
    ),
    "slotcontrast": Subject(
        preset("slotcontrast", **SLOTCONTRAST, backbone=shared_tiny_vit()),
        lambda model: model.losses(seeded_rand(1, 2, 3, 16, 16)).values(),
    ),
    "statm dynamics": Subject(preset("statm_dynamics", **DYNAMICS), run_dynamics),
    "slotformer": Subject(preset("slotformer", **DYNAMICS), run_dynamics),
    "aloe": Subject(preset("aloe", **ALOE), run_aloe),
    "stket": Subject(preset("stket", **STKET), run_stket),
}
EVERY_SUBJECT = pytest.mark.parametrize("subject", SUBJECTS)


@functools.cache
def original(subject):
    """The subject's unedited model, in eval mode, with no weight left at zero or one."""
    torch.manual_seed(0)
    model = SUBJECTS[subject].build().eval()
    for name, parameter in model.named_parameters():
        if ".vit." not in name:  # a backbone's weights go with its name
            parameter.data += 0.3 * torch.randn_like(parameter) / parameter.shape[-1] ** 0.5
    return model


def fresh(subject):
    return copy.deepcopy(original(subject))


def outputs(subject, model):
    """The model's outputs, each scaled to the order of one, so that a large loss hides nothing."""
    torch.manual_seed(0)
    return [x.flatten() / (1 + x.detach().abs().max().log1p()) for x in SUBJECTS[subject].run(model)]


def loss(parts):
    return sum((x * torch.linspace(1, 2, len(x)).square()).mean() for x in parts)


def results(subject, model, parameters):
    """The outputs without gradients and with them, which take different paths; and the gradients of `parameters`."""
    with torch.no_grad():
        inferred = outputs(subject, model)
    trained = outputs(subject, model)
    grads = torch.autograd.grad(loss(trained), parameters, materialize_grads=True)
    return [*inferred, *trained, torch.cat([grad.flatten() for grad in grads])]


def agree(got, expected):
    return all((a - b).norm() <= 2e-4 * b.norm() + 1e-6 for a, b in zip(got, expected, strict=True))


def trainable(model, outside=None):
    """The model's trainable parameters, except those of the sublayer `outside`."""
    inside = set() if outside is None else set(outside.parameters())
    return [x for x in model.parameters() if x.requires_grad and x not in inside]


def sublayers(subject, kinds):
    """The names of its sublayers of these kinds. Inside a layer that is a subject itself, one will do."""
    model = original(subject)
    names = []
    seen = set()
    public = (STATM, SlotAttention, BroadcastDecoder, STATMDynamics)
    nested = [f"{name}." for name, layer in model.named_modules() if name and isinstance(layer, public)]
    for name, layer in model.named_modules():
        group = next((prefix for prefix in nested if name.startswith(prefix)), name)
        if isinstance(layer, kinds) and group not in seen and ".vit." not in name:  # timm calls all its layers
            seen.add(group)
            names.append(name)
    return names


def own_weights(layer):
    return [name for name in ("weight", "bias") if getattr(layer, name, None) is not None]


# Edits that multiply a sublayer's output by FACTOR. An unedited model with scaled weights says what they must give.
# Each changes the sublayer in place, or returns its replacement.


@torch.no_grad()
def scale_weights(layer, names=("weight", "bias")):
    for name in names:
        if getattr(layer, name, None) is not None:
            getattr(layer, name).mul_(FACTOR)


class Scale(nn.Module):
    def forward(self, x):
        return FACTOR * x


class Adapter(nn.Module):
    """Like PEFT's, it shows the attributes of the layer that it wraps, and adds to its output."""

    def __init__(self, base):
        super().__init__()
        self.base = base
        self.change = copy.deepcopy(base)

    def __getattr__(self, name):
        return super().__getattr__(name) if name in ("base", "change") else getattr(self.base, name)

    def forward(self, x):
        return self.base(x) + (FACTOR - 1) * self.change(x)


def subclass(layer):
    class Scaled(type(layer)):
        def forward(self, x):
            return FACTOR * super().forward(x)

    layer.__class__ = Scaled


def patch_forward(layer):
    forward = layer.forward
    layer.forward = lambda x: FACTOR * forward(x)


def hook(layer):
    layer.register_forward_hook(lambda _, __, out: FACTOR * out)


def parametrization(layer):
    for name in own_weights(layer):
        parametrize.register_parametrization(layer, name, Scale())


def pruning(layer):
    """The weights change afterwards, as in training, which leaves `layer.weight` stale until a call."""
    for name in own_weights(layer):
        prune.identity(layer, name)
    scale_weights(layer, ["weight_orig", "bias_orig"])


def removed_pruning(layer):
    """This registers the weight after the bias, which changes the order of the parameters."""
    scale_weights(layer)
    prune.remove(prune.identity(layer, "weight"), "weight")


def weight_norm(layer):
    scale_weights(nn.utils.weight_norm(layer), ["weight_g", "bias"])


@torch.no_grad()
def spectral_norm(layer):
    """In eval mode it divides by u . W v."""
    scale_weights(nn.utils.spectral_norm(layer), ["bias"])
    layer.weight_u /= FACTOR * layer.weight_u @ layer.weight_orig.reshape(len(layer.weight_u), -1) @ layer.weight_v


def computed_weights(layer):
    """Plain tensors in place of the parameters, as a hypernetwork sets them."""
    for name in own_weights(layer):
        value = FACTOR * getattr(layer, name).detach()
        delattr(layer, name)
        setattr(layer, name, value)


SCALINGS = {
    "adapter": Adapter,
    "wrapper": lambda layer: nn.Sequential(layer, Scale()),
    "subclass": subclass,
    "patch forward": patch_forward,
    "hook": hook,
    "parametrization": parametrization,
    "pruning": pruning,
    "removed pruning": removed_pruning,
    "weight norm": weight_norm,
    "spectral norm": spectral_norm,
    "computed weights": computed_weights,
}


def edited_results(subject, name, edit):
    """The `results` after one sublayer is edited, with the gradients of all the other sublayers."""
    model = fresh(subject)
    layer = model.get_submodule(name)
    others = trainable(model, outside=layer)
    replacement = edit(layer)
    if replacement is not None:
        model.set_submodule(name, replacement)
    return results(subject, model, others)


@EVERY_SUBJECT
def test_an_edit_that_scales_a_sublayer_equals_scaling_its_weights(subject):
    wrong = []
    for name in sublayers(subject, WEIGHTED):
        expected = edited_results(subject, name, scale_weights)
        for title, edit in SCALINGS.items():
            if not agree(edited_results(subject, name, edit), expected):
                wrong.append(f"{title} of {name}")
    assert not wrong, "\n".join(wrong)


# Other edits of one sublayer. Each must give what the reference does when it calls every module.


def set_to(attribute, value):
    return lambda layer: setattr(layer, attribute, value)


def add_bias(layer):
    layer.bias = nn.Parameter(torch.linspace(-1, 1, len(layer.weight)))


def drop_everything(dropout):
    dropout.train().p = 1.0


def reverse_children(module):
    module._modules = dict(reversed(module._modules.items()))


def backward_hook(layer):
    layer.register_full_backward_pre_hook(lambda _, grads: (FACTOR * grads[0],))


def insert_activation(layers):
    layers.insert(1, nn.Tanh())


def remove_affine(norm):
    return nn.LayerNorm(norm.normalized_shape, elementwise_affine=False)


NORMS = (nn.LayerNorm, nn.GroupNorm)
# By title: the kinds of sublayer that an edit suits, and the edit.
CHANGES = {
    "eps": (NORMS, set_to("eps", 0.5)),
    "no bias": ((nn.Linear, Conv, *NORMS), set_to("bias", None)),
    "new bias": ((nn.Linear, Conv), add_bias),
    "no affine": (nn.LayerNorm, remove_affine),
    "no norm": (NORMS, lambda _: nn.Identity()),
    "activation": (nn.ReLU, lambda _: nn.GELU()),
    "transformer activation": (nn.TransformerEncoderLayer, set_to("activation", functional.gelu)),
    "post-norm": (nn.TransformerEncoderLayer, set_to("norm_first", False)),
    "dropout at inference": (nn.Dropout, drop_everything),
    "no dropout": (nn.Dropout, lambda _: nn.Identity()),
    "heads": (TimeSpaceAttention, set_to("heads", 1)),
    "all slots' past": (TimeSpaceAttention, set_to("temporal", "as")),
    "reordered": ((TimeSpaceAttention, STATM, SlotAttention, BroadcastDecoder), reverse_children),
    "extra layer": (nn.Sequential, insert_activation),
    "backward hook": ((nn.Linear, Conv), backward_hook),
}


@EVERY_SUBJECT
def test_a_changed_sublayer_gives_the_result_of_calling_every_module(subject):
    wrong = []
    for title, (kinds, edit) in CHANGES.items():
        for name in sublayers(subject, kinds):
            model = fresh(subject)
            if replacement := edit(model.get_submodule(name)):
                model.set_submodule(name, replacement)
            got = results(subject, model, trainable(model))
            for layer in model.modules():  # a hook turns every fast path off
                layer.register_forward_pre_hook(lambda *_: None)
            with use_backend("reference"):
                if not agree(got, results(subject, model, trainable(model))):
                    wrong.append(f"{title} of {name}")
    assert not wrong, "\n".join(wrong)


def modules_reached(subject, model, register):
    """The names of the modules on which a global hook runs, in a forward and a backward pass."""
    names = {layer: name for name, layer in model.named_modules()}
    reached = set()
    with register(lambda layer, *_: reached.add(names[layer])):
        loss(outputs(subject, model)).backward()
    return reached


@EVERY_SUBJECT
def test_a_hook_on_any_one_module_runs(subject):
    model = fresh(subject)
    leaves = modules_reached(subject, model, every_module.register_module_forward_hook)
    skipped = []
    for name, layer in model.named_modules():
        used = any(f"{leaf}.".startswith(f"{name}.") for leaf in leaves)
        # timm's `forward_intermediates` walks the blocks of a backbone itself.
        if used and not isinstance(layer, nn.ModuleList | nn.ModuleDict) and not name.endswith((".vit", ".vit.blocks")):
            for grad_enabled in (False, True):
                calls = []
                handle = layer.register_forward_pre_hook(lambda *_, calls=calls: calls.append(1))
                with handle, torch.set_grad_enabled(grad_enabled):
                    outputs(subject, model)
                if not calls:
                    skipped.append(name)
    assert not skipped


@EVERY_SUBJECT
@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"])
def test_a_global_hook_runs_on_every_sublayer_that_has_a_gradient(subject, kind):
    model = fresh(subject)
    loss(outputs(subject, model)).backward()
    trained = {
        name for name, layer in model.named_modules() if isinstance(layer, WEIGHTED) and layer.weight.grad is not None
    }
    assert trained <= modules_reached(subject, model, getattr(every_module, f"register_module_{kind}"))


@EVERY_SUBJECT
@pytest.mark.parametrize("what", ["modules", "weights"])
def test_shared_sublayers_equal_copies_and_sum_their_gradients(subject, what):
    tied = fresh(subject)
    copied = fresh(subject)
    first = {}  # of the sublayers that look alike
    names = [name for name, layer in tied.named_modules() if isinstance(layer, WEIGHTED)]
    for name in names:
        layer = tied.get_submodule(name)
        source = first.setdefault((repr(layer), layer.weight.requires_grad), layer)
        copied.get_submodule(name).load_state_dict(source.state_dict())
        if what == "modules":
            tied.set_submodule(name, source)
        else:
            layer.weight = source.weight
            layer.bias = getattr(source, "bias", None)
    for model in (tied, copied):
        loss(outputs(subject, model)).backward()
    summed = dict.fromkeys(tied.parameters(), 0)
    for name, parameter in copied.named_parameters():
        summed[tied.get_parameter(name)] += 0 if parameter.grad is None else parameter.grad
    trained = [x for x in summed if x.grad is not None]
    tied_grads = torch.cat([x.grad.flatten() for x in trained])
    summed_grads = torch.cat([summed[x].flatten() for x in trained])
    assert agree([tied_grads], [summed_grads])
    with torch.no_grad():
        assert agree(outputs(subject, tied), outputs(subject, copied))


@EVERY_SUBJECT
@pytest.mark.parametrize("assign", [False, True])
def test_a_model_built_on_the_meta_device_needs_only_its_state_dict(subject, assign):
    with torch.device("meta"):
        model = SUBJECTS[subject].build().eval()
    if not assign:
        for x in (*model.to_empty(device="cpu").parameters(), *model.buffers()):
            x.detach().fill_(torch.nan if x.is_floating_point() else -1)
    model.load_state_dict(fresh(subject).state_dict(), assign=assign)
    with torch.no_grad():
        assert agree(outputs(subject, model), outputs(subject, original(subject)))


# What has no second derivative on the fast path, and says so.
ONCE_DIFFERENTIABLE = {"block", "stateful predictor", "savi", "savi++", "pixel savi", "steve"}


@EVERY_SUBJECT
@pytest.mark.filterwarnings("ignore::statm_kernels.FallbackWarning")
def test_second_derivatives_are_the_references_or_refused(subject):
    model = fresh(subject)

    def penalty_grads():
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):  # torch's fused attention has none
            total = loss(outputs(subject, model))
        grads = torch.autograd.grad(total, trainable(model), create_graph=True, materialize_grads=True)
        penalty = sum(grad.square().sum() for grad in grads)
        second = torch.autograd.grad(penalty, trainable(model), materialize_grads=True)
        return [torch.cat([x.flatten() for x in second])]

    with use_backend("reference"):
        expected = penalty_grads()
    if subject in ONCE_DIFFERENTIABLE:
        with pytest.raises(NotImplementedError, match=r'no second derivatives.*use_backend\("reference"\)'):
            penalty_grads()
    else:
        assert agree(penalty_grads(), expected)


class Program(nn.Module):
    """A model with its call, as a module that takes and returns tensors."""

    def __init__(self, model, call):
        super().__init__()
        self.model = model
        self.call = call

    def forward(self, x):
        return self.call(self.model, x)


def two_steps(layer, clip):
    _, memory = layer(clip[:, 0])
    out, _ = layer(clip[:, 1], memory)
    return out


def masks_and_predictions(model, video):
    out = model(video, **conditioning(model))
    return torch.cat([out.masks.flatten(), out.predicted.flatten()])


# By subject: how to call it, and an example input.
EXPORTED = {
    **dict.fromkeys(["attention", "block", "pre-norm block", "serial block", "dynamics stack"], (two_steps, CLIP)),
    "slot attention": (lambda layer, features: layer(CLIP[:, 0], features), FEATURES),
    "decoder": (lambda decoder, slots: decoder(slots)[1], CLIP),
    "mlp decoder": (lambda decoder, slots: decoder(slots)[1], CLIP),
    **dict.fromkeys(["savi", "savi++", "pixel savi", "steve", "extractor"], (masks_and_predictions, VIDEO)),
    **dict.fromkeys(["statm dynamics", "slotformer"], (lambda model, clip: model(clip, 2), CLIP)),
    "aloe": (lambda model, slots: run_aloe(model, slots)[0], CLIP),
}


@pytest.mark.parametrize("subject", EXPORTED)
@pytest.mark.parametrize("grad_enabled", [False, True])
def test_an_exported_model_gives_the_eager_result_on_new_input(subject, grad_enabled):
    call, example = EXPORTED[subject]
    program = Program(fresh(subject), call)
    new = 1 - example
    with torch.set_grad_enabled(grad_enabled):
        exported = torch.export.export(program, (example,)).module()
        torch.manual_seed(0)
        got = exported(new)
        torch.manual_seed(0)
        assert agree([got], [program(new)])


@pytest.mark.parametrize("strict", [False, True])
def test_a_stateful_predictor_refuses_export(strict):
    with pytest.raises(RuntimeError, match="would forget every frame between calls"):
        torch.export.export(fresh("stateful predictor"), (CLIP[:, 0],), strict=strict)


def test_stket_refuses_export():
    """It groups a video's pairs in NumPy, so a program would hold one video's groups."""
    video, _ = example_video(original("stket").config, (2, 1, 2))
    program = Program(fresh("stket"), lambda model, labels: model(replace(video, labels=labels)).scores)
    with pytest.raises(RuntimeError, match="export"):
        torch.export.export(program, (video.labels,))


def test_steve_does_not_render_from_stale_pruned_positions():
    model = fresh("steve")
    expected = model.render(CLIP)
    prune.identity(model.decoder, "positions")
    with pytest.raises(ValueError, match=r"call prune\.remove"):
        model.render(CLIP)
    prune.remove(model.decoder, "positions")
    assert torch.equal(model.render(CLIP), expected)
