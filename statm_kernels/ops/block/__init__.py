"""The STATM block with summed time and space attention over each slot's own past, fused.

Its reference is the composed form in `statm_kernels.layers.statm`, and `layers.statm_fusion` decides when it is used.

    problem           the sizes and weights that a fused block is given
    training          the training step, as one autograd node; start here
    attention, residual_norm, tape    its parts: attention, the norms, and the weights' gradients
    interface         what a backend provides: `cpp_backend` and `triton_backend`
    triton_training   the kernels between a training step's matmuls
    triton_inference  the whole block, in two kernels a step; `triton_rollout` launches them
    triton_linear     their matmuls
    triton_settings   tiles and warps, from the launch table
"""
