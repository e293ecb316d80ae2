"""What `accelerate` needs to know of one kind of module: how to recognise it, and what to run in its place."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from statm_kernels.runtime import backend, paths
from statm_kernels.runtime.backend import warn_once

# Two, so that a module in which samples interact shows it.
PROOF_SAMPLES = 2
# True during trial calls, which the user did not make and hears nothing of.
in_trial = ContextVar("in_trial", default=False)


class LeftAloneError(Exception):
    """Why a module keeps its own code. The message goes into the report, as in "its softmax is over positions"."""


class Call(NamedTuple):
    """The arguments of one call of a module."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def tensors(self) -> list[Tensor]:
        """The arguments that are tensors, positional ones first."""
        return [value for value in (*self.args, *self.kwargs.values()) if isinstance(value, Tensor)]

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "Call":
        """This call, with `function` applied to each of `tensors()`."""

        def convert(value: Any) -> Any:
            return function(value) if isinstance(value, Tensor) else value

        return Call(tuple(map(convert, self.args)), {name: convert(value) for name, value in self.kwargs.items()})


class Replacement(ABC):
    """A faster `forward`.

    It refers to submodules by name and holds none, since copies of the module share it. At each call it has to follow
    the module's hooks, sizes and numbers, for which there is no new proof; running the module's own code does that.
    """

    @property
    @abstractmethod
    def summary(self) -> str:
        """What it does, for the report."""

    @abstractmethod
    def __call__(self, module: nn.Module, original: Callable[..., Any], call: Call) -> Any:
        """What `original`, the module's own bound `forward`, would return for `call`."""


class Adapter(ABC):
    """Recognises one kind of module. It has no state."""

    kind: ClassVar[str]  # as the report names it

    # False if many modules of other kinds resemble it. The report then names only those that were run and tried.
    is_distinctive: ClassVar[bool] = True
    # False if its own code is often the faster choice, so that a call which runs it deserves no warning.
    warns: ClassVar[bool] = True

    @abstractmethod
    def resembles(self, module: nn.Module) -> bool:
        """Whether its submodules and parameters could be of this kind."""

    @abstractmethod
    def propose(self, module: nn.Module, call: Call) -> Replacement | None:
        """A replacement for calls like this one, which is then proved. None if the module is of another kind after all.

        Args:
            module: a disposable copy, in the mode that is being proved. It may be called and hooked at will.
            call: from `shrink`.

        Raises:
            LeftAloneError: if it is of this kind, but cannot be replaced.
        """

    def shrink(self, call: Call) -> Call:
        """A part of a real call that is cheap to prove on. By default, its first samples."""
        batch = max((len(x) for x in call.tensors() if x.ndim > 1), default=0)
        return call.map_tensors(lambda x: x[:PROOF_SAMPLES] if x.ndim and len(x) == batch else x)


def say_slower(module: nn.Module, reason: str) -> None:
    """Tell `explain` that an accelerated module runs its own code in this call, and warn of it once."""
    paths.note(module, "its own code", reason)
    if not in_trial.get():
        warn_once(f"the accelerated {type(module).__name__} is running its own, slower code: {reason}")


def may_skip_small_call() -> bool:
    """Whether a call too small to gain may run the module's own code. A proof, or a backend chosen by name, insists."""
    return not in_trial.get() and backend.requested == "auto"
