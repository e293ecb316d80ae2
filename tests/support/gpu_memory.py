"""For tests that need much of a GPU's memory."""

import pytest
import torch


def has_free_memory(gib):
    """Whether the current GPU has so much, counting what torch has cached."""
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0] >= gib << 30


def skip_unless_free_memory(gib):
    if not has_free_memory(gib):
        pytest.skip(f"needs {gib} GiB of free GPU memory")
