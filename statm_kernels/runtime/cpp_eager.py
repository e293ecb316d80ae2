"""Going away: call `backend.runs_cpu_kernels`."""

from statm_kernels.runtime.backend import runs_cpu_kernels as runs_on_cpp

__all__ = ["runs_on_cpp"]
