"""Reads pickles of plain containers and NumPy numbers without running any code, NumPy's included.

NumPy's own constructors would let a file forge pointers, through an array of objects.
"""

import io
import pickle
import pickletools
from collections.abc import Callable
from pathlib import Path

import numpy as np

from statm_models.util.files import errors_named

_NUMBERS = {f"{kind}{size}" for kind in "iuf" for size in (1, 2, 4, 8)} - {"f1"} | {"b1"}
MAX_BYTES = 4 << 30


class _Dtype:
    """Stands in for `np.dtype`."""

    def __init__(self, name: str, *_: object) -> None:
        if name not in _NUMBERS:
            raise ValueError(f"it holds an array of type {name!r:.20}")
        self.name = name

    def __setstate__(self, state: tuple) -> None:
        byte_order = state[1]
        self.order = ">" if byte_order == ">" else "<"


def _numbers(data: bytes | str, dtype: _Dtype, shape: tuple[int, ...] = (), order: str = "C") -> np.ndarray:
    if dtype.name not in _NUMBERS:
        raise ValueError("it holds an array of another type than numbers")
    data = data.encode("latin1") if isinstance(data, str) else data
    return np.frombuffer(data, dtype.order + dtype.name).reshape(shape, order="F" if order == "F" else "C")


class _Array:
    """Becomes an array under `np.asarray`. Most of a file's arrays are never asked for."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: tuple) -> None:
        self._state = state

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        _, shape, stored, fortran, data = self._state
        return np.array(_numbers(data, stored, shape, "F" if fortran else "C"), dtype)


_STAND_INS: dict[tuple[str, str], Callable[..., object]] = {
    ("numpy", "dtype"): _Dtype,
    ("numpy", "ndarray"): _Array,
    ("numpy.core.multiarray", "_reconstruct"): _Array,
    ("numpy.core.multiarray", "scalar"): lambda dtype, data: _numbers(data, dtype).item(),
    ("numpy.core.numeric", "_frombuffer"): _numbers,
    # How protocol 2 spells bytes.
    ("_codecs", "encode"): lambda text, _: str.encode(text, "latin1"),
    ("__builtin__", "bytes"): lambda: b"",
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Callable[..., object]:
        if (found := _STAND_INS.get((module.replace("numpy._core", "numpy.core"), name))) is None:
            raise ValueError(f"it asks to run {module}.{name}")
        # Wrapped, so that a file cannot set attributes on what later files will use.
        return lambda *arguments: found(*arguments)


def read_pickle(path: Path) -> object:
    """A pickle's content. Arrays come as stand-ins for `np.asarray`, and any other class is a ValueError."""
    with path.open("rb") as file, errors_named(path, "not a readable pickle of plain data ({})", Exception):
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it exceeds the limit of {MAX_BYTES:,} bytes")
        data = file.read()
        # The unpickler would allocate for any length or memo index that a damaged byte gives it, up to 64 GB.
        for opcode, argument, _ in pickletools.genops(data):
            if opcode.name.endswith("PUT") and argument not in range(len(data)):
                raise ValueError("it numbers more objects than it can hold")
        return _Unpickler(io.BytesIO(data), encoding="latin1").load()
