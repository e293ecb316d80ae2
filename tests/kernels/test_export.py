"""torch.export and ONNX. Each program is run on another input than it was exported with."""

import pytest
import torch
from torch import nn

from statm_kernels import STATM, BroadcastDecoder, RingMemory, SlotAttention, StatefulPredictor, add_memory, stream
from tests.support.memory_hosts import Host, train_branch


class Call(nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.layer = layer
        self.call = call

    def forward(self, video):
        return self.call(self.layer, video)


def with_memory():
    model = Host()
    train_branch(add_memory(model, "predictor", capacity=2))
    return model


def with_stateful_predictor():
    model = Host(StatefulPredictor(small_block()))
    model.predictor.attach(model)
    return model


def small_block(**settings):
    return STATM(8, 2, 8, 8, 2, **settings)


def step_on_tensors(block, video):
    """A step whose memory comes in and goes out as tensors, as a server would run it."""
    keys = video[:, :2].unflatten(-1, (2, 4))
    count = (video[:, 0, 0, 0].abs() * 3).long()
    predicted, memory = block(video[:, 2], RingMemory.from_tensors(keys, keys + 1, count))
    return predicted, *memory.tensors()


def correct(layer, video):
    return layer(video[:, 0], video.flatten(1, 2), return_masks=True)


def decode(decoder, video):
    return tuple(decoder(video[:, 0]))


MODELS = {
    "add_memory": with_memory,
    "stateful predictor": with_stateful_predictor,
    "sequence": lambda: Call(small_block(), STATM.sequence),
    "rollout": lambda: Call(small_block(temporal="as"), lambda block, video: block.rollout(video, 2)),
    "step": lambda: Call(small_block(), step_on_tensors),
    "slot attention": lambda: Call(SlotAttention(8, 8, 2, mlp_dim=8), correct),
    "slot attention with biases": lambda: Call(SlotAttention(8, 8, 2, bias=True, gru_state="normed"), correct),
    "decoder": lambda: Call(BroadcastDecoder(8, 8, 3, 4, (2, 1)), decode),
}
ANY_BATCH = {"video": {0: torch.export.Dim("batch")}}


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


@pytest.mark.parametrize("name", MODELS)
def test_torch_export_takes_any_batch(name):
    model = MODELS[name]().eval()
    program = torch.export.export(model, (torch.randn(2, 3, 3, 8),), dynamic_shapes=ANY_BATCH).module()
    for batch in (5, 2):
        video = torch.randn(batch, 3, 3, 8)
        torch.testing.assert_close(program(video), model(video))


@pytest.mark.parametrize("name", ["add_memory", "stateful predictor"])
def test_strict_export_takes_a_model_with_a_clip_in_each_call(name):
    model, (example, video) = MODELS[name]().eval(), torch.randn(2, 2, 3, 3, 8)
    torch.testing.assert_close(torch.export.export(model, (example,), strict=True).module()(video), model(video))


@pytest.mark.parametrize("name", MODELS)
def test_onnx_takes_any_batch(name, tmp_path):
    pytest.importorskip("onnxscript")
    onnxruntime = pytest.importorskip("onnxruntime")
    model = MODELS[name]().eval()
    torch.onnx.export(model, (torch.randn(2, 3, 3, 8),), tmp_path / "model.onnx", dynamic_shapes=ANY_BATCH)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    video = torch.randn(5, 3, 3, 8)
    got = tuple(map(torch.from_numpy, session.run(None, {"video": video.numpy()})))
    torch.testing.assert_close(got, as_tuple(model(video)), atol=2e-5, rtol=1e-4)


def test_a_stream_is_not_exported():
    model = with_memory()
    with stream(model), pytest.raises(RuntimeError, match="would forget every frame"):
        torch.export.export(model, (torch.randn(2, 3, 3, 8),))
