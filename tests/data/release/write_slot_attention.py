"""Wrote `slot_attention.pt`, with the package as it was at commit f818144. It must never be written again."""

from pathlib import Path

import torch
from torch import nn

from statm_kernels import SlotAttention


def layer():
    """From a GRU cell without biases, to which that release added some."""
    parts = {name: nn.Linear(4, 4, bias=False) for name in ("query", "key", "value")}
    parts |= {"slot_norm": nn.LayerNorm(4), "feature_norm": nn.LayerNorm(4), "gru": nn.GRUCell(4, 4, bias=False)}
    return SlotAttention.from_layers(**parts, iterations=2, epsilon_on="weights")


if __name__ == "__main__":
    trained = layer().requires_grad_(False)
    for parameter in trained.parameters():
        parameter.normal_()
    inputs = [torch.randn(1, 2, 4), torch.randn(1, 5, 4)]
    stored = {"state_dict": trained.state_dict(), "inputs": inputs, "output": trained(*inputs)}
    torch.save(stored, Path(__file__).parent / "slot_attention.pt")
