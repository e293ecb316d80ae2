"""Start values for the class embeddings, from GloVe's text files."""

from pathlib import Path

import torch
from torch import Tensor

from statm_models.families.stket.config import STKETConfig
from statm_models.families.stket.model import STKET
from statm_models.util.progress import log


def read_glove(path: Path, config: STKETConfig) -> list[Tensor | None]:
    """For each class from 1 on, the vector of its name up to the first slash, or None if the file lacks that."""
    words = [name.partition("/")[0].lower() for name in config.class_labels[1:]]
    vectors = {}
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(file, 1):
            word, _, rest = line.partition(" ")
            if word in words:
                try:
                    vectors[word] = torch.tensor([float(x) for x in rest.split()])
                except ValueError as error:
                    raise ValueError(f"{path}: line {number}: {error}") from None
                if len(vectors[word]) != config.embedding_dim or not vectors[word].isfinite().all():
                    raise ValueError(f"{path}: line {number} must have {config.embedding_dim} finite numbers")
    if not vectors:
        raise ValueError(f"{path}: has none of the classes; it should be a text file such as glove.6B.200d.txt")
    if lacking := [word for word in words if word not in vectors]:
        log.info(f"{path} has no vector for {', '.join(lacking)}")
    return [vectors.get(word) for word in words]


@torch.no_grad()
def start_from_glove(model: STKET, vectors: list[Tensor | None]) -> None:
    """Copy the vectors of `read_glove` into the class embeddings. A class without one keeps its random values."""
    tables = (
        model.pairs.person_embedding.weight[1:],
        model.pairs.object_embedding.weight[1:],
        model.classifier.embedding,
    )
    for table in tables:
        for row, vector in zip(table, vectors, strict=True):
            if vector is not None:
                row.copy_(vector)
