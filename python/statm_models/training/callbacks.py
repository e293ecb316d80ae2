"""Which of Lightning's callbacks a run can honour. To Lightning, a whole run is one epoch."""

from collections.abc import Collection, Sequence

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

_OWN_WEIGHTS = "its weights would not be those that the run saves"
_OWN_STEPS = "it takes steps of its own"
_NEEDS_EPOCHS = "it goes by epochs, and to Lightning a run is one epoch"
# By class name, since older versions of Lightning lack some of them.
_UNUSABLE = {
    "StochasticWeightAveraging": _OWN_WEIGHTS,
    "WeightAveraging": _OWN_WEIGHTS,
    "GradientAccumulationScheduler": "use accumulate=",
    "BaseFinetuning": _NEEDS_EPOCHS,
    "ModelPruning": _NEEDS_EPOCHS,
    "BatchSizeFinder": _OWN_STEPS,
    "LearningRateFinder": _OWN_STEPS,
}
# Beside these, a run has "loss/total" and a curve "loss/NAME" for each term of its loss.
_METRICS = ("validation", "gradient_norm", "learning_rate", "step")


def expect_callbacks(callbacks: Sequence[object], *, validates: bool) -> None:
    """Raise for a callback that would do nothing in this run, or the opposite of what it is for."""
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise TypeError(f"callbacks must be instances of lightning.pytorch.Callback, got {callback!r:.100}")
        for base in type(callback).__mro__:
            if base.__name__ in _UNUSABLE and not _is_users(base):
                raise ValueError(f"{type(callback).__name__} cannot be used: {_UNUSABLE[base.__name__]}")
    may_log_more = any(_is_users(type(callback)) for callback in callbacks)
    for callback in _monitoring(callbacks):
        name = type(callback).__name__
        monitor = str(callback.monitor)
        if not (may_log_more or monitor in _METRICS or monitor.startswith("loss/")):
            raise ValueError(_missing(callback, ["loss/total", *_METRICS]))
        if monitor == "validation" and callback.mode != "max":
            raise ValueError(f'{name} needs mode="max": a higher validation score is better, and a loss is negated')
        if not validates and (monitor == "validation" or _waits_for_validation(callback)):
            raise ValueError(f"{name} acts after each validation, and this run has none; set validate_every")


def expect_monitored(callbacks: Sequence[Callback], metrics: Collection[str]) -> None:
    """Raise if a callback monitors none of `metrics`. Lightning would skip a ModelCheckpoint that does."""
    for callback in _monitoring(callbacks):
        if callback.monitor not in (*metrics, "step") and getattr(callback, "strict", True):
            raise ValueError(_missing(callback, metrics))


def _monitoring(callbacks: Sequence[object]) -> list[EarlyStopping | ModelCheckpoint]:
    return [x for x in callbacks if isinstance(x, EarlyStopping | ModelCheckpoint) and x.monitor is not None]


def _waits_for_validation(callback: EarlyStopping | ModelCheckpoint) -> bool:
    # A ModelCheckpoint that goes by steps or by time has no interval in epochs.
    return isinstance(callback, EarlyStopping) or bool(callback.every_n_epochs)


def _missing(callback: EarlyStopping | ModelCheckpoint, metrics: Collection[str]) -> str:
    return f"{type(callback).__name__} monitors {callback.monitor!r}, but this run has {', '.join(metrics)}"


def _is_users(kind: type) -> bool:
    return not kind.__module__.startswith("lightning.")
