import pickle
import shutil

import numpy as np
import pytest
import torch

import statm_models
from statm_models.data.action_genome import OBJECTS_FILE, read_split
from statm_models.data.action_genome_names import OBJECTS, PREDICATES, plain
from statm_models.data.plain_pickle import read_pickle
from statm_models.families.stket.config import STKETConfig
from statm_models.families.stket.knowledge import count_knowledge
from tests.support.pickles import MakesFolder
from tests.support.recorded import ACTION_GENOME, load_case


def test_the_sample_is_read_as_the_authors_loader_reads_it():
    pytest.importorskip("torchvision")
    pytest.importorskip("av")
    from statm_models.families.stket.detector import prepare

    case = load_case("stket", "sample_dataset")
    for split in ("test", "train"):
        videos = read_split(ACTION_GENOME, split, drop_small=False)
        assert [[f"{video.name}/{file.name}" for file in video.frames] for video in videos] == case.config[split]
        for number, (_, frames, truth, _) in enumerate(videos):
            (image, scale), objects = prepare(statm_models.read_video(frames[0])[0], 600), truth.pairs[:, 1]
            found = {
                "person_boxes": truth.boxes[truth.labels == 1],
                "object_boxes": truth.boxes[objects],
                "object_labels": truth.labels[objects],
                "pair_frame": truth.pair_frame,
                "targets": truth.predicates,
                "image_info": [*image.shape[2:], scale],
                "first_image": image[0, :, ::50, ::50].numpy(),
            }
            for name, x in found.items():
                case.assert_matches(f"{split}/video{number}/{name}", torch.tensor(x), 1e-5)
    rows = [(truth.labels[truth.pairs[:, 1]], truth.predicates) for _, _, truth, _ in videos]
    for name, table in zip(("spatial", "temporal"), count_knowledge(rows, STKETConfig()), strict=True):
        case.assert_matches(f"train/{name}_knowledge", table, 1e-6)


def test_small_boxes_are_dropped_before_frames_and_videos_are():
    found = {
        v.name: np.bincount(v.truth.pair_frame).tolist()
        for s in ("train", "test")
        for v in read_split(ACTION_GENOME, s, True)
    }
    assert (found["AA003.mp4"], found["BB001.mp4"], "BB002.mp4" in found) == ([2, 6, 4, 4, 2], [2, 3, 3, 2, 4], False)


def test_the_names_are_the_data_sets():
    for names, file in ((OBJECTS, "object_classes.txt"), (PREDICATES, "relationship_classes.txt")):
        assert list(map(plain, names)) == (ACTION_GENOME / "annotations" / file).read_text().split()


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_arrays_and_scalars_of_any_protocol_are_read(protocol, tmp_path):
    arrays = [np.arange(6.0).reshape(2, 3).T, np.zeros((0, 4), np.float32), np.arange(3, dtype=">i2"), np.float32(1.5)]
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(arrays, protocol))
    assert all(np.array_equal(x, y) for x, y in zip(read_pickle(tmp_path / "a.pkl"), arrays, strict=True))


def test_a_pickle_runs_no_code(tmp_path):
    for content, cause in ((MakesFolder(tmp_path / "made"), "asks to run .*mkdir"), (np.array([None]), "type 'O8'")):
        (tmp_path / "a.pkl").write_bytes(pickle.dumps(content))
        with pytest.raises(ValueError, match=f"a.pkl: .*{cause}"):
            read_pickle(tmp_path / "a.pkl")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-50], "not a readable pickle"),
        (lambda data: data.replace(b"sandwich", b"sandwitc"), "'sandwitc' is missing or unknown"),
        (lambda data: data.replace(b"AA001.mp4/", b"../../../a"), "not the name of a frame"),
        (lambda data: pickle.dumps([]), "no dictionary"),
    ],
)
def test_damaged_annotations_are_named(damage, message, tmp_path):
    shutil.copytree(ACTION_GENOME / "annotations", tmp_path / "annotations")
    (tmp_path / OBJECTS_FILE).write_bytes(damage((ACTION_GENOME / OBJECTS_FILE).read_bytes()))
    with pytest.raises(ValueError, match=message):
        read_split(tmp_path, "train", False)
