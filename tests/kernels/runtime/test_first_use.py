"""A compiled kernel is checked before its first use, and one that fails is never used."""

import importlib
import inspect
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import pytest
import torch

from statm_kernels import (
    STATM,
    FallbackWarning,
    STATMDynamics,
    ragged_attention,
    slot_attention,
    time_space_attention,
    use_backend,
)
from statm_kernels.ops.convolution.bias_relu import bias_relu
from statm_kernels.ops.group_norm.fused import fused_group_norm
from statm_kernels.ops.readout import rectified_readout
from statm_kernels.runtime import backend, first_use, fused_op, tuning, verdicts

triton = pytest.importorskip("triton")
triton_launch = pytest.importorskip("statm_kernels.runtime.triton_launch")

pytestmark = pytest.mark.gpu
FAILED = "failed their check against the reference"
OPS = ["time_space", "slot", "ragged", "readout", "bias_relu", "group_norm"]
_loaded = []  # binaries are unloaded when they are freed, and a plan may outlive its test


class Gpu:
    """Plants wrong binaries, and counts the checks, and the launches outside them."""

    def __init__(self, monkeypatch):
        self.monkeypatch = monkeypatch
        self.is_wrong = lambda variant: False
        self.launched = []
        self.compared = []  # the variants of each comparison with the reference
        self._tried = []
        compile_rightly = triton_launch.Variant.compile
        load = triton_launch.Launch._load
        disagreement = first_use.disagreement

        def compile_variant(variant):
            with self._faulty_assembler() if self.is_wrong(variant) else nullcontext():
                return compile_rightly(variant)

        def watched_load(launch, variant):
            ready = load(launch, variant)

            def run(*arguments):
                (self._tried if first_use.current_trial() else self.launched).append(variant)
                ready.run(*arguments)

            return ready._replace(run=run)

        def watched_disagreement(*arguments):
            self.compared.append(set(self._tried))
            self._tried.clear()
            return disagreement(*arguments)

        monkeypatch.setattr(triton_launch.Variant, "compile", compile_variant)
        monkeypatch.setattr(triton_launch.Launch, "_load", watched_load)
        monkeypatch.setattr(first_use, "disagreement", watched_disagreement)
        self.restart()

    def restart(self):
        """Forget all but what is on disk, as a new process would."""
        _loaded.append({})
        self.monkeypatch.setattr(triton_launch, "binaries", _loaded[-1])
        self.monkeypatch.setattr(first_use, "_passed", set())
        self.monkeypatch.setattr(first_use, "_checks_by_family", defaultdict(list))
        self.monkeypatch.setattr(fused_op, "_unsaved_calls", set())
        self.compared.clear()
        backend._announced.clear()
        tuning._changed()

    def plant(self, part_of_name, aligned=True):
        def is_wrong(variant):
            return part_of_name in variant.kernel.__name__ and (variant.alignment > 1) == aligned

        self.is_wrong = is_wrong

    def launched_a_wrong_one(self):
        return any(map(self.is_wrong, self.launched))

    @contextmanager
    def _faulty_assembler(self):
        """It is given right source code, and multiplies where it should add."""
        from triton.backends.nvidia.compiler import CUDABackend

        make_ptx = CUDABackend.make_ptx
        options = triton_launch._compiler_options

        def faulty(*arguments):
            return make_ptx(*arguments).replace("add.f32", "mul.f32").replace("add.rn.f32", "mul.rn.f32")

        with self.monkeypatch.context() as patch:
            patch.setattr(CUDABackend, "make_ptx", faulty)
            # A harmless option, so that Triton's caches keep this binary apart from the right one.
            patch.setattr(triton_launch, "_compiler_options", lambda settings: options(settings) | {"maxnreg": 250})
            yield


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(verdicts, "folder", lambda: tmp_path / "verdicts")
    yield Gpu(monkeypatch)
    tuning._changed()
    torch.compiler.reset()


def randn(*shape, dtype=torch.float32, offset=0):
    flat = torch.randn(torch.Size(shape).numel() + offset, device="cuda", dtype=dtype)
    return flat[offset:].view(shape).requires_grad_()


def attend(q, keys, values):
    return time_space_attention(q, keys, values, None, None, None)


def attention_inputs(**options):
    return [randn(3, 2, 1, 16, **options), randn(3, 4, 2, 1, 16, **options), randn(3, 4, 2, 1, 16, **options)]


def call_of(name):
    if name == "slot":
        return slot_attention, [randn(1, 3, 16), randn(1, 20, 16)]
    if name == "ragged":
        offsets = torch.tensor([0, 2, 7], device="cuda")
        return lambda *qkv: ragged_attention(*qkv, offsets, offsets), [randn(7, 1, 16) for _ in range(3)]
    if name == "readout":
        return rectified_readout, [randn(1, 5, 16), randn(16), randn(2, 16), randn(2)]
    if name == "bias_relu":
        return bias_relu, [randn(5, 16), randn(16)]
    if name == "group_norm":
        return lambda *each: fused_group_norm(*each, None, 4, 1e-5, True), [randn(1, 16, 3, 3), randn(16), randn(16)]
    if name == "dynamics":
        model = STATMDynamics(slot_dim=16, dim=16, heads=1, mlp_dim=16, layers=1, dropout=0.0).cuda()
        return lambda clip: model.rollout(clip, 2), [randn(1, 2, 2, 16)]
    return attend, attention_inputs()


def results(function, leaves, grad_offset=0):
    out = function(*leaves)
    grad = torch.arange(-grad_offset, out.numel(), device="cuda").sin().to(out.dtype)[grad_offset:].view(out.shape)
    return out, *torch.autograd.grad(out, leaves, grad)


def assert_right(got, function, leaves):
    with use_backend("reference"):
        torch.testing.assert_close(got, results(function, leaves), rtol=1e-4, atol=1e-4)


def small_block():
    return STATM(dim=16, heads=1, qkv_dim=16, mlp_dim=16, capacity=3).cuda()


def two_steps(block):
    return lambda clip, *weights: block(clip[:, 1], block(clip[:, 0])[1])[0]


@pytest.mark.parametrize("name", [*OPS, pytest.param("dynamics", marks=pytest.mark.private_api)])
def test_a_wrong_forward_kernel_is_never_used(gpu, name):
    gpu.plant("forward")
    function, leaves = call_of(name)
    with pytest.warns(FallbackWarning, match=f"{FAILED} on the .*: output 0 is off by") as caught:
        got = [results(function, leaves) for _ in range(2)]
    assert len(caught) == 1
    assert not gpu.launched
    assert_right(got[1], function, leaves)


def test_a_wrong_backward_kernel_is_never_used_and_leaves_inference_alone(gpu):
    gpu.plant("backward")
    leaves = attention_inputs()
    with pytest.warns(FallbackWarning, match="the gradient of"):
        got = results(attend, leaves)
    assert not gpu.launched
    assert_right(got, attend, leaves)
    with torch.no_grad():
        attend(*leaves)
    assert len(gpu.launched) == 1


@pytest.mark.parametrize(
    ("width", "kernel", "right", "wrong"),
    [
        (16, "forward_kernel", "held += terms", "held = terms"),
        (100, "forward_kernel", "inside & (start > span.first)", "inside & (start < span.first)"),
        (100, "backward_kernel", "inside & (start > span.first)", "inside & (start < span.first)"),
        (100, "forward_kernel", "first_chunk + own_chunks", "own_chunks"),
        (16, "mean_kernel", "sums += tl.load(pointers", "sums = tl.load(pointers"),
        (16, "norm_grad_kernel", "sums += tl.load(norm_terms", "sums = tl.load(norm_terms"),
    ],
    ids=["tiles in registers", "tiles in memory", "tiles backward", "shared chunks", "spans", "the norm's terms"],
)
def test_slot_attention_is_checked_on_sums_that_only_large_inputs_need(
    gpu, monkeypatch, tmp_path, width, kernel, right, wrong
):
    binding = importlib.import_module("statm_kernels.ops.slot.triton_backend")
    source = inspect.getsource(inspect.getmodule(getattr(binding, kernel).fn))
    assert source.count(right) == 1
    (tmp_path / f"{tmp_path.name}.py").write_text(source.replace(right, wrong))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(binding, kernel, getattr(importlib.import_module(tmp_path.name), kernel))

    def normed(q, k, weight, bias):
        return slot_attention(q, k, norm_weight=weight, norm_bias=bias)

    leaves = [randn(1, 3, width), randn(1, 20, width), randn(width), randn(width)]
    with pytest.warns(FallbackWarning, match=FAILED):
        got = results(normed, leaves)
    assert not gpu.launched
    assert_right(got, normed, leaves)


def test_a_backend_chosen_by_name_raises(gpu):
    gpu.plant("forward")
    for _ in range(2):
        with use_backend("triton"), pytest.raises(NotImplementedError, match=FAILED):
            attend(*attention_inputs())


@pytest.mark.parametrize("wrong", ["forward", "backward"])
def test_the_binary_for_misaligned_tensors_has_its_own_check(gpu, wrong):
    gpu.plant(wrong, aligned=False)
    results(attend, attention_inputs())
    leaves = attention_inputs(offset=int(wrong == "forward"))
    with pytest.warns(FallbackWarning, match=FAILED):
        got = results(attend, leaves, grad_offset=int(wrong == "backward"))
    assert not gpu.launched_a_wrong_one()
    assert_right(got, attend, leaves)


@pytest.mark.parametrize("wrong", [None, "forward", "backward"])
def test_under_torch_compile(gpu, wrong):
    gpu.plant(wrong or "no kernel")
    leaves = attention_inputs()
    with pytest.warns(FallbackWarning, match=FAILED) if wrong else nullcontext():
        got = results(torch.compile(attend, fullgraph=True, backend="aot_eager"), leaves)
    assert len(gpu.launched) == (0 if wrong else 2)
    assert_right(got, attend, leaves)


def test_a_compiled_backward_pass_never_reads_what_a_refused_forward_kernel_would_have_saved(gpu):
    leaves = attention_inputs()
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    compiled(*leaves)
    gpu.restart()
    with gpu.monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        with pytest.warns(FallbackWarning, match="capture"):
            out = compiled(*leaves)
    assert_right(results(lambda *_: out, leaves), attend, leaves)


@pytest.mark.private_api
@pytest.mark.parametrize("method", ["step", "sequence"])
@pytest.mark.parametrize("wrong", ["norm_forward", "norm_backward"])
def test_a_block_with_a_wrong_training_kernel_is_composed(gpu, wrong, method):
    gpu.plant(wrong)
    block = small_block()
    function = two_steps(block) if method == "step" else lambda clip, *weights: block.sequence(clip)
    leaves = [randn(1, 2, 3, 16), *block.parameters()]
    with pytest.warns(FallbackWarning, match=f"fused STATM block's {method}.*{FAILED}"):
        got = results(function, leaves)
    assert not gpu.launched_a_wrong_one()
    assert_right(got, function, leaves)


@pytest.mark.private_api
@pytest.mark.parametrize(("wrong", "aligned"), [(None, True), ("mlp", True), ("mlp", False), ("attention", False)])
@torch.inference_mode()
def test_a_stream_gets_each_frame_once(gpu, wrong, aligned):
    """A binary for misaligned weights is refused only in the middle of a step."""
    gpu.plant(wrong or "no kernel", aligned)
    block, clip = small_block(), torch.randn(1, 2, 3, 16, device="cuda")
    for weight in block.parameters():
        weight.data = randn(*weight.shape, offset=int(not aligned)).data.copy_(weight)

    def run():
        memory = block.empty_memory(clip[:, 0]).stream()
        return [block(frame, memory)[0] for frame in clip.unbind(1)], memory.tensors(), block.rollout(clip, 2)

    with pytest.warns(FallbackWarning, match=FAILED) if wrong else nullcontext():
        got = run()
    assert any("mlp" in variant.kernel.__name__ for variant in gpu.launched) == (wrong is None)
    assert not gpu.launched_a_wrong_one()
    with use_backend("reference"):
        torch.testing.assert_close(got, run(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("is_direct", [pytest.param(True, marks=pytest.mark.private_api), False])
def test_each_binary_that_is_launched_has_been_compared(gpu, monkeypatch, is_direct):
    monkeypatch.setattr(triton_launch, "_LAUNCHES_DIRECTLY", is_direct)
    for options in ({}, {"offset": 1}, {"dtype": torch.bfloat16}):
        results(attend, attention_inputs(**options))
    torch.set_float32_matmul_precision("high")
    try:
        results(lambda *qkv: time_space_attention(*qkv, None, None, None, temporal="as"), attention_inputs())
    finally:
        torch.set_float32_matmul_precision("highest")
    assert len(set(gpu.launched)) == 8
    assert set(gpu.launched) == set().union(*gpu.compared)


@pytest.mark.parametrize("name", ["slot", "ragged"])
def test_tf32_may_be_switched_between_the_passes(gpu, name):
    function, leaves = call_of(name)
    out = function(*leaves)
    forward_launches = len(gpu.launched)
    torch.set_float32_matmul_precision("high")
    try:
        out.sum().backward()
    finally:
        torch.set_float32_matmul_precision("highest")
    assert "tf32" in {getattr(variant.settings, "precision", None) for variant in gpu.launched[forward_launches:]}
    assert len(gpu.compared) == 2


def test_a_launch_that_no_check_covers_is_refused(gpu):
    from statm_kernels.ops.time_space.arguments import Inputs, Options
    from statm_kernels.ops.time_space.triton_backend import Kernels

    inputs = Inputs(*attention_inputs())
    with pytest.raises(first_use.KernelRefusedError, match="no small case checks"):
        Kernels(inputs, Options(), False).forward(inputs, [torch.empty_like(inputs.q_time)], [])
    assert not gpu.launched


@pytest.mark.parametrize("wrong", [False, True])
def test_the_verdict_is_kept_for_each_model_of_gpu(gpu, monkeypatch, wrong):
    gpu.plant("forward" if wrong else "no kernel")

    def comparisons():
        gpu.restart()
        gpu.launched.clear()
        with pytest.warns(FallbackWarning, match=FAILED) if wrong else nullcontext():
            results(attend, attention_inputs())
        assert len(gpu.launched) == (0 if wrong else 2)
        return len(gpu.compared)

    assert [comparisons(), comparisons()] == [1, 0]
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda *_: "another model")
    assert comparisons() == 1


def test_other_sizes_need_no_other_check_and_the_cache_need_not_be_writable(gpu):
    verdicts.folder().write_text("a file in the folder's place")
    for batch, length in [(1, 1), (5, 9)]:
        results(attend, [randn(batch, 2, 1, 16), *(randn(batch, length, 2, 1, 16) for _ in range(2))])
    assert len(gpu.compared) == 1


def test_the_callers_state_is_left_alone(gpu):
    block, clip = small_block(), randn(1, 2, 3, 16)

    def first_use_and_state():
        saved = []
        torch.manual_seed(1)
        torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
                out = two_steps(block)(clip)
                dropped = time_space_attention(*attention_inputs(), None, None, None, dropout_p=0.5)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return out, dropped, len(saved), torch.rand(4), torch.rand(4, device="cuda")

    cold = first_use_and_state()
    assert len(gpu.compared) == 2
    assert all(x.grad is None for x in (clip, *block.parameters()))
    torch.testing.assert_close(cold, first_use_and_state(), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_under_anomaly_detection(gpu):
    block = small_block()
    leaves = [randn(1, 2, 3, 16), *block.parameters()]
    with torch.autograd.detect_anomaly():
        got = results(two_steps(block), leaves)
    assert_right(got, two_steps(block), leaves)


@pytest.mark.parametrize("wrong", [False, True])
def test_threads_share_one_check(gpu, wrong):
    gpu.plant("forward" if wrong else "no kernel")
    leaves = attention_inputs()
    together = threading.Barrier(2)

    def run(_):
        together.wait()
        return results(attend, leaves)

    with pytest.warns(FallbackWarning, match=FAILED) if wrong else nullcontext(), ThreadPoolExecutor(2) as pool:
        both = list(pool.map(run, range(2)))
    assert len(gpu.compared) == 1
    assert len(gpu.launched) == (0 if wrong else 4)
    for got in both:
        assert_right(got, attend, leaves)


@pytest.mark.parametrize("is_warm", [False, True])
@torch.no_grad()
def test_a_capture_takes_only_kernels_that_were_checked_before_it(gpu, is_warm):
    leaves = attention_inputs()
    with use_backend("reference"):
        expected = attend(*leaves)
    if is_warm:
        attend(*(x[:1] for x in leaves))
        gpu.launched.clear()
    graph = torch.cuda.CUDAGraph()
    with nullcontext() if is_warm else pytest.warns(FallbackWarning, match="capture"), torch.cuda.graph(graph):
        out = attend(*leaves)
    graph.replay()
    torch.testing.assert_close(out, expected, rtol=1e-4, atol=1e-4)
    assert len(gpu.launched) == is_warm
    attend(*leaves)
    assert len(gpu.launched) == is_warm + 1
