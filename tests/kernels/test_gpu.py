"""What only a GPU can show."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from statm_kernels import STATM, time_space_attention
from tests.support.compare import assert_agree, differentiable, error, evaluate, evaluate_exactly, gradients
from tests.support.gpu_memory import has_free_memory, skip_unless_free_memory
from tests.support.time_space_cases import Case, assert_matches_float64

pytestmark = pytest.mark.gpu


@pytest.fixture
def binaries():
    from statm_kernels.runtime.triton_launch import binaries

    return binaries


def kernel_names(call):
    call()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    names = [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return [name for name in names if "FillFunctor" not in name]  # the tests' own NaN fill


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("slots", "width"), [(7, 64), (11, 32), (24, 48), (24, 64), (64, 256)])
@pytest.mark.parametrize("temporal", ["cs", "as"])
def test_a_gpu_full_of_programs(dtype, slots, width, temporal):
    # The largest of these cases takes gigabytes in float64, so a small GPU gets a few of the samples.
    counts = tuple(range(40)) if has_free_memory(16) else (7, 39)
    case = Case(len(counts), 24, slots, 4, width, dtype, counts=counts, temporal=temporal, layout="packed")
    assert_matches_float64(case, "cuda")


def test_offsets_beyond_31_bits():
    skip_unless_free_memory(30)
    frame = torch.randn(2100, 16, 4, 64, dtype=torch.bfloat16, device="cuda")
    ring = torch.randn(2100, 256, 16, 4, 64, dtype=torch.bfloat16, device="cuda")
    assert ring[-1].storage_offset() > 2**31

    def run(frame, ring):
        leaves = [x.detach().requires_grad_() for x in (frame, ring, ring, frame, frame, frame)]
        out = time_space_attention(*leaves)
        return [x[-1].clone() for x in (out, *torch.autograd.grad(out, leaves, frame))]

    assert all(map(torch.equal, run(frame, ring), run(frame[-1:].clone(), ring[-1:].clone())))
    torch.cuda.empty_cache()


def test_more_samples_than_a_second_grid_axis_holds():
    assert_matches_float64(Case(batch=2**16 + 1, length=2, slots=2, heads=1, width=16, ages=("age_keys",)), "cuda")


def test_the_tf32_setting_is_followed():
    arguments = Case(slots=24, width=64, temporal="as").arguments("cuda")
    exact = evaluate_exactly(arguments)
    assert_agree(evaluate(arguments), exact, 5e-6)
    torch.set_float32_matmul_precision("high")
    try:
        rough = evaluate(arguments)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert all(5e-5 < error(rough[name], exact[name]) < 5e-3 for name in ("out 0", "q", "q_time"))
    assert_agree(evaluate(arguments), exact, 5e-6)


def test_batch_and_memory_never_compile_again(binaries):
    case = Case(slots=5, width=24, ages=("age_keys",), masked=True)
    evaluate(replace(case, counts=(1, 1)).arguments("cuda"))
    compiled = len(binaries)
    for batch, length in [(1, 1), (1, 16), (3, 17), (16, 32), (32, 3), (257, 2), (2, 128)]:
        evaluate(replace(case, batch=batch, length=length, counts=tuple(range(batch))).arguments("cuda"))
    assert len(binaries) == compiled


@pytest.mark.parametrize("ages", [(), ("age_keys", "age_values")])
def test_one_launch_each_way(ages):
    arguments = Case(counts=(3, 9), ages=ages, masked=True, layout="packed").arguments("cuda")
    leaves, cotangent = list(differentiable(arguments).values()), torch.randn(2, 7, 2, 32, device="cuda")
    names = kernel_names(lambda: torch.autograd.grad(time_space_attention(**arguments), leaves, cotangent))
    assert names == ["forward_kernel", "backward_kernel", *(["age_grad_kernel"] if ages else [])]


def test_a_training_step_replays_as_a_graph_with_fresh_dropout():
    arguments = Case(dropout_p=0.5).arguments("cuda") | {"count": torch.tensor([1, 2], device="cuda")}
    leaves, cotangent = list(differentiable(arguments).values()), torch.randn(2, 7, 2, 32, device="cuda")

    def step():
        out = time_space_attention(**arguments)
        return [out.detach(), *torch.autograd.grad(out, leaves, cotangent)]

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    arguments["count"] += 3
    arguments["q"].data.normal_()
    torch.manual_seed(3)
    graph.replay()
    first = [x.clone() for x in results]
    graph.replay()
    assert not torch.equal(first[0], results[0])
    torch.manual_seed(3)
    assert all(map(torch.equal, first, step()))


@torch.no_grad()
def test_a_stream_replays_as_a_graph_past_wrap_around():
    block, clip = STATM(capacity=3).cuda(), torch.randn(2, 9, 7, 128, device="cuda")
    expected = block.sequence(clip)
    slots = clip[:, 0].clone()
    memory = block.empty_memory(slots).stream()
    block(slots, memory.clone())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        predicted, _ = block(slots, memory)
    for _ in range(2):
        for t in range(9):
            slots.copy_(clip[:, t])
            graph.replay()
            torch.testing.assert_close(predicted, expected[:, t], atol=2e-5, rtol=0)
        memory.reset(torch.ones(2, dtype=torch.bool, device="cuda"))


@pytest.mark.parametrize("capacity", [3, None])
def test_steps_never_wait_for_the_device(capacity):
    block, clip = STATM(capacity=capacity).cuda(), torch.randn(2, 5, 7, 128, device="cuda")
    mask = torch.tensor([True, False], device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        _, memory = block(clip[:, 0])
        block(clip[:, 1], memory.reset(mask))[0].sum().backward()
        with torch.no_grad():
            future = block.rollout(clip, 4)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert future.isfinite().all()


def test_the_launch_goes_to_the_current_stream():
    arguments = Case().arguments("cuda")
    expected, q = time_space_attention(**arguments), arguments["q"].detach()
    late = torch.zeros_like(q).requires_grad_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        late.data.copy_(q)
        got = time_space_attention(**arguments | {"q": late})
    torch.cuda.synchronize()
    assert torch.equal(got, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_launch_goes_to_the_tensors_gpu():
    with torch.cuda.device(0):
        assert_matches_float64(Case(), "cuda:1")


class WholeClip(STATM):
    def forward(self, clip):
        return self.sequence(clip)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_data_parallel_gives_one_gpus_gradients():
    block, clip = WholeClip(capacity=3).cuda(), torch.randn(4, 5, 9, 128, device="cuda", requires_grad=True)
    got = gradients(torch.nn.DataParallel(block, [0, 1])(clip), block, clip)
    assert_agree(got, gradients(block(clip), block, clip), 1e-4)


def test_threads_meet_a_cold_kernel_together():
    arguments = Case(slots=9, width=40).arguments("cuda")
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: evaluate(arguments), range(4)))
    for got in results:
        assert_agree(got, evaluate_exactly(arguments), 1e-5)


@pytest.mark.parametrize("temporal", ["cs", "as"])
@pytest.mark.parametrize("counts", [None, (1,)])
def test_tritons_own_launcher_takes_sizes_of_one(temporal, counts, monkeypatch):
    """Left to itself, it compiles an integer that is 1 as a constant."""
    monkeypatch.setattr("statm_kernels.runtime.triton_launch._LAUNCHES_DIRECTLY", False)
    sizes = {"batch": 1, "length": 1, "slots": 3, "heads": 1, "width": 16}
    case = Case(**sizes, counts=counts, temporal=temporal, ages=("age_keys", "age_values"), masked=True)
    assert_matches_float64(case, "cuda")
