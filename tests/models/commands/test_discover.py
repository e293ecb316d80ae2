import json
import weakref

import numpy as np
import pytest
import torch

import statm_models
from tests.support.annotated import palette_image
from tests.support.cli import assert_refused, statm, statm_json
from tests.support.look_alikes import identical_balls, straight_paths
from tests.support.videos import encode

pytest.importorskip("timm")
Image = pytest.importorskip("PIL.Image")
from statm_models.families.discovery import passes  # noqa: E402
from statm_models.families.discovery.config import DiscoveryConfig  # noqa: E402
from statm_models.families.discovery.model import Discovery  # noqa: E402
from tests.support.backbones import tiny_vit  # noqa: E402


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return {"backbone": tiny_vit(tmp_path_factory.mktemp("vit")), "patches": 100}


def discs(frames):
    """Two white discs on black, beside a blue band. Even a ViT with random weights tells these colours apart."""
    _, labels = identical_balls(straight_paths(frames, ((60, 60), (70, 80)), ((120, 200), (110, 190))), radius=40)
    video = (255 * (labels > 0)).to(torch.uint8)[:, None].repeat(1, 3, 1, 1)
    video[:, 2, :, 270:] = 255
    return video


@pytest.fixture
def clip(tmp_path):
    return encode(tmp_path / "clip.mp4", "libx264", discs(5))


def frame_folder(folder, video):
    folder.mkdir(parents=True)
    for number, pixels in enumerate(video):
        Image.fromarray(pixels.permute(1, 2, 0).numpy()).save(folder / f"{number}.png")
    return folder


def masks_in(folder):
    return torch.stack([torch.from_numpy(np.array(Image.open(file))) for file in sorted(folder.glob("masks/*.png"))])


def test_identical_balls_keep_their_slots_as_they_cross(tmp_path):
    """Downloads DINOv2 S/14."""
    video, true = identical_balls(
        straight_paths(20, ((55, 35), (55, 285)), ((62, 285), (62, 35)), ((140, 120), (140, 200)))
    )
    statm_models.discover(encode(tmp_path / "balls.mp4", "libx264", video), tmp_path / "out", patches=336, device="cpu")
    # One slot for all three would score a third, and a swap where two cross about a half.
    assert statm_models.mbo(true[None], masks_in(tmp_path / "out")[None]) > 0.85


@pytest.mark.parametrize(("balls", "slots"), [(5, 7), (2, 3)])
def test_each_ball_on_a_plain_lawn_is_found_in_one_frame(balls, slots, tmp_path):
    """The balls' features are near the lawn's, and nearer than the ViT's outlier tokens are. Downloads DINOv2 S/14."""
    places = [(40 + ball % 2 * 90, 40 + ball * 58) for ball in range(balls)]
    video, true = identical_balls(straight_paths(1, *zip(places, places, strict=True)))
    statm_models.discover(frame_folder(tmp_path / "still", video), tmp_path / "out", slots, device="cpu")
    masks = masks_in(tmp_path / "out")
    assert statm_models.mbo(true[None], masks[None]) > 0.9
    assert masks[true == 0].mode().values == 0


def test_the_saved_model_gives_the_same_masks_however_it_is_run(small, clip, tmp_path):
    out = tmp_path / "out"
    options = ["--backbone", small["backbone"], "--set", "patches=100", "--attention", "--device", "cpu"]
    result = statm_json("discover", clip, "--slots", 5, "--out", out, *options)
    assert (result["frames"], result["slots"], result["height"], result["width"]) == (5, 5, 180, 320)
    assert result == {"folder": str(out)} | json.loads((out / "summary.json").read_text())
    masks = masks_in(out)
    assert len({masks[0, y, x].item() for y, x in [(60, 60), (120, 200), (170, 20), (90, 300)]}) == 4
    assert len(statm_models.read_video(out / "overlay.mp4")) == 5

    statm_models.discover(clip, tmp_path / "again", 5, device="cpu", **small)
    assert torch.equal(masks_in(tmp_path / "again"), masks)
    statm_json("segment", out, clip, "--out", tmp_path / "segmented", "--attention", "--device", "cpu")
    assert torch.equal(masks_in(tmp_path / "segmented"), masks)
    written = {file.name for file in (tmp_path / "segmented").iterdir()}
    assert {file.name for file in out.iterdir()} == written | {"model.safetensors"}

    model = statm_models.load(out)
    video = statm_models.read_video(clip)
    first = model(video[:2])
    for _ in range(2):  # a state can be used again
        rest = model(video[2:], state=first.state)
        assert torch.equal(torch.cat([first.labels, rest.labels]), masks)
    np.testing.assert_array_equal(torch.cat([first.slots, rest.slots]), np.load(out / "slots.npy"))
    np.testing.assert_allclose(np.load(out / "attention.npy").sum(axis=1), 1, atol=1e-5)


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 2, 900), (2, 700, 3), (3, 33, 47)])
@pytest.mark.parametrize("content", ["black", "noise"])
def test_any_shape_of_video(shape, content, small, tmp_path):
    frames, height, width = shape
    video = torch.randint(256 if content == "noise" else 1, (frames, 3, height, width), dtype=torch.uint8)
    statm_models.discover(frame_folder(tmp_path / "frames", video), tmp_path / "out", device="cpu", **small)
    masks = masks_in(tmp_path / "out")
    assert masks.shape == shape
    assert masks.max() < 7
    assert np.isfinite(np.load(tmp_path / "out/slots.npy")).all()


def test_a_long_video_holds_few_frames_and_encodes_each_once(small, tmp_path, monkeypatch):
    monkeypatch.setattr(passes, "MAX_SAMPLED_FRAMES", 4)
    encode_frame = Discovery.encode
    encoded = []
    held = []

    def watched(model, pixels):
        features = encode_frame(model, pixels)
        encoded.append((weakref.ref(pixels), weakref.ref(features)))
        held.append(sum(any(reference() is not None for reference in pair) for pair in encoded))
        return features

    monkeypatch.setattr(Discovery, "encode", watched)
    clip = encode(tmp_path / "long.mp4", "libx264", torch.randint(256, (50, 3, 16, 16), dtype=torch.uint8))
    assert statm_models.discover(clip, tmp_path / "out", device="cpu", **small)["frames"] == len(encoded) == 50
    assert max(held) <= 4


@pytest.mark.parametrize(("count", "indices"), [(1, [0]), (4, [0, 1, 2, 3]), (5, [0, 2, 4]), (100, [0, 32, 64, 96])])
def test_sampled_frames_span_the_video(count, indices):
    assert passes.evenly_spaced(iter(range(count)), 4) == (dict(zip(indices, indices, strict=True)), count)


def test_each_video_of_a_folder_is_fitted_alone(small, clip, tmp_path):
    (tmp_path / "videos").mkdir()
    encode(tmp_path / "videos/a.mp4", "libx264", torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8))
    statm_models.discover(clip, tmp_path / "alone", device="cpu", **small)
    clip.rename(tmp_path / "videos/b.mp4")
    assert statm_models.discover(tmp_path / "videos", tmp_path / "out", device="cpu", **small)["videos"] == ["a", "b"]
    folders = (tmp_path / "alone", tmp_path / "out/videos/b")
    np.testing.assert_array_equal(*(np.load(folder / "slots.npy") for folder in folders))
    assert torch.equal(*(statm_models.load(folder).centres for folder in folders))


def test_bad_arguments_get_one_line_and_leave_nothing(small, clip, tmp_path):
    fitted = tmp_path / "fitted"
    statm_models.discover(clip, fitted, device="cpu", **small)
    (tmp_path / "text.mp4").write_text("no video")
    before = set(tmp_path.iterdir())
    out = ["--out", tmp_path / "out"]
    discover = ["discover", "--backbone", small["backbone"]]
    for arguments, cause in [
        ([*discover, clip, *out, "--slots", 1], "slots must be one of 2 to 32"),
        ([*discover, clip, *out, "--set", "patch=9"], "did you mean patches"),
        ([*discover, clip, *out, "--set", "capacity=all"], "capacity"),
        ([*discover, tmp_path / "text.mp4", *out], "not a readable video"),
        ([*discover, tmp_path / "absent.mp4", *out], "absent.mp4"),
        ([*discover, clip, "--out", fitted], "fitted"),
        (["segment", fitted, clip, *out, "--box", "0,0,1,1"], "takes no boxes"),
        (["segment", fitted, clip, *out, "--set", "patches=200"], "fitted to 100 patches"),
        (["eval", fitted, "--data", "builtin:shapes"], "only segment takes it"),
    ]:
        assert_refused(statm(*arguments), cause)
    assert set(tmp_path.iterdir()) == before

    model = statm_models.load(fitted)
    video = statm_models.read_video(clip)
    with pytest.raises(ValueError, match=r"must be uint8 \[T, 3, height, width\]"):
        model(video[None] / 255)
    with pytest.raises(ValueError, match="another aspect ratio"):
        model(video.mT, state=model(video[:1]).state)


def test_mixed_precision_stays_in_the_backbone(small, clip, tmp_path):
    statm_models.discover(clip, tmp_path / "out", precision="bfloat16", device="cpu", attention=True, **small)
    np.testing.assert_allclose(np.load(tmp_path / "out/attention.npy").sum(axis=1), 1, atol=1e-5)


@pytest.mark.gpu
def test_a_gpu_repeats_itself_and_tracks_as_the_cpu_does(small, tmp_path):
    video = discs(2)
    frames = frame_folder(tmp_path / "frames", video)
    for name in ("first", "second"):
        statm_models.discover(frames, tmp_path / name, device="cuda", **small)
    assert torch.equal(masks_in(tmp_path / "first"), masks_in(tmp_path / "second"))

    model = statm_models.load(tmp_path / "first")
    expected = model(video)
    assert expected.state.tracks  # the discs are look-alikes
    output = model.cuda()(video)
    torch.testing.assert_close(output.attention.cpu(), expected.attention, atol=1e-2, rtol=0)
    assert (output.labels.cpu() == expected.labels).float().mean() > 0.99


def test_the_benchmark_scores_the_masks_that_the_command_writes(small, tmp_path, capsys):
    from bench.discover import print_scores

    video = discs(3)
    true = (video[:, 0] > 0).to(torch.uint8) * (1 + (torch.arange(320) > 130)).to(torch.uint8)
    frames = frame_folder(tmp_path / "data/JPEGImages/discs", video)
    (tmp_path / "data/Annotations/discs").mkdir(parents=True)
    for number, labels in enumerate(true):
        palette_image(labels.numpy()).save(tmp_path / f"data/Annotations/discs/{number}.png")
    print_scores(tmp_path / "data", None, DiscoveryConfig(**small), torch.device("cpu"))
    statm_models.discover(frames, tmp_path / "out", device="cpu", **small)
    expected = statm_models.mbo(true[None], masks_in(tmp_path / "out")[None]).item()
    assert f"| Mean | {expected:.3f} |" in capsys.readouterr().out
