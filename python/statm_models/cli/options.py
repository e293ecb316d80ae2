"""Options that several commands share."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

import typer

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Device = Annotated[str | None, typer.Option(help="Such as cpu or cuda:1.", show_default="a GPU, if any")]
PRECISION_HELP = "float32 is exact, tf32 is faster on a GPU, and bfloat16 is mixed precision."
Precision = Annotated[str, typer.Option(help=PRECISION_HELP)]
Workers = Annotated[int | None, typer.Option(help="Loader processes.", show_default="the cores, beside a GPU")]
Capacity = Annotated[str | None, typer.Option(metavar="FRAMES|all", help="The memory's size.", show_default=False)]
Protocol = Annotated[str | None, typer.Option(help="For STKET: predcls, sgcls or sgdet.", show_default=False)]
Detector = Annotated[str | None, typer.Option(help="For STKET: STTran's faster_rcnn_ag.pth.", show_default=False)]
Slots = Annotated[str | None, typer.Option(help="For dynamics and Aloe: what statm extract wrote.", show_default=False)]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", "-s", metavar="NAME=VALUE", help="Change a setting. May be repeated.", show_default=False),
]


def parse_overrides(pairs: list[str] | None, capacity: str | None = None, **named: object) -> dict[str, Any]:
    """Each NAME=VALUE by its name. Values are YAML, such as 6, 2e-4, true, null or [flow,depth].

    `capacity` and `named` are options that stand for a setting. Those that are None were not given.
    """
    import yaml

    values = without_none(**named)
    pairs = list(pairs or [])
    if capacity is not None:
        pairs.append(f"capacity={capacity}")
    for pair in pairs:
        name, _, text = pair.partition("=")
        name = name.strip().replace("-", "_")
        if not (name and text):
            raise ValueError(f"expected NAME=VALUE, got {pair!r}")
        if name in values:
            raise ValueError(f"{name} is given twice")
        means_none = text == "None" or (name == "capacity" and text == "all")
        try:
            values[name] = None if means_none else yaml.safe_load(text)
        except (yaml.YAMLError, RecursionError):
            raise ValueError(f"the value in {pair!r} cannot be read") from None
    return values


def without_none(**options: object) -> dict[str, Any]:
    """The options that the user gave."""
    return {name: value for name, value in options.items() if value is not None}


def print_json(result: Mapping[str, object]) -> None:
    """Print a command's result as one line of strict JSON."""
    print(json.dumps(result, default=str, allow_nan=False))
