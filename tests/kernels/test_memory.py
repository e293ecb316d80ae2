"""`RingMemory`, alone and inside the layers."""

import copy
import pickle

import pytest
import torch
from torch.utils import _pytree
from torch.utils.checkpoint import checkpoint

from statm_kernels import STATM, FallbackWarning, RingMemory, TimeSpaceAttention
from tests.support.attention_oracle import attend
from tests.support.blocks import run_steps, small_block
from tests.support.compare import assert_agree, gradients

capacities = pytest.mark.parametrize("capacity", [3, None])


def test_frame_f_lies_at_f_modulo_the_capacity():
    memory, earlier = RingMemory(3), []
    for frame in range(5):
        earlier.append(memory)
        memory = memory.append(torch.full((1, 1, 1, 1), 1.0 + frame), torch.full((1, 1, 1, 1), -1.0 - frame))
    assert memory.keys.flatten().tolist() == [4, 5, 3] == (-memory.values).flatten().tolist()
    assert memory.count.tolist() == [5]
    assert earlier[3].keys.flatten().tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("temporal", "capacity", "aged"), [("cs", 3, True), ("as", 3, True), ("cs", None, False), ("cs", 1, False)]
)
def test_gradients_past_wrap_around_equal_a_list_of_frames(backend, device, temporal, capacity, aged):
    layer = TimeSpaceAttention(16, 2, 24, capacity, temporal, bias=aged).to(device)
    clip = torch.randn(1, 8, 2, 16, device=device, requires_grad=True)
    codes = [torch.randn(3, 16, device=device, requires_grad=True)] if aged else []
    age_codes = codes[0] if aged else None
    got, _ = run_steps(lambda slots, memory: layer(slots, memory, age_codes=age_codes), clip)
    frames = list(clip.unbind(1))
    expected = torch.stack([attend(layer, frames[t], frames[: t + 1], age_codes) for t in range(8)], 1)
    assert_agree(gradients(got, layer, clip, *codes), gradients(expected, layer, clip, *codes), 1e-5)


@capacities
def test_checkpoints_of_both_kinds_equal_the_plain_run(capacity):
    block, clip = small_block(capacity), torch.randn(2, 7, 3, 16, requires_grad=True)

    def on_tensors(slots, *tensors):
        out, memory = block(slots, RingMemory.from_tensors(*tensors, unlimited=capacity is None))
        return out, *memory.tensors()

    def reentrant(slots, memory):
        out, *tensors = checkpoint(
            on_tensors, slots, *(memory or block.empty_memory(slots)).tensors(), use_reentrant=True
        )
        return out, RingMemory.from_tensors(*tensors, unlimited=capacity is None)

    expected = gradients(run_steps(block, clip)[0], block, clip)
    for step in (lambda *arguments: checkpoint(block, *arguments, use_reentrant=False), reentrant):
        out, memory = run_steps(step, clip)
        assert_agree(gradients(out, block, clip), expected, 1e-6)
        assert memory.count.tolist() == [7, 7]


def test_a_reentrant_checkpoint_cannot_drop_gradients_silently():
    block, clip = small_block(), torch.randn(2, 3, 3, 16, requires_grad=True)
    out, _ = run_steps(lambda *arguments: checkpoint(block, *arguments, use_reentrant=True), clip)
    with pytest.raises(RuntimeError, match="written with gradients off"):
        out.sum().backward()


@pytest.mark.parametrize("change", [lambda m: m, RingMemory.clone, lambda m: m.reset(torch.tensor([True, False]))])
def test_a_memory_written_without_grad_must_be_detached(change):
    block, slots = small_block(), torch.randn(2, 3, 16)
    with torch.no_grad():
        _, memory = block(slots)
    with pytest.raises(RuntimeError, match=r"memory.detach\(\)"):
        block(slots, change(memory))
    assert block(slots, change(memory).detach())[0].requires_grad


def test_a_memory_can_be_reused_and_differentiated_twice():
    block, clip = small_block(), torch.randn(2, 5, 3, 16, requires_grad=True)
    _, memory = run_steps(block, clip[:, :4])
    first, second = block(clip[:, 4], memory)[0], block(clip[:, 4], memory)[0]
    assert torch.equal(first, second)
    grads = [torch.autograd.grad(out[..., 0].sum(), clip, retain_graph=True)[0] for out in (first, first, second)]
    assert torch.equal(grads[0], grads[1])
    assert torch.equal(grads[0], grads[2])
    assert [bool(frame.any()) for frame in grads[0].unbind(1)] == [False, False, True, True, True]
    (truncated,) = torch.autograd.grad(block(clip[:, 4], memory.detach())[0][..., 0].sum(), clip)
    assert not truncated[:, :4].any()


@capacities
@pytest.mark.parametrize("stream", [False, True])
@torch.no_grad()
def test_reset_clears_even_nan_and_spares_the_others(backend, device, capacity, stream):
    block = small_block(capacity).to(device)
    old, new = torch.randn(2, 2, 4, 2, 16, device=device)
    old[0] = torch.nan
    _, memory = run_steps(block, old, RingMemory(capacity).stream() if stream else None)
    got, memory = run_steps(block, new, memory.reset(torch.tensor([True, False])))
    torch.testing.assert_close(got[:1], run_steps(block, new[:1])[0])
    torch.testing.assert_close(got[1:], run_steps(block, torch.cat([old, new], 1)[1:])[0][:, 4:])
    assert memory.count.tolist() == [4, 8]
    torch.testing.assert_close(run_steps(block, new[:, :2], memory.reset())[0][:1], got[:1, :2])


@capacities
@torch.no_grad()
def test_a_stream_may_begin_at_any_frame(capacity):
    block, clip = small_block(capacity), torch.randn(2, 9, 3, 16)
    expected, _ = run_steps(block, clip)
    for split in range(1, 9):
        _, memory = run_steps(block, clip[:, :split])
        before = memory.clone()
        torch.testing.assert_close(run_steps(block, clip[:, split:], memory.stream())[0], expected[:, split:])
        assert all(map(torch.equal, memory.tensors(), before.tensors()))


@torch.no_grad()
def test_a_stream_is_written_in_place_and_forks():
    block, clip = small_block(), torch.randn(2, 8, 3, 16)
    stream = block(clip[:, 0])[1].stream()
    fork, addresses = stream.clone(), [x.data_ptr() for x in stream.tensors()]
    out, returned = run_steps(block, clip[:, 1:], stream)
    assert returned is stream is stream.reset(torch.tensor([False, True]))
    assert [x.data_ptr() for x in stream.tensors()] == addresses
    assert (stream.count.tolist(), fork.count.tolist()) == ([8, 0], [1, 1])
    assert torch.equal(run_steps(block, clip[:, 1:], fork)[0], out)


def test_a_refused_step_leaves_a_stream_as_it_was():
    block, slots = small_block(), torch.randn(2, 3, 16)
    stream = block(slots)[1].stream()
    before = stream.clone()
    with pytest.raises(RuntimeError, match="carries no gradients"):
        block(slots, stream)
    with torch.no_grad():
        with pytest.raises(ValueError, match=r"holds frames of .* \[2, 3, 2, 8\], but k is \[1, 3, 2, 8\]"):
            block(slots[:1], stream)
        with pytest.raises(TypeError, match=r"slot_mask must be torch\.bool"):
            block(slots, stream, slot_mask=torch.ones(2, 3))
        with pytest.raises(TypeError, match=r"holds torch\.float32, but k is torch\.bfloat16"):
            copy.deepcopy(block).bfloat16()(slots.bfloat16(), stream)
    assert all(map(torch.equal, stream.tensors(), before.tensors()))


def test_no_state_is_left_in_the_block():
    block, a, b = small_block(), torch.randn(2, 4, 3, 16), torch.randn(3, 4, 5, 16)
    alone, _ = run_steps(block, b)
    run_steps(block.eval(), a)
    assert torch.equal(run_steps(block.train(), b)[0], alone)
    assert list(block.state_dict()) == [name for name, _ in block.named_parameters()]


def test_a_memory_is_a_tree_of_tensors_and_pickles():
    memory = small_block()(torch.randn(2, 3, 16))[1].detach()
    for copied in (_pytree.tree_map(torch.clone, memory), pickle.loads(pickle.dumps(memory))):
        assert copied.capacity == 3
        assert all(map(torch.equal, copied.tensors(), memory.tensors()))


@pytest.mark.inductor
@pytest.mark.parametrize("stream", [False, True])
def test_filling_a_ring_compiles_once(backend, device, stream):
    torch.compiler.reset()
    block = small_block().to(device)
    clip = torch.randn(1, 7, 2, 16, device=device, requires_grad=not stream)
    step = torch.compile(
        block, fullgraph=True, backend="inductor" if backend == "cpp" or device == "cuda" else "aot_eager"
    )
    with torch.set_grad_enabled(not stream):
        memory = block.empty_memory(clip[:, 0])
        first, memory = step(clip[:, 0], memory.stream() if stream else memory)
        with torch.compiler.set_stance("fail_on_recompile"):
            rest, memory = run_steps(step, clip[:, 1:], memory)
        got, (expected, _) = torch.cat([first[:, None], rest], 1), run_steps(block, clip)
    assert memory.count.tolist() == [7]
    torch.testing.assert_close(got, expected)
    if not stream:
        assert_agree(gradients(got, block, clip), gradients(expected, block, clip), 1e-5)


@capacities
def test_a_whole_loop_compiles_from_no_memory(capacity):
    torch.compiler.reset()
    block, clip = small_block(capacity), torch.randn(2, 4, 3, 16, requires_grad=True)
    got = torch.compile(lambda clip: run_steps(block, clip)[0], fullgraph=True, backend="aot_eager")(clip)
    assert_agree(gradients(got, block, clip), gradients(run_steps(block, clip)[0], block, clip), 1e-5)


@pytest.mark.parametrize("capacity", [0, -1, 2.5, True])
def test_bad_capacity(capacity):
    with pytest.raises(ValueError, match="capacity must be a positive integer"):
        RingMemory(capacity)


@torch.no_grad()
def test_an_unlimited_stream_grows_only_with_its_frames():
    block, slots = small_block(None), torch.randn(2, 3, 16)
    forked = cleared = block(slots)[1].stream()
    for frame in range(30):
        forked = block(slots, forked.stream())[1]
        cleared = block(slots, cleared.reset(torch.tensor([frame % 3 == 0] * 2)))[1]
    assert forked.count.tolist() == [31, 31]
    assert forked.keys.shape[1] <= 62
    assert cleared.keys.shape[1] <= 6


def test_a_memory_in_training_can_be_saved():
    block, slots = small_block(), torch.randn(2, 3, 16)
    _, memory = block(slots)
    assert torch.equal(block(slots, pickle.loads(pickle.dumps(memory)))[0], block(slots, memory)[0])


@torch.no_grad()
def test_an_exported_step_takes_its_own_output(tmp_path):
    block, clip = small_block(), torch.randn(2, 6, 3, 16)
    _, memory = block(clip[:, 0])
    torch.export.save(torch.export.export(block, (clip[:, 1].clone(), memory)), tmp_path / "step.pt2")
    step = torch.export.load(tmp_path / "step.pt2").module()
    torch.testing.assert_close(run_steps(step, clip[:, 1:], memory)[0], block.sequence(clip)[:, 1:])


def test_steps_under_vmap():
    block, clips = small_block(), torch.randn(4, 2, 5, 3, 16)
    with pytest.warns(FallbackWarning, match="torch.func"):
        mapped = torch.vmap(lambda clip: run_steps(block, clip)[0])(clips)
    torch.testing.assert_close(mapped, block.sequence(clips.flatten(0, 1)).view_as(clips))


def test_an_unlimited_memory_is_as_long_as_its_longest_sample():
    block, frames = STATM(8, 2, 8, 8, capacity=None), torch.randn(14, 2, 3, 8)
    memory = None
    for step, slots in enumerate(frames):
        predicted, memory = block(slots, memory)
        memory = memory.reset(torch.tensor([step % 4 == 3, step % 4 == 1]))
        assert memory.keys.shape[1] == memory.count.max()
    alone = block.sequence(frames[None, 10:, 1])[0, -1]
    torch.testing.assert_close(gradients(predicted[1], block), gradients(alone, block))


@torch.no_grad()
def test_a_saved_memory_loads_with_weights_only(tmp_path):
    memory = RingMemory(3).append(*torch.randn(2, 1, 2, 2, 4))
    torch.save(memory, tmp_path / "memory.pt")
    loaded = torch.load(tmp_path / "memory.pt", weights_only=True)
    frame = torch.randn(2, 1, 2, 2, 4)
    torch.testing.assert_close(loaded.append(*frame).tensors(), memory.append(*frame).tensors(), rtol=0, atol=0)


@pytest.mark.parametrize("capacity", [1, 3, None])
def test_a_compact_append_writes_what_a_full_one_does(capacity):
    frames = torch.randn(9, 2, 2, 3, 2, 4, requires_grad=True)
    compact, full = RingMemory(capacity), RingMemory(capacity)
    for index, (k, v) in enumerate(frames):
        if index == 7:  # from here on the samples write different positions
            compact, full = (memory.reset(torch.tensor([True, False])) for memory in (compact, full))
        compact, full = compact.append(k, v, compact=True), full.append(k, v)
        torch.testing.assert_close(compact.tensors(), full.tensors(), rtol=0, atol=0)
        got, expected = (
            torch.autograd.grad((x.keys * x.values).sum(), frames, retain_graph=True) for x in (compact, full)
        )
        torch.testing.assert_close(got, expected)
