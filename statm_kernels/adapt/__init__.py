"""Calls that act on the user's own model: `accelerate`, `add_memory` and `explain`."""
