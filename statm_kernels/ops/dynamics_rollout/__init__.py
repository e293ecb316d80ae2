"""A whole rollout of `STATMDynamics`."""
