"""Tensors that are not computed until they are needed, so that a module's own code can end in a fused kernel.

A `Deferred` stands for the result of an op, and carries a `Term` that says what it is, such as "the keys". A rule for
each known op turns terms into the next term, and the last rule of a chain runs the kernel. Any other op gets real
tensors, computed by replaying the ops that the module asked for. So code that only looks familiar keeps its results.
"""

from statm_kernels.adapt.deferred.scope import Scope
from statm_kernels.adapt.deferred.tensor import (
    Deferral,
    Deferred,
    Rule,
    Term,
    hidden_from_checkpoints,
    is_plain,
    rectify_in_place,
    skip_idle_dropout,
)

__all__ = [
    "Deferral",
    "Deferred",
    "Rule",
    "Scope",
    "Term",
    "hidden_from_checkpoints",
    "is_plain",
    "rectify_in_place",
    "skip_idle_dropout",
]
