"""`time_space_attention` inside autograd, autocast, torch.func and the compiler."""

import pytest
import torch
from torch.autograd import forward_ad

from statm_kernels import FallbackWarning, time_space_attention, use_backend
from statm_kernels.ops.time_space.arguments import Inputs
from statm_kernels.ops.time_space.op import OP
from tests.support.compare import assert_agree, differentiable, evaluate, evaluate_exactly
from tests.support.time_space_cases import SPACE, TIME, Case

SMALL = Case(length=3, slots=3, heads=2, width=8, counts=(2, 4))
LOSSES = {
    "sum": lambda time, space: (time + space).sum(),
    "concatenation": lambda time, space: torch.cat([time, space], -1).square().sum(),
    "stack": lambda time, space: torch.stack([time, space], -1).square().sum(),
    "transpose": lambda time, space: (time.transpose(1, 3).contiguous().square() * space.mT.sum()).sum(),
    "one branch": lambda time, space: space.square().sum(),
    "in place": lambda time, space: time.mul_(2).add_(space).square().sum(),
}


@pytest.fixture
def default_device():
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize("loss", LOSSES)
def test_incoming_gradients_of_any_layout(backend, device, loss):
    arguments = SMALL.arguments(device) | {"separate": True}

    def gradients():
        leaves = differentiable(arguments)
        value = LOSSES[loss](*time_space_attention(**arguments))
        return dict(zip(leaves, torch.autograd.grad(value, list(leaves.values()), materialize_grads=True), strict=True))

    got = gradients()
    with use_backend("reference"):
        assert_agree(got, gradients(), 1e-5)


def test_nothing_is_overwritten_and_backward_repeats(backend, device):
    arguments = Case(dropout_p=0.2, ages=("age_keys",)).arguments(device)
    leaves = list(differentiable(arguments).values())
    out = time_space_attention(**arguments)
    cotangent = torch.randn_like(out)
    watched = [*leaves, out, cotangent]
    before = [x.clone() for x in watched]
    first, second = (torch.autograd.grad(out, leaves, cotangent, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, [*first, *watched], [*second, *before]))


@pytest.mark.parametrize("name", TIME + SPACE)
def test_gradient_of_one_input_alone(backend, device, name):
    arguments = SMALL.arguments(device)
    arguments |= {other: x.detach() for other, x in differentiable(arguments).items() if other != name}
    assert_agree(evaluate(arguments), evaluate_exactly(arguments), 1e-5)


def test_saved_tensors_may_come_back_in_another_layout(backend, device):
    arguments = Case(layout="packed").arguments(device)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: x.clone(memory_format=torch.contiguous_format), lambda x: x
    ):
        got = evaluate(arguments)
    assert_agree(got, evaluate(arguments), 1e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast(backend, device, dtype):
    arguments = SMALL.arguments(device)
    arguments["q"] = arguments["q"].detach().to(dtype).requires_grad_()

    def under_autocast(**arguments):
        with torch.autocast(device, dtype):
            return time_space_attention(**arguments)

    got = evaluate(arguments, under_autocast)
    assert got["out 0"].dtype == dtype
    assert all(got[name].dtype == x.dtype for name, x in differentiable(arguments).items())
    assert_agree(got, evaluate_exactly(arguments), 4 * torch.finfo(dtype).eps)


def test_second_derivatives_come_from_the_reference(backend, device):
    x, ring = torch.randn(2, 3, 2, 8, device=device), torch.randn(2, 4, 3, 2, 8, device=device)

    def penalty_gradients():
        torch.manual_seed(0)
        a, b = x.clone().requires_grad_(), ring.clone().requires_grad_()
        out = time_space_attention(a, b, b, a, a, a, dropout_p=0.2)
        first = torch.autograd.grad(out.square().sum(), (a, b), create_graph=True)
        return dict(enumerate([*first, *torch.autograd.grad(sum(g.square().sum() for g in first), (a, b))]))

    with use_backend("reference"):
        expected = penalty_gradients()
    if backend == "reference":
        a, b = x.double().requires_grad_(), ring[:, :2].double().requires_grad_()
        assert torch.autograd.gradgradcheck(lambda a, b: time_space_attention(a, b, b, a, a, a), (a, b), fast_mode=True)
    else:
        with pytest.warns(FallbackWarning, match="second derivatives"):
            assert_agree(penalty_gradients(), expected, 2e-5)


def test_transforms_and_forward_mode_come_from_the_reference(default_device):
    arguments = SMALL.arguments(default_device)
    q, direction = arguments.pop("q").detach(), torch.randn_like(arguments["k"])

    def op(q):
        return time_space_attention(q=q, **arguments)

    with pytest.warns(FallbackWarning, match="torch.func"):
        mapped = torch.vmap(op)(torch.stack([q, direction]))
    torch.testing.assert_close(mapped, torch.stack([op(q), op(direction)]))
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(op(forward_ad.make_dual(q, direction))).tangent
    leaf = q.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(op(leaf).sum(), leaf)
    torch.testing.assert_close(tangent.sum(), (gradient * direction).sum(), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(torch.func.grad(lambda q: op(q).sum())(q), gradient)


@pytest.mark.parametrize("full", [False, True])
def test_opcheck(backend, device, full):
    extras = {"ages": ("age_keys", "age_values"), "masked": True} if full else {}
    arguments = Case(length=2, slots=2, heads=2, width=4, **extras).arguments(device)
    if full:
        arguments |= {"counts": torch.tensor([1, 5], device=device), "seed": torch.tensor([1, 2], device=device)}
    inputs = tuple(map(arguments.get, Inputs._fields))
    options = ("as", 0.5, 0.2, True, 0) if full else ("cs", None, 0.0, False, 0)
    reports = [torch.library.opcheck(OP.registered, (*inputs, *options, backend))]
    if backend != "reference":
        forward, backward = torch.ops.statm.time_space_attention_forward, torch.ops.statm.time_space_attention_backward
        reports.append(torch.library.opcheck(forward.default, (*inputs, *options, backend, True)))
        inputs = [x if x is None else x.detach() for x in inputs]
        results = forward(*inputs, *options, backend, True)
        outputs, kept = results[: 1 + full], results[1 + full :]
        reports.append(torch.library.opcheck(backward.default, (*inputs, *options, backend, kept, outputs)))
    assert {verdict for report in reports for verdict in report.values()} == {"SUCCESS"}


@pytest.mark.parametrize("dynamic", [False, True])
def test_full_graph_compilation(backend, device, dynamic):
    torch.compiler.reset()
    # Inductor's own code for the reference is torch's business, and takes long to build.
    compiler = "aot_eager" if backend == "reference" else "inductor"
    compiled = torch.compile(time_space_attention, fullgraph=True, dynamic=dynamic, backend=compiler)
    for index, (batch, length) in enumerate([(2, 5), (3, 6)] if dynamic else [(2, 5)]):
        case = Case(
            batch, length, 7, 4, 8, counts=(3, 9, 1)[:batch], masked=True, ages=("age_values",), separate=dynamic
        )
        arguments = case.arguments(device)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_agree(evaluate(arguments, compiled), evaluate(arguments), 1e-6)


def test_compiled_dropout_and_autocast(backend, device):
    torch.compiler.reset()
    arguments = Case(dropout_p=0.3, layout="strided columns").arguments(device)
    with torch.autocast(device, torch.float16):
        got = evaluate(arguments, torch.compile(time_space_attention, fullgraph=True, backend="aot_eager"))
        assert got["out 0"].dtype == torch.float16
        assert_agree(got, evaluate(arguments), 1e-3)


def test_meta_tensors_give_the_shape():
    arguments = Case(masked=True).arguments("meta")
    assert time_space_attention(**arguments).shape == arguments["q"].shape


def test_batched_gradients_come_from_the_reference(default_device):
    arguments = SMALL.arguments(default_device)
    q = arguments.pop("q")

    def op(q):
        return time_space_attention(q=q, **arguments)[0, 0]

    with pytest.warns(FallbackWarning, match="batched gradients"):
        batched = torch.autograd.functional.jacobian(op, q, vectorize=True)
    torch.testing.assert_close(batched, torch.autograd.functional.jacobian(op, q))
