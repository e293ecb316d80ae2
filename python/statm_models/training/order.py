"""Which examples make which batch. That follows from the seed and the step, so resuming needs no loader state."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from statm_models.training.task import Batch, Examples

_ORDER, _EXAMPLE, _MODEL = range(3)  # independent random streams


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

    def positions(self, part: int) -> range:
        """The places in that list of this rank's `part`-th batch since `first_step`."""
        size = self.batch_size // (self.accumulate * self.ranks)
        start = self.first_step * self.batch_size + (part * self.ranks + self.rank) * size
        return range(start, start + size)

    def batch(self, part: int) -> Batch:
        """Read this rank's `part`-th batch since `first_step`."""
        examples = []
        count = len(self.examples)
        source = self.examples.at_step(self.first_step + part // self.accumulate)
        for position in self.positions(part):
            epoch, place = divmod(position, count)
            index = int(_shuffled(self.seed, epoch, count)[place])
            examples.append(source.example(index, np.random.default_rng([_EXAMPLE, self.seed, position])))
        return source.collate(examples)

    def model_seed(self, part: int) -> int:
        """The seed of the model's dropout and noise on that batch."""
        return int(np.random.SeedSequence([_MODEL, self.seed, self.positions(part).start]).generate_state(1)[0])


@lru_cache(2)
def _shuffled(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([_ORDER, seed, epoch]).permutation(count)
