"""Use the fused op with your own projections.

Each slot must report what it held two frames ago. The op's age table lets attention tell frames apart.
"""

import torch
from torch import Tensor, nn

from statm_kernels import RingMemory, time_space_attention

HEADS = 2
HEAD_DIM = 16
CAPACITY = 4
DELAY = 2


class Recall(nn.Module):
    """One attention layer over a clip, [B, T, N, dim], with a learned key for each age."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.project = nn.Linear(dim, 6 * HEADS * HEAD_DIM)
        self.age_keys = nn.Parameter(torch.randn(CAPACITY, HEADS, HEAD_DIM))
        self.read = nn.Linear(HEADS * HEAD_DIM, dim)

    def forward(self, clip: Tensor) -> Tensor:
        memory = RingMemory(CAPACITY)
        outputs = []
        for slots in clip.unbind(1):
            # Views of one packed projection: the op reads them as they are.
            q_time, k_time, v_time, q, k, v = self.project(slots).unflatten(-1, (6, HEADS, HEAD_DIM)).unbind(2)
            memory = memory.append(k_time, v_time)
            out = time_space_attention(
                q_time, memory.keys, memory.values, q, k, v, count=memory.count, age_keys=self.age_keys
            )
            outputs.append(self.read(out.flatten(2)))
        return torch.stack(outputs, 1)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    model = Recall(dim=8).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for step in range(201):
        clip = torch.randn(16, 8, 5, 8, device=device)
        loss = (model(clip)[:, DELAY:] - clip[:, :-DELAY]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            print(f"error at step {step}: {loss.item():.4f}")
