"""`StatefulPredictor`, a STATM block for code that calls `predictor(slots)` and passes no state."""

import torch
from torch import Tensor, nn

from statm_kernels.layers.statm import STATM
from statm_kernels.memory import RingMemory
from statm_kernels.runtime import compat

_REMEDY = "call reset() before each clip"
_NO_BACKWARD_PASS = -1


def _backward_pass() -> int:
    """The number of the running backward pass, in which a checkpoint replays its steps."""
    return _NO_BACKWARD_PASS if torch.compiler.is_compiling() else compat.backward_pass_id()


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
            # What must not change within a clip, by the words that an error uses for it.
            self._clip: dict[str, object] = {}
            # Gradient hooks append to it. Each clip has a list of its own, so an earlier clip's hooks do no harm.
            self._backward_passes: list[None] = []
            self._reset_during = _backward_pass()
        elif self.memory is not None:
            self.memory = self.memory.reset(mask)

    def detach(self) -> None:
        """Keep the frames and let go of their graph, to go on with a clip after a backward pass."""
        if self.memory is not None:
            self.memory = self.memory.detach()
        self._backward_passes = []

    def forward(self, slots: Tensor, *, slot_mask: Tensor | None = None) -> Tensor:
        """The next frame's slots from the current ones, both [B, N, D]. `slot_mask` is as for `STATM`."""
        grad_enabled = torch.is_grad_enabled()
        self._check_state_survives()
        self._check_same_clip(slots, grad_enabled)
        memory = self.memory
        if memory is None and not grad_enabled:
            memory = RingMemory(self.block.capacity).stream()
        predicted, self.memory = self.block(slots, memory, slot_mask=slot_mask)
        if predicted.requires_grad and not torch.compiler.is_compiling():
            passes = self._backward_passes
            predicted.register_hook(lambda _: passes.append(None))
        return predicted

    def _check_state_survives(self) -> None:
        """Raise if this call is run in a way that drops or repeats its change to the memory."""
        if compat.is_exporting() or torch.jit.is_tracing():
            raise RuntimeError(
                "an exported or traced StatefulPredictor would forget every frame; "
                "export its block, which takes and returns its memory"
            )
        if compat.is_replica(self):
            raise RuntimeError(
                "DataParallel drops a module's state after each call; use DistributedDataParallel, or the block itself"
            )
        # A checkpoint that holds a whole clip replays its reset too, and is fine.
        if _backward_pass() not in (_NO_BACKWARD_PASS, self._reset_during):
            raise RuntimeError(
                "a checkpoint is running this step again, which would remember its frame twice; "
                "use the block itself, which takes and returns its memory"
            )

    def _check_same_clip(self, slots: Tensor, grad_enabled: bool) -> None:
        """Raise if a reset was plainly forgotten."""
        clip = {
            "shape": list(slots.shape),
            "device": slots.device,
            "training mode": self.training,
            "grad mode": grad_enabled,
        }
        if self.memory is not None:
            for name, before in self._clip.items():
                if clip[name] != before:
                    raise RuntimeError(f"the {name} changed from {before} to {clip[name]} within a clip; {_REMEDY}")
        if self._backward_passes:
            raise RuntimeError(f"a backward pass has been through this clip; {_REMEDY}, or detach() to go on with it")
        self._clip = clip

    def __getstate__(self) -> dict[str, object]:
        """A copy, or a pickle, holds the weights and not the clip."""
        return super().__getstate__() | {"memory": None, "_clip": {}, "_backward_passes": []}
