"""Every private name of torch and Triton that the project uses, under a plain name and with a public fallback.

The private names save microseconds at each eager call. They are used only on tested versions, and only if all of them
are there. Otherwise, or with STATM_PUBLIC_API_ONLY=1, `PRIVATE_API` is False and everything takes the public path:
registered ops, the composed block and Triton's own launcher. Each name is bound once, at import.
"""

import importlib
import importlib.metadata
import logging
import os
import pkgutil
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.autograd.graph import Node
from torch.nn.modules import module as every_module
from torch.utils.module_tracker import ModuleTracker

P = ParamSpec("P")
T = TypeVar("T")

# The oldest and the newest.
TESTED_VERSIONS = {"torch": ((2, 11), (2, 14)), "triton": ((3, 6), (3, 8))}
AUTOCAST_DEVICE_TYPES = ("cpu", "cuda", "mps", "xpu")

_HOOK_DICTIONARIES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_MODULE_ATTRIBUTES = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set", *_HOOK_DICTIONARIES)
_TORCH_NAMES = (
    "torch:_addmm_activation",
    "torch:_foreach_add_",
    "torch:_foreach_copy_",
    "torch._C:_DisableAutocast",
    "torch._C:_are_functorch_transforms_active",
    "torch._C:_autograd._profiler_enabled",
    "torch._C:_autograd._top_saved_tensors_default_hooks",
    "torch._C:_current_graph_task_id",
    "torch._C:_dynamo.guards.TensorGuards",
    "torch._C:_dynamo.guards._empty_strided_cpu",
    "torch._C:_dynamo.guards._empty_strided_cuda",
    "torch._C:_get_fp32_precision_getter",
    "torch._C:_get_tracing_state",
    "torch._C:_has_storage",
    "torch._C:_is_any_autocast_enabled",
    "torch._C:_len_torch_dispatch_stack",
    "torch._C:_will_engine_execute_node",
    "torch.autograd.forward_ad:_current_level",
    "torch.autograd.function:BackwardCFunction",
    "torch.compiler:_is_exporting_flag",
    *(f"torch.nn.modules.module:_global{name}" for name in _HOOK_DICTIONARIES),
)


def _find(name: str) -> Any:
    """What "module:attribute" names, or None."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None


def untested_version(package: str, version: str) -> str | None:
    """A sentence that says so, if this version of "torch" or "triton" is outside the tested ones."""
    oldest, newest = TESTED_VERSIONS[package]
    release = tuple(int(number) for number in re.findall(r"\d+", version)[:2])
    if oldest <= release <= newest:
        return None
    return f"{package} {version} is outside the tested versions, {oldest[0]}.{oldest[1]} to {newest[0]}.{newest[1]}"


def _reason_for_public_api() -> str | None:
    if os.environ.get("STATM_PUBLIC_API_ONLY", "0") not in ("", "0"):
        return "STATM_PUBLIC_API_ONLY is set"
    if reason := untested_version("torch", torch.__version__):
        return reason
    # From its metadata, since importing Triton is slow, and fixes whether it interprets.
    with suppress(importlib.metadata.PackageNotFoundError):
        if reason := untested_version("triton", importlib.metadata.version("triton")):
            return reason
    missing = [name.replace(":", ".") for name in _TORCH_NAMES if _find(name) is None]
    missing += [f"torch.nn.Module.{name}" for name in _MODULE_ATTRIBUTES if not hasattr(nn.Module(), name)]
    return f"this torch lacks {', '.join(missing)}" if missing else None


def _announce_public_api(reason: str) -> None:
    # Logged, since a warning that a filter turns into an error would break the import.
    logging.getLogger("statm_kernels").warning(
        "statm_kernels is using only the public API of torch and Triton, which is slower: %s", reason
    )


PUBLIC_API_REASON = _reason_for_public_api()
PRIVATE_API: bool = PUBLIC_API_REASON is None
if PUBLIC_API_REASON is not None:
    _announce_public_api(PUBLIC_API_REASON)


def _or_private(name: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Replace the decorated fallback by torch's own `name`. A build without CUDA has none of CUDA's names."""
    return lambda fallback: (_find(name) if PRIVATE_API else None) or fallback


# Tensors and devices


@_or_private("torch:_foreach_add_")
def foreach_add_(targets: Sequence[Tensor], sources: Sequence[Tensor], /) -> None:
    """Add each source to its target, in one launch where possible."""
    for target, source in zip(targets, sources, strict=True):
        target.add_(source)


@_or_private("torch:_foreach_copy_")
def foreach_copy_(targets: Sequence[Tensor], sources: Sequence[Tensor], /) -> None:
    """Copy each source into its target, in one launch where possible."""
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


@_or_private("torch:_addmm_activation")
def addmm_relu(bias: Tensor, a: Tensor, b: Tensor, /) -> Tensor:
    """`relu(bias + a @ b)`, in one launch where possible."""
    return torch.addmm(bias, a, b).relu_()


def onednn_linear() -> Callable[[Tensor, Tensor], Tensor] | None:
    """`(x, weight) -> x @ weight.T` on oneDNN, for benchmarks to compare with, or None where it cannot be reached."""
    if not (PRIVATE_API and torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")):
        return None
    return lambda x, weight: torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


@_or_private("torch._C:_dynamo.guards._empty_strided_cpu")
def empty_strided_cpu(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, /) -> Tensor:
    """`torch.empty_strided` on the CPU, at a third of the cost where possible."""
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


@_or_private("torch._C:_dynamo.guards._empty_strided_cuda")
def empty_strided_cuda(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, /) -> Tensor:
    """`torch.empty_strided` on the current GPU, at a third of the cost where possible."""
    return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")


def layout_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A test of whether `*others` have the types, layouts and dispatch keys of `tensors`. It may say no needlessly."""
    if not PRIVATE_API:
        return lambda *others: False
    guards = _find("torch._C:_dynamo.guards.TensorGuards")
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


@_or_private("torch._C:_has_storage")
def has_storage(x: Tensor, /) -> bool:
    """False for a tensor that vmap has batched."""
    try:
        x.untyped_storage()
    except RuntimeError:
        return False
    return True


@_or_private("torch._C:_cuda_getDevice")
def current_cuda_device() -> int:
    """The index of the current GPU."""
    return torch.cuda.current_device()


@_or_private("torch._C:_cuda_getCurrentRawStream")
def current_cuda_stream(device_index: int, /) -> int:
    """The handle of a GPU's current stream."""
    return torch.cuda.current_stream(device_index).cuda_stream


def matmul_uses_tf32() -> bool:
    """Whether the user lets float32 matmuls on a GPU round to TF32."""
    if PRIVATE_API:
        return torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


# Autocast, transforms and tracers


@_or_private("torch._C:_is_any_autocast_enabled")
def any_autocast_enabled() -> bool:
    """Whether autocast is on for any type of device."""
    return any(torch.is_autocast_enabled(device_type) for device_type in AUTOCAST_DEVICE_TYPES)


@_or_private("torch._C:_DisableAutocast")
@contextmanager
def autocast_disabled() -> Iterator[None]:
    """A context in which autocast is off for every type of device."""
    with ExitStack() as stack:
        for device_type in AUTOCAST_DEVICE_TYPES:
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


class _RefusesTransforms(torch.autograd.Function):
    """torch.func refuses to apply a Function that has no `setup_context`."""

    @staticmethod
    def forward(ctx: object) -> None:
        return None


_PROBE = torch.empty(0, device="meta")


@_or_private("torch._C:_are_functorch_transforms_active")
def _in_func_transform() -> bool:
    try:
        _RefusesTransforms.apply()
    except RuntimeError:
        return True
    return False


def in_forward_ad() -> bool:
    """Whether this runs inside `forward_ad.dual_level()`."""
    if PRIVATE_API:
        return forward_ad._current_level >= 0
    return forward_ad.unpack_dual(_PROBE).primal is not _PROBE


def is_transformed() -> bool:
    """Whether this runs under a torch.func transform or forward-mode differentiation."""
    return _in_func_transform() or in_forward_ad()


def may_skip_dispatcher() -> bool:
    """Whether it is certain that no dispatch mode, `jit.trace` or transform needs to see the ops that run now."""
    return PRIVATE_API and not (
        torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state() or is_transformed()
    )


@_or_private("torch._C:_autograd._profiler_enabled")
def is_profiling() -> bool:
    """Whether torch's profiler is on. The fallback says no: there the dispatcher names every op."""
    return False


def is_exporting() -> bool:
    """Whether torch.export is tracing."""
    # The flag itself, since older releases of torch.compile take `is_exporting()` to be true.
    return torch.compiler._is_exporting_flag if PRIVATE_API else torch.compiler.is_exporting()


def register_pytree(
    kind: type[T],
    flatten: Callable[[T], tuple[list[Tensor], Any]],
    unflatten: Callable[[Iterable[Any], Any], T],
    *,
    name: str,
    fields: Sequence[str],
) -> None:
    """Let DistributedDataParallel, torch.func and torch.export see the tensors inside a `kind`.

    torch has no public way, so this is tried on every version. Without it, they take a `kind` for an opaque object.

    Args:
        flatten: gives an object's tensors, and a context from which `unflatten` rebuilds it.
        name: of the type in an exported program.
        fields: the names of the tensors, in order.
    """
    register = _find("torch.utils._pytree:register_pytree_node")
    attribute_key = _find("torch.utils._pytree:GetAttrKey")
    if register is None or attribute_key is None:
        return

    def flatten_with_keys(value: T) -> tuple[list, Any]:
        tensors, context = flatten(value)
        return list(zip(map(attribute_key, fields), tensors, strict=False)), context

    with suppress(TypeError):  # its signature has changed
        register(kind, flatten, unflatten, serialized_type_name=name, flatten_with_keys_fn=flatten_with_keys)


# Autograd


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, less the microseconds that it spends on torch.func. The caller has to rule that out."""
    return super(torch.autograd.Function, function).apply if PRIVATE_API else function.apply  # type: ignore[misc]


@_or_private("torch._C:_current_graph_task_id")
def backward_pass_id() -> int:
    """The number of the running backward pass, or -1 outside one. The fallback numbers them all 0."""
    return 0 if ModuleTracker().is_bw else -1


@_or_private("torch._C:_will_engine_execute_node")
def backward_will_reach(node: Node, /) -> bool:
    """Whether the running backward pass will run `node`. The fallback assumes so."""
    return True


def is_autograd_node(ctx: object) -> bool:
    """False for the stand-in that compiled autograd passes to `backward`, and where that cannot be told."""
    return PRIVATE_API and issubclass(type(ctx), torch.autograd.function.BackwardCFunction)


def may_have_saved_tensor_hooks() -> bool:
    """Whether hooks such as `save_on_cpu` may repack what is saved for the backward pass now."""
    return not PRIVATE_API or torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


# Modules


def submodules(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """Its direct children, in order. Unlike `named_children`, it lists a layer that is there twice both times."""
    if PRIVATE_API:
        return module._modules
    return {name: child for name, child in module.named_modules(remove_duplicate=False) if name and "." not in name}


def own_parameters(module: nn.Module) -> Mapping[str, nn.Parameter | None]:
    """The parameters that are not its children's. One that is None may be left out."""
    if PRIVATE_API:
        return module._parameters
    return dict(module.named_parameters(recurse=False, remove_duplicate=False))


def own_persistent_buffers(module: nn.Module) -> Mapping[str, Tensor | None]:
    """The buffers that are not its children's, and that its state dict holds. One that is None may be left out."""
    if PRIVATE_API:
        return {name: x for name, x in module._buffers.items() if name not in module._non_persistent_buffers_set}
    saved = module.state_dict()
    return {name: x for name, x in module.named_buffers(recurse=False, remove_duplicate=False) if name in saved}


def may_have_hooks(module: nn.Module) -> bool:
    """Whether calling `module` may run a hook: its own or a global one, forward or backward. The fallback says yes."""
    return not PRIVATE_API or bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )


def has_forward_hooks(module: nn.Module) -> bool:
    """Whether `module` has a forward hook or pre-hook of its own. The fallback is exact, but too slow for each call."""
    if PRIVATE_API:
        return bool(module._forward_hooks or module._forward_pre_hooks)
    # A handle refers to the dictionary that its hook is in.
    for register in (module.register_forward_hook, module.register_forward_pre_hook):
        with register(lambda *_: None) as handle:
            if len(handle.hooks_dict_ref() or ()) > 1:
                return True
    return False


def is_replica(module: nn.Module) -> bool:
    """Whether `module` is a copy that DataParallel made for one call. torch has no public way to tell."""
    return getattr(module, "_is_replica", False)


def uncompiled_module(module: nn.Module) -> nn.Module | None:
    """The module that `torch.compile` wrapped in `module`, or None if it is no such wrapper."""
    # By name, as importing the class takes a second. The original is its only child.
    return next(module.children()) if type(module).__name__ == "OptimizedModule" else None


def uncompiled_function(function: object) -> object:
    """What `torch.compile` was given to make `function`. Where that cannot be told, `function` itself."""
    return getattr(function, "_torchdynamo_orig_callable", function)


# For benchmarks. These import torch's compiler, which takes seconds.


def configure_compiler(*, recompile_limit: int, compile_threads: int) -> None:
    """Set these options of torch.compile for the process. The fallback leaves torch's defaults."""
    if PRIVATE_API:
        dynamo = importlib.import_module("torch._dynamo.config")
        dynamo.recompile_limit = recompile_limit  # type: ignore[attr-defined]
        dynamo.accumulated_recompile_limit = recompile_limit  # type: ignore[attr-defined]
        importlib.import_module("torch._inductor.config").compile_threads = compile_threads  # type: ignore[attr-defined]


def with_frozen_weights(function: Callable[P, T]) -> Callable[P, T]:
    """`function`, during which torch.compile may treat weights as constants. The fallback leaves it as it is."""
    if not PRIVATE_API:
        return function
    return importlib.import_module("torch._inductor.config").patch(freezing=True)(function)


def dispatch_mode_class() -> type[AbstractContextManager]:
    """`TorchDispatchMode`, which is documented, but has no public import path."""
    mode = _find("torch.utils._python_dispatch:TorchDispatchMode")
    if mode is None:
        raise NotImplementedError(f"torch {torch.__version__} has moved TorchDispatchMode")
    return mode


# Triton, which is imported only when these are called


class LoadedKernel(NamedTuple):
    """A binary on a GPU. `run(*grid, stream, *handles, *arguments)` launches it, with no check of the arguments."""

    run: Callable[..., None]
    handles: tuple[object, ...]


def can_launch_directly() -> bool:
    """Whether `triton_source` and `load_kernel` may stand in for Triton's own launcher."""
    if not PRIVATE_API:
        return False
    reason = untested_version("triton", importlib.import_module("triton").__version__)
    if reason is None and _find("triton.compiler:ASTSource") is None:
        reason = "this Triton lacks triton.compiler.ASTSource"
    if reason is not None:
        _announce_public_api(reason)
    return reason is None


def triton_lacks_c_compiler() -> bool:
    """Whether Triton would fail to build a kernel's launcher. Older releases build one for each kernel."""
    triton = importlib.import_module("triton")
    if _find("triton.backends.nvidia.driver:make_launcher") is None or triton.knobs.build.impl is not None:
        return False
    return not ("CC" in os.environ or shutil.which("gcc") or shutil.which("clang"))


def triton_source(
    kernel: object,
    signature: Mapping[str, object],
    constexprs: Mapping[str, object],
    divisors: Mapping[tuple[int, ...], int],
) -> object:
    """What `triton.compile` takes. `divisors` says what divides an argument, by its index and that within a tuple."""
    attributes = {path: [["tt.divisibility", divisor]] for path, divisor in divisors.items()}
    source = importlib.import_module("triton.compiler").ASTSource
    return source(kernel, signature=signature, constexprs=constexprs, attrs=attributes)


def load_kernel(binary: Any) -> LoadedKernel:
    """Load what `triton.compile` gave onto the current GPU. After an error, `binary` cannot be loaded again."""
    run = binary.run  # this loads it, which sets `function`
    launch_metadata = enter_hook = exit_hook = None
    return LoadedKernel(run, (binary.function, binary.packed_metadata, launch_metadata, enter_hook, exit_hook))
