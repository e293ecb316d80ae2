import pytest
import torch

import statm_models
from statm_kernels.diagnostics.machine import peak_bytes
from statm_models import create, load_weights
from statm_models.commands.load_weights import published_layout
from statm_models.families.steve import dvae
from statm_models.families.steve.dvae import gumbel_like
from tests.support.recorded import load_case
from tests.support.small_models import SMALL_STEVE
from tests.support.trackers import assert_same_output


@pytest.fixture
def case(monkeypatch):
    """Random draws are replaced by the recorded ones. Each frame is a chunk of its own."""
    case = load_case("steve", "model")
    uniforms = torch.stack([case.tensor(f"in/uniform_{kind}").movedim(1, 3) for kind in ("soft", "hard")], 1)
    draws = (-(-uniforms.log()).log()).flatten(0, 1).repeat(3, 1, 1, 1).split(1)
    monkeypatch.setattr(dvae, "gumbel_like", lambda _, draws=iter(draws): next(draws))  # noqa: B008
    monkeypatch.setattr(torch, "randn", lambda *_, **__: case.tensor("in/slot_noise"))
    monkeypatch.setattr("statm_models.families.steve.model._CHUNK_LOGITS_CPU", 1)
    return case


def recorded_model(case, **changes):
    model = create("steve", **SMALL_STEVE | changes).eval()
    load_weights(model, case.weights)
    return model


def test_the_published_steve(case):
    model, video = recorded_model(case), case.tensor("in/video")
    losses = model.losses(video, 0.7)
    sum(losses.values()).backward()
    case.assert_weight_gradients_match(model, 1e-4, "grad/")
    tracks, frames = model.track(video), video.flatten(0, 1)
    images, tokens = map(torch.cat, zip(*(model.dvae(frame, 0.7) for frame in frames.split(1)), strict=True))
    found = losses | {
        "dvae_logits": model.dvae.logits(frames).movedim(3, 1),
        "dvae_recon": images,
        "tokens": tokens,
        "features": model.encoder(video).flatten(0, 1),
        "slots": tracks.slots,
        "predicted": tracks.predicted,
        "attention": tracks.attention.flatten(3).mT,
        "decoder_logits": model.decoder(model.to_context(tracks.slots).flatten(0, 1), tokens),
        "mse_hard": recorded_model(case, hard=True).losses(video, 0.7, parts=["mse"])["mse"],
        "generated_tokens": model.decoder.greedy(model.to_context(tracks.slots[:, -1])),
        "generated": model.render(tracks.slots[:, -1]),
        "segmentation": model.labels(tracks),
        "fg_ari": statm_models.fg_ari(case.tensor("in/segmentation"), model(video).masks.argmax(2)),
    }
    assert found.keys() == case.under("out/").keys()
    for name, got in found.items():
        case.assert_matches(f"out/{name}", got, 1e-4)


def test_the_published_encoder_with_two_blocks(monkeypatch):
    case = load_case("steve", "encoder64")
    model = create("steve", **SMALL_STEVE | {"size": 64, "iterations": 3, "predictor_blocks": 2})
    load_weights(model, {name: x.view(x.tensor) for name, x in published_layout(model).items()} | case.weights)
    monkeypatch.setattr(torch, "randn", lambda *_, **__: case.tensor("in/slot_noise"))
    out = model(case.tensor("in/video"))
    case.assert_matches("out/slots", out.slots, 1e-4)
    case.assert_matches("out/last_attention", out.masks[:, -1], 1e-4)


def test_statm_steve_without_its_time_branch_is_steve(case):
    model, plain = create("statm_steve", **SMALL_STEVE, residual="attended"), recorded_model(case).state_dict()
    packed = "predictor.blocks.0.attention.in_proj.weight"
    model.load_state_dict(plain | {packed: plain[packed].repeat(2, 1)}, strict=False)
    assert not torch.allclose(model.track(case.tensor("in/video")).predicted, case.tensor("out/predicted"), atol=0.01)
    model.predictor.blocks[0].attention.time_out.weight.data.zero_()
    case.assert_matches("out/predicted", model.track(case.tensor("in/video")).predicted, 1e-4)


def test_the_papers_residual_reaches_attention_only_through_the_mlp():
    predictor, slots = create("statm_steve", **SMALL_STEVE).predictor, torch.randn(2, 5, 24)
    predictor.blocks[0].mlp[2].weight.data.zero_()
    torch.testing.assert_close(predictor(slots)[0], predictor.norm(predictor.blocks[0].norm(slots)))


@pytest.mark.parametrize(("preset", "count"), [("steve", 8_668_803), ("statm_steve", 8_668_803 + 147_456)])
def test_parameter_counts(preset, count):
    assert sum(p.numel() for p in create(preset).parameters()) == count


@pytest.mark.parametrize("grad", [False, True])
def test_chunks_of_a_video_equal_one_call(grad):
    model, video = create("statm_steve", **SMALL_STEVE, predictor_blocks=2, capacity=2), torch.rand(2, 5, 3, 32, 32)
    with torch.set_grad_enabled(grad):
        torch.manual_seed(1)
        whole = model(video)
        torch.manual_seed(1)
        first = model(video[:, :3])
        assert_same_output([first, model(video[:, 3:], state=first.state.detach())], whole)


def plain_loss(model, video):
    images, tokens = model.dvae(video.flatten(0, 1), 1.0)
    logits = model.decoder(model.to_context(model.track(video).slots).flatten(0, 1), tokens).flatten(0, 1)
    return (images - video.flatten(0, 1)).square().sum() + torch.nn.functional.cross_entropy(logits, tokens.flatten())


def test_training_takes_under_half_the_plain_forms_memory(monkeypatch):
    monkeypatch.setattr("statm_models.families.steve.model._CHUNK_LOGITS_CPU", 1)
    model, video = create("steve", **SMALL_STEVE | {"vocabulary": 4096}), torch.rand(4, 3, 3, 32, 32)
    calls = lambda: sum(model.losses(video, 1.0).values()).backward(), lambda: plain_loss(model, video).backward()
    ours, plain = (peak_bytes(call, torch.device("cpu")) for call in calls)
    assert ours < plain / 2


def test_the_noise_is_gumbels():
    noise = gumbel_like(torch.empty(1_000_000))
    assert (noise.mean().item(), noise.var().item()) == pytest.approx((0.5772, torch.pi**2 / 6), rel=0.01)
