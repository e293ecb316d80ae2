"""Decides whether a call of a `STATM` block can run on the whole-block kernels. If not, the block calls its sublayers.

`plan_for` runs at every step, and a fused step takes only microseconds. So it checks just what can change without
changing a tensor's layout; everything else is checked once for each layout, and cached.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import torch
from torch import Tensor, nn

from statm_kernels.layers.checked_block import CheckedBlock
from statm_kernels.layers.fused_block import FusedBlock
from statm_kernels.layers.linear import LINEAR_TYPES
from statm_kernels.layers.time_space_attention import TimeSpaceAttention
from statm_kernels.ops.block.problem import PROJECTIONS, Problem, Weights
from statm_kernels.ops.time_space.op import MAX_HEAD_DIM, MAX_SLOTS
from statm_kernels.runtime import paths
from statm_kernels.runtime.backend import (
    PUBLIC_API_ONLY,
    REFERENCE_CHOSEN,
    TRACED,
    reference_reason,
    select_backend,
    shortcuts_allowed,
    warn_once,
)
from statm_kernels.runtime.checks import expect_mask
from statm_kernels.runtime.compat import PRIVATE_API, current_cuda_device, may_have_hooks, own_parameters, submodules
from statm_kernels.runtime.fused_op import KERNEL_DTYPES
from statm_kernels.runtime.layout_cache import LayoutCache, Tensors, autocast_dtype
from statm_kernels.runtime.op import any_needs_grad
from statm_kernels.runtime.unmodified import is_unmodified

if TYPE_CHECKING:
    from statm_kernels.layers.statm import STATM

# (heads, pre_norm, single_residual, eps). It is part of the cache's key, and a NamedTuple is too slow to build.
Variant: TypeAlias = tuple[int, bool, bool, float]

# In the order of `Weights`.
_PROJECTIONS = ("in_proj", "space_out", "time_out")
_NORMS = ("space_norm", "mlp_norm", "time_norm", "memory_norm")
_NORM_TYPES = (nn.LayerNorm,)
_MAX_DIM = 1024
# A CPU takes a large batch of clips in parts, since large buffers are paged in anew at every call.
_CPU_ROWS_AT_ONCE = 8192
_plans: LayoutCache[FusedBlock | str] = LayoutCache()


def plan_for(block: "STATM", slots: Tensor, slot_mask: Tensor | None) -> tuple[FusedBlock, Tensors] | None:
    """The fused form of this call and the weights to pass to it, or None if there is none.

    Args:
        slots: a frame, [B, N, D], or a clip, [B, T, N, D].
        slot_mask: bool [B, N].
    """
    if torch.compiler.is_compiling():
        return None
    plan = _plan_or_reason(block, slots, slot_mask)
    if isinstance(plan, str):
        paths.note(block, "composed", plan)
        return None
    return plan


def _plan_or_reason(block: "STATM", slots: Tensor, slot_mask: Tensor | None) -> tuple[FusedBlock, Tensors] | str:
    if not PRIVATE_API:
        return PUBLIC_API_ONLY
    if block.fusion != "t+s":
        return 'only fusion="t+s" is fused'
    unmodified = unmodified_weights(block)
    if isinstance(unmodified, str):
        return unmodified
    weights, variant = unmodified
    fused = _plans.get((slots, slot_mask, *weights), variant, _make_plan) or TRACED
    if isinstance(fused, str):
        return fused
    # The kernels launch on the current GPU. The op, which a composed block calls, can switch to another.
    if fused.gpu_index is not None and fused.gpu_index != current_cuda_device():
        return "the slots are not on the current GPU"
    return fused, weights


def unmodified_weights(block: "STATM") -> tuple[list[Tensor | None], Variant] | str:
    """The block's weights in the order of `Weights`, and its variant; or why the kernels cannot stand in for it."""
    # From the modules' dictionaries: attribute look-ups on modules would take longer than the step.
    parts: Mapping[str, Any] = submodules(block)
    attention = parts["attention"]
    mlp = parts["mlp"]
    if not (is_unmodified(attention, TimeSpaceAttention) and is_unmodified(mlp, nn.Sequential)):
        return "attention or mlp is hooked or replaced"
    mlp_parts: Mapping[str, Any] = submodules(mlp)
    if attention.temporal != "cs":
        return 'only temporal="cs" is fused'
    if block.dropout and block.training:
        return _announced("the fused block has no dropout, which is on in training mode")
    if attention.dropout and attention.training:
        return "the attention has dropout"
    if len(mlp_parts) != 3:
        return "the MLP has other layers than two linear ones and an activation"
    up, activation, down = mlp_parts.values()
    if block.built_with_gelu and type(activation) is nn.GELU:
        return _announced("the fused block has no GELU")
    if not is_unmodified(activation, nn.ReLU):
        return "the MLP's activation is not a plain ReLU"

    projections: Mapping[str, Any] = submodules(attention)
    linears = (*map(projections.get, _PROJECTIONS), up, down)
    norms = map(parts.get, _NORMS)
    eps = getattr(parts["space_norm"], "eps", 0.0)  # the kernels take one for all norms
    weights: list[Tensor | None] = []
    for types, layers in ((LINEAR_TYPES, linears), (_NORM_TYPES, norms)):
        for layer in layers:
            if layer is None:
                weights += (None, None)
                continue
            # This is `is_unmodified`, written out to save a call for each layer.
            if type(layer) not in types or "forward" in layer.__dict__ or may_have_hooks(layer):
                return f"{_name_in(block, layer)} is hooked or replaced"
            if types is _NORM_TYPES and layer.eps != eps:
                return "the norms differ in eps"
            parameters = own_parameters(layer)
            weights += (parameters.get("weight"), parameters.get("bias"))
    return weights, (attention.heads, block.norm == "pre", block.residual == "single", eps)


def _announced(reason: str) -> str:
    """For a constructor's setting that leaves the fused block: say so once, as the user may not expect it."""
    if shortcuts_allowed():
        warn_once(f"STATM runs its layers one by one, which is slower: {reason}")
    return reason


def _name_in(block: nn.Module, layer: nn.Module) -> str:
    return next((name for name, part in block.named_modules() if part is layer), "a layer")


def _make_plan(tensors: Tensors, variant: Variant) -> FusedBlock | str:
    """The plan, or why there is none. `tensors` are the slots, the mask and the weights."""
    slots, slot_mask, *flat_weights = tensors
    assert slots is not None
    heads, pre_norm, single_residual, eps = variant
    weights = Weights._make(cast(list[Tensor], flat_weights))
    norm_count = _norm_count(pre_norm, single_residual)
    if not _are_regular(weights, norm_count, slots.device):
        return "a weight is missing, pruned or strided, or has an unusual shape, dtype or device"
    hidden, dim = weights.up_weight.shape
    head_dim = weights.space_weight.shape[1] // heads
    weight_dtype = weights.in_weight.dtype
    autocast = autocast_dtype(slots.device.type)
    if not _supports_dtypes(slots, weight_dtype, autocast, pre_norm):
        precision = f"{slots.dtype} slots and {weight_dtype} weights" + (" under autocast" if autocast else "")
        return f"the fused block does not take {precision} on {slots.device.type}"
    if not _supports_shape(slots, dim, head_dim):
        return f"the fused block takes 1 to {MAX_SLOTS} dense slots, dim <= {_MAX_DIM} and head_dim <= {MAX_HEAD_DIM}"
    kernels = select_backend(slots.device)
    if kernels == "reference":
        return reference_reason(slots.device) or REFERENCE_CHOSEN
    if slot_mask is not None:
        expect_mask("slot_mask", slot_mask, "BN", slots if slots.ndim == 3 else slots[:, 0])
    problem = Problem(
        batch=len(slots),
        slots=slots.shape[-2],
        dim=dim,
        heads=heads,
        head_dim=head_dim,
        hidden=hidden,
        pre_norm=pre_norm,
        single_residual=single_residual,
        eps=eps,
        masked=slot_mask is not None,
        device=slots.device,
        slot_dtype=slots.dtype,
        weight_dtype=weight_dtype,
        dtype=autocast or slots.dtype,
        out_dtype=torch.float32 if autocast else slots.dtype,  # as autocast's layer norm gives
    )
    max_rows = None if slots.is_cuda else _CPU_ROWS_AT_ONCE
    block_type = CheckedBlock if slots.is_cuda else FusedBlock
    return block_type(problem, kernels, slots, any_needs_grad(tensors), max_rows)


def _norm_count(pre_norm: bool, single_residual: bool) -> int:
    """How many of `_NORMS`, from the first on, this variant has."""
    if pre_norm:
        last = "memory_norm"
    elif single_residual:
        last = "mlp_norm"
    else:
        last = "time_norm"
    return _NORMS.index(last) + 1


def _are_regular(weights: Weights, norm_count: int, device: torch.device) -> bool:
    """Whether the block has just its variant's weights, with the usual shapes, contiguous, and in one dtype."""
    if any(x is None for x in (weights.in_weight, weights.space_weight, weights.up_weight)):
        return False
    hidden, dim = weights.up_weight.shape
    qkv_dim = weights.space_weight.shape[1]
    matrices = {
        "in": (PROJECTIONS * qkv_dim, dim),
        "space": (dim, qkv_dim),
        "time": (dim, qkv_dim),
        "up": (hidden, dim),
        "down": (dim, hidden),
    }
    expected: dict[str, tuple[int, ...]] = {}
    for layer, (outputs, inputs) in matrices.items():
        expected |= {f"{layer}_weight": (outputs, inputs), f"{layer}_bias": (outputs,)}
    for norm in _NORMS[:norm_count]:
        expected |= {f"{norm}_weight": (dim,), f"{norm}_bias": (dim,)}
    if {name: x.shape for name, x in weights._asdict().items() if x is not None} != expected:
        return False
    dtype = weights.in_weight.dtype
    return all(x.dtype == dtype and x.device == device and x.is_contiguous() for x in weights if x is not None)


def _supports_dtypes(slots: Tensor, weight_dtype: torch.dtype, autocast: torch.dtype | None, pre_norm: bool) -> bool:
    supported = KERNEL_DTYPES if slots.is_cuda else (torch.float32,)
    if any(dtype not in supported for dtype in (slots.dtype, weight_dtype, autocast or weight_dtype)):
        return False
    if autocast is None:
        return slots.dtype == weight_dtype
    # Under autocast the kernels return float32. A pre-norm block ends in a sum, which has the dtype of its slots.
    return slots.dtype == torch.float32 or not pre_norm


def _supports_shape(slots: Tensor, dim: int, head_dim: int) -> bool:
    if slots.ndim not in (3, 4) or slots.shape[-1] != dim or slots.stride(-1) != 1 or not slots.numel():
        return False
    return slots.shape[-2] <= MAX_SLOTS and head_dim <= MAX_HEAD_DIM and dim <= _MAX_DIM
