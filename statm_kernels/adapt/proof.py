"""Runs a replacement beside the code that it replaces, on copies of the module, and compares all that they do."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from statm_kernels.adapt.adapter import Call, LeftAloneError, Replacement, in_trial
from statm_kernels.adapt.deferred import hidden_from_checkpoints
from statm_kernels.adapt.signature import BOOKKEEPING
from statm_kernels.adapt.snapshot import random_streams_kept
from statm_kernels.runtime import compat, paths
from statm_kernels.runtime.backend import use_backend
from statm_kernels.runtime.layout_cache import autocast_dtype

T = TypeVar("T")


class _Tolerance(NamedTuple):
    """Of the relative L2 error. That of gradients is wide, since rounding moves values across a ReLU's kink."""

    values: float
    gradients: float


_FLOAT64 = _Tolerance(values=1e-9, gradients=1e-8)
_FLOAT32 = _Tolerance(values=5e-3, gradients=5e-2)  # a GPU may round to TF32
_16_BITS = _Tolerance(values=0.1, gradients=0.5)
# A gradient that should be zero is only rounding, so each is measured against at least this share of the largest.
_GRADIENT_FLOOR = 1e-2
_PERTURBATION = 0.25


class _Behaviour(NamedTuple):
    """What one call did, each part under the name that an error message gives it."""

    values: dict[str, Any]
    gradients: dict[str, Tensor | None]


@contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """A context for trial calls in the middle of a user's call, which they leave no trace on. Autograd is on."""
    with ExitStack() as stack:
        stack.enter_context(random_streams_kept([device]))
        stack.enter_context(paths.unrecorded())
        stack.callback(in_trial.reset, in_trial.set(True))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        if (dtype := autocast_dtype(device.type)) is not None:
            stack.enter_context(torch.autocast(device.type, dtype, cache_enabled=False))
        if compat.may_have_saved_tensor_hooks():  # a checkpoint around the user's call counts what is saved
            stack.enter_context(hidden_from_checkpoints())
        yield


class _DetachedCopies(TorchFunctionMode):
    """Lets `deepcopy` take a tensor that has a graph, such as a stored attention map."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def disposable_copy(original: T) -> T:
    """A deep copy of a module or a call, to run trials on."""
    with _DetachedCopies():
        return copy.deepcopy(original)


def prove(module: nn.Module, replacement: Replacement, call: Call) -> None:
    """Raise a `LeftAloneError` unless `replacement` does what `module.forward` does. Call it within `isolated`."""
    tolerance = _tolerance_of(call)
    # Weights that start at zero or one would hide a difference.
    perturbed = _perturbed(module)
    try:
        in_float64 = disposable_copy(perturbed).double()
        wide_call = call.map_tensors(lambda x: x.double() if x.is_floating_point() else x)
        with use_backend("reference"):  # for our own layers inside it
            expected = _observe(in_float64, None, wide_call)
    except (RuntimeError, TypeError):  # the module or the device has no float64
        _compare(_observe(perturbed, None, call), _observe(perturbed, replacement, call), tolerance)
    else:
        with use_backend("reference"):  # the kernels have none either
            _compare(expected, _observe(in_float64, replacement, wide_call), _FLOAT64)

    for grad_enabled in (True, False):
        with torch.set_grad_enabled(grad_enabled):
            _compare(_observe(module, None, call), _observe(module, replacement, call), tolerance)


def _tolerance_of(call: Call) -> _Tolerance:
    tensors = call.tensors()
    is_narrow = any(x.dtype in (torch.float16, torch.bfloat16) for x in tensors)
    return _16_BITS if is_narrow or autocast_dtype(tensors[0].device.type) else _FLOAT32


def _perturbed(module: nn.Module) -> nn.Module:
    """A copy with noise on its parameters, all of which need gradients. Signs stay, as a deviation's has to."""
    module = disposable_copy(module)
    generator = torch.Generator().manual_seed(0)
    for parameter in module.parameters():
        if parameter.is_floating_point():
            value = parameter.detach()
            size = value.float().square().mean().sqrt()
            size = torch.where(size > 0, size, _PERTURBATION)
            noisy = value + _PERTURBATION * size * _noise_like(value, generator)
            value.copy_(noisy.copysign(value))
            parameter.requires_grad_()
    return module


def _noise_like(x: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randn(x.shape, generator=generator, dtype=torch.float32, device="cpu").to(x.device, x.dtype)


def _observe(module: nn.Module, replacement: Replacement | None, call: Call) -> _Behaviour:
    """Call a copy of `module`, through `replacement` if there is one."""
    module = disposable_copy(module)
    device = call.tensors()[0].device
    leaves = disposable_copy(call).map_tensors(lambda x: x.detach().requires_grad_(x.is_floating_point()))
    call = leaves.map_tensors(Tensor.clone)  # which the module may write to
    with random_streams_kept([device]):
        if replacement is None:
            output = module.forward(*call.args, **call.kwargs)
        else:
            output = replacement(module, module.forward, call)
        draws = (torch.rand(()).item(), torch.rand((), device=device).item())

    values: dict[str, Any] = {"the next random number": draws}
    values |= _flattened("the output", output)
    values |= _arguments(call)
    values |= {f"the buffer {name}": buffer for name, buffer in module.named_buffers()}
    for prefix, layer in module.named_modules():
        for name in vars(layer).keys() - BOOKKEEPING:
            values |= _flattened(f"the attribute {prefix}.{name}".replace(" .", " "), vars(layer)[name])

    sources = _arguments(leaves) | dict(module.named_parameters())
    return _Behaviour(values, _gradients(values, sources) if torch.is_grad_enabled() else {})


def _arguments(call: Call) -> dict[str, Any]:
    return dict(_flattened("argument", dict(enumerate(call.args)) | call.kwargs))


def _flattened(name: str, value: object) -> Iterator[tuple[str, Any]]:
    """The tensors and plain values in `value`, and the types of all else."""
    if isinstance(value, Tensor | bool | int | float | str):
        yield name, value
        return
    yield name, type(value)
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flattened(f"{name}[{key!r}]", item)


def _gradients(values: Mapping[str, Any], sources: Mapping[str, Any]) -> dict[str, Tensor | None]:
    """Of a random mixture of all the `values` that have a graph."""
    outputs = [x for _, x in sorted(values.items()) if isinstance(x, Tensor) and x.grad_fn is not None]
    inputs = {name: x for name, x in sources.items() if isinstance(x, Tensor) and x.requires_grad}
    if not outputs:
        return {}
    generator = torch.Generator().manual_seed(0)
    weights = [_noise_like(x, generator) for x in outputs]
    with compat.autocast_disabled():
        gradients = torch.autograd.grad(outputs, list(inputs.values()), weights, allow_unused=True)
    return {f"the gradient of {name}": gradient for name, gradient in zip(inputs, gradients, strict=True)}


def _compare(expected: _Behaviour, got: _Behaviour, tolerance: _Tolerance) -> None:
    largest = max((_norm(x) for x in expected.gradients.values() if x is not None), default=0.0)
    _compare_each(expected.values, got.values, partial(_mismatch, tolerance.values, 0.0))
    _compare_each(expected.gradients, got.gradients, partial(_mismatch, tolerance.gradients, _GRADIENT_FLOOR * largest))


def _compare_each(
    expected: Mapping[str, Any], got: Mapping[str, Any], mismatch: Callable[[Any, Any], str | None]
) -> None:
    for name in {**expected, **got}:
        problem = mismatch(expected[name], got[name]) if name in expected and name in got else "would come or go"
        if problem is not None:
            raise LeftAloneError(f"the proof failed: {name} {problem}")


def _mismatch(tolerance: float, floor: float, expected: Any, got: Any) -> str | None:
    if isinstance(expected, float) and isinstance(got, float):  # as from `item()`
        expected, got = torch.tensor([expected, got], dtype=torch.float64)
    if not (isinstance(expected, Tensor) and isinstance(got, Tensor)):
        return None if type(expected) is type(got) and expected == got else "would change"
    if (expected.shape, expected.dtype, expected.requires_grad) != (got.shape, got.dtype, got.requires_grad):
        return "would change its shape, its dtype or whether it has a gradient"
    if torch.equal(expected, got):
        return None
    if not expected.is_floating_point():  # rounding may tip an argmax
        error = (expected != got).float().mean().item()
    elif expected.isfinite().all():
        error = _norm(expected - got) / max(_norm(expected), floor, torch.finfo(torch.float64).tiny)
    else:
        return "is not finite"
    return None if error <= tolerance else f"differs by {error:.1e}"


def _norm(x: Tensor) -> float:
    return torch.linalg.vector_norm(x.detach(), dtype=torch.promote_types(x.dtype, torch.float32)).item()
