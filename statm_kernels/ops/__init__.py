"""The ops. Each folder holds one op: its checks, its reference and its kernels."""
