import torch

from statm_models import moving_shapes


def test_a_seed_repeats_and_leaves_the_global_generator_alone():
    state = torch.get_rng_state()
    first, again, other = (moving_shapes(2, 3, seed=seed).video for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())
    assert 0 <= first.min() < first.max() <= 1


def test_boxes_fit_the_first_frames_labels():
    scenes = moving_shapes(16, 1)
    for labels, boxes in zip(scenes.labels[:, 0], scenes.boxes, strict=True):
        for label, box in enumerate(boxes, 1):
            pixels = (labels == label).nonzero()
            expected = torch.cat([pixels.amin(0), pixels.amax(0) + 1]) / 64 if len(pixels) else torch.zeros(4)
            assert torch.equal(box, expected)
    assert set(scenes.boxes.any(dim=2).sum(dim=1).tolist()) == {3, 4, 5}


def test_flow_leads_back_to_the_same_object():
    scenes = moving_shapes(8, 2, 128)
    flow = scenes.flow[:, 1]
    assert not flow.movedim(1, 3)[scenes.labels[:, 1] == 0].any()
    clip, row, column = scenes.labels[:, 1].nonzero().T
    source = (torch.stack([row, column], dim=1) - flow[clip, :, row, column]).round().long().clamp(0, 127)
    labels = scenes.labels[clip, 1, row, column]
    assert (scenes.labels[clip, 0, *source.T] == labels).float().mean() > 0.96
    assert (scenes.labels[clip, 0, row, column] == labels).float().mean() < 0.9


def test_in_half_of_the_demos_test_scenes_an_object_gets_half_hidden():
    labels = moving_shapes(64, 12).labels
    areas = torch.stack([(labels == label).sum(dim=(2, 3)) for label in range(1, 6)], dim=2)
    assert (2 * areas.amin(dim=1) < areas.amax(dim=1)).any(dim=1).float().mean() >= 0.5
