"""The old home of the presets, for bench/loading.py."""

from statm_models.registry import PRESETS as PRESETS
