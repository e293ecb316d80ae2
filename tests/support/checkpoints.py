"""Checkpoint files with an edited header."""

import json

import pytest

safetensors = pytest.importorskip("safetensors.torch")
from statm_models.storage.checkpoint import checksum  # noqa: E402


def with_header(path, signed=True, **changes):
    """Return a checkpoint's bytes with `changes` made to its header. If `signed`, the checksum is renewed."""
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["statm"])
    changes["config"] = header["config"] | changes.get("config", {})
    header |= changes
    tensors = safetensors.load_file(path)
    if signed:
        header["crc32"] = checksum(header, tensors)
    return safetensors.save(tensors, {"statm": json.dumps(header)})
