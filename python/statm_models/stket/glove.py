"""Start values for the class embeddings, from GloVe's text files."""

from pathlib import Path

import torch

from statm_models.progress import log
from statm_models.stket.model import STKET


@torch.no_grad()
def start_from_glove(model: STKET, path: Path) -> None:
    """A class is looked up by its name up to the first slash. One that the file lacks keeps its random start."""
    words, vectors = [name.partition("/")[0].lower() for name in model.config.class_labels[1:]], {}
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(file, 1):
            word, _, rest = line.partition(" ")
            if word in words:
                try:
                    vectors[word] = torch.tensor([float(x) for x in rest.split()])
                except ValueError as error:
                    raise ValueError(f"{path}: line {number}: {error}") from None
                if len(vectors[word]) != model.config.embedding_dim or not vectors[word].isfinite().all():
                    raise ValueError(f"{path}: line {number} must have {model.config.embedding_dim} finite numbers")
    if not vectors:
        raise ValueError(f"{path}: has none of the classes; it should be a text file such as glove.6B.200d.txt")
    if lacking := [word for word in words if word not in vectors]:
        log.info(f"{path} has no vector for {', '.join(lacking)}")
    tables = (
        model.pairs.person_embedding.weight[1:],
        model.pairs.object_embedding.weight[1:],
        model.classifier.embedding,
    )
    for table in tables:
        for row, word in zip(table, words, strict=True):
            row.copy_(vectors.get(word, row))
