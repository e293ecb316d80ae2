"""The suites, by name."""

from bench.suites import time_space

SUITES = {"time_space": time_space.SUITE}
