"""The adapter for MLP broadcast decoders."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from statm_kernels.adapt.adapter import (
    PROOF_SAMPLES,
    Adapter,
    Call,
    LeftAloneError,
    Replacement,
    may_skip_small_call,
    say_slower,
)
from statm_kernels.adapt.deferred import Scope
from statm_kernels.adapt.installed import has_forward, has_hooks_inside
from statm_kernels.adapt.mlp_rules import RULES
from statm_kernels.adapt.mlp_terms import Activations, Progress, Slots, Weighted
from statm_kernels.ops.mlp_mixture.op import MIN_CPU_WIDTH
from statm_kernels.runtime import paths

_NOT_IN_AN_MLP = (nn.Conv2d, nn.ConvTranspose2d, nn.RNNCellBase, nn.RNNBase)
# A decoder's layers run on at least this many rows for each slot.
_ROWS_PER_SLOT = 4
# Following the decoder's code takes about a millisecond, which a smaller call does not win back.
_MIN_MULTIPLICATIONS_CPU = 1 << 25
_MIN_MULTIPLICATIONS_GPU = 1 << 33


@dataclass(frozen=True)
class FoldedMLPDecoder(Replacement):
    """The decoder's own `forward`, on deferred slots that lead it to `mlp_mixture`."""

    multiplications_per_slot: int

    @property
    def summary(self) -> str:
        return "first layer split, and slots mixed before the last layer, in calls large enough to gain"

    def __call__(self, module: nn.Module, original: Callable[..., Any], call: Call) -> Any:
        least = _MIN_MULTIPLICATIONS_CPU if call.tensors()[0].is_cpu else _MIN_MULTIPLICATIONS_GPU
        if _slot_count(call) * self.multiplications_per_slot < least and may_skip_small_call():
            paths.note(module, "its own code", "this call has too few slots to gain from the kernel")
            return original(*call.args, **call.kwargs)
        if has_hooks_inside(module):
            say_slower(module, "a layer inside it may have a hook, which would need each slot's activations")
            return original(*call.args, **call.kwargs)
        output, reason = _follow(original, call, Progress())
        if reason is None:
            paths.note(module, "folded")
        else:
            say_slower(module, reason)
        return output


@dataclass(frozen=True)
class MLPDecoderAdapter(Adapter):
    """The decoder of DINOSAUR, VideoSAUR and SlotContrast.

    Args:
        cuts_slots: prove on two slots, which is quicker, but which a module that knows their number refuses.
    """

    kind = "decoder"
    cuts_slots: bool

    def resembles(self, module: nn.Module) -> bool:
        layers = list(module.modules())
        widths = [layer.in_features for layer in layers if isinstance(layer, nn.Linear)]
        if len(widths) < 2 or any(isinstance(layer, _NOT_IN_AN_MLP) for layer in layers) or not has_forward(module):
            return False
        tables = (
            x
            for layer in layers
            if not isinstance(layer, nn.Linear | nn.MultiheadAttention)
            for x in (*layer.parameters(recurse=False), *layer.buffers(recurse=False))
        )
        return any(x.is_floating_point() and x.ndim > 1 and x.shape[-1] in widths for x in tables)

    def shrink(self, call: Call) -> Call:
        call = super().shrink(call)
        slots = call.tensors()[0]
        few_slots = slots[(slice(PROOF_SAMPLES),) * (slots.ndim - 1)] if self.cuts_slots and slots.ndim > 2 else slots
        return call.map_tensors(lambda x: few_slots if x is slots else x)

    def propose(self, module: nn.Module, call: Call) -> Replacement | None:
        progress = Progress()
        inner_decoders = [layer for layer in module.modules() if layer is not module and self.resembles(layer)]
        mixed_inside = []
        rows: dict[nn.Module, int] = {}  # that each linear layer ran on
        for layer in module.modules():
            if layer in inner_decoders:
                layer.register_forward_hook(lambda *_: mixed_inside.append(progress.is_mixed))
            if isinstance(layer, nn.Linear):
                layer.register_forward_hook(lambda linear, _, output: rows.update({linear: output.shape[:-1].numel()}))
        try:
            _, reason = _follow(module.forward, call, progress)
        except Exception:  # from the user's code
            if self.cuts_slots:
                return None
            raise

        # A wrapper, such as one that maps over time, leaves it to the decoder inside.
        if any(mixed_inside) or (reason is not None and mixed_inside and not progress.has_masks):
            return None
        if reason is None:
            if call.tensors()[0].is_cpu and progress.hidden_width < MIN_CPU_WIDTH:
                raise LeftAloneError(f"on a CPU, torch is as fast for hidden layers narrower than {MIN_CPU_WIDTH}")
            multiplications = sum(count * x.numel() for linear, count in rows.items() for x in linear.parameters())
            return FoldedMLPDecoder(multiplications // _slot_count(call))
        if max(rows.values(), default=0) >= _ROWS_PER_SLOT * _slot_count(call):
            raise LeftAloneError(reason)
        return None


def _slot_count(call: Call) -> int:
    """In all frames. A decoder takes its slots first."""
    return call.tensors()[0].shape[:-1].numel()


def _follow(forward: Callable[..., Any], call: Call, progress: Progress) -> tuple[Any, str | None]:
    """What `forward` returns and, unless the kernel did all its decoding, why not."""
    with Scope(RULES, call.tensors()[0].device) as scope:

        def as_slots(x: Tensor) -> Tensor:
            return scope.leaf(x, Slots(x, progress)) if x.is_floating_point() and x.ndim > 1 else x

        deferred = call.map_tensors(as_slots)
        output = forward(*deferred.args, **deferred.kwargs)
        del deferred
    causes = [step.cause for step in scope.computed if isinstance(step.term, Activations | Weighted)]
    if causes:
        return output, f"{causes[0]}, which a plain ReLU MLP with a softmax over slots does not"
    if not progress.has_positions:
        return output, "it does not add each slot to each position of one table, as an MLP broadcast decoder does"
    return output, scope.gradient_watch if progress.has_masks else "it takes no softmax over slots"
