"""Aloe's answers: their accuracy, and the file for CLEVRER's evaluation server."""

import json
import math
import os
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import torch

from statm_models.commands.evaluate import Scores, Session, defined_mean
from statm_models.families.aloe.model import Aloe, Sequences
from statm_models.families.aloe.questions import Question, Questions
from statm_models.families.aloe.text import ANSWERS, TYPES
from statm_models.util.files import atomic, expect_free
from statm_models.util.prefetch import read_ahead
from statm_models.util.progress import tracked


def evaluate(
    model: Aloe,
    session: Session,
    *,
    slots: str | os.PathLike[str] | None = None,
    split: str = "validation",
    submission: str | os.PathLike[str] | None = None,
) -> Scores:
    questions = Questions(session.data, slots, split, model.config)
    if submission is None and all(question.labels is None for question in questions.items):
        raise ValueError(f"the {split} questions have no answers to score against; ask for a submission file")
    if submission is not None:
        if questions.left_out:
            raise ValueError(f"a submission must answer every question, and {questions.left_out:,} have no slots")
        expect_free(Path(submission))
    batch_size, given = session.batch_size or 64, []
    count = math.ceil(len(questions) / batch_size)
    with closing(read_ahead(partial(_batch, questions, batch_size), count, session.workers, session.device)) as batches:
        for batch in tracked(batches, "Answering", count):
            answers, verdicts = model(Sequences(*(x.to(session.device) for x in batch)))
            chosen = torch.where(batch.is_choice, verdicts.cpu() > 0, 1 + answers[:, 1:].argmax(dim=1).cpu())
            given += [each.tolist() for each in chosen.split(batch.question.bincount().tolist())]
    if submission is not None:
        with atomic(Path(submission)) as file:
            file.write_text(json.dumps(_submission(questions, given)))
    future = f"see {questions.future} predicted frames" if questions.future else "see no predicted frames"
    protocol = {
        "data": questions.description,
        "predictive questions": future,
        "average": "of the per-question accuracies",
    }
    counts = {"videos": len({question.scene for question in questions.items}), "questions": len(questions)}
    return Scores(counts, accuracies(questions.items, given), protocol)


def _batch(questions: Questions, batch_size: int, number: int) -> Sequences:
    indices = range(len(questions))[number * batch_size : (number + 1) * batch_size]
    return questions.collate([questions.example(index) for index in indices])[0]


def accuracies(questions: Sequence[Question], given: Sequence[list[int]]) -> dict[str, float | None]:
    scores = {}
    for kind in TYPES:
        pairs = [(q.labels, ours) for q, ours in zip(questions, given, strict=True) if q.kind == kind and q.labels]
        if kind != "descriptive":
            scores[f"{kind}/per_option"] = defined_mean([a == b for pair in pairs for a, b in zip(*pair, strict=True)])
        scores[f"{kind}/per_question"] = defined_mean([true == ours for true, ours in pairs])
    per_question = [scores[f"{kind}/per_question"] for kind in TYPES]
    return scores | {"average": None if None in per_question else defined_mean(per_question)}  # type: ignore[arg-type]


def _submission(questions: Questions, given: Sequence[list[int]]) -> list[dict[str, Any]]:
    scenes: dict[int, list] = {scene: [] for scene in sorted(questions.scenes)}
    for question, ours in sorted(zip(questions.items, given, strict=True), key=lambda pair: bool(pair[0].choices)):
        verdicts = zip(question.choices, ours, strict=False)
        choices = [{"choice_id": number, "answer": "correct" if verdict else "wrong"} for number, verdict in verdicts]
        answer = {"choices": choices} if choices else {"answer": ANSWERS[ours[0]]}
        scenes[question.scene].append({"question_id": question.number, **answer})
    return [{"scene_index": scene, "questions": answers} for scene, answers in scenes.items()]
