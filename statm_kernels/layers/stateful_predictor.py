"""A STATM block for code that calls `predictor(slots)` and passes no state."""

import torch
from torch import Tensor, nn

from statm_kernels.layers.statm import STATM
from statm_kernels.memory import RingMemory

_REMEDY = "call reset() before each clip"


def _backward_pass() -> int:
    """The number of the running backward pass, in which a checkpoint replays its steps, or -1."""
    return -1 if torch.compiler.is_compiling() else torch._C._current_graph_task_id()


class StatefulPredictor(nn.Module):
    """Keeps the memory of `block` (by default the paper's) between calls. Call `reset()` before each clip.

    It raises where a reset was plainly forgotten: the batch, slots, device, training mode or grad mode have changed,
    or a backward pass has been through the memory. Two clips of one shape in inference look like one long clip.
    """

    def __init__(self, block: STATM | None = None) -> None:
        super().__init__()
        self.block = STATM() if block is None else block
        self.reset()

    def reset(self, mask: Tensor | None = None) -> None:
        """Forget everything, or only the samples where `mask`, bool [B], is True."""
        if mask is None:
            self.memory: RingMemory | None = None
            self._clip: dict[str, object] = {}
            self._backward_passes: list[None] = []
            self._reset_during = _backward_pass()
        elif self.memory is not None:
            self.memory = self.memory.reset(mask)

    def detach(self) -> None:
        """Keep the frames and let go of their graph, to go on with a clip after a backward pass."""
        self.memory = self.memory and self.memory.detach()
        self._backward_passes = []

    def forward(self, slots: Tensor, *, slot_mask: Tensor | None = None) -> Tensor:
        training = torch.is_grad_enabled()
        self._check(slots, training)
        memory = self.memory or (None if training else RingMemory(self.block.capacity).stream())
        predicted, self.memory = self.block(slots, memory, slot_mask=slot_mask)
        if predicted.requires_grad and not torch.compiler.is_compiling():
            passes = self._backward_passes
            predicted.register_hook(lambda _: passes.append(None))
        return predicted

    def _check(self, slots: Tensor, grad_enabled: bool) -> None:
        # The flag itself, since older releases of torch.compile take `is_exporting()` to be true.
        if torch.compiler._is_exporting_flag or torch.jit.is_tracing():
            raise RuntimeError(
                "an exported or traced StatefulPredictor would forget every frame; "
                "export its block, which takes and returns its memory"
            )
        if getattr(self, "_is_replica", False):
            raise RuntimeError(
                "DataParallel drops a module's state after each call; use DistributedDataParallel, or the block itself"
            )
        if _backward_pass() not in (-1, self._reset_during):
            raise RuntimeError(
                "a checkpoint is running this step again, which would remember its frame twice; "
                "use the block itself, which takes and returns its memory"
            )
        clip = {
            "shape": list(slots.shape),
            "device": slots.device,
            "training mode": self.training,
            "grad mode": grad_enabled,
        }
        for name, before in self._clip.items() if self.memory is not None else ():
            if clip[name] != before:
                raise RuntimeError(f"the {name} changed from {before} to {clip[name]} within a clip; {_REMEDY}")
        if self._backward_passes:
            raise RuntimeError(f"a backward pass has been through this clip; {_REMEDY}, or detach() to go on with it")
        self._clip = clip

    def __getstate__(self) -> dict:
        """A copy, or a pickle, holds the weights and not the clip."""
        return super().__getstate__() | {"memory": None, "_clip": {}, "_backward_passes": []}
