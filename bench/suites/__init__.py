"""The package's suites for ops and layers, and ours for whole models, by name."""

from bench.suites import families, model, wide
from statm_kernels.diagnostics.bench import suites

SUITES = suites.SUITES | {"model": model.SUITE, "families": families.SUITE, "wide": wide.SUITE}
