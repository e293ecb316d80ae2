"""Writing MOVi's TFRecord shards."""

import struct

from statm_models.data.tfrecord import masked_crc

FIRST_SHARD = "movi_a-train.tfrecord-00000-of-00002"


def framed(payload):
    """Return one TFRecord: the length and the payload, each followed by its checksum."""
    length = struct.pack("<Q", len(payload))
    return length + struct.pack("<I", masked_crc(length)) + payload + struct.pack("<I", masked_crc(payload))
