"""Checking overrides: the fields of a config or of training settings that a user changes by name."""

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import fields

from statm_models.storage.config import Config

# Every command takes these as `overrides=`.
Overrides = Mapping[str, object]


def with_keywords(overrides: Overrides | None, keywords: Overrides) -> dict[str, object]:
    """All the overrides of a command that also takes them as keywords, for short."""
    overrides = overrides or {}
    if twice := overrides.keys() & keywords.keys():
        raise ValueError(f"{min(twice)} is given twice")
    return {**overrides, **keywords}


def expect_known(owner: str, names: Iterable[str], *records: Config | type[Config]) -> None:
    """Raise unless each of `names` is a field of one of the dataclasses."""
    known = [field.name for record in records for field in fields(record)]
    for name in names:
        if name not in known:
            suggestion = "".join(f"did you mean {close}? " for close in difflib.get_close_matches(name, known, 1))
            raise ValueError(f"{owner} has no setting {name!r}; {suggestion}it has {', '.join(known)}")


def unused_in(record: object) -> dict[str, str]:
    """The fields of a config or of settings that have no effect beside its other values, each with the reason."""
    return record.unused() if hasattr(record, "unused") else {}


def expect_effective(
    unused: Mapping[str, str], names: Iterable[str], values: Mapping[str, object], before: Mapping[str, object]
) -> None:
    """Refuse a change that would change nothing, since an ablation over it would be a fake.

    Args:
        unused: by a setting's name, why it has no effect.
        names: those that the user set.
        values: every setting, with the user's changes.
        before: every setting, without them. To repeat one of these is no change.
    """
    for name in names:
        if name in unused and values[name] != before[name]:
            raise ValueError(f"{name}={values[name]!r} would have no effect: {unused[name]}")


def expect_config_effective(config: Config, before: Config, names: Iterable[str]) -> None:
    """As `expect_effective`, for a `config` that is `before` with the named fields overridden."""
    expect_effective(unused_in(config), names, vars(config), vars(before))
