"""Parity and speed on the machine at hand: what `statm check` prints, and what the benchmarks are built from."""

from statm_kernels.diagnostics.machine import environment
from statm_kernels.diagnostics.report import Report, check

__all__ = ["Report", "check", "environment"]
