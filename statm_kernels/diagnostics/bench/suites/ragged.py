"""`ragged_attention`, forward with backward, on packed videos with Action Genome's group sizes.

The rivals start and end with packed rows, as the model's other layers need them. Their masks and indices are built
beforehand, as our offsets are.
"""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from statm_kernels.diagnostics.bench.suite import Case, Contest, Size, Suite, dtypes_for
from statm_kernels.diagnostics.rivals import with_backward
from statm_kernels.ops.ragged import ragged_attention

HEADS = {"heads": 8, "head_dim": 242}  # STKET's
FRAMES = 23
LAYERS = ("skel", "tkel 1", "tkel 2", "sta 1", "sta 2")  # STKET's attention layers


class GroupSizes(NamedTuple):
    """How many queries and keys each group has, as [groups] tensors."""

    queries: Tensor
    keys: Tensor


class Padding(NamedTuple):
    """Indices between packed rows and a batch that is padded to the largest group."""

    query_rows: Tensor  # [groups, most queries]: the packed row of each entry
    key_rows: Tensor  # [groups, most keys]
    key_mask: Tensor  # [groups, most keys]: false for padding
    real_queries: Tensor  # [queries]: where each packed row is in the flattened batch


def cases(device: torch.device, size: Size) -> list[Case]:
    """The cases of a run of this size."""
    dtypes = dtypes_for(device, size)
    chosen = {
        "toy": product(["tkel 2"], [1], dtypes),
        "quick": product(["tkel 1"], [8], dtypes),
        "short": product(["tkel 1", "sta 1"], [32], dtypes),
        "full": product(LAYERS, [1, 8, 64], dtypes),
    }[size]
    return [{"layer": layer, "videos": videos, **HEADS, "dtype": dtype} for layer, videos, dtype in chosen]


def group_sizes(layer: str, videos: int) -> GroupSizes:
    """Random sizes for one of `LAYERS`. A frame has 1 to 9 pairs, 2.1 on average."""
    pairs = (1 + torch.poisson(torch.full((videos, FRAMES), 1.1))).clamp(max=9).long()
    if layer == "skel":  # a group is a frame
        return GroupSizes(queries=pairs.flatten(), keys=pairs.flatten())
    if layer.startswith("tkel"):  # two frames, of which the last layer updates only the later
        keys = (pairs[:, 1:] + pairs[:, :-1]).flatten()
        return GroupSizes(queries=keys if layer == "tkel 1" else pairs[:, 1:].flatten(), keys=keys)
    keys = torch.randint(1, 11, (int(pairs.sum()),)).clamp(max=4)  # a pair's last occurrences
    return GroupSizes(queries=keys if layer == "sta 1" else torch.ones_like(keys), keys=keys)


def _offsets(sizes: Tensor) -> Tensor:
    return functional.pad(sizes.cumsum(0), (1, 0))


def _padded_rows(sizes: Tensor) -> tuple[Tensor, Tensor]:
    """The packed row of each entry of a padded batch, and the mask of its real entries."""
    within_group = torch.arange(int(sizes.max()), device=sizes.device)
    mask = within_group < sizes[:, None]
    return (_offsets(sizes)[:-1, None] + within_group) * mask, mask


def _padding(sizes: GroupSizes) -> Padding:
    query_rows, query_mask = _padded_rows(sizes.queries)
    key_rows, key_mask = _padded_rows(sizes.keys)
    return Padding(query_rows, key_rows, key_mask, real_queries=query_mask.flatten().nonzero()[:, 0])


def padded_sdpa(q: Tensor, k: Tensor, v: Tensor, padding: Padding) -> tuple[Tensor]:
    """SDPA on padded groups, from and to packed rows [rows, heads, head_dim]."""
    head_dim = q.shape[2]
    extra = -head_dim % 8 if q.is_cuda else 0  # a GPU's fused kernels need a multiple of 8

    def padded(x: Tensor, rows: Tensor) -> Tensor:
        return functional.pad(x, (0, extra))[rows].transpose(1, 2)

    out = functional.scaled_dot_product_attention(
        padded(q, padding.query_rows),
        padded(k, padding.key_rows),
        padded(v, padding.key_rows),
        attn_mask=padding.key_mask[:, None, None],
        scale=head_dim**-0.5,
    )
    return (out.transpose(1, 2).flatten(0, 1)[padding.real_queries, :, :head_dim],)


def flex(q: Tensor, k: Tensor, v: Tensor, blocks: BlockMask) -> tuple[Tensor]:
    """FlexAttention on the packed rows as one sequence, with heads padded to a power of two."""
    head_dim = q.shape[2]
    extra = max(16, 1 << (head_dim - 1).bit_length()) - head_dim
    q, k, v = (functional.pad(x, (0, extra)).transpose(0, 1)[None] for x in (q, k, v))
    out = flex_attention(q, k, v, block_mask=blocks, scale=head_dim**-0.5)
    return (out[0].transpose(0, 1)[..., :head_dim],)


def _block_mask(sizes: GroupSizes, device: torch.device) -> BlockMask:
    query_group = torch.repeat_interleave(sizes.queries)
    key_group = torch.repeat_interleave(sizes.keys)

    def same_group(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return query_group[query] == key_group[key]

    return create_block_mask(same_group, B=None, H=None, Q_LEN=len(query_group), KV_LEN=len(key_group), device=device)


def contest(case: Case, device: torch.device, compiled: bool) -> Contest:
    """The op, padded SDPA and, on a GPU, FlexAttention."""
    torch.manual_seed(0)
    sizes = GroupSizes._make(x.to(device) for x in group_sizes(case["layer"], case["videos"]))
    random_leaf = partial(torch.randn, dtype=getattr(torch, case["dtype"]), device=device, requires_grad=True)
    q = random_leaf(int(sizes.queries.sum()), case["heads"], case["head_dim"])
    k = random_leaf(int(sizes.keys.sum()), case["heads"], case["head_dim"])
    v = random_leaf(k.shape)
    q_offsets = _offsets(sizes.queries)
    k_offsets = _offsets(sizes.keys)
    padding = _padding(sizes)
    forms: dict[str, Callable[[], tuple[Tensor]]] = {
        "ours": lambda: (ragged_attention(q, k, v, q_offsets, k_offsets),),
        "sdpa": partial(padded_sdpa, q, k, v, padding),
    }
    if compiled:
        forms["compiled sdpa"] = partial(torch.compile(padded_sdpa, dynamic=False), q, k, v, padding)
    if compiled and device.type == "cuda":  # on a CPU it has no backward pass
        forms["flex"] = partial(torch.compile(flex, dynamic=False), q, k, v, _block_mask(sizes, device))
    calls = {name: with_backward(form, [q, k, v]) for name, form in forms.items()}
    return Contest(calls, necessary_bytes=5 * q.nbytes + 6 * k.nbytes)


SUITE = Suite(
    cases, contest, groups=("dtype", "videos"), sizes={"batch": "videos", "heads": "heads", "head_dim": "head_dim"}
)
