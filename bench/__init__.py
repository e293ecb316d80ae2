"""Benchmarks. `python -m bench --help` runs them; docs/benchmarks.md has the method."""
