"""The training loop, on Lightning. Checkpoints are our own, as Lightning's are pickles."""

import logging
import math
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from types import FrameType

import tensorboard  # noqa: F401  # so that its absence is named
import torch
from lightning.fabric.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from statm_kernels.toolkit import float32_math
from statm_models.storage.checkpoint import Progress
from statm_models.training.order import Order
from statm_models.training.run_folder import RunFolder, restore_optimizer
from statm_models.training.task import Batch, Task
from statm_models.util.devices import inference, reseed
from statm_models.util.prefetch import STOP_SIGNALS, read_ahead
from statm_models.util.progress import log, progress_bar

_POINTS_PER_CURVE = 2000


@dataclass(frozen=True)
class Plan:
    """How a run is carried out. None of it changes the weights beyond rounding."""

    device: torch.device
    workers: int
    checkpoint_every: int


@dataclass(frozen=True)
class _Placed:
    """A batch whose tensors are where its task wants them. DDP would move those that it found in a list or a dict."""

    batch: Batch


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
        self._saved = progress
        self._optimizer_state = optimizer_state
        self._stack = ExitStack()
        # The losses of each accumulated part of the current step.
        self._parts: list[dict[str, Tensor]] = []
        self._curves: dict[str, float] = {}
        self._writer: SummaryWriter | None = None
        self._update_bar: Callable = lambda **_: None

    def run(self) -> None:
        """Train until the last step or a stop signal. `progress`, `loss` and `stop_signal` then say how it ended."""
        device = self.plan.device
        ranks = self.order.ranks
        per_node = int(os.environ["LOCAL_WORLD_SIZE"]) if ranks > 1 else 1
        precision = self.task.settings.precision
        with self._stack, _quiet_lightning(), _deterministic(), float32_math(tf32=precision == "tf32"):
            Trainer(
                accelerator=device.type,
                devices=per_node if ranks > 1 or device.type == "cpu" else [device.index or 0],
                num_nodes=ranks // per_node,
                strategy=DDPStrategy(find_unused_parameters=True) if ranks > 1 else "auto",
                # Named, so that Lightning does not take a Slurm job's tasks for ranks.
                plugins=[TorchElasticEnvironment() if ranks > 1 else LightningEnvironment()],
                precision="bf16-mixed" if precision == "bfloat16" else "32-true",
                accumulate_grad_batches=self.order.accumulate,
                max_epochs=1,
                barebones=True,
                use_distributed_sampler=False,
            ).fit(self)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        self._optimizer = self.task.optimizer()
        restore_optimizer(self._optimizer, self.model, self._optimizer_state)
        self._optimizer_state = {}
        return self._optimizer

    def train_dataloader(self) -> "_Sized":
        # After Lightning has set its own handler, which would exit without saving. It restores the original ones.
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                signal.signal(number, self._on_stop_signal)
        if self.order.rank == 0:
            # Points past the checkpoint are of steps that are about to be taken again.
            self._writer = self._stack.enter_context(
                SummaryWriter(self.folder.curves, purge_step=self.progress.step + 1)
            )
            self._update_bar = self._stack.enter_context(progress_bar("Training", self.task.steps, self.progress.step))
        # Here, since Lightning calls no later hook if no step is left.
        if self.progress.awaits_validation:
            self._validate()
        self._reported_step = self.progress.step
        self._reported_time = time.perf_counter()
        count = (self.task.steps - self.progress.step) * self.order.accumulate
        return _Sized(self._stack.enter_context(closing(self._batches(count))), count)

    def _on_stop_signal(self, number: int, frame: FrameType | None) -> None:
        self._received_signal = number

    def _batches(self, count: int) -> Generator[Batch, None, None]:
        try:
            yield from read_ahead(self.order.batch, count, self.plan.workers, self.plan.device)
        except (ValueError, OSError):
            self._save()  # an unreadable example says nothing against the steps before it
            raise

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> _Placed:
        return _Placed(self.task.to_device(batch, device))

    def training_step(self, placed: _Placed, part: int) -> Tensor:
        reseed(self.order.model_seed(part), self.device)
        loss, terms = self.task.loss(placed.batch, self.progress.step)
        self._parts.append({name: x.detach() for name, x in ({"total": loss} | terms).items()})
        return loss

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
        learning_rates = self.task.learning_rates(self.progress.step, self.progress.scores)
        for group, learning_rate in zip(optimizer.param_groups, learning_rates, strict=True):
            group["lr"] = learning_rate
        self._curves = {f"loss/{name}": loss for name, loss in losses.items()}
        self._curves |= {"gradient_norm": mean_norm, "learning_rate": learning_rates[0]}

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

    def on_train_batch_end(self, outputs: object, placed: _Placed, part: int) -> None:
        if (part + 1) % self.order.accumulate:
            return
        # Lightning would keep the gradients through the next forward pass, where memory peaks.
        self.model.zero_grad()
        task = self.task
        step = self.progress.step + 1
        validates = task.validates_at(step)
        self.progress = replace(self.progress, step=step, awaits_validation=validates)
        self.trainer.should_stop = bool(self.stop_signal)
        milestone = validates or step == task.steps
        saves = milestone or self.stop_signal or step % self.plan.checkpoint_every == 0
        if self._writer is not None:
            self._update_bar(completed=step, description=f"Training, loss {self.loss:.4g}")
            if milestone or step % max(task.steps // _POINTS_PER_CURVE, 1) == 0:
                for name, value in self._curves.items():
                    self._writer.add_scalar(name, value, step)
        if not saves:
            return
        self._save()
        if validates and not self.stop_signal:
            self._validate()
        if self._writer is not None:
            self._report(placed.batch, self._writer)

    def _validate(self) -> None:
        with self._evaluating():
            score = self.trainer.strategy.broadcast(self.task.validate(self.device, self.progress.step))
        self.progress = Progress(self.progress.step, [*self.progress.scores, score])
        if self._writer is not None:
            self._writer.add_scalar("validation", score, self.progress.step)
        self._save()

    def _save(self) -> None:
        if self.order.rank == 0 and self.progress != self._saved:
            self.folder.save(self.task, self._optimizer, self.progress)
            self.folder.update_result(self.task, self.progress)
            self._saved = self.progress

    def _report(self, batch: Batch, writer: SummaryWriter) -> None:
        step = self.progress.step
        now = time.perf_counter()
        speed = (step - self._reported_step) / (now - self._reported_time)
        self._reported_step = step
        self._reported_time = now
        log.info(f"saved step {step:,} of {self.task.steps:,}; loss {self.loss:.4g}, {speed:.3g} steps a second")
        if not self.stop_signal:
            with self._evaluating():
                for name, picture in self.task.pictures(batch).items():
                    writer.add_image(name, picture, step)
        writer.flush()

    def _diverged(self, norm: float) -> str:
        step = self.progress.step
        good = [file for file in self.folder.checkpoints() if file != self.folder.checkpoint(step)]
        remedy = f"the last good checkpoint is {good[-1]}" if good else "there is no checkpoint before it"
        return f"stopped at step {step + 1:,}, whose loss is {self.loss:g} and gradient norm {norm:g}; {remedy}"

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        self.model.eval()
        with inference(self.device, self.task.settings.precision):
            yield
        self.model.train()


@dataclass
class _Sized:
    """An iterator with a length, from which Lightning knows the last batch."""

    items: Iterator[Batch]
    count: int

    def __iter__(self) -> Iterator[Batch]:
        return self.items

    def __len__(self) -> int:
        return self.count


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
def _deterministic() -> Iterator[None]:
    """A resumed run can only equal an unbroken one if no kernel adds in an order of its own, or is chosen by timing."""
    mode = torch.get_deterministic_debug_mode()
    fills_memory = torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    times_convolutions = torch.backends.cudnn.benchmark
    # Under "warn", fused attention would keep its nondeterministic backward pass.
    torch.set_deterministic_debug_mode("error")
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = False
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        torch.utils.deterministic.fill_uninitialized_memory = fills_memory  # type: ignore[attr-defined]
        torch.backends.cudnn.benchmark = times_convolutions
