"""Group norm, with a residual and a ReLU."""
