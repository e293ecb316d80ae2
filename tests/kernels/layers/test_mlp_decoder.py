import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from statm_kernels import MLPDecoder, explain, use_backend
from statm_kernels.diagnostics.machine import peak_bytes
from statm_kernels.ops.mlp_mixture import chunks, op
from tests.support.compare import assert_agree

DIM, PATCHES, CHANNELS, SLOTS = 6, 7, 5, 3
HIDDEN = (20, 70, 18)
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    """A frame of the decoders here takes several chunks on a CPU, and a batch does on a GPU."""
    monkeypatch.setattr(op, "MIN_CPU_WIDTH", 0)
    monkeypatch.setattr(op, "_MIN_CPU_MULTIPLICATIONS", 0)
    monkeypatch.setattr(chunks, "_GPU_VALUES", 4000)
    monkeypatch.setattr(chunks, "_CPU_VALUES_PER_THREAD", 600 // max(2, torch.get_num_threads()))


def make(hidden=HIDDEN, leading=(2, 2), device="cpu", channels=CHANNELS):
    decoder = MLPDecoder(DIM, PATCHES, channels, hidden)
    for layer in decoder.layers:
        layer.weight.data *= 2
        nn.init.normal_(layer.bias, std=0.3)
    slots = torch.randn(*leading, SLOTS, DIM).to(device).requires_grad_()
    return decoder.to(device), slots, torch.randn(*leading, PATCHES, channels).to(device)


def weighted_sum(x):
    return (x * torch.linspace(-1, 2, x.numel(), device=x.device).view_as(x).square()).sum()


LOSSES = {
    "features": lambda decoder, slots, target: (decoder(slots)[1] - target).square().sum(),
    "both": lambda decoder, slots, target: sum(map(weighted_sum, decoder(slots))),
    "masks of forward": lambda decoder, slots, target: weighted_sum(decoder(slots)[0]),
    "masks": lambda decoder, slots, target: weighted_sum(decoder.masks(slots)),
    "squared_error": lambda decoder, slots, target: 0.3 * decoder.squared_error(slots, target)[0],
}
EVERY_LOSS = pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
MAIN_LOSSES = pytest.mark.parametrize(
    "loss", [LOSSES["both"], LOSSES["squared_error"]], ids=["forward", "squared_error"]
)


def with_grads(total, decoder, slots, **options):
    leaves = {name: x for name, x in [("slots", slots), *decoder.named_parameters()] if x.requires_grad}
    grads = torch.autograd.grad(total, list(leaves.values()), **options)
    return {"loss": total.detach(), **dict(zip(leaves, grads, strict=True))}


def results(loss, decoder, slots, target):
    return with_grads(loss(decoder, slots, target), decoder, slots)


def exact_results(loss, decoder, slots, target):
    slots = slots.detach().double().requires_grad_(slots.requires_grad)
    with use_backend("reference"):
        return results(loss, copy.deepcopy(decoder).double(), slots, target.double())


def test_the_reference_is_an_mlp_on_each_slot_and_position():
    decoder, slots, _ = make(hidden=(4, 9), leading=())
    first, second, last = decoder.layers
    outputs = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), last)(slots[:, None] + decoder.position)
    masks = outputs[..., -1].softmax(0)
    with use_backend("reference"):
        torch.testing.assert_close(decoder(slots), (masks, torch.einsum("np,npc->pc", masks, outputs[..., :-1])))


@DEVICES
@EVERY_LOSS
@pytest.mark.parametrize("hidden", [(9,), (9, 4), HIDDEN, (8, 8, 8, 8)], ids=str)
def test_losses_and_gradients_match_float64(device, loss, hidden):
    case = make(hidden, device=device)
    assert_agree(results(loss, *case), exact_results(loss, *case), 1e-5)


@pytest.mark.private_api
@EVERY_LOSS
@pytest.mark.parametrize(("width", "frames", "is_chunked"), [(64, 2, False), (63, 400, False), (64, 400, True)])
def test_a_cpu_works_in_chunks_only_where_that_gains(loss, width, frames, is_chunked, monkeypatch):
    monkeypatch.undo()
    case = make((width, width), leading=(frames,))

    def runs_chunks():
        return "mlp_mixture" in str(explain(lambda: loss(*case)))

    assert runs_chunks() == is_chunked
    assert use_backend("cpp")(runs_chunks)()
    torch.testing.assert_close(loss(*case).double(), exact_results(loss, *case)["loss"], rtol=1e-4, atol=0)


@pytest.mark.parametrize("leading", [(), (1,), (5,), (0,), (2, 0)], ids=str)
@pytest.mark.parametrize("values", [100, 1 << 12], ids=["parts of frames", "several frames"])
@MAIN_LOSSES
def test_any_leading_axes_in_any_chunks(leading, values, loss, monkeypatch):
    monkeypatch.setattr(chunks, "_CPU_VALUES_PER_THREAD", values // max(2, torch.get_num_threads()))
    decoder, slots, target = make(leading=leading)
    assert_agree(results(loss, decoder, slots, target), exact_results(loss, decoder, slots, target), 1e-5)
    with torch.no_grad():
        masks, features = decoder(slots)
    assert masks.shape == (*leading, SLOTS, PATCHES)
    assert features.shape == target.shape
    torch.testing.assert_close((masks, features), decoder(slots))
    assert torch.equal(decoder.labels(slots), masks.argmax(-2))


@MAIN_LOSSES
@pytest.mark.parametrize("trained", ["slots", "position", "layers.0", "layers.1.bias", "layers.2.weight", "layers.3"])
def test_all_else_frozen(loss, trained):
    decoder, slots, target = make()
    for name, x in [("slots", slots), *decoder.named_parameters()]:
        x.requires_grad_(name.startswith(trained))
    assert_agree(results(loss, decoder, slots, target), exact_results(loss, decoder, slots, target), 1e-5)


@DEVICES
def test_absent_slots_are_copies_of_the_first(device):
    decoder, slots, target = make(device=device)
    absent = torch.tensor([[[False, True, False]], [[True, False, True]]])  # on the CPU, and one for each clip
    copies = torch.where(absent[..., None].to(device), slots[..., :1, :], slots)
    masks, features = decoder(slots, absent)
    assert torch.equal(masks[0, :, 1], masks[0, :, 0])
    assert not (decoder.labels(slots, absent)[0] == 1).any()
    torch.testing.assert_close((masks, features), decoder(copies))
    got = with_grads(weighted_sum(masks) + decoder.squared_error(slots, target, absent)[0], decoder, slots)
    expected = weighted_sum(decoder.masks(copies)) + decoder.squared_error(copies, target)[0]
    assert_agree(got, with_grads(expected, decoder, slots), 1e-5)


def test_squared_error_leaves_out_frames_and_takes_a_16_bit_target():
    decoder, slots, target = make()
    counted = torch.tensor([True, False])
    target = target.half()
    target[:, 1] = torch.nan
    total, by_channel = decoder.squared_error(slots, target, counted=counted)
    expected = (decoder(slots[:, 0])[1] - target[:, 0]).square().sum((0, 1))
    torch.testing.assert_close(by_channel, expected)
    assert not by_channel.requires_grad
    assert_agree(with_grads(total, decoder, slots), with_grads(expected.sum(), decoder, slots), 1e-5)


def distance(got, expected):
    got, expected = (torch.cat([x.double().flatten() for x in list(named.values())[1:]]) for named in (got, expected))
    return (got - expected).norm() / expected.norm()


@DEVICES
@MAIN_LOSSES
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_is_as_accurate_as_in_the_reference(device, loss, dtype):
    decoder, slots, target = make(leading=(24,), device=device)

    def under_autocast():
        with torch.autocast(device, dtype):
            dtypes = [x.dtype for x in decoder(slots)]
            total = loss(decoder, slots, target)
        return dtypes, with_grads(total, decoder, slots)

    dtypes, got = under_autocast()
    with use_backend("reference"):
        plain_dtypes, plain = under_autocast()
    exact = exact_results(loss, decoder, slots, target)
    assert dtypes == plain_dtypes
    assert distance(got, exact) < 2 * distance(plain, exact) + 4 * torch.finfo(dtype).eps


@DEVICES
def test_a_grad_scaler_can_bring_float16_gradients_into_range(device):
    decoder, slots, target = make(device=device)
    target = 3e4 + target  # the sum's own gradients overflow float16

    def mean_error(decoder, slots, target):
        return decoder.squared_error(slots, target)[0] / target.numel()

    scaler = torch.amp.GradScaler(device, init_scale=0.25)
    with torch.autocast(device, torch.float16):
        total = mean_error(decoder, slots, target)
    got = {name: x / 0.25 for name, x in with_grads(scaler.scale(total), decoder, slots).items()}
    assert distance(got, exact_results(mean_error, decoder, slots, target)) < 0.05


@pytest.mark.gpu
@MAIN_LOSSES
def test_tf32(loss):
    case = make(leading=(24,), device="cuda")
    torch.set_float32_matmul_precision("high")
    try:
        got = results(loss, *case)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert distance(got, exact_results(loss, *case)) < 0.03


@EVERY_LOSS
def test_second_derivatives(loss):
    def penalty(decoder, slots, target):
        grads = with_grads(loss(decoder, slots, target), decoder, slots, create_graph=True)
        return sum(x.square().sum() for x in [*grads.values(), *decoder.parameters()])

    case = make()
    # As one vector: where the layers are called, the logit's bias gets only the rounding of large terms that cancel.
    assert distance(results(penalty, *case), exact_results(penalty, *case)) < 1e-5


@MAIN_LOSSES
def test_backward_twice_and_through_a_checkpoint(loss):
    decoder, slots, target = make()
    total = loss(decoder, slots, target)
    expected = with_grads(total, decoder, slots, retain_graph=True)
    assert_agree(with_grads(total, decoder, slots), expected, 0)
    total = checkpoint(loss, decoder, slots, target, use_reentrant=False)
    assert_agree(with_grads(total, decoder, slots), expected, 0)
    with torch.autograd.graph.save_on_cpu():
        total = loss(decoder, slots, target)
    assert_agree(with_grads(total, decoder, slots), expected, 0)


def test_function_transforms_and_batched_gradients():
    decoder, slots, _ = make(leading=(2,))

    def features(slots):
        return decoder(slots)[1]

    with use_backend("reference"):
        expected = torch.func.jacrev(features)(slots)
    torch.testing.assert_close(torch.func.jacfwd(features)(slots), expected)
    torch.testing.assert_close(torch.autograd.functional.jacobian(features, slots, vectorize=True), expected)


@pytest.mark.parametrize("loss", [LOSSES["features"], LOSSES["squared_error"]], ids=["forward", "squared_error"])
def test_it_compiles_into_one_graph_for_every_batch_size(loss):
    torch.compiler.reset()
    decoder, _, _ = make()
    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    for frames, stance in [(4, "default"), (9, "fail_on_recompile")]:
        _, slots, target = make(leading=(frames,))
        with torch.compiler.set_stance(stance):
            got = results(compiled, decoder, slots, target)
        assert_agree(got, exact_results(loss, decoder, slots, target), 1e-5)


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_dynamic_batch(strict):
    decoder, slots, _ = make(leading=(4,))
    shapes = [{0: torch.export.Dim("frames")}]
    exported = torch.export.export(decoder, (slots.detach(),), dynamic_shapes=shapes, strict=strict).module()
    new = torch.randn(9, SLOTS, DIM)
    torch.testing.assert_close(exported(new), decoder(new))


@pytest.mark.private_api
@pytest.mark.parametrize(("loss", "share"), [("features", 0.4), ("squared_error", 0.2)])
def test_peak_memory_on_a_cpu(loss, share, monkeypatch):
    monkeypatch.setattr(chunks, "_CPU_VALUES_PER_THREAD", 30_000 // max(2, torch.get_num_threads()))
    assert peak_share(LOSSES[loss], "cpu") < share


@pytest.mark.gpu
@pytest.mark.private_api
@pytest.mark.parametrize(("loss", "share"), [("features", 0.55), ("squared_error", 0.3)])
def test_peak_memory_on_a_gpu(loss, share, monkeypatch):
    monkeypatch.setattr(chunks, "_GPU_VALUES", 200_000)
    assert peak_share(LOSSES[loss], "cuda") < share


def peak_share(loss, device):
    """The peak memory of a step, over that of the reference, with SlotContrast's proportions."""
    decoder = MLPDecoder(4, 128, 24, (64, 64, 64)).to(device)
    slots = torch.randn(6, 11, 4, device=device, requires_grad=True)
    step = partial(results, loss, decoder, slots, torch.randn(6, 128, 24, device=device))
    step()  # a GPU's first matmul allocates a workspace
    return peak_bytes(step, torch.device(device)) / peak_bytes(use_backend("reference")(step), torch.device(device))


@pytest.mark.parametrize(
    "name", ["position", "layers.0.weight", "layers.1.weight", "layers.2.weight", "layers.3.weight"]
)
def test_a_nan_weight_shows_in_the_features(name):
    decoder, slots, _ = make()
    decoder.get_parameter(name).data[0] = torch.nan
    assert decoder(slots)[1].isnan().any()


@pytest.mark.parametrize("hidden", [(), 64, (8, 0), (8.0,)], ids=str)
def test_bad_widths_are_refused(hidden):
    with pytest.raises(ValueError, match="hidden"):
        MLPDecoder(DIM, PATCHES, CHANNELS, hidden)


def test_bad_arguments_are_refused():
    decoder, slots, target = make()
    with pytest.raises(ValueError, match=r"slots must have shape \[\.\.\., N, D=6\]"):
        decoder(slots[..., :5])
    with pytest.raises(ValueError, match="N >= 1"):
        decoder.masks(slots[:, :, :0])
    with pytest.raises(ValueError, match=r"target must have shape \[2, 2, 7, 5\], got \[2, 2, 5, 7\]"):
        decoder.squared_error(slots, target.mT)
    with pytest.raises(TypeError, match=r"absent must be torch\.bool"):
        decoder(slots, torch.zeros(SLOTS))
    with pytest.raises(ValueError, match=r"counted must be broadcastable to \[2, 2\], got \[3\]"):
        decoder.squared_error(slots, target, counted=torch.ones(3, dtype=torch.bool))
