"""A whole rollout of `STATMDynamics` on a CPU."""
