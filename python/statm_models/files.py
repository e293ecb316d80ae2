"""Writing files so that a crash or a full disk leaves what was there before, and naming those that cannot be read."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import Any, BinaryIO

import numpy as np
from filelock import FileLock, Timeout

PARTIAL_SUFFIX, LOCK_NAME = ".partial", ".lock"
MAX_JSON_BYTES = 1 << 29
# What a parser raises for content that it did not expect.
_DAMAGE = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError, MemoryError, EOFError)
# NumPy parses a header as a Python literal.
NPY_ERRORS = (SyntaxError, TokenError)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Gives a path beside `path` to write a file or folder at. It takes the name of `path` once it is whole."""
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        yield partial
        if partial.is_file():
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        remove(partial)


@contextmanager
def locked(folder: Path, doing: str) -> Iterator[None]:
    """For the one process that may write there. It clears away what a killed one left half written."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / LOCK_NAME).acquire(timeout=0)
    except Timeout:
        raise FileExistsError(f"{folder}: another process is {doing} there") from None
    with lock:
        for leftover in folder.glob(f".*{PARTIAL_SUFFIX}"):
            remove(leftover)
        yield


@contextmanager
def naming(source: object, verdict: str = "{}", *others: type[Exception]) -> Iterator[None]:
    """Turns whatever the content of `source` raises into a ValueError that names it. The cause fills the verdict."""
    caught: tuple[type[Exception], ...] = (*_DAMAGE, *others)
    try:
        yield
    except caught as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error) or type(error).__name__
        raise ValueError(f"{source}: {verdict.format(cause[:1000])}") from None


@contextmanager
def json_of(path: Path, verdict: str = "{}") -> Iterator[Any]:
    """Gives the content, and names the file if that is not what its reader expects."""
    with naming(path, verdict):
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"it exceeds the limit of {MAX_JSON_BYTES:,} bytes")
        yield json.loads(path.read_bytes())


def content_digest(files: Iterable[Path]) -> str:
    """A SHA-256 digest of the files' bytes, in the order given. Their names and times play no part."""
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def existing(path: str | os.PathLike[str]) -> Path:
    if not Path(path).exists():
        raise FileNotFoundError(f"{path}: no such file or folder")
    return Path(path)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def expect_free(path: Path) -> None:
    """Fail before the work is done, and not after it."""
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise FileExistsError(f"{path}: exists already; remove it, or choose another output")
    path.absolute().parent.mkdir(parents=True, exist_ok=True)


class GrowingArray:
    """A .npy file whose length is not known at first. NumPy leaves room in the header for that."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._length = file, 0

    def extend(self, rows: np.ndarray) -> None:
        self._length += len(rows)
        header = {"descr": rows.dtype.str, "fortran_order": False, "shape": (self._length, *rows.shape[1:])}
        self._file.seek(0)
        np.lib.format.write_array_header_1_0(self._file, header)
        self._file.seek(0, os.SEEK_END)
        self._file.write(rows.tobytes())
