"""How commands fail: one line that names the cause, and a non-zero exit. This module needs no extra."""

import logging
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

# The packages of the extra [train], by the module that each installs.
_TRAIN_EXTRA = {"PIL": "pillow", "google_crc32c": "google-crc32c", "yaml": "pyyaml"} | {
    name: name
    for name in "av lightning matplotlib msgpack pydantic rich safetensors scipy tensorboard torchmetrics typer".split()  # noqa: SIM905
}
_OTHER_EXTRAS = {"torchvision": "detector", "timm": "backbone"}


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _say(record.getMessage())


def _say(message: object) -> None:
    print("statm:", *str(message).splitlines(), file=sys.stderr)


@contextmanager
def one_line_errors() -> Iterator[None]:
    """Report bad input and a missing extra without a traceback, and warnings without their source line."""
    log = logging.getLogger("statm_models")
    notices = _Notices()
    log.setLevel(logging.INFO)
    log.addHandler(notices)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            yield
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        extra = "train" if module in _TRAIN_EXTRA else _OTHER_EXTRAS.get(module)
        if module == "wandb":
            _say("wandb is not installed; pip install wandb")
            raise SystemExit(2) from error
        if extra is None:
            raise
        _say(f"{_TRAIN_EXTRA.get(module, module)} is not installed; it comes with the extra statm-kernels[{extra}]")
        raise SystemExit(2) from error
    except (ValueError, OSError, FloatingPointError) as error:
        _say(f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error)
        raise SystemExit(2) from error
    except RuntimeError as error:
        if not re.search("out of memory|can't allocate memory|size calculation overflowed", str(error)):
            raise
        _say(f"out of memory; try a smaller batch or model, or --accumulate in training ({error!s:.200})")
        raise SystemExit(2) from error
    finally:
        log.removeHandler(notices)
