"""`StatefulPredictor`, a STATM block for code that calls `predictor(slots)` and passes no state."""

from collections.abc import Sequence
from typing import Any, Self

from torch import Tensor, nn

from statm_kernels.layers.clip_state import Clip, ClipState
from statm_kernels.layers.statm import STATM
from statm_kernels.memory import RingMemory
from statm_kernels.runtime import compat


class StatefulPredictor(nn.Module):
    """Keeps the memory of `block` (by default the paper's) from frame to frame.

    After `attach(model)`, each call of the model is a new clip. Without it, a clip lasts until `reset()`. A forgotten
    reset raises where it shows, but two clips of one shape in inference look like one long clip.
    """

    def __init__(self, block: STATM | None = None) -> None:
        super().__init__()
        self.block = STATM() if block is None else block
        self._clips = ClipState()
        # The clip that `reset()` ends, for a predictor that is not attached.
        self._own_clip: Clip | None = Clip(within_call=False)

    def attach(self, model: nn.Module, methods: Sequence[str] = ()) -> Self:
        """Start a new clip at each call of `model`, except within `stream(model)`. Returns this predictor.

        Args:
            model: the module whose `forward` loops over a clip's frames.
            methods: the names of its other methods that do, such as "encode".
        """
        self._clips.attach(model, methods)
        self._own_clip = None
        return self

    @property
    def memory(self) -> RingMemory | None:
        """The frames of the clip in progress."""
        clip = self._clips.current or self._own_clip
        return None if clip is None else clip.memory

    @memory.setter
    def memory(self, memory: RingMemory | None) -> None:
        self._expect_clip().memory = memory

    def reset(self, mask: Tensor | None = None) -> None:
        """Forget everything, or only the samples where `mask`, bool [B], is True."""
        if clip := self._clips.current or self._own_clip:
            clip.reset(mask)

    def detach(self) -> None:
        """Keep the frames and let go of their graph, to go on with a clip after a backward pass."""
        if clip := self._clips.current or self._own_clip:
            clip.detach()

    def forward(self, slots: Tensor, *, slot_mask: Tensor | None = None) -> Tensor:
        """The next frame's slots from the current ones, both [B, N, D]. `slot_mask` is as for `STATM`."""
        if compat.is_replica(self):
            raise RuntimeError(
                "DataParallel drops a module's state after each call; use DistributedDataParallel, or the block itself"
            )
        clip = self._expect_clip()
        memory = clip.begin_frame(slots, self.training, self.block.capacity)
        predicted, memory = self.block(slots, memory, slot_mask=slot_mask)
        clip.end_frame(memory, predicted)
        return predicted

    def _expect_clip(self) -> Clip:
        return self._clips.current or self._own_clip or self._clips.expect_current()

    def __getstate__(self) -> dict[str, Any]:
        """A copy, or a pickle, holds the weights and not the clip."""
        return super().__getstate__() | {"_own_clip": self._own_clip and Clip(within_call=False)}
