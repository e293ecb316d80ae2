"""A whole round of the `SlotAttention` layer as one op, for CPUs, where its small steps outweigh attention."""
