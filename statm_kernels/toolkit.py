"""The building blocks that `statm_models` uses beside the public names. They may change between releases."""

from statm_kernels.diagnostics.machine import default_device
from statm_kernels.layers.clips import expect_clip
from statm_kernels.layers.conv import Conv
from statm_kernels.layers.initializers import layer_norm, lecun_linear_, lecun_normal_
from statm_kernels.layers.linear import Linear, is_unmodified_linear
from statm_kernels.layers.mixture_decoder import MixtureDecoder
from statm_kernels.layers.position_embedding import PositionEmbedding, position_grid
from statm_kernels.layers.relu_sequential import ReLUSequential, then_relu
from statm_kernels.layers.statm_dynamics import age_codes
from statm_kernels.ops.group_norm.op import group_norm
from statm_kernels.ops.linear.op import linear
from statm_kernels.runtime.checks import expect_choice, expect_mask, expect_positive, expect_probability, expect_shape
from statm_kernels.runtime.chunked_sum import chunked_sum
from statm_kernels.runtime.compat import (
    autocast_disabled,
    has_forward_hooks,
    own_parameters,
    own_persistent_buffers,
    submodules,
    uncompiled_function,
    uncompiled_module,
)
from statm_kernels.runtime.precision import PRECISIONS, float32_math
from statm_kernels.runtime.unmodified import all_unmodified, is_unmodified, is_unmodified_with_bias

__all__ = [
    "PRECISIONS",
    "Conv",
    "Linear",
    "MixtureDecoder",
    "PositionEmbedding",
    "ReLUSequential",
    "age_codes",
    "all_unmodified",
    "autocast_disabled",
    "chunked_sum",
    "default_device",
    "expect_choice",
    "expect_clip",
    "expect_mask",
    "expect_positive",
    "expect_probability",
    "expect_shape",
    "float32_math",
    "group_norm",
    "has_forward_hooks",
    "is_unmodified",
    "is_unmodified_linear",
    "is_unmodified_with_bias",
    "layer_norm",
    "lecun_linear_",
    "lecun_normal_",
    "linear",
    "own_parameters",
    "own_persistent_buffers",
    "position_grid",
    "submodules",
    "then_relu",
    "uncompiled_function",
    "uncompiled_module",
]
