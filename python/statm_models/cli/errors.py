"""How commands fail: one line that names the cause, and a non-zero exit. This module needs no extra."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_TRAIN_EXTRA = {"av": "av", "PIL": "pillow", "rich": "rich", "typer": "typer"}


def _say(message: object) -> None:
    print("statm:", *str(message).splitlines(), file=sys.stderr)


@contextmanager
def one_line_errors() -> Iterator[None]:
    """Report bad input and a missing extra without a traceback, and warnings without their source line."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            yield
    except ModuleNotFoundError as error:
        package = _TRAIN_EXTRA.get((error.name or "").partition(".")[0])
        if package is None:
            raise
        _say(f"{package} is not installed; it comes with the extra statm-kernels[train]")
        raise SystemExit(2) from error
    except (ValueError, OSError) as error:
        _say(f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error)
        raise SystemExit(2) from error
