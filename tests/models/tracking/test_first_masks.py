"""The first frame's masks give the same objects, however a tool saved them."""

import numpy as np
import pytest
import torch

from statm_models.families.savi.config import SAViConfig

Image = pytest.importorskip("PIL.Image")
pytest.importorskip("scipy")
from PIL import ImageFilter  # noqa: E402

from statm_models.tracking.first_masks import entrances, read_first_masks  # noqa: E402

SIZE = 64
LABELS = np.zeros((SIZE, SIZE), np.uint8)
LABELS[6:26, 6:30] = 1
LABELS[34:58, 30:56] = 2
WITH_VOID = LABELS.copy()
WITH_VOID[26:29, 6:30] = 3
BLACK, WHITE, GREEN, RED, VOID = (0, 0, 0), (255, 255, 255), (0, 200, 0), (200, 0, 0), (224, 224, 192)


def painted(values, labels=LABELS, dtype=np.uint8):
    return Image.fromarray(np.array(values, dtype)[labels])


def with_palette(indices, colours, labels=LABELS):
    image, palette = painted(indices, labels), np.zeros((256, 3), np.uint8)
    palette[indices] = colours
    image.putpalette(palette.tobytes())
    return image


def read_masks(path, height, width, size):
    config = SAViConfig(first_slots="masks", size=size)
    return entrances(read_first_masks(path, height, width, size), config).by_frame[0]["masks"][0]


def read(image, folder, size=SIZE, **options):
    image.save(folder / "mask.png", **options)
    return read_masks(folder / "mask.png", image.height, image.width, size)


def expected(count):
    return torch.tensor(np.stack([number == LABELS for number in range(1, count + 1)]))


FORMS = {
    "numbers": painted([0, 1, 2]),
    "numbers and void": painted([0, 1, 2, 255], WITH_VOID),
    "numbers as RGB": painted([0, 1, 2]).convert("RGB"),
    "16-bit numbers and void": painted([0, 1, 2, 65535], WITH_VOID, np.uint16),
    "16-bit ids": painted([0, 26001, 26002], dtype=np.uint16),
    "palette": with_palette([0, 1, 2], [BLACK, RED, GREEN]),
    "palette and void": with_palette([0, 1, 2, 255], [BLACK, RED, GREEN, VOID], WITH_VOID),
    "sparse palette and void": with_palette([0, 70, 140, 255], [BLACK, RED, GREEN, WHITE], WITH_VOID),
    "reordered palette": with_palette([2, 1, 0], [BLACK, GREEN, RED]),
    "grey levels": painted([0, 128, 255]),
    "dark grey levels": painted([0, 38, 75]),
    "colours": painted([BLACK, GREEN, RED]),
    "colours and void": painted([BLACK, GREEN, RED, VOID], WITH_VOID),
    "DAVIS's colours": painted([BLACK, (128, 0, 0), (0, 128, 0), VOID], WITH_VOID),
    "colours on white": painted([WHITE, GREEN, RED]),
    "colours on nothing": painted([(*WHITE, 0), (*BLACK, 255), (*RED, 255)]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_objects(form, tmp_path):
    assert torch.equal(read(FORMS[form], tmp_path), expected(2))


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "RGBA"])
def test_black_and_white_is_one_object(mode, tmp_path):
    assert torch.equal(read(painted([0, 255, 0]).convert(mode), tmp_path), expected(1))


SOFTENINGS = {
    "blurred": lambda image: image.filter(ImageFilter.GaussianBlur(1)),
    "much blurred": lambda image: image.filter(ImageFilter.GaussianBlur(2)),
    "resampled": lambda image: image.resize((45, 45), Image.Resampling.BOX).resize(
        image.size, Image.Resampling.LANCZOS
    ),
}


@pytest.mark.parametrize("softening", SOFTENINGS)
@pytest.mark.parametrize(
    ("values", "count"),
    [([0, 255, 0], 1), ([0, 128, 255], 2), ([BLACK, GREEN, RED], 2), ([(*BLACK, 0), (*RED, 255), (*BLACK, 0)], 1)],
    ids=["white", "grey", "colours", "alpha"],
)
def test_soft_edges_add_no_objects(softening, values, count, tmp_path):
    masks, true = read(SOFTENINGS[softening](painted(values)), tmp_path), expected(count)
    assert masks.shape == true.shape
    assert ((masks & true).sum((1, 2)) / (masks | true).sum((1, 2))).min() > 0.9


def test_an_object_that_is_all_soft_edge_is_not_lost_in_silence(tmp_path):
    image = painted([0, 255, 0])
    image.paste(255, (50, 50, 53, 53))
    with pytest.raises(ValueError, match=r"mask\.png: has soft edges"):
        read(SOFTENINGS["blurred"](image), tmp_path)


def test_many_thin_objects_are_not_a_soft_edge(tmp_path):
    labels = np.zeros((SIZE, SIZE), np.uint8)
    labels[:, 10:20] = np.arange(1, 11)
    assert read(Image.fromarray(labels), tmp_path).sum((1, 2)).tolist() == [SIZE] * 10


def test_objects_smaller_than_a_pixel_of_the_model_keep_one(tmp_path):
    labels = LABELS.copy()
    labels[1, 62], labels[2, 63] = 3, 4
    masks = read(Image.fromarray(labels), tmp_path, size=8)
    assert [mask.nonzero().tolist() for mask in masks[2:]] == [[[0, 7]], [[0, 7]]]


def test_exif_orientation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 3
    assert torch.equal(read(FORMS["numbers"].rotate(180), tmp_path, exif=exif), expected(2))


def test_bad_masks_are_named(tmp_path):
    with pytest.raises(ValueError, match=r"mask\.png: marks no object"):
        read(painted([0, 0, 0]), tmp_path)
    with pytest.raises(ValueError, match="is JPEG"):
        read(FORMS["numbers"], tmp_path, format="JPEG")
    with pytest.raises(ValueError, match="288 objects exceed the limit of 254"):
        read(Image.fromarray(np.arange(289, dtype=np.uint16).reshape(17, 17).repeat(4, 0).repeat(4, 1) * 3), tmp_path)
    FORMS["numbers"].save(path := tmp_path / "mask.png")
    with pytest.raises(ValueError, match="is 64x64, but the video's frames are 96x64"):
        read_masks(path, 64, 96, 16)
    path.write_bytes(path.read_bytes()[:70])
    with pytest.raises(ValueError, match=r"mask\.png: .*truncated"):
        read_masks(path, 64, 64, 16)
