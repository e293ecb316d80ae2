import copy
import inspect
import pickle
import threading
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import distributed, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from statm_kernels import StatefulPredictor, accelerate, add_memory, stream
from tests.support.compare import assert_agree, gradients
from tests.support.memory_hosts import Host, train_branch


@pytest.fixture
def video():
    return torch.randn(2, 5, 3, 8)


@pytest.fixture
def model():
    model = Host()
    train_branch(add_memory(model, "predictor", capacity=3))
    return model


def by_hand(model, video, capacity=3):
    """What `model` should compute, in plain PyTorch."""
    predictor = model.predictor
    past = []

    def predict(slots):
        qkv = functional.linear(functional.layer_norm(slots, [8]), predictor.memory_qkv_weight)
        q, k, v = (qkv + predictor.memory_qkv_bias).unflatten(-1, (3, 4, 2)).unbind(-3)
        past.append((k, v))
        keys, values = (torch.stack(x, -2) for x in zip(*past[-capacity:], strict=True))
        attended = (q[..., None, :] @ keys.mT / 2**0.5).softmax(-1) @ values
        branch = functional.linear(attended.flatten(2), predictor.memory_out_weight, predictor.memory_out_bias)
        return nn.Sequential.forward(predictor, slots) + branch

    plain = copy.copy(model)
    plain.predict = predict
    return Host.encode(plain, video)


def test_it_starts_as_the_old_model_and_learns(video):
    model = Host()
    old, old_parameters = copy.deepcopy(model), dict(model.named_parameters())
    random_state = torch.get_rng_state()
    predictor = add_memory(model, "predictor")
    assert predictor is model.predictor
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(model.get_parameter(name) is x for name, x in old_parameters.items())
    assert torch.equal(model(video), old(video))
    assert torch.equal(predictor(video[:, 0]), old.predictor(video[:, 0]))

    new = [x for name, x in model.named_parameters() if name not in old_parameters]
    optimizer = torch.optim.SGD(new, lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        model(video).square().mean().backward()
        optimizer.step()
    assert len(new) == 4
    assert all(x.grad.any() for x in new)
    assert model(video).square().mean() < old(video).square().mean()


def test_each_call_is_a_clip_of_its_own(backend, device, model, video):
    model, video = model.to(device), video.to(device)
    expected = gradients(by_hand(model, video), model)
    for call in (model, model.forward, model.training_step):
        assert_agree(gradients(call(video), model), expected, 2e-5)
    with torch.inference_mode():
        torch.testing.assert_close(model(video[:1]), expected[0][:1])


def test_another_entry_point_is_refused_until_it_is_named(model, video):
    expected = model(video)
    with pytest.raises(RuntimeError, match=r"methods=\['encode'\]"):
        model.encode(video)
    with stream(model):
        assert torch.equal(model.encode(video), expected)
    add_memory(model, "predictor", capacity=3, methods=["encode"])
    for call in (model.encode, model.encode, model):
        assert torch.equal(call(video), expected)


def test_a_second_call_keeps_the_branch_and_sets_the_capacity(model, video):
    weights = list(model.parameters())
    add_memory(model, "predictor", capacity=2)
    assert all(a is b for a, b in zip(weights, model.parameters(), strict=True))
    torch.testing.assert_close(model(video), by_hand(model, video, capacity=2))
    with pytest.raises(ValueError, match="already has a memory, with dim=8 and heads=4"):
        add_memory(model, "predictor", heads=2)


class Stepper(nn.Module):
    """Takes any number of frames, and keeps nothing but its predictor's memory."""

    def __init__(self, predictor):
        super().__init__()
        self.predictor = predictor

    def forward(self, video):
        return torch.stack([self.predictor(frame) for frame in video.unbind(1)], 1)


@pytest.fixture
def stepper():
    model = Stepper(nn.Linear(8, 8))
    train_branch(add_memory(model, "predictor", capacity=3))
    return model


@pytest.mark.parametrize("grad", [False, True])
def test_a_stream_goes_on_from_call_to_call(stepper, video, grad):
    expected, fresh = stepper(video), stepper(video[:, 2:])
    with torch.set_grad_enabled(grad), stream(stepper) as clip:
        first = stepper(video[:, :2])
        if grad:
            first.sum().backward()
            with pytest.raises(RuntimeError, match=r"detach\(\)"):
                stepper(video[:, 2:])
            clip.detach()
        clip.reset(torch.tensor([True, False]))
        rest = stepper(video[:, 2:])
    torch.testing.assert_close(rest, torch.stack([fresh[0], expected[1, 2:]]))
    assert torch.equal(stepper(video), expected)


def test_an_exception_in_mid_clip_leaves_nothing_behind(model, video):
    expected = model(video)
    frames = []

    def fail_at_the_third_frame(*_):
        frames.append(None)
        if len(frames) == 3:
            raise torch.OutOfMemoryError

    with model.corrector.register_forward_hook(fail_at_the_third_frame), pytest.raises(torch.OutOfMemoryError):
        model(video)
    with pytest.raises(RuntimeError, match="outside the model's forward"):
        model.encode(video)
    assert torch.equal(model(video), expected)


def test_threads_have_clips_of_their_own(model):
    videos = torch.randn(2, 2, 4, 3, 8)
    expected = [model(video) for video in videos]
    in_step = threading.Barrier(2, timeout=20)

    def wait(*_):
        in_step.wait()

    with model.corrector.register_forward_hook(wait), ThreadPoolExecutor(2) as pool:
        torch.testing.assert_close(list(pool.map(model, videos)), expected)


def test_a_call_may_burn_in_without_gradients(video):
    class BurnIn(Stepper):
        def forward(self, video):
            with torch.no_grad():
                first = super().forward(video[:, :2])
            return torch.cat([first, super().forward(video[:, 2:])], 1)

    model = BurnIn(nn.Linear(8, 8))
    train_branch(add_memory(model, "predictor"))
    with stream(model), torch.no_grad():
        expected = Stepper.forward(model, video)
    got = model(video)
    got.sum().backward()
    torch.testing.assert_close(got, expected)
    assert model.predictor.memory_qkv_weight.grad.any()


@pytest.mark.parametrize("make_predictor", [lambda: None, nn.Identity], ids=["layers", "identity"])
def test_old_and_new_checkpoints_load_strictly(make_predictor, video):
    old, model = Host(make_predictor()), Host(make_predictor())
    train_branch(add_memory(model, "predictor"))
    trained, expected = copy.deepcopy(model.state_dict()), model(video)

    model.load_state_dict({"corrector.bias_ih": trained["corrector.bias_ih"]}, strict=False)
    assert torch.equal(model(video), expected)
    old_weights = old.state_dict()
    model.load_state_dict(old_weights)
    assert torch.equal(model(video), old(video))
    assert old_weights.keys() == old.state_dict().keys()
    model.load_state_dict(trained)
    assert torch.equal(model(video), expected)
    del trained["predictor.memory_out_bias"]
    with pytest.raises(RuntimeError, match=r"Missing key.*memory_out_bias"):
        model.load_state_dict(trained)


@pytest.mark.parametrize("assign", [False, True])
def test_an_old_checkpoint_fills_a_model_from_the_meta_device(video, assign):
    old = Host()
    with torch.device("meta"):
        model = Host()
        add_memory(model, "predictor")
    if not assign:
        model.to_empty(device="cpu")
    model.load_state_dict(old.state_dict(), assign=assign)
    assert torch.equal(model(video), old(video))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_its_own_weights_and_clips(model, video, clone):
    expected = model(video)
    with stream(model):
        model(video)
        twin = clone(model)
    train_branch(model.predictor)
    assert torch.equal(twin(video), expected)
    assert torch.equal(twin(video), expected)
    old = Host()
    twin.load_state_dict(old.state_dict())
    assert torch.equal(twin(video), old(video))


def test_the_branch_takes_the_predictors_dtype(video):
    model = Host().bfloat16()
    expected = model(video.bfloat16())
    add_memory(model, "predictor")
    assert {x.dtype for x in model.parameters()} == {torch.bfloat16}
    assert torch.equal(model(video.bfloat16()), expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_autocast(device, video):
    model, video = Host().to(device), video.to(device)
    with torch.autocast(device, torch.bfloat16):
        old = model(video)
        predictor = add_memory(model, "predictor", capacity=3)
        torch.testing.assert_close(model(video), old, rtol=0, atol=0)
    train_branch(predictor)
    with torch.autocast(device, torch.bfloat16):
        got = model(video)
    assert_agree(gradients(got.float(), model), gradients(by_hand(model, video), model), 0.15)


@pytest.mark.parametrize("part", ["model", "predictor"])
def test_it_compiles_whole(model, video, part):
    torch.compiler.reset()
    video = video[:, :3]
    expected = gradients(model(video), model)
    (model if part == "model" else model.predictor).compile(fullgraph=True, backend="aot_eager")
    for _ in range(2):
        assert_agree(gradients(model(video), model), expected, 1e-5)


def test_a_graph_break_in_mid_clip_keeps_the_clip(video):
    class Breaks(Host):
        def predict(self, slots):
            return self.predictor(torch.compiler.disable(torch.clone)(slots))

    torch.compiler.reset()
    model = Breaks()
    train_branch(add_memory(model, "predictor", capacity=3))
    compiled = torch.compile(model, backend="eager")
    for _ in range(2):
        torch.testing.assert_close(compiled(video[:, :3]), by_hand(model, video[:, :3]))


def test_signatures_stay_for_frameworks_that_read_them():
    model = Host()
    old = model.training_step
    add_memory(model, "predictor", methods=["training_step"])
    assert inspect.unwrap(model.training_step) == old
    assert inspect.signature(model.forward) == inspect.signature(Host().forward)


class Recurrent(nn.Module):
    """Slot attention with the loop over frames and the predictor inside it, as in STEVE."""

    def __init__(self):
        super().__init__()
        self.slots = nn.Parameter(torch.randn(1, 3, 8))
        self.slot_norm, self.feature_norm = nn.LayerNorm(8), nn.LayerNorm(8)
        self.query, self.key, self.value = (nn.Linear(8, 8, bias=False) for _ in range(3))
        self.gru = nn.GRUCell(8, 8)
        self.predictor = nn.Linear(8, 8)

    def forward(self, video):
        slots = self.slots.expand(len(video), -1, -1)
        for frame in video.unbind(1):
            features = self.feature_norm(frame)
            weights = (self.query(self.slot_norm(slots)) @ self.key(features).mT).softmax(1) + 1e-8
            updates = weights / weights.sum(2, keepdim=True) @ self.value(features)
            slots = self.predictor(self.gru(updates.flatten(0, 1), slots.flatten(0, 1)).view_as(slots))
        return slots


@pytest.mark.private_api
@pytest.mark.parametrize("accelerate_first", [False, True])
@pytest.mark.parametrize("nested", [False, True])
def test_it_goes_with_accelerate_in_either_order(accelerate_first, nested):
    model = nn.Sequential(Recurrent()) if nested else Recurrent()
    path = "0.predictor" if nested else "predictor"
    video = torch.randn(2, 3, 1024, 8)
    plain = copy.deepcopy(model)
    train_branch(add_memory(plain, path))
    if accelerate_first:
        report = accelerate(model, lambda: model(video))
    add_memory(model, path)
    model.load_state_dict(plain.state_dict())
    if not accelerate_first:
        report = accelerate(model, lambda: model(video))
    assert report.replaced
    assert_agree(gradients(model(video), model), gradients(plain(video), plain), 1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints(model, video, reentrant):
    video.requires_grad_()
    got = gradients(checkpoint(model, video, use_reentrant=reentrant), model, video)
    assert_agree(got, gradients(model(video), model, video), 1e-6)

    with stream(model):
        out = checkpoint(model, video, use_reentrant=reentrant)
    with pytest.raises(RuntimeError, match="remember its frame twice"):
        out.sum().backward()

    model.predict = lambda slots: checkpoint(model.predictor, slots, use_reentrant=reentrant)
    with pytest.raises(RuntimeError, match="remember its frame twice"):
        model(video).sum().backward()


def test_ddp_finds_every_parameter_used_and_data_parallel_is_refused(video):
    model = Host()
    add_memory(model, "predictor")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        parallel = nn.parallel.DistributedDataParallel(model)
        for _ in range(2):  # an unused parameter raises in the second step
            parallel(video).sum().backward()
        with pytest.raises(TypeError, match="before DistributedDataParallel"):
            add_memory(parallel, "module.predictor")
    finally:
        distributed.destroy_process_group()
    assert all(x.grad is not None for x in model.parameters())
    with pytest.raises(RuntimeError, match="DataParallel cannot"):
        model._replicate_for_data_parallel()(video)


Named = namedtuple("Named", "attention slots")
RESULTS = {
    "tuple": (lambda slots: (slots, slots + 1), 0, None),
    "named tuple": (lambda slots: Named(slots[..., :3], slots), 1, None),
    "dict": (lambda slots: {"loss": slots.sum(), "slots": slots}, "slots", None),
    "chosen": (lambda slots: {"noise": slots + 1, "slots": slots}, "slots", "slots"),
}


@pytest.mark.parametrize("kind", RESULTS)
def test_other_arguments_and_results_pass_through(kind, stepper, video):
    pack, key, output = RESULTS[kind]

    class Predictor(nn.Linear):
        def forward(self, slots, gain, *, shift):
            return pack(super().forward(slots) * gain + shift)

    model = Stepper(Predictor(8, 8))
    add_memory(model, "predictor", capacity=3, output=output)
    model.load_state_dict(stepper.state_dict())
    with stream(model):
        results = [model.predictor(slots=frame, gain=1, shift=2) for frame in video.unbind(1)]
    assert type(results[0]) is type(pack(video))
    torch.testing.assert_close(torch.stack([result[key] for result in results], 1), stepper(video) + 2)


def test_a_predictors_own_reset_empties_the_memory_too(stepper, video):
    class Counting(nn.Linear):
        resets = 0

        def reset(self):
            self.resets += 1

    class TwoClips(Stepper):
        def forward(self, video):
            super().forward(video)
            self.predictor.reset()
            return super().forward(video)

    model = TwoClips(Counting(8, 8))
    add_memory(model, "predictor", capacity=3)
    model.load_state_dict(stepper.state_dict())
    assert torch.equal(model(video), stepper(video))
    assert model.predictor.resets == 1


@pytest.mark.parametrize(
    "predictor",
    [
        nn.TransformerEncoderLayer(8, 2, 20, batch_first=True),
        nn.Sequential(nn.Linear(8, 20), nn.LayerNorm(20), nn.Linear(20, 8)),
        nn.Identity(),
    ],
    ids=lambda predictor: type(predictor).__name__,
)
def test_the_slot_size_is_inferred(predictor):
    assert add_memory(Host(predictor), "predictor").memory_out_weight.shape == (8, 8)


@pytest.mark.parametrize(
    ("predictor", "arguments", "message"),
    [
        (None, {"path": "processor.predictor"}, "did you mean 'predictor'"),
        (None, {"capacity": 0}, "capacity must be a positive"),
        (None, {"heads": 3}, "must divide"),
        (None, {"methods": ["decode"]}, "no method 'decode'"),
        (nn.Linear(8, 16), {}, "pass it to add_memory as dim"),
        (nn.ModuleList([nn.Linear(8, 8)]), {}, "never called"),
        (StatefulPredictor(), {}, "already has a memory"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(predictor, arguments, message):
    model = Host(predictor)
    names = list(model.state_dict())
    with pytest.raises(ValueError, match=message):
        add_memory(model, **{"path": "predictor"} | arguments)
    assert list(model.state_dict()) == names
    assert "forward" not in vars(model)


def test_wrong_slots_are_named(video):
    model = Stepper(nn.Linear(8, 16))
    add_memory(model, "predictor", dim=8)
    with pytest.raises(ValueError, match="returns slots of the shape that it takes"):
        model(video)
    with pytest.raises(ValueError, match="pass dim=4"):
        model(video[..., :4])
    with pytest.raises(ValueError, match="one frame's slots"):
        model.predictor(video)
