"""Parity and speed on the machine at hand: the commands `check`, `bench` and `tune`."""

from statm_kernels.diagnostics.machine import environment
from statm_kernels.diagnostics.report import Report, check

__all__ = ["Report", "check", "environment"]
