import pytest
import torch

from statm_kernels.diagnostics.machine import peak_bytes
from statm_models import create, moving_shapes
from tests.support.small_models import SMALL_SAVI
from tests.support.trackers import assert_same_output


@pytest.fixture
def scenes():
    return moving_shapes(2, 6, 16)


@pytest.mark.parametrize(
    ("size", "plain", "with_memory", "grids"),
    [
        ("small", 895_268, 961_572, 8_320),
        ("medium", 1_140_740, 1_207_044, 8_320),
        ("large", 22_273_412, 22_339_716, 640),
        ("pp", 23_132_165, 23_264_389, 640),
    ],
)
def test_parameter_counts_are_the_papers(size, plain, with_memory, grids):
    for preset, count in ((f"savi_{size}", plain), (f"statm_savi_{size}", with_memory)):
        with torch.device("meta"):
            model = create(preset)
        # The paper counts the two fixed position grids.
        assert sum(part.position.grid.numel() for part in (model.encoder, model.decoder)) == grids
        assert sum(p.numel() for p in model.parameters()) == count - grids
    assert model.state_dict().keys() == dict(model.named_parameters()).keys()
    assert model.training


@pytest.mark.parametrize("preset", ["statm_savi_small", "statm_savi_tiny"])
def test_output_shapes_and_gradients(preset, scenes):
    model = create(preset, **SMALL_SAVI, targets=("flow", "depth"))
    out = model(scenes.video, scenes.boxes)
    assert out.slots.shape == out.predicted.shape == (2, 6, 6, 16)
    torch.testing.assert_close(out.masks.sum(dim=2), torch.ones(2, 6, 16, 16))
    assert {name: x.shape for name, x in out.targets.items()} == {"depth": (2, 6, 1, 16, 16), "flow": (2, 6, 3, 16, 16)}
    sum(x.square().sum() for x in out.targets.values()).backward()
    assert all(p.grad.any() and p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    "variant",
    [{"capacity": 2}, {"capacity": None}, {"fusion": "none"}, {"fusion": "ts", "temporal": "as", "norm": "pre"}],
    ids=str,
)
def test_every_split_equals_one_call(variant, grad, scenes):
    model = create("statm_savi_tiny", **SMALL_SAVI, **variant)
    whole = model(scenes.video, scenes.boxes)
    with torch.set_grad_enabled(grad):
        for split in range(1, 6):
            first = model(scenes.video[:, :split], scenes.boxes)
            # Twice, as a call must leave the state that it was given as it is.
            for _ in range(2):
                assert_same_output([first, model(scenes.video[:, split:], state=first.state)], whole)


@pytest.mark.parametrize("backend", ["reference"], indirect=True)
def test_gradients_cross_chunks_until_the_state_is_detached(backend, scenes):
    model = create("statm_savi_tiny", **SMALL_SAVI, capacity=2).double()
    video = scenes.video.double().requires_grad_()

    def gradient(out):
        return torch.autograd.grad(out.slots[:, -1].square().sum(), video, retain_graph=True)[0]

    state = model(video[:, :3], scenes.boxes).state
    torch.testing.assert_close(gradient(model(video[:, 3:], state=state)), gradient(model(video, scenes.boxes)))
    assert not gradient(model(video[:, 3:], state=state.detach()))[:, :3].any()


def test_inference_streams_and_can_be_continued_in_training_once_detached(scenes):
    model = create("statm_savi_tiny", **SMALL_SAVI)
    with torch.no_grad():
        first = model(scenes.video[:, :2], scenes.boxes)
    assert first.state.memory.is_stream
    with pytest.raises(RuntimeError, match=r"state\.detach\(\)"):
        model(scenes.video[:, 2:], state=first.state)
    rest = model(scenes.video[:, 2:], state=first.state.detach())
    assert_same_output([first, rest], model(scenes.video, scenes.boxes))


@pytest.mark.parametrize("preset", ["statm_savi_small", "statm_savi_tiny"])
def test_absent_objects_lose_to_the_background_whatever_the_rounding(preset, scenes):
    model = create(preset, **SMALL_SAVI)
    model.corrector.register_forward_hook(lambda _, __, out: out + 1e-6 * torch.randn_like(out))
    decode = model.decoder.decode
    model.decoder.decode = lambda *given: (out := decode(*given)) + 1e-6 * torch.randn_like(out)
    boxes = scenes.boxes.clone()
    boxes[0, 1] = 0
    out = model(scenes.video[:, 3:], state=model(scenes.video[:, :3], boxes).state)
    for per_slot in (out.slots, out.predicted, out.masks):
        assert torch.equal(per_slot[0, :, 2], per_slot[0, :, 0])
        assert not torch.equal(per_slot[1, :, 2], per_slot[1, :, 0])
    assert not (out.masks[0].argmax(dim=1) == 2).any()


def test_learned_slots_take_no_boxes(scenes):
    model = create("statm_savi_tiny", **SMALL_SAVI, first_slots="learned", slots=3)
    assert model(scenes.video).masks.shape == (2, 6, 3, 16, 16)
    with pytest.raises(ValueError, match="takes no boxes"):
        model(scenes.video, scenes.boxes)


@pytest.mark.parametrize("kind", ["noise", "gaussian"])
def test_noise_is_drawn_for_each_clip_and_not_for_each_chunk(kind, scenes):
    model, video = (
        create("statm_savi_tiny", **SMALL_SAVI, first_slots=kind, slots=4),
        scenes.video[:1].expand(2, -1, -1, -1, -1),
    )
    torch.manual_seed(1)
    whole = model(video)
    assert not torch.allclose(whole.slots[0], whole.slots[1])
    torch.manual_seed(1)
    first = model(video[:, :2])
    assert_same_output([first, model(video[:, 2:], state=first.state)], whole)
    assert len(list(model.initial_slots.parameters())) == 2 * (kind == "gaussian")


def test_centres_ignore_the_size_of_a_box(scenes):
    model, boxes = create("statm_savi_tiny", **SMALL_SAVI, first_slots="centres"), scenes.boxes
    points = ((boxes[..., :2] + boxes[..., 2:]) / 2).repeat(1, 1, 2)
    assert_same_output([model(scenes.video, points)], model(scenes.video, boxes))


def test_masks_start_slots_and_an_empty_one_is_absent(scenes):
    model = create("statm_savi_small", **SMALL_SAVI, first_slots="masks")
    masks = scenes.labels[:, :1] == torch.tensor([1, 9, 2])[:, None, None]
    out = model(scenes.video, masks=masks)
    assert out.state.absent.tolist() == [[True, False, True, False]] * 2
    assert torch.equal(out.masks[:, :, 2], out.masks[:, :, 0])
    with pytest.raises(ValueError, match="masks="):
        model(scenes.video, scenes.boxes)


def test_inference_memory_grows_only_with_the_outputs(monkeypatch):
    monkeypatch.setattr("statm_models.tracking.tracker._ENCODED_PIXELS_CPU", 2 * 32 * 32)
    monkeypatch.setattr("statm_kernels.layers.mixture_decoder._CHUNK_PIXELS", {"cpu": 16 * 32 * 32})
    model, sizes = create("statm_savi_small", size=32, dim=8, qkv_dim=8, capacity=2), [(3, 2, 15), (6, 12, 15)]
    inputs = [(torch.rand(b, t, 3, 32, 32), torch.rand(b, n, 4).sort(2).values) for b, t, n in sizes]
    with torch.no_grad():
        small, large = (peak_bytes(lambda given=given: model(*given), torch.device("cpu")) for given in inputs)
        out, whole = model(*inputs[1]), torch.enable_grad()(model)(*inputs[1])
    assert large - small < 1.1 * (out.masks.nbytes + out.targets["flow"].nbytes)
    assert_same_output([out], whole)


def test_a_partly_frozen_resnet_trains(scenes):
    model = create("statm_savi_pp", size=16, resnet_stages=(1, 1), transformer_layers=1, decoder_dim=4)
    model.encoder.backbone.stem.conv.requires_grad_(False)
    model(scenes.video[:, :2], scenes.boxes).targets["depth"].sum().backward()
    assert model.encoder.backbone.stem.norm.weight.grad.any()


def test_anchored_slots_stream_and_a_full_anchor_forgets_the_past(scenes):
    model = create("statm_savi_tiny", **SMALL_SAVI, first_slots="learned", slots=3, anchor=0.5)
    first = model(scenes.video[:, :2])
    assert_same_output([first, model(scenes.video[:, 2:], state=first.state)], model(scenes.video))
    model = create("statm_savi_tiny", **SMALL_SAVI, first_slots="learned", slots=3, anchor=1)
    torch.testing.assert_close(model(scenes.video).slots[:, 5:], model(scenes.video[:, 5:]).slots)


def test_the_pixel_decoder_gives_a_sample_of_the_whole_frame():
    decoder, slots = create("statm_savi_tiny", **SMALL_SAVI).decoder, torch.randn(1, 1, 3, 16)
    corners = decoder.at(slots, torch.tensor([[[[-1.0, 1.0], [1.0, -1.0]]]]))
    torch.testing.assert_close(corners[:, :, :, 0].softmax(2), decoder(slots)[0][..., [0, 15], [15, 0]])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda model, video, boxes: model(video[..., :8], boxes), ValueError, r"\[B, T, 3, 16, 16\], got"),
        (lambda model, video, boxes: model(video.movedim(2, 4), boxes), ValueError, "video must have shape"),
        (lambda model, video, boxes: model(video[0], boxes), ValueError, "video must have shape"),
        (lambda model, video, boxes: model(video[:, :0], boxes), ValueError, "one frame"),
        (lambda model, video, boxes: model(video.byte(), boxes), TypeError, "divide it by 255"),
        (lambda model, video, boxes: model(video * 255, boxes), ValueError, r"video must lie in \[0, 1\]"),
        (lambda model, video, boxes: model(video * torch.nan, boxes), ValueError, r"video must lie in \[0, 1\]"),
        (lambda model, video, boxes: model(video), ValueError, "boxes"),
        (lambda model, video, boxes: model(video, boxes[:1]), ValueError, "boxes must have shape"),
        (lambda model, video, boxes: model(video, boxes * 16), ValueError, "fractions of the frame"),
        (lambda model, video, boxes: model(video, boxes.flip(2)), ValueError, "top, left, bottom, right"),
        (lambda model, video, boxes: model(video, boxes, state=model(video, boxes).state), ValueError, "only one"),
        (lambda model, video, boxes: model(video[:1], state=model(video, boxes).state), ValueError, "2 clips"),
        (lambda model, video, boxes: model(video, state=model(video, boxes)), TypeError, r"\.state"),
    ],
)
def test_bad_input_is_named(call, error, message, scenes):
    with pytest.raises(error, match=message):
        call(create("statm_savi_tiny", **SMALL_SAVI), scenes.video, scenes.boxes)


def test_overrides_reach_the_layers():
    model = create("statm_savi_small", capacity=6, iterations=3, fusion="st", temporal="as", norm="pre")
    block = model.predictor
    assert (block.capacity, block.fusion, block.temporal, block.norm) == (6, "st", "as", "pre")
    assert model.corrector.iterations == 3


@pytest.mark.parametrize(
    ("preset", "overrides", "message"),
    [
        ("statm_huge", {}, "'statm_huge'.*statm_savi_small"),
        ("savi_small", {"capcity": 6}, "'capcity'.*capacity"),
        ("savi_small", {"anchor": 0.5}, "learned"),
        ("savi_small", {"size": 60}, "multiple of 8"),
        ("savi_small", {"targets": "flow"}, "targets"),
        ("savi_small", {"targets": ("normals",)}, "normals"),
        ("statm_savi_small", {"capacity": 0}, "capacity"),
        ("statm_savi_small", {"fusion": "both"}, "fusion"),
    ],
)
def test_bad_settings_are_named(preset, overrides, message):
    with pytest.raises(ValueError, match=message):
        create(preset, **overrides)
