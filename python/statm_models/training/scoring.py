"""What a family's `evaluate` takes and gives, and the one loop that runs a model over a split in batches."""

import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from statm_models.data.clevrer import report_skipped
from statm_models.training.task import LoadModel
from statm_models.util.prefetch import read_ahead
from statm_models.util.progress import with_progress

ExampleT = TypeVar("ExampleT")
BatchT = TypeVar("BatchT")
ResultT = TypeVar("ResultT")


@dataclass(frozen=True)
class Session:
    """What every family's `evaluate` is given, beside the model and its own options."""

    data: str
    device: torch.device
    batch_size: int | None  # None leaves it to the family
    workers: int
    load_model: LoadModel


class Scores(NamedTuple):
    """What every family's `evaluate` returns. All of it is printed as JSON."""

    counts: dict[str, int]
    metrics: dict[str, float | None]  # None where the data leaves one undefined
    protocol: dict[str, object]  # how the metrics were computed
    details: Mapping[str, Any] = {}


def defined_mean(scores: Iterable[float]) -> float | None:
    """The mean of the scores that are not NaN, or None if there are none."""
    defined = [score for score in scores if not math.isnan(score)]
    return statistics.fmean(defined) if defined else None


class _Read(NamedTuple, Generic[BatchT]):
    indices: list[int]  # of the examples in `batch`
    batch: BatchT | None  # None if no example could be read
    errors: dict[int, str]  # by the index of each example that could not


@dataclass(frozen=True)
class Batches(Generic[ExampleT, BatchT]):
    """Which examples to read, and how. Loader workers get a copy, so its functions must be picklable.

    Attributes:
        read: gives the example with an index.
        collate: joins a list of examples into a batch.
        skip_unreadable: whether an example whose `read` raises ValueError is reported and left out.
    """

    indices: Sequence[int]
    read: Callable[[int], ExampleT]
    collate: Callable[[list[ExampleT]], BatchT]
    batch_size: int
    skip_unreadable: bool = False

    def __len__(self) -> int:
        return math.ceil(len(self.indices) / self.batch_size)

    def __getitem__(self, number: int) -> _Read[BatchT]:
        examples = {}
        errors = {}
        for index in self.indices[number * self.batch_size : (number + 1) * self.batch_size]:
            try:
                examples[index] = self.read(index)
            except ValueError as error:
                if not self.skip_unreadable:
                    raise
                errors[index] = str(error)
        batch = self.collate(list(examples.values())) if examples else None
        return _Read(list(examples), batch, errors)


def map_batches(
    run: Callable[[BatchT, list[int]], ResultT],
    batches: Batches[ExampleT, BatchT],
    *,
    device: torch.device,
    workers: int,
    description: str | None = "Evaluating",
    on_unreadable: Callable[[list[int]], None] | None = None,
) -> list[ResultT]:
    """The result of `run(batch, indices)` for each batch in order, while workers read ahead.

    Args:
        device: where `run` will move the batch. For a GPU, its tensors come in pinned memory.
        description: of the progress bar. None shows no bar.
        on_unreadable: is told the indices of the examples that were left out of a batch.
    """
    results = []
    with closing(read_ahead(batches.__getitem__, len(batches), workers, device)) as reads:
        for read in reads if description is None else with_progress(reads, description, len(batches)):
            for error in read.errors.values():
                report_skipped(ValueError(error))
            if read.errors and on_unreadable is not None:
                on_unreadable(list(read.errors))
            if read.batch is not None:
                results.append(run(read.batch, read.indices))
    return results
