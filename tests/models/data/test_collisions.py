import torch


def test_discs_keep_their_momentum_and_turn_only_when_they_collide():
    from statm_models.data.collisions import colliding_discs

    slots, hit = colliding_discs(200, 16, 0)
    moves = slots[..., :2].diff(dim=1)
    momentum = (moves * slots[:, :1, :, 2:] ** 2).sum(2)
    torch.testing.assert_close(momentum, momentum[:, :1].expand_as(momentum), rtol=0, atol=1e-5)
    turned = moves.diff(dim=1).norm(dim=3) > 1e-5
    assert not (turned & ~hit[:, 1:-1] & ~hit[:, 2:]).any()
    assert hit[:, 6:].any(1).float().mean() > 0.7
