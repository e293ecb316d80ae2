"""Which examples make which batch. That follows from the seed and the step, so resuming needs no loader state."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from statm_models.data.user_dataset import global_streams_seeded
from statm_models.training.task import Batch, Examples

_ORDER, _EXAMPLE, _MODEL, _GLOBAL = range(4)  # independent random streams


@dataclass(frozen=True)
class Order:
    """Training reads one endless list: each pass over the examples, shuffled anew. Ranks take disjoint runs of it."""

    examples: Examples
    seed: int
    batch_size: int
    first_step: int = 0
    accumulate: int = 1
    rank: int = 0
    ranks: int = 1
    has_curriculum: bool = True  # whether to ask the examples for their form at each step
    seeds_global_streams: bool = False  # for a user's code, which is not handed our generator
    end: int | None = None  # the length of a list that is not endless. Its last batches are short, or have no examples

    def positions(self, part: int) -> range:
        """The places in that list of this rank's `part`-th batch since `first_step`."""
        size = self.batch_size // (self.accumulate * self.ranks)
        start = self.first_step * self.batch_size + (part * self.ranks + self.rank) * size
        return range(start, start + size if self.end is None else min(start + size, self.end))

    def batch(self, part: int) -> Batch:
        """Read this rank's `part`-th batch since `first_step`."""
        examples = []
        count = len(self.examples)
        step = self.first_step + part // self.accumulate
        source = self.examples.at_step(step) if self.has_curriculum else self.examples
        for position in self.positions(part):
            epoch, place = divmod(position, count)
            index = int(_shuffled(self.seed, epoch, count)[place])
            rng = np.random.default_rng([_EXAMPLE, self.seed, position])
            with self._global_streams(position):
                examples.append(source.example(index, rng))
        return source.collate(examples)

    def model_seed(self, part: int) -> int:
        """The seed of the model's dropout and noise on that batch."""
        return self._seed_of(_MODEL, self.positions(part).start)

    def _global_streams(self, position: int) -> AbstractContextManager[None]:
        return global_streams_seeded(self._seed_of(_GLOBAL, position)) if self.seeds_global_streams else nullcontext()

    def _seed_of(self, stream: int, position: int) -> int:
        return int(np.random.SeedSequence([stream, self.seed, position]).generate_state(1)[0])


@lru_cache(2)
def _shuffled(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([_ORDER, seed, epoch]).permutation(count)
