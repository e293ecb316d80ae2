"""An accelerated module: the same object, whose class is now a subclass that chooses a path at each call.

A subclass, unlike a `forward` set on the object, follows the module into copies and DataParallel's replicas.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, SupportsIndex, cast

import torch
from torch import nn

from statm_kernels.adapt.adapter import Adapter, Call, LeftAloneError, Replacement, say_slower
from statm_kernels.adapt.deferred import is_plain
from statm_kernels.adapt.proof import disposable_copy, isolated, prove
from statm_kernels.adapt.signature import STATE_ATTRIBUTE, Signature, signature_of
from statm_kernels.layers.clip_state import clip_states
from statm_kernels.runtime import compat, paths
from statm_kernels.runtime.backend import shortcuts_allowed

# A module whose calls keep changing would otherwise spend its time on proofs.
MAX_PROOFS = 32
_subclasses: dict[type[nn.Module], type[nn.Module]] = {}


class Verdict(NamedTuple):
    """How calls of one signature run. With no adapter, the module only resembled something that we know."""

    adapter: Adapter | None
    replacement: Replacement | None
    reason: str | None  # why there is no replacement


def untried(adapters: Sequence[Adapter], reason: str) -> Verdict:
    """For a module that only its structure can be judged by."""
    return Verdict(next((adapter for adapter in adapters if adapter.is_distinctive), None), None, reason)


class Acceleration:
    """What has been proved of one module."""

    def __init__(self, adapters: Sequence[Adapter]) -> None:
        self.adapters = tuple(adapters)
        self.verdicts: dict[Signature, Verdict] = {}
        # A list while `accelerate` runs: what was decided, with the mode that it holds for.
        self.findings: list[tuple[bool, Verdict]] | None = None

    def __deepcopy__(self, memo: dict) -> "Acceleration":
        duplicate = Acceleration(self.adapters)
        duplicate.verdicts = dict(self.verdicts)
        return duplicate

    def __reduce__(self) -> tuple:
        """A pickle keeps no proof: the code may have changed by the time it is loaded."""
        return Acceleration, (self.adapters,)

    def run(self, module: nn.Module, original: Callable[..., Any], call: Call) -> Any:
        """Run `call` on a replacement that is proved for it, or else on `original`."""
        verdict = self._verdict(module, call)
        if self.findings is not None:
            self.findings.append((module.training, verdict))
        if verdict.replacement is not None:
            return verdict.replacement(module, original, call)
        if self.findings is None:
            reason = verdict.reason or "nothing in this call fits our kernels"
            if any(adapter.warns for adapter in self.adapters):
                say_slower(module, reason)
            else:
                paths.note(module, "its own code", verdict.reason)
        return original(*call.args, **call.kwargs)

    def _verdict(self, module: nn.Module, call: Call) -> Verdict:
        signature = signature_of(module, call)
        verdict = self.verdicts.get(signature)
        if verdict is None:
            if (reason := self._why_not_now(module, call)) is not None:
                return untried(self.adapters, reason)
            verdict = self.verdicts[signature] = _judge(self.adapters, module, call)
            if self.findings is not None:
                self._judge_in_other_modes(module, call, signature)
        return verdict

    def _why_not_now(self, module: nn.Module, call: Call) -> str | None:
        """What rules out a proof during this call."""
        if len(self.verdicts) >= MAX_PROOFS:
            return f"its arguments or attributes have changed more than {MAX_PROOFS} times"
        if any(compat.has_forward_hooks(layer) for layer in module.modules() if layer is not module):
            return "a layer inside it has a hook, which a proof would set off; add hooks after accelerate"
        if compat.is_replica(module):
            return "DataParallel's threads cannot run a proof; let accelerate's run call the model that it wraps"
        is_capturing = call.tensors()[0].is_cuda and torch.cuda.is_current_stream_capturing()
        if is_capturing or compat.backward_pass_id() != -1:
            return "a new kind of call cannot be proved in a backward pass, or while a CUDA graph is captured"
        return None

    def _judge_in_other_modes(self, module: nn.Module, call: Call, signature: Signature) -> None:
        assert self.findings is not None
        for training in (True, False):
            other = signature._replace(modes=(training,) * len(signature.modes))
            if other not in self.verdicts:
                self.verdicts[other] = _judge(self.adapters, module, call, training)
                self.findings.append((training, self.verdicts[other]))


def _judge(adapters: Sequence[Adapter], module: nn.Module, call: Call, training: bool | None = None) -> Verdict:
    """The first replacement that is proved, or else the first reason. `training` overrides the module's modes."""
    verdict = Verdict(None, None, None)
    for adapter in adapters:
        try:
            with isolated(call.tensors()[0].device):
                replacement = _proved_replacement(adapter, module, call, training)
        except LeftAloneError as error:
            reason = str(error)
        except Exception as error:  # from the user's code, which then meets it in the real call or not at all
            first_line, _, _ = str(error).partition("\n")
            reason = f"the proof raised {type(error).__name__}: {first_line}"
        else:
            if replacement is not None:
                return Verdict(adapter, replacement, None)
            continue
        if verdict.adapter is None:
            verdict = Verdict(adapter, None, reason)
    return verdict


def _proved_replacement(adapter: Adapter, module: nn.Module, call: Call, training: bool | None) -> Replacement | None:
    module = disposable_copy(module)
    for layer in module.modules():
        uninstall(layer)
        layer.training = layer.training if training is None else training
    for clips in clip_states(module):  # a predictor inside it may have a memory, and each trial is a clip
        clips.attach(module, methods=())
    call = adapter.shrink(call).map_tensors(lambda x: x.detach().clone())
    replacement = adapter.propose(disposable_copy(module), disposable_copy(call))
    if replacement is not None:
        prove(module, replacement, call)
    return replacement


class Accelerated:
    """The base of the subclasses that `install` gives to modules."""

    __slots__ = ()
    host_class: ClassVar[type[nn.Module]]

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple:
        """Pickle cannot find the subclass by name, so this has it made again."""
        _, _, *state = cast(tuple, super().__reduce_ex__(2))
        return new_accelerated, (self.host_class,), *state


def new_accelerated(host: type[nn.Module]) -> nn.Module:
    """An empty object for pickle to fill. Pickles name this function."""
    return object.__new__(_subclass_of(host))


def _subclass_of(host: type[nn.Module]) -> type[nn.Module]:
    if host not in _subclasses:
        _subclasses[host] = _new_subclass(host)
    return _subclasses[host]


def _new_subclass(host: type[nn.Module]) -> type[nn.Module]:
    @functools.wraps(host.forward)
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # Tracers get the module's own code, so that graphs need no proof and exported ones need none of our ops.
        if torch.compiler.is_compiling():
            return host.forward(self, *args, **kwargs)
        call = Call(args, kwargs)
        acceleration = acceleration_of(self)  # a slice of a Sequential has our class, and none of our state
        if acceleration is None or not _is_plain_eager(call):
            paths.note(self, "its own code", 'it is traced, transformed or under use_backend("reference")')
            return host.forward(self, *args, **kwargs)
        return acceleration.run(self, host.forward.__get__(self), call)

    members = {"forward": forward, "host_class": host, "__module__": host.__module__, "__doc__": host.__doc__}
    return type(host.__name__, (host, Accelerated), members)


def _is_plain_eager(call: Call) -> bool:
    tensors = call.tensors()
    are_plain = all(is_plain(x) and not x.is_meta and x.numel() > 0 for x in tensors)
    return (
        bool(tensors) and are_plain and shortcuts_allowed() and not (torch.jit.is_tracing() or compat.is_transformed())
    )


def host_class(module: nn.Module) -> type[nn.Module]:
    """The class that `module` had before it was accelerated, if it was."""
    return module.host_class if isinstance(module, Accelerated) else type(module)


def has_forward(module: nn.Module) -> bool:
    """False for a container such as `nn.ModuleList`."""
    return host_class(module).forward is not nn.Module.forward


def is_sequential(module: nn.Module) -> bool:
    """Whether its own code is that of `nn.Sequential`."""
    return host_class(module).forward is nn.Sequential.forward and "forward" not in module.__dict__


def has_hooks_inside(module: nn.Module) -> bool:
    """Whether a layer inside it may have a forward or a backward hook."""
    return any(compat.may_have_hooks(layer) for layer in module.modules() if layer is not module)


def acceleration_of(module: nn.Module) -> Acceleration | None:
    """What `install` gave to `module`, if anything."""
    return vars(module).get(STATE_ATTRIBUTE)


def install(module: nn.Module, adapters: Sequence[Adapter]) -> Acceleration:
    """Have each call of `module` run on a replacement from `adapters`, once that is proved."""
    module.__class__ = _subclass_of(host_class(module))
    acceleration = vars(module)[STATE_ATTRIBUTE] = Acceleration(adapters)
    return acceleration


def uninstall(module: nn.Module) -> None:
    """Undo `install`, if it was done."""
    module.__class__ = host_class(module)
    vars(module).pop(STATE_ATTRIBUTE, None)
