import pytest
import torch

from statm_models.families.discovery.look_alikes import Track, follow

pytest.importorskip("scipy")
ROWS = 12
COLUMNS = 40
FEATURES = torch.full((ROWS, COLUMNS, 4), 0.5)


def slots_at(frames, slots=2, capacity=24):
    """Follows discs of equal features, given as each frame's (row, column) pairs, and gives each disc's slot."""
    track = Track.empty(slots, 4, capacity)
    found = []
    for discs in frames:
        mask = torch.zeros(ROWS, COLUMNS)
        for row, column in discs:
            mask[(torch.arange(ROWS)[:, None] - row) ** 2 + (torch.arange(COLUMNS) - column) ** 2 <= 7] = 1
        nearest, track = follow(mask, FEATURES, 4, track)
        found.append([nearest[disc].item() for disc in discs])
    return found


def test_the_memory_carries_a_hidden_object_past_its_twin():
    frames = [[(6, 4 + step), (6, 20)] for step in range(32)]
    found = slots_at(frames)
    assert sorted(found[0]) == [0, 1]
    assert found[-1] == found[0]


def test_objects_that_cross_behind_a_wall_come_out_with_their_slots():
    frames = [[] if 8 < step < 22 else [(6, 4 + step), (6, 35 - step)] for step in range(26)]
    found = slots_at(frames)
    assert found[-1] == found[0]
    # With only the last frame to go by, a hidden disc's course is lost.
    assert slots_at(frames, capacity=1)[-1] != found[0]


def test_touching_objects_keep_their_slots():
    found = slots_at([[(6, min(5 + step, 15)), (6, 20)] for step in range(60)])
    assert found == [found[0]] * 60
    assert sorted(found[0]) == [0, 1]


def test_a_slot_waits_for_its_object_longer_than_the_memory_lasts():
    both = [[(6, 8), (6, 30)]] * 3
    found = slots_at(both + [[(6, 30)]] * 10 + [[]] * 10 + both, capacity=4)
    assert found[3:13] == [found[0][1:]] * 10
    assert found[-1] == found[0]


def test_a_spare_slot_leaves_an_object_whole_and_takes_a_newcomer():
    found = slots_at([[(6, 7), (6, 9)]] * 5 + [[(6, 7), (6, 9), (6, 30)]])
    own = found[0][0]
    assert found == [[own, own]] * 5 + [[own, own, 1 - own]]
