"""A loss in the memory of one chunk."""
