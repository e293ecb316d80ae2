"""The training loop, on Lightning. Checkpoints are our own, as Lightning's are pickles."""

import logging
import math
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from itertools import cycle
from types import FrameType
from typing import Any, cast

import tensorboard  # noqa: F401  # so that its absence is named
import torch
from lightning.fabric.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor

from statm_kernels.toolkit import float32_math
from statm_models.storage.checkpoint import Progress
from statm_models.training.callbacks import expect_monitored
from statm_models.training.loggers import LoggerChoice, loggers_for
from statm_models.training.order import Order
from statm_models.training.run_folder import RunFolder, restore_optimizer
from statm_models.training.task import Batch, Task, Validate
from statm_models.training.task_checks import checked_losses, checked_score, expect_own_optimizer
from statm_models.util.devices import evaluating, reseed
from statm_models.util.prefetch import STOP_SIGNALS, read_ahead
from statm_models.util.progress import log, progress_bar

_POINTS_PER_CURVE = 2000


@dataclass(frozen=True)
class Plan:
    """How a run is carried out. None of it changes the weights beyond rounding."""

    device: torch.device
    workers: int
    checkpoint_every: int
    loggers: Sequence[LoggerChoice] = ()
    callbacks: Sequence[Callback] = ()
    hyperparameters: Mapping[str, object] = field(default_factory=dict)  # for the loggers
    # Whether an op with no deterministic kernel raises. A user's model may need one, and then gets a warning.
    must_repeat: bool = True
    own_task: bool = False  # whether the user passed the task


@dataclass(frozen=True)
class _Placed:
    """A batch whose tensors are where its task wants them. DDP would move those that it found in a list or a dict."""

    batch: Batch


class _KeepsPlacement(DDPStrategy):
    """Hides each batch from DDP alone, so that callbacks get it as it is."""

    def training_step(self, batch: Batch, part: int) -> Any:
        return super().training_step(_Placed(batch), part)


class Loop(LightningModule):
    """Trains a task from `progress` on. Lightning calls the public methods other than `run`."""

    def __init__(
        self,
        task: Task,
        order: Order,
        plan: Plan,
        folder: RunFolder,
        progress: Progress,
        optimizer_state: Mapping[str, Tensor],
        validate: Validate | None,
    ) -> None:
        super().__init__()
        self.model = task.model
        self.task = task
        self.order = order
        self.plan = plan
        self.folder = folder
        self.progress = progress
        self.loss: float | None = None
        self.stop_signal = 0  # on which all ranks have agreed to stop
        self._received_signal = 0  # by this rank
        self._stop_requested = False  # by a callback, within the current step
        self._score = validate
        self._saved = progress
        self._optimizer_state = optimizer_state
        self._stack = ExitStack()
        # The losses of each accumulated part of the current step.
        self._parts: list[dict[str, Tensor]] = []
        self._curves: dict[str, float] = {}
        self._update_bar: Callable = lambda **_: None

    def run(self) -> None:
        """Train until the last step, a stop signal or a callback's stop. The attributes then say how it ended."""
        device = self.plan.device
        ranks = self.order.ranks
        per_node = int(os.environ["LOCAL_WORLD_SIZE"]) if ranks > 1 else 1
        precision = self.task.settings.precision
        callbacks = list(self.plan.callbacks)
        determinism = _deterministic("error" if self.plan.must_repeat else "warn")
        with self._stack, _quiet_lightning(), determinism, float32_math(tf32=precision == "tf32"):
            trainer = Trainer(
                accelerator=device.type,
                devices=per_node if ranks > 1 or device.type == "cpu" else [device.index or 0],
                num_nodes=ranks // per_node,
                strategy=_KeepsPlacement(find_unused_parameters=True) if ranks > 1 else "auto",
                # Named, so that Lightning does not take a Slurm job's tasks for ranks.
                plugins=[TorchElasticEnvironment() if ranks > 1 else LightningEnvironment()],
                precision="bf16-mixed" if precision == "bfloat16" else "32-true",
                accumulate_grad_batches=self.order.accumulate,
                max_epochs=1,
                use_distributed_sampler=False,
                logger=loggers_for(self.folder, self.plan.loggers, self.progress.step),
                log_every_n_steps=self._steps_per_point,
                callbacks=callbacks,
                # None has callbacks wait for a validation, and not for the end of the one epoch.
                check_val_every_n_epoch=None if self.task.validates else 1,
                enable_checkpointing=any(isinstance(callback, Checkpoint) for callback in callbacks),
                enable_progress_bar=self._has_users_bar,
                enable_model_summary=False,
                default_root_dir=self.folder.path,
            )
            for number, handler in self._catch_stop_signals().items():
                self._stack.callback(signal.signal, number, handler)
            _count_from(trainer, self.progress.step)
            trainer.fit(self)

    @property
    def _steps_per_point(self) -> int:
        return max(self.task.steps // _POINTS_PER_CURVE, 1)

    @property
    def _has_users_bar(self) -> bool:
        return any(isinstance(callback, ProgressBar) for callback in self.plan.callbacks)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        self._optimizer = self.task.optimizer()
        if self.plan.own_task:
            expect_own_optimizer(self.task, self._optimizer)
        restore_optimizer(self._optimizer, self.model, self._optimizer_state)
        self._optimizer_state = {}
        self._set_learning_rates()
        return self._optimizer

    def _set_learning_rates(self) -> None:
        """Those of the next step. They are set ahead of it, since that is when callbacks read them."""
        learning_rates = self.task.learning_rates(self.progress.step, self.progress.scores)
        groups = self._optimizer.param_groups
        if not isinstance(learning_rates, Sequence) or len(learning_rates) not in (1, len(groups)):
            raise ValueError(
                f"learning_rates must return a list of one rate, or of one for each of the optimizer's {len(groups)} "
                f"groups; got {learning_rates!r:.100}"
            )
        for group, learning_rate in zip(groups, cycle(learning_rates)):
            group["lr"] = learning_rate

    def train_dataloader(self) -> "_Sized":
        self._catch_stop_signals()  # again, as Lightning has set its own handler, which would exit without saving
        if self.order.rank == 0:
            for logger in self.loggers[1:]:
                logger.log_hyperparams(dict(self.plan.hyperparameters))
        if self.order.rank == 0 and not self._has_users_bar:
            self._update_bar = self._stack.enter_context(progress_bar("Training", self.task.steps, self.progress.step))
        # Here, since Lightning calls no later hook if no step is left.
        if self.progress.awaits_validation:
            self._validate()
        self._reported_step = self.progress.step
        self._reported_time = time.perf_counter()
        count = (self.task.steps - self.progress.step) * self.order.accumulate
        return _Sized(self._stack.enter_context(closing(self._batches(count))), count)

    def _catch_stop_signals(self) -> dict[signal.Signals, Any]:
        """Gives the handlers that were set before."""
        if threading.current_thread() is not threading.main_thread():
            return {}
        return {number: signal.signal(number, self._on_stop_signal) or signal.SIG_DFL for number in STOP_SIGNALS}

    def _on_stop_signal(self, number: int, frame: FrameType | None) -> None:
        self._received_signal = number

    def _batches(self, count: int) -> Generator[Batch, None, None]:
        try:
            yield from read_ahead(self.order.batch, count, self.plan.workers, self.plan.device)
        except Exception:
            self._save()  # an unreadable example says nothing against the steps before it
            raise

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        return self.task.to_device(batch, device)

    def training_step(self, batch: Batch, part: int) -> Tensor:
        reseed(self.order.model_seed(part), self.device)
        batch = batch.batch if isinstance(batch, _Placed) else batch
        losses = checked_losses(self.task, self.task.loss(batch, self.progress.step))
        if self._parts and list(losses) != list(self._parts[0]):
            raise ValueError(f"the parts of a batch gave different terms: {list(self._parts[0])} and {list(losses)}")
        self._parts.append({name: x.detach() for name, x in losses.items()})
        return losses["total"]

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        parameters = [p for p in self.model.parameters() if p.grad is not None]
        norm = torch.nn.utils.get_total_norm([p.grad for p in parameters], self.task.norm_order, foreach=True)
        losses, mean_norm, any_rank_stops = self._averaged_over_ranks(norm)
        self.loss = losses["total"]
        self.stop_signal = (self._received_signal or signal.SIGTERM) if any_rank_stops else 0
        if not math.isfinite(self.loss + mean_norm):
            raise FloatingPointError(self._diverged(mean_norm))
        if self.task.settings.max_grad_norm is not None:
            torch.nn.utils.clip_grads_with_norm_(parameters, self.task.settings.max_grad_norm, norm, foreach=True)
        self._curves = {f"loss/{name}": loss for name, loss in losses.items()}
        self._curves |= {"gradient_norm": mean_norm, "learning_rate": optimizer.param_groups[0]["lr"]}
        if self.plan.callbacks:
            self._show_callbacks(self._curves)

    def _show_callbacks(self, metrics: Mapping[str, float]) -> None:
        """`self.log` would copy each to the GPU, and wait for it."""
        self.trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})

    def _log(self, metrics: dict[str, float]) -> None:
        for logger in self.loggers:
            logger.log_metrics(metrics, self.progress.step)

    def _averaged_over_ranks(self, norm: Tensor) -> tuple[dict[str, float], float, bool]:
        """The step's losses, its gradient norm, and whether any rank was told to stop.

        It takes one exchange and one read of the device. All ranks then see the same loss, and stop together.
        """
        parts = self._parts
        self._parts = []
        losses = torch.stack([loss.float() for part in parts for loss in part.values()]).view(len(parts), -1).mean(0)
        stops = norm.new_full([1], bool(self._received_signal))
        packed = torch.cat([losses, norm[None], stops])
        *mean_losses, mean_norm, stopping_share = self.trainer.strategy.reduce(packed, reduce_op="mean").tolist()
        return dict(zip(parts[0], mean_losses, strict=True)), mean_norm, stopping_share > 0

    def on_train_batch_end(self, outputs: object, batch: Batch, part: int) -> None:
        # A callback's stop waits for the end of the step, so that a resumed run reads no part twice.
        self._stop_requested |= self.trainer.should_stop
        self.trainer.should_stop = False
        if (part + 1) % self.order.accumulate:
            return
        self._end_step(batch)
        stops = self._stop_requested or self.trainer.should_stop or bool(self.stop_signal)
        if self.plan.callbacks:  # one may have asked on this rank alone
            stops = self.trainer.strategy.reduce_boolean_decision(stops, all=False)
        self.trainer.should_stop = stops

    def _end_step(self, batch: Batch) -> None:
        """Count the update, and log, save and validate if any of them is due."""
        # Lightning would keep the gradients through the next forward pass, where memory peaks.
        self.model.zero_grad()
        task = self.task
        step = self.progress.step + 1
        validates = task.validates_at(step)
        self.progress = replace(self.progress, step=step, awaits_validation=validates)
        milestone = validates or step == task.steps
        self._update_bar(completed=step, description=f"Training, loss {self.loss:.4g}")
        if milestone or step % self._steps_per_point == 0:
            self._log(self._curves)
        if step < task.steps:
            self._set_learning_rates()
        if not (milestone or self.stop_signal or step % self.plan.checkpoint_every == 0):
            return
        self._save()
        if validates and not self.stop_signal:
            self._validate()
        if self.order.rank == 0:
            self._report(batch)

    def on_train_end(self) -> None:
        self._save()
        stopped_by_callback = not self.stop_signal and 0 < self.progress.step < self.task.steps
        if self.order.rank == 0 and stopped_by_callback and not self.progress.scores:
            self.folder.write_result(self.task, self.progress)
        self.trainer.strategy.barrier()  # so that every rank can read the result

    def _validate(self) -> None:
        assert self._score is not None
        with evaluating(self.model, self.device, self.task.settings.precision):
            score = self._score(self.device, self.progress.step)
        score = checked_score(self.trainer.strategy.broadcast(score), self.progress.step)
        self.progress = Progress(self.progress.step, [*self.progress.scores, score])
        self._save()
        self._set_learning_rates()
        self._log({"validation": score})
        self._show_callbacks({"validation": score})
        # A progress bar would close a bar for the validation, which it never opened.
        callbacks = [x for x in self.trainer.callbacks if not isinstance(x, ProgressBar)]  # type: ignore[attr-defined]
        for callback in callbacks:
            callback.on_validation_epoch_end(self.trainer, self)
        if self._curves:  # a run that resumes with a validation has none yet
            expect_monitored(callbacks, self.trainer.callback_metrics)
        for callback in callbacks:
            callback.on_validation_end(self.trainer, self)

    def _save(self) -> None:
        if self.order.rank == 0 and self.progress != self._saved:
            self.folder.save(self.task, self._optimizer, self.progress)
            self.folder.update_result(self.task, self.progress)
            self._saved = self.progress

    def _report(self, batch: Batch) -> None:
        step = self.progress.step
        now = time.perf_counter()
        speed = (step - self._reported_step) / (now - self._reported_time)
        self._reported_step = step
        self._reported_time = now
        log.info(f"saved step {step:,} of {self.task.steps:,}; loss {self.loss:.4g}, {speed:.3g} steps a second")
        writer = cast(TensorBoardLogger, self.logger).experiment
        if not self.stop_signal:
            with evaluating(self.model, self.device, self.task.settings.precision):
                for name, picture in self.task.pictures(batch).items():
                    writer.add_image(name, picture, step)
        writer.flush()
        for logger in self.loggers[1:]:
            logger.save()

    def _diverged(self, norm: float) -> str:
        step = self.progress.step
        good = [file for file in self.folder.checkpoints() if file != self.folder.checkpoint(step)]
        remedy = f"the last good checkpoint is {good[-1]}" if good else "there is no checkpoint before it"
        return f"stopped at step {step + 1:,}, whose loss is {self.loss:g} and gradient norm {norm:g}; {remedy}"


@dataclass
class _Sized:
    """An iterator with a length, from which Lightning knows the last batch."""

    items: Iterator[Batch]
    count: int

    def __iter__(self) -> Iterator[Batch]:
        return self.items

    def __len__(self) -> int:
        return self.count


def _count_from(trainer: Trainer, step: int) -> None:
    """Have a resumed run's callbacks see its true step, in `trainer.global_step` and in what they log."""
    epoch_loop = trainer.fit_loop.epoch_loop
    epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
    epoch_loop.on_load_checkpoint({"_batches_that_stepped": step})


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    """It reports on choices that are made here, and that a user cannot change."""
    with ExitStack() as stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"lightning\.")
        for logger in map(logging.getLogger, ("lightning.pytorch", "lightning.fabric")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


@contextmanager
def _deterministic(debug_mode: str) -> Iterator[None]:
    """A resumed run can only equal an unbroken one if no kernel adds in an order of its own, or is chosen by timing."""
    mode = torch.get_deterministic_debug_mode()
    fills_memory = torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    times_convolutions = torch.backends.cudnn.benchmark
    # Under "warn", fused attention would keep its nondeterministic backward pass.
    torch.set_deterministic_debug_mode(debug_mode)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = False
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        torch.utils.deterministic.fill_uninitialized_memory = fills_memory  # type: ignore[attr-defined]
        torch.backends.cudnn.benchmark = times_convolutions
