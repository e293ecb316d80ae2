"""TFRecord files of `Example` messages, read without TensorFlow.

A protobuf library would decode every field of a record, and a training clip needs a tenth of its bytes.
"""

import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import google_crc32c
import numpy as np

_HEADER = struct.Struct("<QI")  # the payload's length, and that number's checksum
_CHECKSUM = struct.Struct("<I")
# The field numbers in an entry of a protobuf map.
_KEY_FIELD = 1
_VALUE_FIELD = 2
MAX_RECORD_BYTES = 1 << 30
_COUNTING_BLOCK = 1 << 15


class Record(NamedTuple):
    """Where one record lies in its file."""

    path: Path
    number: int
    offset: int  # of its payload
    length: int
    checksum: bytes  # of its payload, as the file states it

    def read(self) -> bytes:
        """Its payload, checked against its checksum."""
        with self.path.open("rb") as file:
            file.seek(self.offset)
            payload = file.read(self.length)
        if self.checksum != _CHECKSUM.pack(masked_crc(payload)):
            raise ValueError(f"{self.path}: record {self.number} fails its checksum; download the shard again")
        return payload


def masked_crc(data: bytes) -> int:
    """TFRecord's checksum: a CRC-32C, rotated and offset."""
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def list_records(path: Path) -> list[Record]:
    """Where each record of a file lies. It reads only the headers and checksums."""
    records: list[Record] = []
    with path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        while header := file.read(_HEADER.size):
            length, checksum = _HEADER.unpack(header) if len(header) == _HEADER.size else (size, None)
            if checksum not in (None, masked_crc(header[:8])):
                raise ValueError(f"{path}: record {len(records)} has a corrupt header; download the shard again")
            if file.tell() + length + _CHECKSUM.size > size:
                raise ValueError(f"{path}: is cut short in record {len(records)}; download it again, or delete it")
            if length > MAX_RECORD_BYTES:
                raise ValueError(f"{path}: record {len(records)} exceeds the limit of {MAX_RECORD_BYTES:,} bytes")
            offset = file.tell()
            file.seek(length, os.SEEK_CUR)
            records.append(Record(path, len(records), offset, length, file.read(_CHECKSUM.size)))
    return records


class Example:
    """A record's features by key, decoded when asked for."""

    def __init__(self, payload: bytes) -> None:
        self._values: dict[str, memoryview] = {}
        for _, features in _fields(memoryview(payload)):
            for _, message in _fields(features):
                entry = dict(_fields(message))
                if entry.keys() == {_KEY_FIELD, _VALUE_FIELD}:
                    self._values[bytes(entry[_KEY_FIELD]).decode()] = entry[_VALUE_FIELD]

    def strings(self, key: str) -> list[memoryview]:
        """The byte strings of that feature."""
        if key not in self._values:
            raise ValueError(f"it has no {key}")
        return [item for _, items in _fields(self._values[key]) for _, item in _fields(items)]

    def floats(self, key: str) -> np.ndarray:
        """The float32 values of that feature."""
        return np.frombuffer(b"".join(self.strings(key)), "<f4").copy()

    def integers(self, key: str, start: int = 0, count: int | None = None) -> np.ndarray:
        """That feature's integers, each from 0 to 2 ** 28: `count` of them from item `start` on, or else all."""
        chunks = self.strings(key)
        data = np.frombuffer(chunks[0] if len(chunks) == 1 else b"".join(chunks), np.uint8)
        data = data[_varint_offset(data, start) :]
        data = data if count is None else data[: _varint_offset(data, count)]
        ends = np.flatnonzero(data < 128)
        if count not in (None, len(ends)):
            raise ValueError(f"its {key} is too short")
        lengths = np.diff(ends, prepend=-1)
        if lengths.max(initial=0) > 4:
            raise ValueError(f"its {key} holds a negative or huge number")
        # Each number is the four bytes that end it, less those of its predecessor, with their top bits squeezed out.
        padded = np.concatenate([np.zeros(3, np.uint8), data])
        words = np.ndarray(len(data), "<u4", padded.data, strides=(1,))[ends] >> (32 - 8 * lengths.astype(np.uint32))
        return (words & 0x7F | words >> 1 & 0x3F80 | words >> 2 & 0x1FC000 | words >> 3 & 0xFE00000).view(np.int32)


def _varint_offset(data: np.ndarray, count: int) -> int:
    """The length of the first `count` varints, each of which ends at a byte below 128."""
    for start in range(0, len(data) if count else 0, _COUNTING_BLOCK):
        last = data[start : start + _COUNTING_BLOCK] < 128
        if (found := int(np.count_nonzero(last))) >= count:
            return start + int(np.flatnonzero(last)[count - 1]) + 1
        count -= found
    return len(data) if count else 0


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Every field of an `Example` is length-delimited."""
    position = 0
    while position < len(message):
        tag, position = _varint(message, position)
        length, position = _varint(message, position)
        if tag & 7 != 2 or position + length > len(message):
            raise ValueError("it is not an Example message")
        yield tag >> 3, message[position : position + length]
        position += length


def _varint(message: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(message[position : position + 10]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, position + index + 1
    raise ValueError("it is not an Example message")
