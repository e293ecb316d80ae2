"""Flax checkpoints, which are MessagePack."""

from collections.abc import Iterator
from pathlib import Path

import msgpack
import numpy as np

from statm_models.util.files import errors_named

# Flax's MessagePack extension types for an array and for a NumPy scalar.
_ARRAY_CODES = (1, 3)


def is_flax_file(start: bytes) -> bool:
    """Whether a file's first bytes are those of a MessagePack map with 1 to 15 entries."""
    return b"\x81" <= start[:1] <= b"\x8f"


def read_flax(path: Path, subtree: str = "optimizer/target/") -> dict[str, np.ndarray]:
    """The arrays below `subtree`, by path. The default is the model's weights."""
    with errors_named(path, "not a readable Flax checkpoint ({})", msgpack.UnpackException):
        leaves = _leaves(msgpack.unpackb(path.read_bytes()), "")
        arrays = {name.removeprefix(subtree): _array(leaf) for name, leaf in leaves if name.startswith(subtree)}
    if not arrays:
        raise ValueError(f"{path}: has no {subtree}, so the STATM authors' trainer did not write it")
    return arrays


def _leaves(tree: object, path: str) -> Iterator[tuple[str, object]]:
    if isinstance(tree, dict):
        for key, branch in tree.items():
            yield from _leaves(branch, f"{path}{key}/")
    else:
        yield path[:-1], tree


def _array(leaf: object) -> np.ndarray:
    if not isinstance(leaf, msgpack.ExtType) or leaf.code not in _ARRAY_CODES:
        raise ValueError("a weight is not an array")
    shape, dtype, data = msgpack.unpackb(leaf.data)
    if dtype not in ("float16", "float32", "float64"):
        raise ValueError(f"a weight has the type {dtype!r:.30}")
    if not data:  # its other sides could claim any size
        raise ValueError("a weight is empty")
    return np.frombuffer(data, np.dtype(dtype).newbyteorder("<")).reshape(shape)
