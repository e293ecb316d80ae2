"""Aloe's answers: their accuracy, and the file for CLEVRER's evaluation server."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from statm_models.families.aloe.model import Aloe, Sequences
from statm_models.families.aloe.questions import VERDICTS, Question, Questions
from statm_models.families.aloe.text import ANSWERS, TYPES
from statm_models.training.scoring import Batches, Scores, Session, defined_mean, map_batches
from statm_models.util.files import atomic, expect_free


def evaluate(
    model: Aloe,
    session: Session,
    *,
    slots: str | os.PathLike[str] | None = None,
    split: str = "validation",
    submission: str | os.PathLike[str] | None = None,
) -> Scores:
    """The accuracy on each type of question. `submission` names a new file for the answers."""
    questions = Questions(session.data, slots, split, model.config, session.load_model)
    if submission is None and all(question.labels is None for question in questions.items):
        raise ValueError(f"the {split} questions have no answers to score against; ask for a submission file")
    if submission is not None:
        if questions.left_out:
            raise ValueError(f"a submission must answer every question, and {questions.left_out:,} have no slots")
        expect_free(Path(submission))

    def answer(batch: tuple[Sequences, Tensor], _: list[int]) -> list[list[int]]:
        """The labels that the model gives each question's sequences."""
        sequences, _labels = batch
        answer_logits, verdict_logits = model(Sequences._make(x.to(session.device) for x in sequences))
        best_answer = 1 + answer_logits[:, 1:].argmax(dim=1).cpu()  # the first is not used
        chosen = torch.where(sequences.is_choice, verdict_logits.cpu() > 0, best_answer)
        return [labels.tolist() for labels in chosen.split(sequences.question.bincount().tolist())]

    batches = Batches(range(len(questions)), questions.example, questions.collate, session.batch_size or 64)
    results = map_batches(answer, batches, device=session.device, workers=session.workers, description="Answering")
    answers = [labels for result in results for labels in result]
    if submission is not None:
        with atomic(Path(submission)) as file:
            file.write_text(json.dumps(_submission(questions, answers)))
    future = (
        f"see {questions.predicted_frames} predicted frames"
        if questions.predicted_frames
        else "see no predicted frames"
    )
    protocol: dict[str, object] = {
        "data": questions.description,
        "predictive questions": future,
        "average": "of the per-question accuracies",
    }
    counts = {"videos": len({question.scene for question in questions.items}), "questions": len(questions)}
    return Scores(counts, accuracies(questions.items, answers), protocol)


def accuracies(questions: Sequence[Question], answers: Sequence[list[int]]) -> dict[str, float | None]:
    """By type of question, and their "average". A question counts as right only if all its choices are."""
    scores = {}
    for kind in TYPES:
        # For each question, whether each of its sequences got the right label.
        hits = [
            [true == ours for true, ours in zip(question.labels, labels, strict=True)]
            for question, labels in zip(questions, answers, strict=True)
            if question.kind == kind and question.labels
        ]
        if kind != "descriptive":
            scores[f"{kind}/per_option"] = defined_mean(hit for question in hits for hit in question)
        scores[f"{kind}/per_question"] = defined_mean(all(question) for question in hits)
    defined = [score for kind in TYPES if (score := scores[f"{kind}/per_question"]) is not None]
    scores["average"] = defined_mean(defined) if len(defined) == len(TYPES) else None
    return scores


def _submission(questions: Questions, answers: Sequence[list[int]]) -> list[dict[str, object]]:
    """The JSON that CLEVRER's server takes. Within a scene, the descriptive questions come first."""
    scenes: dict[int, list[dict[str, object]]] = {scene: [] for scene in sorted(questions.scenes)}
    answered = zip(questions.items, answers, strict=True)
    for question, labels in sorted(answered, key=lambda pair: bool(pair[0].choices)):
        entry: dict[str, object] = {"question_id": question.number}
        if question.choices:
            verdicts = zip(question.choices, labels, strict=True)
            entry["choices"] = [{"choice_id": number, "answer": VERDICTS[label]} for number, label in verdicts]
        else:
            entry["answer"] = ANSWERS[labels[0]]
        scenes[question.scene].append(entry)
    return [{"scene_index": scene, "questions": entries} for scene, entries in scenes.items()]
