import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from statm_kernels import STATM, StatefulPredictor, stream
from tests.support.blocks import run_steps, small_block
from tests.support.compare import assert_agree, gradients
from tests.support.memory_hosts import Host


@pytest.fixture
def predictor():
    return StatefulPredictor(small_block())


def feed(predictor, clip):
    return torch.stack([predictor(slots) for slots in clip.unbind(1)], 1)


def test_it_equals_the_block_clip_after_clip(predictor):
    for batch in (2, 3):
        clip = torch.randn(batch, 5, 3, 16, requires_grad=True)
        predictor.reset()
        expected = gradients(run_steps(predictor.block, clip)[0], predictor, clip)
        assert_agree(gradients(feed(predictor, clip), predictor, clip), expected, 1e-6)
    predictor.reset()
    with torch.no_grad():
        torch.testing.assert_close(feed(predictor, clip), expected[0])
    assert predictor.memory.is_stream


def test_some_samples_can_be_reset(predictor):
    clip = torch.randn(2, 4, 3, 16)
    feed(predictor, clip[:, :2])
    predictor.reset(torch.tensor([True, False]))
    expected = torch.cat([predictor.block.sequence(clip[:1, 2:]), predictor.block.sequence(clip[1:])[:, 2:]])
    torch.testing.assert_close(feed(predictor, clip[:, 2:]), expected)


FORGOTTEN = {
    "shape changed": lambda predictor, out, slots: predictor(slots[:1]),
    "training mode changed": lambda predictor, out, slots: predictor.eval()(slots),
    "grad mode changed": lambda predictor, out, slots: torch.no_grad()(predictor)(slots),
    "backward pass": lambda predictor, out, slots: (out.sum().backward(), predictor(slots)),
}


@pytest.mark.parametrize("sign", FORGOTTEN)
def test_a_forgotten_reset_is_named(predictor, sign):
    slots = torch.randn(2, 3, 16)
    with pytest.raises(RuntimeError, match=rf"{sign} .*call reset\(\)"):
        FORGOTTEN[sign](predictor, predictor(slots), slots)


def test_detach_goes_on_with_a_clip(predictor):
    clip = torch.randn(2, 4, 3, 16)
    feed(predictor, clip[:, :2]).sum().backward()
    predictor.detach()
    rest = feed(predictor, clip[:, 2:])
    rest.sum().backward()
    torch.testing.assert_close(rest, predictor.block.sequence(clip)[:, 2:])


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_cannot_remember_a_frame_twice(predictor, reentrant):
    out = checkpoint(predictor, torch.randn(2, 3, 16, requires_grad=True), use_reentrant=reentrant)
    with pytest.raises(RuntimeError, match="remember its frame twice"):
        out.sum().backward()


def test_copies_hold_weights_only(predictor):
    slots = torch.randn(2, 3, 16)
    first = predictor(slots)
    assert torch.equal(copy.deepcopy(predictor)(slots), first)
    assert list(predictor.state_dict()) == [name for name, _ in predictor.named_parameters()]


def test_it_compiles_whole(predictor):
    torch.compiler.reset()
    clip = torch.randn(2, 4, 3, 16)
    compiled = torch.compile(predictor, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(feed(compiled, clip), predictor.block.sequence(clip))


def test_a_checkpoint_around_a_whole_clip_works(predictor):
    def whole(clip):
        predictor.reset()
        return feed(predictor, clip)

    clip = torch.randn(2, 4, 3, 16, requires_grad=True)
    got = gradients(checkpoint(whole, clip, use_reentrant=False), predictor, clip)
    assert_agree(got, gradients(whole(clip), predictor, clip), 0)


def test_data_parallel_is_refused(predictor):
    with pytest.raises(RuntimeError, match="DataParallel"):
        predictor._replicate_for_data_parallel()(torch.randn(2, 3, 16))


@pytest.mark.parametrize("grad", [False, True])
def test_once_attached_each_call_of_the_model_is_a_clip(grad):
    model, video = Host(StatefulPredictor(STATM(8, 2, 8, 8, 3))), torch.randn(2, 4, 3, 8)
    expected = model(video)
    assert model.predictor.attach(model) is model.predictor
    with torch.set_grad_enabled(grad):
        for call in (model, model.training_step, copy.deepcopy(model), model):
            torch.testing.assert_close(call(video), expected)
        model.predictor.reset()  # a loop that still has this line works
        torch.testing.assert_close(model(video), expected)
        with pytest.raises(RuntimeError, match="outside the model's forward"):
            model.encode(video)
    assert model.predictor.memory is None


def test_a_stream_spans_the_calls_of_an_attached_predictor(predictor):
    clip = torch.randn(2, 4, 3, 16)
    model = torch.nn.Sequential(predictor)
    predictor.attach(model)
    for _ in range(2):
        with torch.no_grad(), stream(model):
            torch.testing.assert_close(feed(model, clip), predictor.block.sequence(clip))
            assert predictor.memory.is_stream
    with pytest.raises(ValueError, match="keeps no memory"):
        stream(predictor.block).__enter__()
