"""Options that several commands share."""

import json
from typing import Annotated, Any

import typer

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Device = Annotated[str | None, typer.Option(help="Such as cpu or cuda:1.", show_default="a GPU, if any")]
Precision = Annotated[str, typer.Option(help="float32, or bfloat16 for mixed precision.")]
Workers = Annotated[int | None, typer.Option(help="Loader processes.", show_default="the cores, beside a GPU")]
Capacity = Annotated[str | None, typer.Option(metavar="FRAMES|all", help="The memory's size.", show_default=False)]
Protocol = Annotated[str | None, typer.Option(help="For STKET: predcls, sgcls or sgdet.", show_default=False)]
Detector = Annotated[str | None, typer.Option(help="For STKET: STTran's faster_rcnn_ag.pth.", show_default=False)]
Slots = Annotated[str | None, typer.Option(help="For dynamics and Aloe: what statm extract wrote.", show_default=False)]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", "-s", metavar="NAME=VALUE", help="Change a setting. May be repeated.", show_default=False),
]


def parse_overrides(pairs: list[str] | None, capacity: str | None = None, **named: Any) -> dict[str, Any]:
    """Values are YAML, such as 6, 2e-4, true, null or [flow,depth]. `named` are options that stand for a setting."""
    import yaml

    found = given(**named)
    for pair in [*(pairs or []), *([] if capacity is None else [f"capacity={capacity}"])]:
        name, _, text = pair.partition("=")
        name = name.strip().replace("-", "_")
        if not (name and text):
            raise ValueError(f"expected NAME=VALUE, got {pair!r}")
        if name in found:
            raise ValueError(f"{name} is given twice")
        try:
            found[name] = None if text == "None" or (name, text) == ("capacity", "all") else yaml.safe_load(text)
        except (yaml.YAMLError, RecursionError):
            raise ValueError(f"the value in {pair!r} cannot be read") from None
    return found


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def print_json(result: dict[str, Any]) -> None:
    print(json.dumps(result, default=str, allow_nan=False))
