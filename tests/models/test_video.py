import shutil
from fractions import Fraction

import numpy as np
import pytest
import torch

from statm_models import DamagedVideoWarning, read_video
from tests.recorded import DATA

av = pytest.importorskip("av")
Image = pytest.importorskip("PIL.Image")
ImageOps = pytest.importorskip("PIL.ImageOps")
pytestmark = pytest.mark.filterwarnings("error::statm_models.DamagedVideoWarning")

VIDEOS = DATA / "videos"
RED, GREY, BACKGROUND = (255, 64, 32), (117, 117, 117), 24


def assert_shows_the_clip(video, frames=12, width=96, height=64, colour=RED):
    assert (video.shape, video.dtype) == ((frames, 3, height, width), torch.uint8)
    for time, frame in enumerate(video.float()):
        x, y = width * (14 + 6 * time) / 96, height / 4
        marker = frame[0, : height * 2 // 5] > (colour[0] + BACKGROUND) / 2
        centre = marker.nonzero().float().mean(dim=0) + 0.5
        assert centre.tolist() == pytest.approx([y, x], abs=0.5)
        assert frame[:, int(y), int(x)].tolist() == pytest.approx(colour, abs=2)


def encode(path, codec, video, *, audio_seconds=0, **settings):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=12, width=video.shape[3], height=video.shape[2], **settings)
        if audio_seconds:
            audio = container.add_stream("aac", rate=8000, layout="mono")
            sound = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * audio_seconds), np.float32), "fltp", "mono")
            sound.sample_rate, sound.pts = 8000, 0
            container.mux(audio.encode(sound) + audio.encode())
        for pixels in video:
            frame = av.VideoFrame.from_ndarray(pixels.permute(1, 2, 0).contiguous().numpy())
            container.mux(stream.encode(frame.reformat(format="yuv420p", dst_colorspace=settings.get("colorspace"))))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize(
    ("name", "expected"),
    {
        "h264.mp4": {},
        "portrait_rotated.mp4": {"width": 64, "height": 96},
        "odd_size.mp4": {"width": 97, "height": 63},
        "variable_rate.mp4": {},
        "hevc_10bit.mp4": {},
        "vp9.webm": {},
        "animated.gif": {},
        "grayscale.mp4": {"colour": GREY},
        "one_frame.mp4": {"frames": 1},
        "frames_unpadded": {},
        "frames_exif": {"width": 64, "height": 96},
        "frames_rgba": {},
        "frames_16bit": {},
        "frames_16bit_gray": {"colour": GREY},
    }.items(),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_form_gives_the_same_clip(name, expected):
    video = read_video(VIDEOS / name)
    assert_shows_the_clip(video, **expected)
    if expected.get("colour") == GREY:
        assert torch.equal(video, video[:, :1].expand_as(video))


def test_a_cut_file_gives_its_whole_frames_and_a_warning():
    with pytest.warns(DamagedVideoWarning, match=r"truncated_midway\.mp4.*first 7 frames"):
        assert_shows_the_clip(read_video(VIDEOS / "truncated_midway.mp4"), frames=7)


@pytest.mark.parametrize("suffix", ["mkv", "avi"])
def test_a_cut_that_raises_no_decoding_error_is_reported(suffix, tmp_path):
    path = encode(tmp_path / f"cut.{suffix}", "mpeg4", torch.randint(256, (48, 3, 32, 32), dtype=torch.uint8))
    assert len(read_video(path)) == 48
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.warns(DamagedVideoWarning, match="cut short"):
        assert 0 < len(read_video(path)) < 48


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "mov"])
def test_a_longer_sound_track_is_not_damage(suffix, tmp_path):
    path = encode(tmp_path / f"sound.{suffix}", "mpeg4", read_video(VIDEOS / "frames_rgba"), audio_seconds=3)
    assert len(read_video(path)) == 12


def test_hd_colours_and_wide_pixels(tmp_path):
    flat = torch.tensor(RED, dtype=torch.uint8)[:, None, None].expand(2, 3, 32, 32)
    video = read_video(encode(tmp_path / "hd.mp4", "libx264", flat, colorspace=1, sample_aspect_ratio=Fraction(3, 2)))
    assert video.shape == (2, 3, 32, 48)
    assert video[0, :, 16, 16].tolist() == pytest.approx(RED, abs=3)


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_exif_orientation(orientation, suffix, tmp_path):
    exif, path = Image.Exif(), tmp_path / f"1.{suffix}"
    exif[0x0112] = orientation
    Image.open(VIDEOS / "frames_unpadded" / "1.png").convert("L").save(path, exif=exif)
    upright = torch.tensor(np.array(ImageOps.exif_transpose(Image.open(path))))
    torch.testing.assert_close(read_video(tmp_path)[0, 0], upright, rtol=0, atol=2)


def test_transparent_pixels_are_black(tmp_path):
    Image.fromarray(np.array([[[*RED, 0], [*RED, 255]]], np.uint8)).save(tmp_path / "1.png")
    assert read_video(tmp_path)[0, :, 0].T.tolist() == [[0, 0, 0], list(RED)]


@pytest.mark.parametrize("name", ["take:1 é.mp4", "100%d.mp4", "no_suffix"])
def test_a_name_is_only_a_name(name, tmp_path, monkeypatch):
    shutil.copy(VIDEOS / "h264.mp4", tmp_path / name)
    monkeypatch.chdir(tmp_path)
    assert_shows_the_clip(read_video(name))


def test_a_playlist_is_not_followed(tmp_path, monkeypatch):
    shutil.copy(VIDEOS / "h264.mp4", tmp_path)
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile h264.mp4\n")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=r"list\.mp4: not a readable"):
        read_video("list.mp4")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("empty.mp4", b""),
        ("text.mp4", b"hello"),
        ("notes.txt", b"some notes\n" * 500),
        ("cut.mp4", (VIDEOS / "truncated_no_index.mp4").read_bytes()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_is_named(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=name):
        read_video(tmp_path / name)


def test_faults_of_a_folder_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="missing"):
        read_video(tmp_path / "missing")
    with pytest.raises(ValueError, match="no images"):
        read_video(tmp_path)
    Image.new("RGB", (8, 6)).save(tmp_path / "1.png")
    Image.new("RGB", (6, 8)).save(tmp_path / "2.png")
    with pytest.raises(ValueError, match=r"2\.png: is 6x8.*8x6"):
        read_video(tmp_path)
    (tmp_path / "2.png").write_bytes(b"not an image")
    with pytest.raises(ValueError, match=r"2\.png: not a readable"):
        read_video(tmp_path)


@pytest.mark.parametrize("name", ["h264.mp4", "vp9.webm", "frames_rgba"])
def test_the_size_limit(name):
    size = 12 * 3 * 64 * 96
    assert len(read_video(VIDEOS / name, max_bytes=size)) == 12
    with pytest.raises(ValueError, match="12 frames of 96x64 exceed the limit"):
        read_video(VIDEOS / name, max_bytes=size - 1)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_worker_reads_after_its_parent_has():
    paths, options = [VIDEOS / "h264.mp4"], {"timeout": 30, "multiprocessing_context": "fork"}
    expected = read_video(paths[0])
    (got,) = torch.utils.data.DataLoader(paths, None, num_workers=1, collate_fn=read_video, **options)
    assert torch.equal(got, expected)
