"""What earlier checks found, kept with the binaries in Triton's cache. Deleting that cache has both made anew.

A binary passes alone. Binaries fail together, as the set that one check ran, since any of them may be the wrong one.
"""

import hashlib
import importlib
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path


def fingerprint(cubin: bytes, ptx: str, gpu_model: str) -> str:
    """The name of a binary on one model of GPU."""
    return hashlib.sha256(cubin + ptx.encode() + gpu_model.encode()).hexdigest()


def have_passed(case_name: str, fingerprints: Collection[str]) -> bool:
    """Whether each of these binaries has passed this kind of check. Another kind may take other branches in it."""
    with suppress(OSError):
        return all(_pass_file(case_name, binary).exists() for binary in fingerprints)
    return False


def known_failure(fingerprints: Collection[str]) -> str | None:
    """What was wrong, if these binaries have failed a check."""
    with suppress(OSError):
        return _failure_file(fingerprints).read_text(encoding="utf-8", errors="replace") or "a result is wrong"
    return None


def record(case_name: str, fingerprints: Collection[str], failure: str | None) -> None:
    """Keep the verdict on these binaries. If the cache cannot be written, the next process checks them again."""
    with suppress(OSError):
        folder().mkdir(parents=True, exist_ok=True)
        if failure is not None:
            _failure_file(fingerprints).write_text(failure, encoding="utf-8")
            return
        for binary in fingerprints:
            _pass_file(case_name, binary).touch()


def folder() -> Path:
    """Where the verdicts are."""
    return Path(importlib.import_module("triton").knobs.cache.dir) / "statm_checks"


def _pass_file(case_name: str, binary: str) -> Path:
    return folder() / f"{_digest([case_name, binary])}.passed"


def _failure_file(fingerprints: Collection[str]) -> Path:
    return folder() / f"{_digest(sorted(fingerprints))}.failed"


def _digest(parts: list[str]) -> str:
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()
