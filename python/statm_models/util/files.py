"""Writing files so that a crash or a full disk leaves what was there before, and naming those that cannot be read."""

import glob
import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tokenize import TokenError
from typing import Any, BinaryIO

import numpy as np
from filelock import FileLock, Timeout

PARTIAL_SUFFIX = ".partial"
LOCK_NAME = ".lock"
_WRITER_LOCK_SUFFIX = LOCK_NAME + PARTIAL_SUFFIX
MAX_JSON_BYTES = 1 << 29
# What a parser raises for content that it did not expect.
_DAMAGE = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError, MemoryError, EOFError)
# NumPy parses a header as a Python literal.
NPY_ERRORS = (SyntaxError, TokenError)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Gives a path beside `path` to write a file or folder at. It takes the name of `path` once it is whole.

    What a killed writer of the same path left behind is cleared first. A link to a folder is written through.
    """
    path = _destination(path)
    _clear_leftovers(path.parent, f".{glob.escape(path.name)}.*")
    token = secrets.token_hex(6)  # not the process id, which containers on two nodes share
    partial = path.with_name(f".{path.name}.{token}{PARTIAL_SUFFIX}")
    try:
        with FileLock(_lock_of(partial)):
            yield partial
            if partial.is_file():
                with partial.open("rb+") as file:
                    os.fsync(file.fileno())
            try:
                partial.replace(path)
            except OSError as error:
                rescued = partial.replace(path.with_stem(f"{path.stem}-{token}"))
                raise OSError(f"{path}: cannot be replaced ({error.strerror}), so the result is in {rescued}") from None
    finally:
        remove(partial)
        remove(_lock_of(partial))


@contextmanager
def locked(folder: Path, doing: str) -> Iterator[None]:
    """Make this the one process that writes in `folder`, and clear away what a killed one left half written.

    Args:
        doing: what the error says that the other process is doing, such as "training".
    """
    _destination(folder).mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / LOCK_NAME).acquire(timeout=0)
    except Timeout:
        raise FileExistsError(f"{folder}: another process is {doing} there") from None
    with lock:
        _clear_leftovers(folder, ".*")
        yield


def _destination(path: Path) -> Path:
    """Where a link leads, unless that is a file: another name's content is never replaced."""
    return path if path.is_file() else Path(os.path.realpath(path))


def _lock_of(partial: Path) -> Path:
    """Its writer holds this lock, and the system frees it when the writer dies."""
    return partial.with_suffix(_WRITER_LOCK_SUFFIX)


def _clear_leftovers(folder: Path, pattern: str) -> None:
    """Remove the partial files of that pattern whose writer is gone."""
    for found in list(folder.glob(f"{pattern}{PARTIAL_SUFFIX}")):
        partial = found.with_name(found.name.replace(_WRITER_LOCK_SUFFIX, PARTIAL_SUFFIX))
        with suppress(Timeout, FileNotFoundError, PermissionError):  # in use, just finished, or another user's
            with FileLock(_lock_of(partial), timeout=0):
                remove(partial)
            remove(_lock_of(partial))


@contextmanager
def errors_named(source: object, verdict: str = "{}", *others: type[Exception]) -> Iterator[None]:
    """Turn whatever the content of `source` raises within the block into a ValueError that names it.

    Args:
        source: a file, or anything else that the message should start with.
        verdict: the rest of the message. The cause takes the place of its {}.
        others: exception classes to catch, beside those that parsers usually raise.
    """
    caught: tuple[type[Exception], ...] = (*_DAMAGE, *others)
    try:
        yield
    except caught as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error) or type(error).__name__
        raise ValueError(f"{source}: {verdict.format(cause[:1000])}") from None


@contextmanager
def json_of(path: Path, verdict: str = "{}") -> Iterator[Any]:
    """Gives a JSON file's content. The block runs under `errors_named`, so unexpected content names the file."""
    with errors_named(path, verdict):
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
    """`path` as a Path, or a FileNotFoundError that names it."""
    if not Path(path).exists():
        raise FileNotFoundError(f"{path}: no such file or folder")
    return Path(path)


def remove(path: Path) -> None:
    """Delete a file, or a folder with all that it holds. It need not exist."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def expect_free(path: Path) -> None:
    """Raise unless `atomic` can write there and replace nothing: before the work is done, and not after it."""
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise FileExistsError(f"{path}: exists already; remove it, or choose another output")
    target = _destination(path)
    if os.path.ismount(target) or target == Path.cwd():
        raise FileExistsError(f"{path}: is a mount point or the working folder; name a new folder inside it")
    target.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(target.parent, os.W_OK | os.X_OK):
        raise PermissionError(f"{path}: cannot be written, as {target.parent} is read-only")


class GrowingArray:
    """A .npy file whose length is not known at first. NumPy leaves room in the header for that."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._length = 0

    def extend(self, rows: np.ndarray) -> None:
        """Append along the first axis. The dtype and the other axes must be the same in every call."""
        self._length += len(rows)
        header = {"descr": rows.dtype.str, "fortran_order": False, "shape": (self._length, *rows.shape[1:])}
        self._file.seek(0)
        np.lib.format.write_array_header_1_0(self._file, header)
        self._file.seek(0, os.SEEK_END)
        self._file.write(rows.tobytes())
