"""The adapter for a decoder whose convolutions are separate attributes, or are in an `nn.ModuleList`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from statm_kernels.adapt.adapter import Adapter, Call, LeftAloneError, Replacement, may_skip_small_call, say_slower
from statm_kernels.adapt.conv_run import NARROWING
from statm_kernels.adapt.decoder_adapters.conv_rules import REUSED, RULES, Convolved, ConvProgress
from statm_kernels.adapt.deferred import Scope
from statm_kernels.adapt.installed import has_forward, has_hooks_inside, is_sequential
from statm_kernels.runtime import paths

# Fewer are more likely a backbone's block, or a head.
_MIN_CONVS_IN_DECODER = 3
# Following the code takes time too, so a call has to be this many times larger than one of an `nn.Sequential`.
_FOLLOWING_COST = 4


class _Outcome(NamedTuple):
    """Of one call with deferred images."""

    output: Any
    progress: ConvProgress
    reason: str | None  # why our kernels gained nothing


@dataclass(frozen=True)
class FollowedConvs(Replacement):
    """The decoder's own `forward`, on deferred images that lead it to a `ConvRun`."""

    path: str
    min_values: int  # in the first argument of a call that gains

    @property
    def summary(self) -> str:
        return self.path

    def __call__(self, module: nn.Module, original: Callable[..., Any], call: Call) -> Any:
        if call.tensors()[0].numel() < self.min_values and may_skip_small_call():
            paths.note(module, "its own code", "this call has too few images to gain from the kernels")
            return original(*call.args, **call.kwargs)
        if has_hooks_inside(module):
            say_slower(module, "a layer inside it may have a hook, which would need its activations")
            return original(*call.args, **call.kwargs)
        output, _, reason = _follow(module, original, call)
        if reason is None:
            paths.note(module, self.path)
        else:
            say_slower(module, reason)
        return output


class ConvDecoderAdapter(Adapter):
    """Convolutions that upsample, or that end in a few channels."""

    kind = "convolutions"

    def resembles(self, module: nn.Module) -> bool:
        if is_sequential(module) or not has_forward(module):
            return False
        convs = _own_convs(module)
        if sum(conv.transposed for conv in convs) > 1:
            return True
        narrows = any(NARROWING * conv.out_channels <= conv.in_channels for conv in convs[-1:])
        return narrows and len(convs) >= _MIN_CONVS_IN_DECODER

    def propose(self, module: nn.Module, call: Call) -> Replacement | None:
        _, progress, reason = _follow(module, module.forward, call)
        if reason is not None:
            raise LeftAloneError(reason)
        growth = _FOLLOWING_COST * min(run.min_batch_size / run.batch_size for run in progress.runs)
        path = "; ".join(dict.fromkeys(run.path for run in progress.runs))
        return FollowedConvs(path, min_values=math.ceil(growth * call.tensors()[0].numel()))


def _own_convs(module: nn.Module) -> list[nn.Conv2d | nn.ConvTranspose2d]:
    layers = [x for child in module.children() for x in (child if isinstance(child, nn.ModuleList) else [child])]
    return [layer for layer in layers if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d)]


def _follow(module: nn.Module, forward: Callable[..., Any], call: Call) -> _Outcome:
    progress = ConvProgress()

    def as_images(x: Tensor) -> Convolved | None:
        return Convolved(x, progress) if x.ndim == 4 else None

    with Scope(RULES, call.tensors()[0].device) as scope, scope.deferring_inputs(_own_convs(module), as_images):
        output = forward(*call.args, **call.kwargs)
    if progress.repeats:
        return _Outcome(output, progress, REUSED)
    return _Outcome(output, progress, None if progress.runs else progress.reason)
