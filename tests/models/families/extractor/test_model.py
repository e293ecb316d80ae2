import torch

from statm_models import create, load_weights
from tests.support.recorded import assert_all_match, load_case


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
