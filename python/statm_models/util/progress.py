"""Progress bars, on a terminal's standard error, and the package's log."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

Item = TypeVar("Item")
log = logging.getLogger("statm_models")


@contextmanager
def progress_bar(
    description: str, total: int | None, done: int = 0, shown: bool = True
) -> Iterator[Callable[..., None]]:
    """Show a bar that starts at `done` of `total`. Gives a function with the keywords of Rich's `Progress.update`."""
    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console, disable=not (shown and console.is_terminal), redirect_stdout=False) as bar:
        task = bar.add_task(description, total=total, completed=done)
        yield lambda **changes: bar.update(task, **changes)


def with_progress(items: Iterable[Item], description: str, total: int | None) -> Iterator[Item]:
    """Iterate over `items`, with a progress bar."""
    with progress_bar(description, total) as update:
        for item in items:
            yield item
            update(advance=1)
