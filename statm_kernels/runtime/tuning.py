"""The launch table: tile sizes, warps and the choice between fused and composed, as data.

A table is TOML, with a list of rows for each kernel or choice. The first row whose `when` matches a case gives its
settings:

    [[some_kernel]]
    when = { dtype = ["float16", "bfloat16"], max_width = 64 }   # a value, one of a list, or an upper bound
    use = { rows = 64, warps = 4 }
    try = [{ rows = 32 }, { rows = 128, warps = 8 }]             # changes to `use`, which `tune` times

`python -m statm_kernels tune` writes a table for the GPU at hand, which is asked before ours. Nothing else is ever
timed: different tiles round differently, so a timed choice would make results differ between runs and ranks.
"""

import functools
import json
import os
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

Value = bool | int | str
# Values are those of `Value`. They are typed loosely, so that they can be a dataclass's keywords.
Settings = Mapping[str, Any]
_DEFAULT_TABLE = Path(__file__).with_name("launch_table")


class Question(NamedTuple):
    """One look-up: a kernel or choice, and the static sizes of a call."""

    name: str
    case: tuple[tuple[str, Value], ...]


class _Row(NamedTuple):
    when: Mapping[str, Value | list[Value]]
    use: Settings
    changes: Sequence[Settings]


_Table = Mapping[str, Sequence[_Row]]
_on_change: list[Callable[[], object]] = []
_forced: dict[Question, Settings] = {}
_listeners: list[dict[Question, None]] = []


def lookup(name: str, **case: Value | torch.dtype) -> Settings:
    """The settings of the kernel or choice `name`, for a case such as `dtype=torch.float32, width=64`.

    It is too slow for every call. Whatever keeps its result must register with `on_change`.
    """
    plain = {key: str(x).removeprefix("torch.") if isinstance(x, torch.dtype) else x for key, x in case.items()}
    question = Question(name, tuple(sorted(plain.items())))
    for asked in _listeners:
        asked[question] = None
    if question in _forced:
        return _forced[question]
    choices = alternatives(question)
    tuned = _find_row(_read_tuned(tuned_table_path()), question) if torch.cuda.is_initialized() else None
    # A table from another release may hold settings that these kernels no longer take.
    return tuned.use if tuned is not None and tuned.use in choices else choices[0]


def alternatives(question: Question) -> list[Settings]:
    """Our table's settings for `question`, and then the others that are worth timing."""
    row = _find_row(_read_default(), question)
    if row is None:
        raise LookupError(f"the launch table has no row of {question.name} for {dict(question.case)}")
    return [row.use, *({**row.use, **change} for change in row.changes)]


def on_change(forget: Callable[[], object]) -> None:
    """Have `forget` called whenever look-ups may give other settings than before."""
    _on_change.append(forget)


@contextmanager
def forcing(answers: Mapping[Question, Settings]) -> Iterator[dict[Question, None]]:
    """A context in which these questions get these answers. It gives the questions that are asked in it, in order."""
    before = dict(_forced)
    asked: dict[Question, None] = {}
    _forced.update(answers)
    _listeners.append(asked)
    _changed()
    try:
        yield asked
    finally:
        _listeners.pop()
        _forced.clear()
        _forced.update(before)
        _changed()


def tuned_table_path() -> Path:
    """Where the current GPU's own table is, if it has one. `STATM_LAUNCH_TABLE` names another file."""
    if named := os.environ.get("STATM_LAUNCH_TABLE"):
        return Path(named)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    gpu = re.sub(r"\W+", "-", torch.cuda.get_device_name())
    return cache / "statm_kernels" / f"{gpu}.toml"


def update_table(path: Path, question: Question, settings: Settings) -> None:
    """Give `question` a row in the table at `path`, which may be new. The file is replaced whole or not at all."""
    when = dict(question.case)
    table = dict(_read_user_table(path)) if path.exists() else {}
    others = [row for row in table.get(question.name, ()) if row.when != when]
    table[question.name] = [_Row(when, settings, changes=[]), *others]
    rows = [
        f"[[{name}]]\nwhen = {_inline(row.when)}\nuse = {_inline(row.use)}\n"
        for name in sorted(table)
        for row in table[name]
    ]
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text("\n".join(rows), encoding="utf-8")
    partial.replace(path)
    _read_tuned.cache_clear()
    _changed()


def _changed() -> None:
    for forget in _on_change:
        forget()


def _inline(values: Mapping[str, object]) -> str:
    return "{ " + ", ".join(f"{key} = {json.dumps(value)}" for key, value in values.items()) + " }"


def _find_row(table: _Table, question: Question) -> _Row | None:
    case = dict(question.case)
    rows = table.get(question.name, ())
    return next((row for row in rows if all(_matches(case, key, x) for key, x in row.when.items())), None)


def _matches(case: Mapping[str, Value], key: str, wanted: Value | list[Value]) -> bool:
    if key.startswith("max_") and key not in case:
        size = case.get(key.removeprefix("max_"))
        return isinstance(size, int) and isinstance(wanted, int) and size <= wanted
    return case.get(key) in (wanted if isinstance(wanted, list) else [wanted])


@functools.cache
def _read_default() -> _Table:
    return {name: rows for file in sorted(_DEFAULT_TABLE.glob("*.toml")) for name, rows in _read(file).items()}


@functools.cache
def _read_tuned(path: Path) -> _Table:
    if not path.exists() and "STATM_LAUNCH_TABLE" not in os.environ:
        return {}
    return _read_user_table(path)


def _read_user_table(path: Path) -> _Table:
    try:
        return _read(path)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{path}: is not a launch table ({error!r}); delete it, or run tune again") from None


def _read(path: Path) -> _Table:
    content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    return {
        name: [_Row(dict(row.get("when", {})), dict(row["use"]), row.get("try", [])) for row in rows]
        for name, rows in content.items()
    }
