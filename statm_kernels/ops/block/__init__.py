"""The T+S corresponding-slot block, fused: one kernel for inference, and a few around matrix products for training.

Its reference is the composed form in `statm_kernels.layers.statm`.
"""
