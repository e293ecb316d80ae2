"""Dataclasses from untrusted values, such as a command line's or a file's."""

from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

T = TypeVar("T")


def validated(kind: type[T], values: object) -> T:
    """Convert `values` to that type, such as a dict to a dataclass. A ValueError names the first field at fault."""
    try:
        return TypeAdapter(kind).validate_python(values)
    except ValidationError as error:
        first = error.errors()[0]
        if "error" in first.get("ctx", {}):  # raised by the dataclass itself
            raise ValueError(str(first["ctx"]["error"])) from None
        place = ".".join(map(str, first["loc"]))
        cause = f"{first['msg'].lower()}, got {first['input']!r:.100}"
        raise ValueError(f"{place}: {cause}" if place else cause) from None
