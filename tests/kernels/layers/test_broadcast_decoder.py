import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from statm_kernels import BroadcastDecoder, use_backend
from statm_kernels.diagnostics.machine import peak_bytes
from statm_kernels.layers import mixture_decoder as mixture
from tests.support.compare import assert_agree, gradients

ABSENT = torch.tensor([[True, False, True, False], [False] * 4, [True] * 4])[:, None]


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(mixture, "_CHUNK_PIXELS", dict.fromkeys(["cpu", "other"], 7 * 8 * 8))


def smooth(decoder):
    """Few units lie near the ReLU's kink, where rounding would flip them."""
    for layer in decoder.convs:
        layer.bias.data = 2 * torch.randn_like(layer.bias).sign()
    return decoder


def tied(slots):
    return torch.where(ABSENT[..., None].to(slots.device), slots[:, :, :1], slots)


@pytest.mark.parametrize(
    "options",
    [
        {"strides": (2, 2, 1)},
        {"strides": (1, 2), "style": "torch"},
        {"strides": (2,)},
        {"strides": (2, 2), "hidden": 21},
        {"strides": (2, 1), "hidden": 130},
    ],
    ids=str,
)
def test_every_saving_is_exact(backend, device, options):
    decoder = smooth(BroadcastDecoder(6, 8, 2, **{"hidden": 16} | options)).to(device)
    slots, target = torch.randn(3, 2, 4, 6, device=device, requires_grad=True), torch.rand(3, 2, 2, 8, 8, device=device)
    absent, counted = ABSENT.to(device), torch.rand(3, 2, device=device) < 0.8
    masks, image = decoder(slots, absent)
    total, by_channel = decoder.squared_error(slots, target, absent, counted)
    got = [gradients(x, decoder, slots) for x in (torch.cat([masks, image], 2), total)]
    with use_backend("reference"):
        plain = decoder(tied(slots))
        errors = ((decoder(tied(slots))[1] - target).square() * counted[..., None, None, None]).sum((0, 1, 3, 4))
    for ours, expected in zip(got, (torch.cat(plain, 2), errors.sum()), strict=True):
        assert_agree(ours, gradients(expected, decoder, slots), 1e-4)
    torch.testing.assert_close(by_channel, errors)
    assert torch.equal(masks[0, :, 2], masks[0, :, 0])
    labels = decoder.labels(slots, absent)
    torch.testing.assert_close(masks.gather(2, labels[:, :, None])[:, :, 0], masks.amax(2))
    assert labels[0].unique().tolist() == [0, 1, 3]
    with torch.no_grad():
        torch.testing.assert_close(decoder.masks(slots, absent), masks)


@pytest.mark.private_api
def test_absent_slots_are_not_decoded(monkeypatch):
    decoder, sizes = BroadcastDecoder(6, 8, hidden=4), []
    decode = decoder.decode
    monkeypatch.setattr(decoder, "decode", lambda slots, *rest: sizes.append(len(slots)) or decode(slots, *rest))
    decoder(torch.randn(3, 2, 4, 6), ABSENT)
    assert sizes == [6, 4, 6]


@pytest.mark.gpu
@pytest.mark.parametrize("style", ["flax", "torch"])
@pytest.mark.parametrize("strides", [(2, 2, 1), (1, 2), (2,), (1, 1)], ids=str)
def test_a_gpu_decodes_as_a_cpu_does(style, strides):
    decoder = smooth(BroadcastDecoder(6, 8, 2, 16, strides, style))
    slots, target = torch.randn(3, 2, 4, 6), torch.rand(3, 2, 2, 8, 8)

    def results(device, dtype):
        layer = copy.deepcopy(decoder).to(device, dtype)
        leaf = slots.to(device, dtype).requires_grad_()
        total, _ = layer.squared_error(leaf, target.to(device, dtype), ABSENT)
        found = gradients(total, layer, leaf) | {"image": layer(leaf, ABSENT)[1]}
        return {name: x.cpu() for name, x in found.items()}

    with use_backend("reference"):
        expected = results("cpu", torch.float64)
    assert_agree(results("cuda", torch.float32), expected, 1e-4)


@pytest.mark.gpu
def test_absent_on_the_cpu_costs_no_sync():
    decoder = BroadcastDecoder(6, 8, 2, 16).cuda()
    slots, target = torch.randn(3, 2, 4, 6, device="cuda", requires_grad=True), torch.rand(3, 2, 2, 8, 8).cuda()
    expected, _ = decoder.squared_error(slots, target, ABSENT.cuda())
    expected.backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        total, _ = decoder.squared_error(slots, target, ABSENT)
        total.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(total, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("frames", [2, 3, 5])
def test_training_on_a_gpu_decodes_at_most_half_of_the_frames_at_once(monkeypatch, frames):
    decoder, sizes = BroadcastDecoder(6, 8, hidden=4).cuda(), []
    monkeypatch.setattr(
        decoder, "decode", lambda slots, *_: sizes.append(len(slots)) or slots[:, :4, None].expand(-1, -1, 64)
    )
    slots = torch.randn(frames, 3, 6, device="cuda", requires_grad=True)
    decoder.squared_error(slots, torch.rand(frames, 3, 8, 8, device="cuda"))
    assert sum(sizes) == frames * 3
    assert 2 * max(sizes) <= sum(sizes)


@pytest.mark.gpu
def test_chunks_on_a_gpu_come_in_few_sizes(monkeypatch):
    monkeypatch.setitem(mixture._CHUNK_PIXELS, "other", 128 * 8 * 8)
    decoder, sizes = BroadcastDecoder(6, 8, hidden=4).cuda(), []
    monkeypatch.setattr(
        decoder, "decode", lambda slots, *_: sizes.append(len(slots)) or slots.new_zeros(len(slots), 1, 64)
    )
    slots = torch.randn(8, 6, 11, 6, device="cuda")
    for _ in range(20):
        decoder.labels(slots, torch.arange(11) > torch.randint(2, 10, (8, 1, 1)))
    assert set(sizes) <= set(range(16, 129, 16))
    assert sum(sizes) < 20 * slots.shape[:3].numel()

    sizes.clear()
    one_absent = torch.arange(8 * 6 * 11).view(8, 6, 11) == 5
    decoder.labels(slots, one_absent)
    assert sizes == [121] * 4 + [44]  # padding would cost more than all slots


@pytest.mark.parametrize("style", ["flax", "torch"])
def test_off_a_cpu_a_doubling_layer_has_25_taps(style):
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        BroadcastDecoder(6, 8, hidden=16, strides=(2,), style=style).convs[0](torch.empty(1, 6, 4, 4))
    assert counter.get_total_flops() == 2 * 25 * 6 * 16 * 4 * 4


def test_an_ordinary_decoder_can_be_taken_over():
    position, readout = nn.Linear(4, 6), nn.Conv2d(16, 4, 1)
    convs = [
        nn.ConvTranspose2d(6, 16, 5, 2, 2, 1),
        nn.Conv2d(16, 16, 5, padding=2),
        nn.ConvTranspose2d(16, 16, 5, 1, 2),
    ]
    decoder, slots = BroadcastDecoder(6, 8, 3, 16, (2, 1, 1), "torch"), torch.randn(3, 6)
    decoder.load_layers(position, convs, readout)
    grid = torch.cartesian_prod(*[torch.linspace(0, 1, 4)] * 2).view(4, 4, 2)
    x = (slots[:, None, None] + position(torch.cat([grid, 1 - grid], 2))).permute(0, 3, 1, 2)
    for layer in convs:
        x = layer(x).relu()
    colours, logits = readout(x).split([3, 1], 1)
    torch.testing.assert_close(decoder(slots), (logits.softmax(0)[:, 0], (logits.softmax(0) * colours).sum(0)))
    with pytest.raises(ValueError, match="does not pad as layer 0"):
        decoder.load_layers(position, convs[::-1], readout)


@pytest.mark.parametrize("how", ["compiled", "checkpointed", "autocast", "frozen"])
def test_the_loss_works_within_torchs_other_tools(how):
    decoder, slots = smooth(BroadcastDecoder(6, 8, hidden=16)), torch.randn(3, 2, 4, 6, requires_grad=True)
    target = torch.rand(3, 2, 3, 8, 8)

    def loss(slots):
        return decoder.squared_error(slots, target, ABSENT)[0]

    expected = gradients(loss(slots), decoder, slots)
    if how == "frozen":
        decoder.requires_grad_(False)
        return assert_agree(gradients(loss(slots), nn.Module(), slots), {0: expected[0], 1: expected[1]}, 1e-5)
    run = {
        "compiled": torch.compile(loss, fullgraph=True, backend="aot_eager"),
        "checkpointed": lambda slots: checkpoint(loss, slots, use_reentrant=False),
        "autocast": torch.autocast("cpu", torch.bfloat16)(loss),
    }[how]
    assert_agree(gradients(run(slots), decoder, slots), expected, 0.05 if how == "autocast" else 1e-4)


@pytest.mark.private_api
def test_memory_does_not_grow_with_the_frames():
    decoder, cpu = BroadcastDecoder(6, 8, hidden=64), torch.device("cpu")

    def peaks(frames):
        slots, target = torch.randn(frames, 7, 6, requires_grad=True), torch.rand(frames, 3, 8, 8)
        calls = lambda: decoder.squared_error(slots, target)[0].backward(), lambda: decoder.labels(slots)
        return torch.tensor([peak_bytes(call, cpu) for call in calls])

    one_frames_activations = 7 * 64 * 64 * 4
    assert (peaks(40) - peaks(4) < one_frames_activations).all()


def test_no_frames():
    masks, image = BroadcastDecoder(6, 8, hidden=16)(torch.zeros(0, 4, 6))
    assert (masks.shape, image.shape) == ((0, 4, 8, 8), (0, 3, 8, 8))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda decoder: decoder(torch.zeros(2, 4, 5)), ValueError, "D=6"),
        (lambda decoder: decoder(torch.zeros(2, 4, 6), torch.zeros(2, 4)), TypeError, "absent must be torch.bool"),
        (lambda decoder: decoder(torch.zeros(2, 5, 6), ABSENT), ValueError, "absent must have shape"),
        (
            lambda decoder: decoder.squared_error(torch.zeros(4, 6), torch.zeros(8, 8, 3)),
            ValueError,
            "target must have",
        ),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(BroadcastDecoder(6, 8, hidden=4))


def test_narrow_slots_under_autocast_on_a_cpu():
    decoder, slots = smooth(BroadcastDecoder(6, 8, hidden=16)), torch.randn(3, 4, 6, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        image = decoder(slots.bfloat16())[1]
    assert_agree(gradients(image.float(), decoder, slots), gradients(decoder(slots)[1], decoder, slots), 0.05)
