"""CLEVRER's questions, each with the stored slots that it is asked about."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from statm_kernels.toolkit import expect_choice
from statm_models.data.clevrer import files_in
from statm_models.families.aloe.config import AloeConfig
from statm_models.families.aloe.model import Sequences, sequences_of
from statm_models.families.aloe.text import ANSWERS, TYPES
from statm_models.storage.digests import weights_digest
from statm_models.storage.slot_store import SlotStore
from statm_models.training.task import Examples, LoadModel
from statm_models.util.files import content_digest, existing, json_of
from statm_models.util.progress import log

# The answers to a choice, by label.
VERDICTS = ("wrong", "correct")


class Question(NamedTuple):
    """A question as word ids. A descriptive one is one sequence, and any other has one for each choice."""

    scene: int
    number: int
    kind: str
    choices: list[int]  # their numbers
    words: np.ndarray  # a row for each sequence
    labels: list[int] | None  # for each sequence; None if the split has no answers


class Questions(Examples[tuple[Question, Tensor]]):
    """A split's questions about the videos that have stored slots. An example is a question and its slots."""

    def __init__(
        self, data: str, slots: str | os.PathLike[str] | None, split: str, config: AloeConfig, load_model: LoadModel
    ) -> None:
        if slots is None:
            raise ValueError("Aloe needs slots, the folder that statm extract wrote")
        if (file := files_in(existing(data)).get(("questions", split))) is None:
            raise ValueError(f"{data}: has no {split}.json of CLEVRER's questions")
        self._store = SlotStore(slots)
        self._split = split
        self._config = config
        if config.extractor not in (None, weights_digest(load_model(Path(slots)))):
            raise ValueError(f"{slots}: is of another extractor than the one whose slots this model was trained on")
        if self._store.header.observed < config.span:
            raise ValueError(
                f"{slots}: has {self._store.header.observed} frames a video, and the model reads across {config.span}"
            )
        frames, slot_count, slot_dim = self._store.header.shape
        if (slot_count, slot_dim) != (config.slot_count, config.slot_dim):
            raise ValueError(
                f"{slots}: has {slot_count} slots of width {slot_dim}, "
                f"and the model reads {config.slot_count} of width {config.slot_dim}"
            )
        self._file = file
        self._rows = self._store.rows(split)
        self._store.expect_made_from(f"CLEVRER {split}")
        with json_of(file) as scenes:
            self.scenes = [int(scene["scene_index"]) for scene in scenes]
            every = [
                _question(int(scene["scene_index"]), each, config) for scene in scenes for each in scene["questions"]
            ]
        self.items = [question for question in every if question.scene in self._rows]
        self.left_out = len(every) - len(self.items)
        if not self.items:
            raise ValueError(f"{slots}: has the slots of no video that {file} asks about")
        if self.left_out:
            log.info(f"{self.left_out:,} questions are left out, as {slots} has no slots of their videos")
        self.predicted_frames = frames - self._store.header.observed
        self.description = f"CLEVRER {split}, {len(self):,} questions"
        self.fingerprint = repr(
            [self._store.header.source, [(question.scene, question.number) for question in self.items]]
        )

    @cached_property
    def content(self) -> str:  # type: ignore[override]
        return content_digest([self._file]) + self._store.content(self._split)

    def __len__(self) -> int:
        return len(self.items)

    def example(self, index: int, rng: np.random.Generator | None = None) -> tuple[Question, Tensor]:
        """Without `rng`, the frames end at the last one. Only predictive questions see predicted slots."""
        question = self.items[index]
        latest = self._store.header.observed - self._config.span
        start = latest if rng is None else int(rng.integers(latest + 1))
        if question.kind == "predictive":
            start += self.predicted_frames
        frames = slice(start, start + self._config.span, self._config.stride)
        return question, self._store.read(self._split, self._rows[question.scene], frames)

    def collate(self, examples: list[tuple[Question, Tensor]]) -> tuple[Sequences, Tensor]:
        questions, slots = zip(*examples, strict=True)
        owner = torch.repeat_interleave(torch.tensor([len(question.words) for question in questions]))
        words = torch.from_numpy(np.concatenate([question.words for question in questions])).long()
        is_choice = torch.tensor([bool(question.choices) for question in questions])[owner]
        labels = torch.tensor([label for question in questions for label in question.labels or []], dtype=torch.int64)
        return Sequences(torch.stack(slots), words, owner, is_choice), labels


def _label(answer: str, is_choice: bool) -> int:
    if is_choice:
        expect_choice("an answer", answer, VERDICTS)
        return VERDICTS.index(answer)
    expect_choice("an answer", answer, ANSWERS[1:])  # the first is not used
    return ANSWERS.index(answer)


def _question(scene: int, entry: dict[str, Any], config: AloeConfig) -> Question:
    try:
        expect_choice("question_type", kind := entry["question_type"], TYPES)
        choices = [] if kind == "descriptive" else entry["choices"]
        if kind != "descriptive" and not choices:
            raise ValueError("it has no choices")
        words = np.array(sequences_of(entry["question"], [choice["choice"] for choice in choices], config), np.uint8)
        answered = choices or [entry]
        labels = None
        if all("answer" in each for each in answered):
            labels = [_label(str(each["answer"]), is_choice=bool(choices)) for each in answered]
    except ValueError as error:
        raise ValueError(f"scene {scene}, question {entry['question_id']}: {error}") from None
    numbers = [int(choice["choice_id"]) for choice in choices]
    return Question(scene, int(entry["question_id"]), kind, numbers, words, labels)
