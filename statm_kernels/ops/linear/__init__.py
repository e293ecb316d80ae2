"""A linear layer, with a ReLU."""
