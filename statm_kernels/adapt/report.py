"""What `accelerate` did."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Entry:
    """One module.

    Attributes:
        name: as in `model.named_modules()`, and so empty for the model itself.
        class_name: of the module.
        kind: what it was taken for, such as "slot attention".
        detail: what runs in its place, or why nothing does.
    """

    name: str
    class_name: str
    kind: str
    detail: str

    def __str__(self) -> str:
        return f"{self.name or 'the model'} ({self.class_name}), {self.kind}: {self.detail}"


@dataclass(frozen=True)
class Report:
    """The modules that were replaced, and those that looked familiar and were left alone. Print it.

    A module is in both lists if only some of its calls were replaced.
    """

    replaced: list[Entry]
    left: list[Entry]

    def __str__(self) -> str:
        lines = []
        for title, entries in (("Replaced:", self.replaced), ("Left alone:", self.left)):
            if entries:
                lines += [title, *(f"  {entry}" for entry in entries)]
        return "\n".join(lines) or "Nothing was replaced: no module looks like slot attention or a decoder."
