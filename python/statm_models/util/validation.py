"""Dataclasses from untrusted values, such as a command line's or a file's."""

from typing import Any

from pydantic import TypeAdapter, ValidationError


def validated(kind: Any, values: Any) -> Any:
    try:
        return TypeAdapter(kind).validate_python(values)
    except ValidationError as error:
        first = error.errors()[0]
        if "error" in first.get("ctx", {}):  # raised by the dataclass itself
            raise ValueError(str(first["ctx"]["error"])) from None
        place = ".".join(map(str, first["loc"]))
        cause = f"{first['msg'].lower()}, got {first['input']!r:.100}"
        raise ValueError(f"{place}: {cause}" if place else cause) from None
