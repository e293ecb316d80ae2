"""Checkpoint files with an edited header."""

import json

import pytest

safetensors = pytest.importorskip("safetensors.torch")
from statm_models.storage.checkpoint import checksum  # noqa: E402


def with_header(path, signed=True, **changes):
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["statm"])
    changes["config"] = header["config"] | changes.get("config", {})
    header, tensors = header | changes, safetensors.load_file(path)
    header |= {"crc32": checksum(header, tensors)} if signed else {}
    return safetensors.save(tensors, {"statm": json.dumps(header)})
