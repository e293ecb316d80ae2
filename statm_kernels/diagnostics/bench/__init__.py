"""The benchmark harness, and the suites for the ops and layers. `python -m statm_kernels bench` runs them."""
