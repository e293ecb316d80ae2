"""Follows convolutions that a host calls one by one, with ReLUs between; see `adapt/deferred`.

The chain runs as a `ConvRun` when any other op needs its result.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from statm_kernels.adapt.conv_run import ConvLayer, ConvOptions, ConvRun, Sides, as_conv_layer, why_no_kernels
from statm_kernels.adapt.deferred import Deferral, Deferred, Rule, Term, is_plain, rectify_in_place, skip_idle_dropout
from statm_kernels.runtime.layout_cache import autocast_dtype

REUSED = "it keeps or reuses a hidden layer, which we would compute twice"


@dataclass
class ConvProgress:
    """What one call has done."""

    runs: list[ConvRun] = field(default_factory=list)  # on our kernels
    repeats: bool = False  # whether a layer has been computed twice
    reason: str = "its convolutions are strided, dilated or grouped, or have unusual padding"  # why there is no run


@dataclass
class _Stage:
    """The result of one op in a chain."""

    is_computed: bool = False
    is_passed: bool = False  # by a run that went on to a later stage


@dataclass(frozen=True, eq=False)
class Convolved(Term):
    """Real `images`, [B, channels, height, width], after `layers`."""

    description = "hidden layers"
    images: Tensor
    progress: ConvProgress
    layers: tuple[ConvLayer, ...] = ()
    stages: tuple[_Stage, ...] = ()


def _next_stage(term: Convolved, layers: tuple[ConvLayer, ...], shape: tuple[int, ...], dtype: torch.dtype) -> Deferral:
    stage = _Stage()
    progress = term.progress

    def compute() -> Tensor | None:
        stage.is_computed = True
        progress.repeats |= any(other.is_passed for other in (*term.stages, stage))
        # A stage that the host has seen may carry a gradient hook, which a run would pass by.
        if any(earlier.is_computed for earlier in term.stages):
            progress.reason = REUSED
            return None
        run = ConvRun(layers, term.images)
        if reason := why_no_kernels(term.images) or run.why_not_faster():
            progress.reason = reason
            return None
        for earlier in term.stages:
            earlier.is_passed = True
        progress.runs.append(run)
        return run(term.images)

    return Deferral(replace(term, layers=layers, stages=(*term.stages, stage)), shape, dtype, compute)


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, options: ConvOptions) -> Deferral | None:
    if not isinstance(x, Deferred) or not isinstance(x.term, Convolved) or not (bias is None or is_plain(bias)):
        return None
    layer = as_conv_layer(weight, bias, options)
    if layer is None or layer.weight.shape[1] != x.shape[1]:
        return None
    # What has been computed already is not computed again.
    term = x.term if x.node.value is None else Convolved(x.node.value, x.term.progress)
    batch_size, _, height, width = x.shape
    shape = (batch_size, len(layer.weight), height * layer.stride, width * layer.stride)
    dtype = x.dtype if x.dtype == torch.float64 else autocast_dtype(x.device.type) or x.dtype
    return _next_stage(term, (*term.layers, layer), shape, dtype)


def _conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sides = 1,
    padding: Sides | str = 0,
    dilation: Sides = 1,
    groups: int = 1,
) -> Deferral | None:
    return _convolve(x, weight, bias, ConvOptions(stride, padding, dilation, groups))


def _conv_transpose2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sides = 1,
    padding: Sides = 0,
    output_padding: Sides = 0,
    groups: int = 1,
    dilation: Sides = 1,
) -> Deferral | None:
    options = ConvOptions(stride, padding, dilation, groups, transposed=True, output_padding=output_padding)
    return _convolve(x, weight, bias, options)


def _relu(x: Deferred, inplace: bool = False) -> Deferral | Deferred | None:
    term = x.term
    if not isinstance(term, Convolved) or not term.layers or x.node.value is not None:
        return None
    *earlier, last = term.layers
    rectified = _next_stage(term, (*earlier, replace(last, relu=True)), x.shape, x.dtype)
    return rectify_in_place(x, rectified) if inplace else rectified


RULES: dict[Callable, Rule] = {
    functional.conv2d: _conv2d,
    functional.conv_transpose2d: _conv_transpose2d,
    **dict.fromkeys((functional.relu, Tensor.relu, torch.relu), _relu),
    **dict.fromkeys((Tensor.relu_, torch.relu_), partial(_relu, inplace=True)),
    functional.dropout: skip_idle_dropout,
}
