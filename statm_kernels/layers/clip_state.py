"""The memory of a predictor whose caller passes no state, and where one clip ends and the next begins.

A clip is one call of the model, or all that runs within `stream(model)`.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from statm_kernels.layers.wrapped_method import has_method, wrap_method
from statm_kernels.memory import RingMemory
from statm_kernels.runtime import compat

_NO_BACKWARD_PASS = -1
_RESET = "call reset() before each clip"
_REPLAYED = (
    "a checkpoint is running part of a clip again, which would remember its frame twice; "
    "checkpoint a whole call of the model, or the layers around and inside the predictor"
)


def _backward_pass() -> int:
    """The number of the running backward pass, in which a checkpoint replays its steps."""
    return _NO_BACKWARD_PASS if torch.compiler.is_compiling() else compat.backward_pass_id()


class Clip:
    """The frames seen so far.

    Args:
        within_call: whether it ends with a call of the model. Otherwise the user ends it, and may forget to.
    """

    def __init__(self, within_call: bool) -> None:
        self.within_call = within_call
        self.reset()

    def reset(self, mask: Tensor | None = None) -> None:
        """Forget everything, or only the samples where `mask`, bool [B], is True."""
        if mask is None:
            self.memory: RingMemory | None = None
            # What must not change within a clip, by the words that an error uses for it.
            self._conditions: dict[str, object] = {}
            self._grad_enabled = True
            # Gradient hooks append to it. Each clip has a list of its own, so an earlier clip's hooks do no harm.
            self._backward_passes: list[None] = []
            self._started_during = _backward_pass()
        elif self.memory is not None:
            self.memory = self.memory.reset(mask)

    def detach(self) -> None:
        """Keep the frames and let go of their graph, to go on with the clip after a backward pass."""
        if self.memory is not None:
            self.memory = self.memory.detach()
        self._backward_passes = []

    def begin_frame(self, slots: Tensor, training: bool, capacity: int | None) -> RingMemory:
        """The memory to which `slots` are to be added. Raises if they cannot belong to this clip."""
        grad_enabled = torch.is_grad_enabled()
        self._check_state_survives()
        self._check_same_clip(slots, training, grad_enabled)
        grad_was_off = not self._grad_enabled
        self._grad_enabled = grad_enabled
        if self.memory is None:
            # Within a call the model may turn gradients on later, as after a burn-in, so nothing is written in place.
            return RingMemory(capacity) if grad_enabled or self.within_call else RingMemory(capacity).stream()
        return self.memory.detach() if grad_enabled and grad_was_off else self.memory

    def end_frame(self, memory: RingMemory | None, result: Tensor) -> None:
        """Keep `memory`, and watch for a backward pass through `result`."""
        self.memory = memory
        if not self.within_call and result.requires_grad and not torch.compiler.is_compiling():
            passes = self._backward_passes
            result.register_hook(lambda _: passes.append(None))

    def _check_state_survives(self) -> None:
        """Raise if this frame is run in a way that drops or repeats its change to the memory."""
        if not self.within_call and (compat.is_exporting() or torch.jit.is_tracing()):
            raise RuntimeError(
                "an exported or traced predictor would forget every frame between calls; export a model that runs "
                "one clip in each call, or a STATM block, which takes and returns its memory"
            )
        # A checkpoint that holds a whole clip replays its start too, and is fine.
        if _backward_pass() not in (_NO_BACKWARD_PASS, self._started_during):
            raise RuntimeError(_REPLAYED)

    def _check_same_clip(self, slots: Tensor, training: bool, grad_enabled: bool) -> None:
        conditions: dict[str, object] = {"shape": list(slots.shape), "device": slots.device}
        if not self.within_call:
            conditions |= {"training mode": training, "grad mode": grad_enabled}
        if self.memory is not None:
            for name, before in self._conditions.items():
                if conditions[name] != before:
                    raise RuntimeError(
                        f"the {name} changed from {before} to {conditions[name]} within a clip; {_RESET}"
                    )
        if self._backward_passes:
            raise RuntimeError(f"a backward pass has been through this clip; {_RESET}, or detach() to go on with it")
        self._conditions = conditions


class ClipState:
    """Knows which clip a predictor's call belongs to. A copy, or a pickle, holds no frames."""

    def __init__(self) -> None:
        # The clip that spans calls of the model, if the user has asked for one.
        self.streamed: Clip | None = None
        # Holds the clip of the running call. Threads may call one model at once.
        self._thread = threading.local()
        self._last_call_streamed = False

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def attach(self, model: nn.Module, methods: Sequence[str]) -> None:
        """Start a clip at every call of the model's `forward`, and of these other methods."""
        expect_methods(model, methods)
        if wrap_method(model, "forward", self.run_as_clip):
            model.register_forward_pre_hook(_refuse_replica)
        for name in methods:
            wrap_method(model, name, self.run_as_clip)

    def run_as_clip(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `method` on a new clip, or as part of the stream."""
        if self.streamed is not None:
            self._last_call_streamed = True
            return method(*args, **kwargs)
        if self._last_call_streamed:
            self.expect_no_replay()  # the frames before that call are gone
            self._last_call_streamed = False
        outer = getattr(self._thread, "clip", None)
        self._thread.clip = Clip(within_call=True)
        try:
            return method(*args, **kwargs)
        finally:
            self._thread.clip = outer

    @property
    def current(self) -> Clip | None:
        """The clip in progress, if there is one."""
        return self.streamed or getattr(self._thread, "clip", None)

    def expect_no_replay(self) -> None:
        """Raise if a checkpoint is running this again."""
        if _backward_pass() != _NO_BACKWARD_PASS:
            raise RuntimeError(_REPLAYED)

    def expect_current(self) -> Clip:
        """The clip in progress."""
        clip = self.current
        if clip is None:
            self.expect_no_replay()
            raise RuntimeError(
                "the predictor ran outside the model's forward, so it cannot tell where its clip starts. Name the "
                "method that runs a clip, as in methods=['encode'], where you call add_memory or attach; "
                "or put each clip within `with statm_kernels.stream(model):`"
            )
        return clip


def _refuse_replica(model: nn.Module, args: tuple) -> None:
    """A replica shares the wrapper of `forward`, which would run the original model on the original's device."""
    if compat.is_replica(model):
        raise RuntimeError("DataParallel cannot run a model that keeps a memory; use DistributedDataParallel")


def clip_states(model: nn.Module) -> list[ClipState]:
    """Those of all the predictors in `model`."""
    return [x for module in model.modules() for x in vars(module).values() if isinstance(x, ClipState)]


def expect_methods(model: nn.Module, methods: Sequence[str]) -> None:
    """Raise unless each name is that of a method of `model`."""
    if isinstance(methods, str):
        raise TypeError(f"methods must be a list of names, such as [{methods!r}]")
    for name in methods:
        if not has_method(model, name):
            raise ValueError(f"{type(model).__name__} has no method {name!r}")


class Stream:
    """What `stream` yields. Its methods act on all of the model's memories."""

    def __init__(self, clips: list[Clip]) -> None:
        self._clips = clips

    def reset(self, mask: Tensor | None = None) -> None:
        """Forget everything, or only the samples where `mask`, bool [B], is True."""
        for clip in self._clips:
            clip.reset(mask)

    def detach(self) -> None:
        """Keep the frames and let go of their graph, to go on after a backward pass."""
        for clip in self._clips:
            clip.detach()


@contextmanager
def stream(model: nn.Module) -> Iterator[Stream]:
    """A context that is one clip: the memories in `model` start empty, and last from one call to the next.

    It is for a model with `add_memory` or a `StatefulPredictor` that is given a video frame by frame, or in pieces.
    """
    states = clip_states(model)
    if not states:
        raise ValueError(f"this {type(model).__name__} keeps no memory; call add_memory, or use a StatefulPredictor")
    clips = [Clip(within_call=False) for _ in states]
    with ExitStack() as stack:
        for state, clip in zip(states, clips, strict=True):
            stack.callback(setattr, state, "streamed", state.streamed)
            state.streamed = clip
        yield Stream(clips)
