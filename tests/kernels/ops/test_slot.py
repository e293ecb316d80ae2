"""`slot_attention` against float64, on every backend."""

import pytest
import torch
from hypothesis import given, settings

from statm_kernels import FallbackWarning, slot_attention, use_backend
from statm_kernels.ops.slot.arguments import Inputs
from statm_kernels.ops.slot.op import OP
from statm_kernels.runtime import tuning
from tests.support.compare import TOLERANCE, assert_agree, differentiable, evaluate, evaluate_exactly
from tests.support.gpu_memory import has_free_memory
from tests.support.slot_cases import SlotCase, assert_slot_attention_matches_float64, slot_cases


def test_random_calls(backend, device):
    @settings(max_examples=15 if backend == "triton" else 150)
    @given(slot_cases)
    def check(case):
        torch.manual_seed(0)
        assert_slot_attention_matches_float64(case.arguments(device))

    check()


@pytest.mark.parametrize("epsilon_on", ["total", "weights"])
def test_reference_is_the_textbook_formula(epsilon_on):
    a = SlotCase(dtype=torch.float64, epsilon=0.1, epsilon_on=epsilon_on, return_masks=True).arguments("cpu")
    with use_backend("reference"):
        updates, masks = slot_attention(**a)
    expected = (torch.einsum("bne,bpe->bnp", a["q"], a["k"]) / 32**0.5).softmax(1)
    weights = expected / (expected.sum(2, keepdim=True) + 0.1)
    if epsilon_on == "weights":
        weights = (expected + 0.1) / (expected + 0.1).sum(2, keepdim=True)
    torch.testing.assert_close((updates, masks), (weights @ a["v"], expected))


@pytest.mark.parametrize(
    ("slots", "positions", "width"), [(1, 5, 1), (11, 1369, 18), (24, 196, 192), (64, 33, 130), (5, 20, 768)]
)
@pytest.mark.parametrize("form", ["keys and values", "normed"])
def test_sizes(backend, device, slots, positions, width, form):
    assert_slot_attention_matches_float64(
        SlotCase(1, slots, positions, width, form=form, return_masks=True).arguments(device)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize(
    ("batch", "slots", "positions", "width"),
    [(40, 11, 4096, 32), (300, 24, 1369, 64), (70_000, 3, 5, 16), (9, 15, 4096, 192)],
)
def test_a_gpu_full_of_programs(dtype, batch, slots, positions, width):
    batch = batch if has_free_memory(16) else max(batch // 20, 2)
    arguments = SlotCase(batch, slots, positions, width, dtype, "normed").arguments("cuda")
    first, expected = assert_slot_attention_matches_float64(arguments)
    # Over many positions each one's gradient is far below 1, so judge it against its own size too.
    assert (first["k"] - expected["k"]).norm() <= 2 * TOLERANCE[dtype] * expected["k"].norm()
    for _ in range(5):
        assert_agree(evaluate(arguments, slot_attention), first, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("slots", [7, 24, 40])
@pytest.mark.parametrize("width", [32, 192])
def test_each_choice_of_tiles_in_half_precision(dtype, slots, width):
    assert_slot_attention_matches_float64(SlotCase(3, slots, 700, width, dtype, "normed").arguments("cuda"))


@pytest.mark.parametrize("empty", [{"batch": 0}, {"slots": 0}, {"positions": 0}], ids=str)
def test_empty_tensors(backend, device, empty):
    assert_slot_attention_matches_float64(
        SlotCase(**empty, form="normed", epsilon_on="weights", return_masks=True).arguments(device)
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("epsilon_on", ["total", "weights"])
def test_a_slot_that_wins_nothing_in_half_precision(backend, device, dtype, epsilon_on):
    """Its weights, about 1e-11 each, add up to the size of epsilon."""
    positions = 512 if backend == "triton" and device == "cpu" else 4096
    arguments = SlotCase(1, 3, positions, 16, dtype, epsilon_on=epsilon_on).arguments(device)
    arguments["k"].data[..., 0], arguments["q"].data[0, 0, 0] = 4, -24
    arguments["v"].data += 1
    assert 0.1 < slot_attention(**arguments)[0, 0].mean() < 1.1
    assert_slot_attention_matches_float64(arguments)


def test_masks_sum_to_one_when_all_logits_are_very_negative(backend, device):
    q, k = torch.full((1, 11, 16), -50.0, device=device), torch.full((1, 20, 16), 50.0, device=device)
    _, masks = slot_attention(q, k, return_masks=True)
    torch.testing.assert_close(masks, torch.full_like(masks, 1 / 11))


def test_a_loss_on_the_masks_alone_has_gradients(backend, device):
    arguments = SlotCase(form="normed", return_masks=True).arguments(device)

    def masks(**arguments):
        return slot_attention(**arguments)[1]

    got = evaluate(arguments, masks)
    assert got["q"].abs().max() > 0.1
    assert_agree(got, evaluate_exactly(arguments, masks), 1e-5)


@pytest.mark.parametrize(("form", "width"), [("keys and values", 32), ("normed", 32), ("normed", 100)])
def test_hidden_slots_are_never_read(backend, device, form, width):
    arguments = SlotCase(width=width, form=form, epsilon_on="weights", return_masks=True).arguments(device)
    arguments["slot_mask"] = torch.tensor([[0, 1, 1, 0, 1, 1, 1], [0] * 7], device=device).bool()
    expected = evaluate_exactly(arguments, slot_attention)
    arguments["q"].data[~arguments["slot_mask"]] = torch.nan
    got = evaluate(arguments, slot_attention)
    assert_agree(got, expected, 1e-5)
    assert not any(x[1].any() for name, x in got.items() if not name.startswith("norm"))


@pytest.mark.parametrize("width", [32, 100])
def test_a_program_adds_up_several_tiles(backend, device, width):
    case = SlotCase(2, 5, 150, width, form="normed", masked=True)
    with tuning.forcing({}) as asked:
        assert_slot_attention_matches_float64(case.arguments(device))
    defaults = {question: tuning.alternatives(question)[0] for question in asked}
    with tuning.forcing({question: {**x, "programs": 1} for question, x in defaults.items() if "programs" in x}):
        assert_slot_attention_matches_float64(case.arguments(device))


@pytest.mark.parametrize("form", ["normed", "keys and values"])
def test_sharing_a_span_between_programs_changes_no_bit(backend, device, form):
    arguments = SlotCase(1, 5, 70, 200, form=form, masked=True, return_masks=True).arguments(device)
    with tuning.forcing({}) as asked:
        shared, _ = assert_slot_attention_matches_float64(arguments)
    defaults = {question: tuning.alternatives(question)[0] for question in asked}
    with tuning.forcing({question: {**x, "min_programs": 1} for question, x in defaults.items() if "programs" in x}):
        assert_agree(evaluate(arguments, slot_attention), shared, 0)


@pytest.mark.parametrize("width", [32, 200])
def test_features_far_from_zero_keep_their_digits(backend, device, width):
    """Uncentred sums of squares would be 1e-3 off. The first columns are unlike the others, too."""
    arguments = SlotCase(1, 5, 40, width, form="normed").arguments(device)
    arguments["k"].data += 100
    arguments["k"].data[..., : width // 3] += 5
    assert_agree(evaluate(arguments, slot_attention), evaluate_exactly(arguments, slot_attention), 3e-5)


@pytest.mark.parametrize("width", [32, 100])
def test_equal_slots_get_equal_outputs(backend, device, width):
    arguments = SlotCase(1, 19, width=width, form="normed", return_masks=True).arguments(device)
    arguments["q"].data[:, ::3] = arguments["q"].data[:, :1].clone()
    assert all((out[:, ::3] == out[:, :1]).all() for out in slot_attention(**arguments))


def test_opcheck_and_compilation(backend, device):
    arguments = SlotCase(2, 3, 5, 8, form="normed", masked=True, return_masks=True).arguments(device)
    call = (*map(arguments.get, Inputs._fields), None, 1e-8, "total", 1e-5, True, backend)
    reports = [torch.library.opcheck(OP.registered, call)]
    if backend != "reference":
        reports.append(torch.library.opcheck(torch.ops.statm.slot_attention_forward.default, (*call, True)))
    assert {verdict for report in reports for verdict in report.values()} == {"SUCCESS"}
    torch.compiler.reset()
    compiled = torch.compile(
        slot_attention, fullgraph=True, backend="aot_eager" if backend == "reference" else "inductor"
    )
    assert_agree(evaluate(arguments, compiled), evaluate(arguments, slot_attention), 1e-6)
    assert differentiable(arguments).keys() == {"q", "k", "norm_weight", "norm_bias"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": torch.zeros(2, 70, 16)}, r"k must have shape \[B=2, P, E=32\]"),
        ({"v": torch.zeros(2, 60, 32)}, r"v must have shape \[B=2, P=70, E=32\]"),
        ({"norm_weight": torch.ones(32)}, "go together"),
        ({"epsilon_on": "sum"}, "epsilon_on must be one of"),
        ({"epsilon": -1.0}, "must not be negative"),
        ({"slot_mask": torch.ones(2, 6).bool()}, r"slot_mask must have shape \[B=2, N=7\]"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        slot_attention(**SlotCase().arguments("cpu") | change)


def test_beyond_the_kernels():
    with pytest.warns(FallbackWarning, match="widths up to 4096"):
        assert_slot_attention_matches_float64(SlotCase(width=4097).arguments("cpu"))
