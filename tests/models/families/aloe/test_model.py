import copy

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from statm_models import create, load_weights
from statm_models.families.aloe.model import Sequences
from statm_models.families.aloe.text import ANSWERS, TYPES, WORDS, word_ids
from tests.support.compare import assert_agree, gradients
from tests.support.recorded import assert_all_match, load_case


def test_aloe():
    pytest.importorskip("safetensors")
    from statm_models.families.aloe.evaluate import accuracies
    from statm_models.families.aloe.questions import Question

    case, sizes = load_case("aloe", "model"), {"frames": 4, "slot_count": 3, "slot_dim": 10, "question_words": 7}
    model = create(
        "aloe", **sizes, choice_words=5, embedding_dim=4, heads=4, layers=2, mlp_dim=40, answer_dim=12
    ).eval()
    load_weights(model, case.weights)
    slots, words, labels = (
        torch.cat([case.tensor(f"in/{kind}_{name}") for kind in ("descriptive", "choice")])
        for name in ("slots", "tokens", "labels")
    )
    owner = torch.cat([torch.arange(3), 3 + case.tensor("in/choice_question")])
    given = Sequences(slots, words.long(), owner, owner >= 3)
    (answers, verdicts), losses = model(given), model.losses(given, labels.long())
    sum(losses.values()).backward()
    case.assert_weight_gradients_match(model, 1e-4, "grad/")
    kinds, chosen = (
        [0, 0, 0, *case.arrays["in/question_type"]],
        torch.where(given.is_choice, verdicts > 0, answers.argmax(1)),
    )
    questions = [Question(0, 0, TYPES[kind], [], None, labels[owner == i].tolist()) for i, kind in enumerate(kinds)]
    scores = accuracies(questions, [chosen[owner == i].tolist() for i in range(6)])
    found = {
        "descriptive_logits": answers[:3],
        "choice_logits": verdicts[3:],
        "descriptive_loss": losses["descriptive"],
    }
    found["per_question_accuracy"] = torch.tensor([scores[f"{kind}/per_question"] for kind in TYPES])
    assert_all_match(case, found | {"choice_loss": losses["choices"]})


@pytest.mark.gpu
def test_a_gpu_agrees_with_the_cpu_by_fused_attention_and_with_no_sync():
    torch.manual_seed(0)
    sizes = {"frames": 2, "slot_count": 3, "slot_dim": 10, "question_words": 4, "choice_words": 3}
    on_cpu = create("aloe", **sizes, heads=2, layers=2, mlp_dim=16, dropout=0.0)
    on_gpu = copy.deepcopy(on_cpu).cuda()
    words = torch.tensor([[5, 6, 0, 0, 7, 0, 0], [1, 2, 3, 4, 5, 6, 7], [9, 0, 0, 0, 0, 0, 0]])
    given = Sequences(torch.randn(2, 2, 3, 10), words, torch.tensor([0, 0, 1]), torch.tensor([True, True, False]))
    moved = Sequences._make(x.cuda() for x in given)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            logits = torch.column_stack(on_gpu(moved))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    got = {number: x.cpu() for number, x in gradients(logits, on_gpu).items()}
    assert_agree(got, gradients(torch.column_stack(on_cpu(given)), on_cpu), 1e-4)


def test_words():
    assert (len(WORDS), sorted(WORDS), len(ANSWERS), sorted(ANSWERS)) == (81, list(WORDS), 22, list(ANSWERS))
    assert word_ids("After  the cube's exit?", 5) == [1, 71, 17, 31, 0]
    with pytest.raises(ValueError, match="the word 'teapot'"):
        word_ids("What color is the teapot?", 20)
