"""Decoding a file's video stream with PyAV, up to any damage."""

import re
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import av
from av import Packet, VideoCodecContext, VideoFrame, VideoStream
from av.container import InputContainer
from av.stream import Disposition, Stream

# FFmpeg would draw a text file as a video.
_TEXT_CODECS = {"ansi", "bintext", "idf", "xbin"}
# FFmpeg's own VP8 and VP9 decoders ignore transparency.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
# How much earlier than its header says a file may end, in seconds, since headers round.
_DURATION_SLACK = 0.25
# These formats step over bytes that they cannot parse, and raise nothing. A whole file may have this many bytes
# outside packets between two frames, and _PACKET_HEADER_BYTES more for each packet.
_FRAMING_BYTES = {"matroska,webm": 256, "flv": 256, "mxf": 256, "asf": 2**17, "ogg": 2**17}
_PACKET_HEADER_BYTES = 32
# For how many frames after a corrupt MPEG-TS packet a jump in time is put down to it.
_CORRUPTION_REACH = 3
# A graphic control extension, and the start of the image that it belongs to.
_GIF_FRAME_HEADER = re.compile(rb"\x21\xf9\x04.{4}\x00\x2c", re.DOTALL)
# What an AVI states as its count of frames if it was written to a pipe.
_UNKNOWN_COUNT = 2**30


class DamageError(Exception):
    """The file does not go on as it should."""


class Decoded(NamedTuple):
    """A frame as FFmpeg gives it, with its time."""

    frame: VideoFrame
    seconds: float  # rises from frame to frame


def open_video(file: BinaryIO) -> InputContainer:
    """Open it for decoding. FFmpeg gets no protocol, so neither a name nor a playlist can send it anywhere else."""
    return av.open(file, "r", container_options={"protocol_whitelist": "none"})


def video_stream(container: InputContainer) -> VideoStream | None:
    """The first video stream that is not a cover or a thumbnail."""
    streams = [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]
    if not streams or streams[0].name in _TEXT_CODECS:
        return None
    stream = next((stream for stream in streams if stream.frames != 1), streams[0])
    if stream.frames == 1 and any(each.disposition & Disposition.dependent for each in streams):
        raise DamageError("it is stored in tiles; convert it to PNG or JPEG")
    return stream


def promised_frames(stream: VideoStream) -> int:
    """The number of frames that the header states, or 0."""
    return stream.frames if stream.frames < _UNKNOWN_COUNT else 0


def decode(container: InputContainer, stream: VideoStream) -> Iterator[Decoded]:
    """Each frame with its time. Raises `DamageError` or `av.FFmpegError` after the last good one."""
    decoder = _decoder(stream)
    seconds: float | None = None
    step = _frame_period(stream)
    last_stated: float | None = None
    for packet in _packets(container, stream):
        for frame in decoder.decode(packet):
            if frame.is_corrupt:
                raise DamageError("a frame is corrupt")
            # AVI stores no presentation times, and FFmpeg's guesses are out of order where there are B-frames.
            ticks = frame.dts if container.format.name == "avi" else frame.pts
            stated = None if ticks is None else float(ticks * stream.time_base)
            # Raw streams have no times, and those of joined recordings start again.
            if stated is not None and last_stated is not None and stated > last_stated:
                step = stated - last_stated
            if seconds is None:
                seconds = stated or 0.0
            else:
                seconds = stated if stated is not None and stated > seconds else seconds + step
            last_stated = stated
            yield Decoded(frame, seconds)


def expect_whole_gif(file: BinaryIO, frames_read: int) -> None:
    """Raise `DamageError` for a GIF with a cut or a hole. It states no length, so FFmpeg takes that for its end."""
    file.seek(0)
    data = file.read()
    if not data.rstrip(b"\0\r\n ").endswith(b";"):
        raise DamageError("it has no end mark")
    if len(_GIF_FRAME_HEADER.findall(data)) > frames_read:
        raise DamageError("more frames follow a hole")


def _decoder(stream: VideoStream) -> VideoCodecContext:
    tags = {name.lower(): value for name, value in stream.metadata.items()}
    if tags.get("alpha_mode") == "1" and stream.name in _ALPHA_DECODERS:
        decoder = av.CodecContext.create(_ALPHA_DECODERS[stream.name], "r")
        assert isinstance(decoder, VideoCodecContext)
        return decoder
    decoder = stream.codec_context
    if decoder is None:
        raise DamageError("FFmpeg has no decoder for its codec")
    if stream.name == "h264":
        decoder.thread_count = 1  # with slice threads, it marks no frame as corrupt
    if stream.name == "mjpeg":
        decoder.options = {"err_detect": "explode"}  # otherwise half a JPEG passes for a whole one
    return decoder


def _frame_period(stream: VideoStream) -> float:
    return 1 / float(stream.guessed_rate or 25)  # 25 is FFmpeg's own default


def _packets(container: InputContainer, stream: VideoStream) -> Iterator["Packet[Stream]"]:
    """The stream's packets, as far as none is missing."""
    holes = _HoleFinder(container.format.name, stream)
    end = 0.0
    for packet in container.demux():
        is_video = packet.stream is stream
        if packet.pts is not None and packet.time_base:
            length = float((packet.duration or 0) * packet.time_base) or (_frame_period(stream) if is_video else 0)
            end = max(end, float(packet.pts * packet.time_base) + length)
        holes.check(packet)
        if is_video:
            yield packet
    # Some formats, such as WebM, just stop when they are cut.
    duration = (container.duration or 0) / av.time_base
    if container.format.name == "avi":  # FFmpeg shortens a cut file's duration, but not its count of frames
        duration = float(promised_frames(stream) * stream.time_base)
    if 0 < end < duration - _DURATION_SLACK:
        raise DamageError(f"it ends at {end:.1f} of {duration:.1f} s")


class _HoleFinder:
    """A jump in time may be a variable frame rate. It is a hole if bytes were lost at the same place."""

    def __init__(self, format_name: str, stream: VideoStream) -> None:
        self._format = format_name
        self._stream = stream
        self._last_dts: int | None = None
        self._last_position: int | None = None
        self._packet_bytes = 0  # of all streams, from the last video packet on
        self._suspect_frames = 0
        self._count = 0

    def check(self, packet: "Packet[Stream]") -> None:
        """Takes every packet of the file in turn, and raises at the first one after a hole."""
        if packet.stream is self._stream and packet.size:
            if packet.is_corrupt:
                if self._format != "mpegts":  # which also marks each seam of joined segments
                    raise DamageError("a frame is incomplete")
                self._suspect_frames = _CORRUPTION_REACH
            if packet.dts is not None and self._last_dts is not None:
                jump = float((packet.dts - self._last_dts) * self._stream.time_base)
                if jump > 1.5 * _frame_period(self._stream) and (self._suspect_frames or self._skipped_bytes(packet)):
                    raise DamageError(f"{jump:.1f} s are missing")
            self._count += 1
            if self._format == "avi" and self._is_past_next_in_index(packet):
                raise DamageError("frames of its index are missing")
            self._suspect_frames = max(self._suspect_frames - 1, 0)
            self._last_dts = packet.dts
            self._last_position = packet.pos
            self._packet_bytes = 0
        side_bytes = sum(side.data_size for side in packet.iter_sidedata())
        self._packet_bytes += packet.size + side_bytes + _PACKET_HEADER_BYTES

    def _skipped_bytes(self, packet: "Packet[Stream]") -> bool:
        if self._format not in _FRAMING_BYTES or packet.pos is None or self._last_position is None:
            return False
        return packet.pos - self._last_position > self._packet_bytes + _FRAMING_BYTES[self._format]

    def _is_past_next_in_index(self, packet: "Packet[Stream]") -> bool:
        """AVI's times are only a count of the frames that were found, so they never jump."""
        index = self._stream.index_entries
        return self._count < len(index) and (packet.pos or 0) > index[self._count].pos
