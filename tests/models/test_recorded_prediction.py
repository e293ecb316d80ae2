"""The published SlotFormer's extractor, dynamics, metrics, loader and Aloe."""

import pytest
import torch

from statm_models import create, load_weights
from statm_models.families.aloe.model import Sequences
from statm_models.families.aloe.text import ANSWERS, TYPES, WORDS, word_ids
from statm_models.metrics.frames import image_scores, mask_scores, predicted_ids
from tests.models.test_savi import SMALL, assert_same_output
from tests.recorded import DATA, load_case

CLEVRER = DATA / "clevrer"


def assert_all_match(case, found):
    assert found.keys() == case.under("out/").keys()
    for name, got in found.items():
        case.assert_matches(f"out/{name}", got, 1e-4)


@pytest.mark.parametrize(
    ("preset", "count"),
    [("savi_clevrer", 1_165_700), ("slotformer", 3_224_960), ("statm_dynamics", 4_277_632), ("aloe", 2_879_427)],
)
def test_parameter_counts(preset, count):
    assert sum(p.numel() for p in create(preset).parameters() if p.requires_grad) == count


def test_the_extractor():
    case = load_case("slotformer", "savi")
    model = create("savi_clevrer", slots=4, dim=12, slot_mlp_dim=20, cnn_dim=8, feature_dim=10, decoder_dim=8)
    load_weights(model, case.weights)
    video, noise = case.tensor("in/video") / 2 + 0.5, case.tensor("in/noise")
    tracks, losses = model.track(video, noise=noise), model.losses(video, noise=noise)
    masks, targets = model.decode(tracks)
    priors = torch.cat([model.initial_slots.slots[None, None], tracks.predicted[:, :-1]], 1)
    found = {
        "slots": tracks.slots,
        "mean_logvar": model.sampler(priors),
        "kl": losses["kl"],
        "recon_loss": losses["image"],
    }
    assert_all_match(case, found | {"last_recon": 2 * targets["rgb"][:, -1] - 1, "last_masks": masks[:, -1]})


def test_slotformer():
    case = load_case("slotformer", "rollout")
    model = create("slotformer", slot_dim=12, dim=24, layers=2, heads=4, mlp_dim=40, size=16, decoder_dim=8).eval()
    load_weights(model, case.weights)
    slots = case.tensor("in/slots")
    losses, predicted = model.losses(slots, case.tensor("in/video")[:, 6:] / 2 + 0.5), model.rollout(slots[:, :6], 10)
    sum(losses.values()).backward()
    case.assert_weight_gradients_match(model, 1e-4, "grad/")
    masks, frames = model.decode(predicted)
    found = {"slots": predicted, "recon": 2 * frames - 1, "masks": masks, "slot_loss": losses["slots"]}
    extension = model.extension(case.tensor("in/observed")[None], 32)[0]
    assert_all_match(case, found | {"image_loss": losses["image"], "extension": extension})


def test_the_benchmarks_lean_slotformer_is_slotformer():
    from bench.suites.dynamics import lean_rollout, lean_step

    model, clip = create("slotformer", size=None).predictor.eval(), torch.randn(2, 6, 3, 128)
    torch.testing.assert_close(lean_rollout(lean_step, model, clip, 3), model.rollout(clip, 3), rtol=1e-4, atol=1e-4)


def test_the_metrics():
    pytest.importorskip("scipy")
    case = load_case("slotformer", "metrics")
    true, predicted, ids, masks = (
        case.tensor(f"in/{name}").flatten(0, 1) for name in ("true_video", "predicted_video", "true_ids", "soft_masks")
    )
    found = image_scores(true / 2 + 0.5, predicted / 2 + 0.5) | mask_scores(ids, masks)
    found["predicted_ids"] = predicted_ids(masks)
    assert_all_match(case, {name: x.unflatten(0, (2, 3)) for name, x in found.items()})
    assert mask_scores(0 * ids, masks)["fg_miou"].isnan().all()


def test_the_clips_and_their_masks():
    pytest.importorskip("safetensors")
    from statm_models.data.clevrer import _runs, entrances, part_of, true_ids
    from statm_models.families.dynamics.clips import valid_starts

    case = load_case("slotformer", "clips")
    train = [[number, start] for number in (0, 1) for start in valid_starts(entrances(CLEVRER, number), 128, 16, 6, 2)]
    assert train == case.arrays["out/train_clips"].tolist()
    assert [[10_000, valid_starts(entrances(CLEVRER, 10_000), 128, 48, 6, 2)[0]]] == case.arrays[
        "out/eval_clips"
    ].tolist()
    assert torch.equal(true_ids(part_of(CLEVRER, "proposal", 10_000), 7, 95, 64)[::2], case.tensor("out/eval_ids"))
    assert _runs("5220003") == [5, 2, 2, 2, 2, 2, 5]


def test_aloe():
    pytest.importorskip("safetensors")
    from statm_models.families.aloe.evaluate import accuracies
    from statm_models.families.aloe.questions import Question

    case, sizes = load_case("aloe", "model"), {"frames": 4, "slot_count": 3, "slot_dim": 10, "question_words": 7}
    model = create(
        "aloe", **sizes, choice_words=5, embedding_dim=4, heads=4, layers=2, mlp_dim=40, answer_dim=12
    ).eval()
    load_weights(model, case.weights)
    slots, words, labels = (
        torch.cat([case.tensor(f"in/{kind}_{name}") for kind in ("descriptive", "choice")])
        for name in ("slots", "tokens", "labels")
    )
    owner = torch.cat([torch.arange(3), 3 + case.tensor("in/choice_question")])
    given = Sequences(slots, words.long(), owner, owner >= 3)
    (answers, verdicts), losses = model(given), model.losses(given, labels.long())
    sum(losses.values()).backward()
    case.assert_weight_gradients_match(model, 1e-4, "grad/")
    kinds, chosen = (
        [0, 0, 0, *case.arrays["in/question_type"]],
        torch.where(given.is_choice, verdicts > 0, answers.argmax(1)),
    )
    questions = [Question(0, 0, TYPES[kind], [], None, labels[owner == i].tolist()) for i, kind in enumerate(kinds)]
    scores = accuracies(questions, [chosen[owner == i].tolist() for i in range(6)])
    found = {
        "descriptive_logits": answers[:3],
        "choice_logits": verdicts[3:],
        "descriptive_loss": losses["descriptive"],
    }
    found["per_question_accuracy"] = torch.tensor([scores[f"{kind}/per_question"] for kind in TYPES])
    assert_all_match(case, found | {"choice_loss": losses["choices"]})


def test_words():
    assert (len(WORDS), sorted(WORDS), len(ANSWERS), sorted(ANSWERS)) == (81, list(WORDS), 22, list(ANSWERS))
    assert word_ids("After  the cube's exit?", 5) == [1, 71, 17, 31, 0]
    with pytest.raises(ValueError, match="the word 'teapot'"):
        word_ids("What color is the teapot?", 20)


@pytest.mark.parametrize("predictor", ["dynamics", "slotformer"])
def test_either_dynamics_model_is_a_predictor_for_savi(predictor):
    model, video = create("statm_savi_small", **SMALL, predictor=predictor, capacity=2), torch.rand(2, 5, 3, 16, 16)
    boxes = torch.rand(2, 3, 4).sort(2).values
    whole = model(video, boxes)
    whole.targets["flow"].sum().backward()
    assert all(p.grad is not None for p in model.predictor.parameters())
    with torch.no_grad():
        first = model(video[:, :3], boxes)
    assert_same_output([first, model(video[:, 3:], state=first.state.detach())], whole)


def test_discs_keep_their_momentum_and_turn_only_when_they_collide():
    from statm_models.data.collisions import colliding_discs

    slots, hit = colliding_discs(200, 16, 0)
    moves = slots[..., :2].diff(dim=1)
    momentum = (moves * slots[:, :1, :, 2:] ** 2).sum(2)
    torch.testing.assert_close(momentum, momentum[:, :1].expand_as(momentum), rtol=0, atol=1e-5)
    turned = moves.diff(dim=1).norm(dim=3) > 1e-5
    assert not (turned & ~hit[:, 1:-1] & ~hit[:, 2:]).any()
    assert hit[:, 6:].any(1).float().mean() > 0.7
