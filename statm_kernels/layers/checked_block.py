"""`CheckedBlock`: the fused block, whose compiled kernels are first checked against the composed one."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn

from statm_kernels.layers.fused_block import FusedBlock
from statm_kernels.memory import RingMemory
from statm_kernels.ops.block.problem import Problem
from statm_kernels.runtime import backend, compat, first_use, paths
from statm_kernels.runtime.first_use import KernelRefusedError
from statm_kernels.runtime.layout_cache import Tensors
from statm_kernels.runtime.small_case import (
    MASK_PATTERN,
    Fixed,
    Random,
    ReferenceTensor,
    Results,
    seeded_generator,
    to_gpu,
)

if TYPE_CHECKING:
    from statm_kernels.layers.statm import STATM

_Method = Literal["step", "sequence", "rollout"]

_BATCH = 2
_RING_LENGTH = 13
_COUNTS = (_RING_LENGTH + 5, 3)  # a ring that has wrapped around, and one that is not yet full
# A rollout observes these frames and predicts these steps, in a ring that wraps around.
_OBSERVED = 3
_PREDICTED = 2
_ROLLOUT_CAPACITY = 3


class CheckedBlock(FusedBlock):
    """A `FusedBlock` whose methods also return None if its kernels are refused, so that the block is composed."""

    def __init__(self, problem: Problem, kernels: str, slots: Tensor, needs_grad: bool, *arguments: Any) -> None:
        super().__init__(problem, kernels, slots, needs_grad, *arguments)
        small = problem._replace(batch=_BATCH)
        frames = slots.shape[1] if slots.ndim == 4 else 1

        def check(method: _Method, frames: int, training: bool) -> first_use.Check:
            return first_use.check_for(BlockCase(small, method, frames, training), problem.device)

        # A plan serves one grad mode. In a step, the memory alone may need gradients.
        self._step_check = check("step", 2, torch.is_grad_enabled())
        self._stream_check = check("step", 2, training=False)
        self._sequence_check = check("sequence", frames, needs_grad)  # its frames choose a binary
        self._rollout_check = None if needs_grad else check("rollout", _OBSERVED, training=False)

    def step(
        self, slots: Tensor, memory: RingMemory, slot_mask: Tensor | None, weights: Tensors
    ) -> tuple[Tensor, RingMemory] | None:
        check = self._stream_check if memory.is_stream else self._step_check
        try:
            if not check.passed:
                check.require()
            return FusedBlock.step(self, slots, memory, slot_mask, weights)
        except KernelRefusedError as refusal:
            # A stream counts a frame only once all its step's binaries are loaded, so it can still take this one.
            _refuse(refusal)
            return None

    def sequence(self, clip: Tensor, *arguments: Any, **keywords: Any) -> Tensor | None:
        try:
            if not self._sequence_check.passed:
                self._sequence_check.require()
            return super().sequence(clip, *arguments, **keywords)
        except KernelRefusedError as refusal:
            _refuse(refusal)
            return None

    def rollout(self, clip: Tensor, *arguments: Any, **keywords: Any) -> Tensor | None:
        try:
            if self._rollout_check is not None and not self._rollout_check.passed:
                self._rollout_check.require()
            return super().rollout(clip, *arguments, **keywords)
        except KernelRefusedError as refusal:
            _refuse(refusal)
            return None


def _refuse(refusal: KernelRefusedError) -> None:
    backend.fall_back(str(refusal))
    paths.note_for_caller("composed", str(refusal))


@dataclass(frozen=True)
class BlockCase:
    """A `SmallCase`: one method of a `STATM` with the user's sizes and variant, and with weights of our own."""

    problem: Problem
    method: _Method
    frames: int
    training: bool

    @property
    def name(self) -> str:
        return f"the fused STATM block's {self.method}"

    @property
    def dtype(self) -> torch.dtype:
        return self.problem.dtype

    def on_kernels(self, device: torch.device) -> Results:
        problem = self.problem
        under_autocast = len({problem.slot_dtype, problem.weight_dtype, problem.dtype, problem.out_dtype}) > 1
        with torch.autocast("cuda", problem.dtype, enabled=under_autocast):
            return self._run(lambda x: to_gpu(x, device))

    def on_reference(self, dtype: torch.dtype) -> Results:
        results = self._run(lambda x: x.to(dtype).as_subclass(ReferenceTensor) if x.is_floating_point() else x)
        return {name: x.as_subclass(Tensor) for name, x in results.items()}

    def _run(self, place: Callable[[Tensor], Tensor]) -> Results:
        """`place` moves or casts each tensor that is drawn."""
        problem = self.problem
        generator = seeded_generator()

        def draw(recipe: Random | Fixed) -> Tensor:
            return place(recipe.make(generator)).requires_grad_(self.training and isinstance(recipe, Random))

        block = self._block(draw)
        clip = draw(Random((_BATCH, self.frames, problem.slots, problem.dim), problem.slot_dtype))
        slot_mask = draw(Fixed((_BATCH, problem.slots), torch.bool, MASK_PATTERN)) if problem.masked else None
        leaves = {"the slots": clip, **dict(block.named_parameters())}
        with torch.set_grad_enabled(self.training):
            if self.method == "step":
                keys, values = (draw(Random(problem.ring(_RING_LENGTH), problem.dtype)) for _ in range(2))
                leaves |= {"the memory's keys": keys, "the memory's values": values}
                memory = RingMemory.from_tensors(keys, values, draw(Fixed((_BATCH,), torch.int64, _COUNTS)))
                outputs = _steps(block, clip, memory, slot_mask)
            elif self.method == "sequence":
                block.capacity = self.frames // 2 + 1
                outputs = {"the output": block.sequence(clip, slot_mask=slot_mask)}
            else:
                outputs = {"the output": block.rollout(clip, _PREDICTED, slot_mask=slot_mask)}
        results = {name: x.detach() for name, x in outputs.items()}
        if not self.training:
            return results
        differentiable = [x for x in outputs.values() if x.requires_grad]
        grad_outputs = [draw(Random(tuple(x.shape), problem.dtype)).detach().to(x.dtype) for x in differentiable]
        with compat.autocast_disabled():
            grads = torch.autograd.grad(differentiable, list(leaves.values()), grad_outputs)
        return results | {f"the gradient of {name}": grad for name, grad in zip(leaves, grads, strict=True)}

    def _block(self, draw: Callable[[Random], Tensor]) -> "STATM":
        problem = self.problem
        # By name, since that module imports this one.
        block_type = pkgutil.resolve_name("statm_kernels.layers.statm:STATM")
        with torch.device("meta"):  # which draws no initial weights from the user's generator
            block: STATM = block_type(
                dim=problem.dim,
                heads=problem.heads,
                qkv_dim=problem.qkv_dim,
                mlp_dim=problem.hidden,
                capacity=_ROLLOUT_CAPACITY,
                norm="pre" if problem.pre_norm else "post",
                residual="single" if problem.single_residual else "per_branch",
            )
        weights = {name: draw(self._weight(name, tuple(x.shape))) for name, x in block.named_parameters()}
        block.load_state_dict({name: nn.Parameter(x.as_subclass(Tensor)) for name, x in weights.items()}, assign=True)
        return block

    def _weight(self, name: str, shape: tuple[int, ...]) -> Random:
        dtype = self.problem.weight_dtype
        # In training, each unit of the MLP is well on or well off, by a bias that its input cannot outweigh.
        clear_of_kink = self.training and name.startswith("mlp.0.")
        if len(shape) == 2:
            return Random(shape, dtype, scale=shape[1] ** -0.5 * (0.15 if clear_of_kink else 1.0))
        if name.endswith("norm.weight"):
            return Random(shape, dtype, scale=0.2, mean=1.0)
        return Random(shape, dtype, scale=0.2, gap=2.0 if clear_of_kink else 0.0)


def _steps(block: "STATM", clip: Tensor, memory: RingMemory, slot_mask: Tensor | None) -> dict[str, Tensor]:
    """A clip's first step, and a later one on `memory`, whose new ring is an output too."""
    first, _ = block(clip[:, 0], slot_mask=slot_mask)
    later, new_memory = block(clip[:, 1], memory, slot_mask=slot_mask)
    keys, values, counts = new_memory.tensors()
    written = (torch.arange(_RING_LENGTH, device=counts.device) < counts[:, None])[:, :, None, None, None]
    return {
        "the first step's output": first,
        "a later step's output": later,
        "the new ring of keys": torch.where(written, keys, 0),
        "the new ring of values": torch.where(written, values, 0),
        "the new memory's count": (counts - memory.count).float(),
    }
