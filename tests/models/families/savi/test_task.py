import torch

from statm_models import create, load, moving_shapes, train
from statm_models.data import scenes as scenes_module
from statm_models.families.savi import task as savi_task
from statm_models.registry import PRESETS
from statm_models.training.order import Order
from statm_models.training.task import TaskContext


def test_the_opening_binds_each_slot_to_its_box(tmp_path, monkeypatch):
    """With the colour loss alone, many seeds give the background to the objects' slots."""
    monkeypatch.setattr(savi_task, "OPENING", 1.0)
    monkeypatch.setattr("statm_models.families.savi.sampled_loss.OPENING", 1.0)
    model = load(train("statm_savi_tiny", "builtin:shapes", tmp_path, steps=300, seed=1).checkpoint)
    scenes = moving_shapes(16, 1)
    right = (model(scenes.video, scenes.boxes).masks.max(dim=2).indices == scenes.labels).float()
    assert right[scenes.labels > 0].mean() > 0.8
    assert right[scenes.labels == 0].mean() > 0.8


def test_a_seed_repeats_and_training_reads_no_labels(tmp_path, monkeypatch):
    read = scenes_module.Shapes.read
    first = train("statm_savi_tiny", "builtin:shapes", tmp_path / "a", steps=4, size=16)
    monkeypatch.setattr(scenes_module.Shapes, "read", lambda *arguments: read(*arguments)._replace(labels=None))
    assert train("statm_savi_tiny", "builtin:shapes", tmp_path / "b", steps=4, size=16).loss == first.loss


def test_clips_grow_with_the_step_however_a_batch_is_split(tmp_path):
    model, settings = create("statm_savi_tiny", size=16), PRESETS["statm_savi_tiny"].settings
    context = TaskContext("savi", "builtin:shapes", tmp_path, torch.device("cpu"), load)
    examples = savi_task.SAViTask(model, settings, context).examples
    for step, frames in [(0, 1), (215, 1), (216, 6), (1079, 6), (1080, 12)]:
        whole = Order(examples, 0, 8).batch(step)["video"]
        second_half = Order(examples, 0, 8, first_step=step, accumulate=2).batch(1)["video"]
        assert whole.shape[1] == frames
        assert torch.equal(whole[4:], second_half)
