import shutil
from fractions import Fraction

import numpy as np
import pytest
import torch

from statm_models import DamagedVideoWarning, read_video
from statm_models.data.video import iter_frames
from statm_models.data.video_writer import video_writer
from tests.support.recorded import DATA
from tests.support.videos import encode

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


def noise(frames):
    return torch.randint(256, (frames, 3, 32, 32), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def cut(data):
    return data[: len(data) // 2]


def holed(data):
    start, length = len(data) // 2, len(data) // 10
    return data[:start] + bytes(length) + data[start + length :]


@pytest.mark.parametrize(
    ("name", "codec", "settings", "damage"),
    [
        ("a.mkv", "libx264", {}, holed),
        ("a.webm", "libvpx", {}, holed),
        ("a.ts", "libx264", {}, holed),
        ("a.avi", "libx264", {}, holed),
        ("a.avi", "mjpeg", {"pix_fmt": "yuvj420p"}, holed),
        ("a.avi", "mjpeg", {"pix_fmt": "yuvj420p"}, cut),
        ("a.gif", "gif", {"pix_fmt": "rgb8"}, holed),
        ("a.gif", "gif", {"pix_fmt": "rgb8"}, cut),
    ],
)
def test_frames_after_damage_are_not_joined_to_those_before(name, codec, settings, damage, tmp_path):
    path = encode(tmp_path / name, codec, noise(60), gop_size=6, **settings)
    whole = read_video(path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.warns(DamagedVideoWarning, match=name):
        video = read_video(path)
    assert 10 < len(video) < 45
    assert torch.equal(video[:-1], whole[: len(video) - 1])


@pytest.mark.parametrize(
    ("name", "codec"), [("a.wmv", "wmv2"), ("a.flv", "flv"), ("a.webm", "libvpx"), ("a.ts", "libx264")]
)
@pytest.mark.parametrize(("rate", "times"), [(1, [0, 1, 2, 3, 4, 5]), (25, [0, 1, 2, 40, 41, 42])])
def test_slow_and_pausing_videos_are_not_damaged(name, codec, rate, times, tmp_path):
    seconds = [each.seconds for each in iter_frames(encode(tmp_path / name, codec, noise(6), rate=rate, times=times))]
    assert np.diff(seconds) == pytest.approx(np.diff(times) / rate)


@pytest.mark.parametrize(("name", "copies"), [("a.avi", 1), ("a.h264", 1), ("a.ts", 2)])
def test_times_where_the_file_has_none_or_starts_again(name, copies, tmp_path):
    options = {"x264-params": "bframes=2:b-adapt=0:scenecut=0"}
    path = encode(tmp_path / name, "libx264", noise(10), rate=20, options=options)
    path.write_bytes(path.read_bytes() * copies)
    assert np.diff([frame.seconds for frame in iter_frames(path)]) == pytest.approx([0.05] * (10 * copies - 1))


def test_a_rotation_that_only_the_first_frame_states(tmp_path):
    with av.open(str(VIDEOS / "h264.mp4")) as source, av.open(str(tmp_path / "turned.mp4"), "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        mark = av.BitStreamFilterContext(
            "h264_metadata=display_orientation=insert:rotate=90", source.streams[0], stream
        )
        for packet in source.demux():
            for marked in mark.filter(packet if packet.size else None):
                marked.stream = stream
                target.mux(marked)
    assert torch.equal(read_video(tmp_path / "turned.mp4"), read_video(VIDEOS / "h264.mp4").rot90(1, (2, 3)))


@pytest.mark.parametrize("codec", ["libvpx", "libvpx-vp9"])
def test_transparent_webm_is_over_black(codec, tmp_path):
    pixels = np.full((48, 64, 4), 200, np.uint8)
    pixels[:, :32, 3], pixels[:, 32:, 3] = 0, 255
    with av.open(str(tmp_path / "a.webm"), "w") as container:
        stream = container.add_stream(codec, 10, {"auto-alt-ref": "0"}, width=64, height=48, pix_fmt="yuva420p")
        container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgba")) + stream.encode())
    assert read_video(tmp_path / "a.webm")[0, 0, 24, [8, 56]].tolist() == pytest.approx([0, 200], abs=3)


@pytest.mark.parametrize("name", ["hlg.mp4", "pq.mp4"])
def test_hdr_keeps_its_colours(name):
    white, red, grey = read_video(DATA / "hdr" / name)[0, :, 24, [4, 32, 60]].T.tolist()
    assert white == pytest.approx([255] * 3, abs=3)
    assert grey == pytest.approx([128] * 3, abs=12)
    assert red == pytest.approx([200, 40, 60], abs=20)


def test_written_videos_state_their_colours_and_last_as_long_as_their_frames(tmp_path):
    with video_writer(tmp_path / "a.mp4") as write:
        for number in range(5):
            write(torch.tensor(RED, dtype=torch.uint8)[:, None, None].expand(3, 32, 32), number / 50)
    with av.open(str(tmp_path / "a.mp4")) as container:
        frame = next(container.decode())
        assert (frame.colorspace, frame.color_primaries, frame.color_trc, frame.color_range) == (1, 1, 1, 1)  # BT.709
        assert container.duration / av.time_base == pytest.approx(0.1)
    assert read_video(tmp_path / "a.mp4")[0, :, 16, 16].tolist() == pytest.approx(RED, abs=3)


@pytest.mark.parametrize(("dtype", "scale"), [(np.uint8, 1), (np.uint16, 257)])
@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_every_page_of_a_tiff_is_a_frame(dtype, scale, compression, tmp_path):
    first, *rest = (Image.fromarray(np.full((6, 8), 40 * scale * page, dtype)) for page in range(5))
    first.save(path := tmp_path / "stack.tif", save_all=True, append_images=rest, compression=compression)
    assert read_video(path)[:, 0, 0, 0].tolist() == pytest.approx([0, 40, 80, 120, 160], abs=1)
    with pytest.raises(ValueError, match=r"stack\.tif: an animation or several pages"):
        read_video(tmp_path)


@pytest.mark.parametrize("suffix", ["png", "webp", "avif"])
def test_every_frame_of_an_animated_image(suffix, tmp_path):
    first, *rest = (Image.new("RGB", (16, 16), (60 * number,) * 3) for number in range(4))
    if f".{suffix}" not in Image.registered_extensions():
        pytest.skip(f"this Pillow writes no {suffix}")
    first.save(tmp_path / f"a.{suffix}", save_all=True, append_images=rest, duration=100)
    assert read_video(tmp_path / f"a.{suffix}")[:, 0, 8, 8].tolist() == pytest.approx([0, 60, 120, 180], abs=3)


def write_numbered(folder, names):
    """The pixels of each image are ten times its place among `names`."""
    for number, name in enumerate(names):
        Image.new("L", (8, 8), 10 * number).save(folder / name)
    return folder


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "names",
    [
        "0.0.png 0.04.png 0.08.png 0.12.png 0.2.png 1.png 1.04.png 10.0.png",
        "t=9.96s.png t=10s.png t=10.5s.png",
        "shot2.8.png shot2.9.png shot2.10.png shot2.11.png",
        "f0_0.0.png f1_0.04.png f2_0.08.png f3_0.12.png",
        "12-00-00.png 12-00-30.png 12-01-00.png 12-01-30.png",
        "1.png 2.jpg 3.PNG",
        "0.png 5.png 10.png 15.png",
        "a.png b.png c.png",
        "1_cat.png 2_dog.png 10_ant.png",
    ],
)
def test_the_order_of_a_folder(names, tmp_path):
    video = read_video(write_numbered(tmp_path, names.split()))
    assert video[:, 0, 0, 0].tolist() == [10 * number for number in range(len(names.split()))]


@pytest.mark.parametrize(
    "names",
    [
        "rgb_0.png rgb_1.png depth_0.png depth_1.png",
        "0.png 1.png 0_mask.png 1_mask.png",
        "0.jpg 1.jpg 0.png 1.png",
        "cam1_0.png cam1_1.png cam2_0.png cam2_1.png",
    ],
)
def test_several_sequences_in_a_folder_are_refused(names, tmp_path):
    with pytest.raises(ValueError, match="holds several sequences"):
        read_video(write_numbered(tmp_path, names.split()))


@pytest.mark.parametrize(
    ("names", "notice"),
    [
        ("1.png 2.png 3.png 4.png contact_sheet.png", "left out contact_sheet.png"),
        ("1.png 2.png 3.png 4.png 2_copy.png", "left out 2_copy.png"),
        ("1.png 2.png 3.png 7.png", "frames are missing after 3.png"),
    ],
)
def test_stray_and_missing_frames_are_named(names, notice, tmp_path):
    with pytest.warns(UserWarning, match=notice):
        assert read_video(write_numbered(tmp_path, names.split()))[:, 0, 0, 0].tolist() == [0, 10, 20, 30]


def test_half_a_jpeg_is_named(tmp_path):
    Image.fromarray(noise(1)[0].permute(1, 2, 0).numpy()).resize((128, 128)).save(path := tmp_path / "1.jpg")
    path.write_bytes(cut(path.read_bytes()))
    with pytest.raises(ValueError, match=r"1\.jpg: not a readable"):
        read_video(tmp_path)
