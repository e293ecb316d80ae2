"""The public fallbacks of torch's and Triton's private names."""

import importlib.util
import logging

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from statm_kernels.runtime import compat as imported


def import_compat():
    """Another copy of the module, which decides anew which names to use."""
    module = importlib.util.module_from_spec(imported.__spec__)
    imported.__spec__.loader.exec_module(module)
    return module


@pytest.fixture(params=["0", "1"], ids=["private", "public"])
def compat(request, monkeypatch):
    monkeypatch.setenv("STATM_PUBLIC_API_ONLY", request.param)
    return import_compat()


@pytest.mark.parametrize(
    ("package", "version", "tested"),
    [
        ("torch", "2.10.1", False),
        ("torch", "2.11.0+cu130", True),
        ("torch", "2.14.0a0+git12", True),
        ("torch", "2.15.0.dev20270101", False),
        ("triton", "3.5.1", False),
        ("triton", "3.8.0", True),
        ("triton", "3.10.0", False),
    ],
)
def test_tested_versions(package, version, tested):
    assert (imported.untested_version(package, version) is None) == tested


def test_an_untested_torch_takes_the_public_path_and_says_so_once(monkeypatch, caplog):
    monkeypatch.delenv("STATM_PUBLIC_API_ONLY", raising=False)
    monkeypatch.setattr(torch, "__version__", "3.0.0")
    with caplog.at_level(logging.WARNING):
        assert not import_compat().PRIVATE_API
    (message,) = caplog.messages
    assert "torch 3.0.0 is outside the tested versions" in message


@pytest.mark.parametrize("name", ["_DisableAutocast", "_has_storage", "_current_graph_task_id"])
def test_a_missing_name_takes_the_public_path(monkeypatch, name):
    monkeypatch.delenv("STATM_PUBLIC_API_ONLY", raising=False)
    monkeypatch.setattr(torch, "__version__", "2.11.0")
    monkeypatch.setattr("importlib.metadata.version", lambda _: "3.6.0")
    monkeypatch.delattr(torch._C, name)
    compat = import_compat()
    assert not compat.PRIVATE_API
    assert name in compat.PUBLIC_API_REASON


def test_transforms_are_seen(compat):
    seen = []

    def look(x):
        seen.append((compat.is_transformed(), compat.has_storage(x)))
        return x

    look(torch.ones(2))
    torch.vmap(look)(torch.ones(2))
    with forward_ad.dual_level():
        look(torch.ones(2))
    assert seen == [(False, True), (True, False), (True, True)]


def test_autocast_is_disabled_and_restored(compat):
    x = torch.ones(2, 2)
    with torch.autocast("cpu"):
        with compat.autocast_disabled():
            assert (x @ x).dtype == torch.float32
        assert compat.any_autocast_enabled()


def test_a_backward_pass_is_seen(compat):
    x = torch.ones((), requires_grad=True)
    seen = []
    x.register_hook(lambda _: seen.append(compat.backward_pass_id()))
    x.backward()
    assert seen[0] >= 0
    assert compat.backward_pass_id() == -1


@pytest.mark.parametrize("register", [nn.Module.register_forward_hook, nn.Module.register_forward_pre_hook])
def test_hooks_are_seen(compat, register):
    layer = nn.ReLU()
    assert not compat.has_forward_hooks(layer)
    assert compat.may_have_hooks(layer) == (not compat.PRIVATE_API)
    register(layer, lambda *_: None)
    assert compat.has_forward_hooks(layer)
    assert compat.may_have_hooks(layer)


def test_a_modules_own_parts(compat):
    layer = nn.Linear(2, 2)
    model = nn.Sequential(layer, layer)
    model.register_buffer("saved", torch.ones(1))
    model.register_buffer("unsaved", torch.ones(1), persistent=False)
    assert dict(compat.submodules(model)) == {"0": layer, "1": layer}
    assert not compat.own_parameters(model)
    assert list(compat.own_parameters(layer)) == ["weight", "bias"]
    assert list(compat.own_persistent_buffers(model)) == ["saved"]
