"""`statm eval`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from statm_models.cli.options import (
    Capacity,
    Detector,
    Device,
    Json,
    Overrides,
    Precision,
    Protocol,
    Slots,
    Workers,
    parse_overrides,
    print_json,
    without_none,
)


def evaluate(
    checkpoints: Annotated[
        list[Path], typer.Argument(help="Files or runs' folders. Several give a table of means over seeds.")
    ],
    data: Annotated[str, typer.Option(help="A data set's folder, builtin:shapes or builtin:collisions.")],
    split: Annotated[str | None, typer.Option(help="Such as test.", show_default="the paper's")] = None,
    frames: Annotated[int | None, typer.Option(help="Score only the first so many.", show_default="all")] = None,
    skip_first: Annotated[bool, typer.Option("--skip-first", help="Do not score the first frame.")] = False,
    central_square: Annotated[
        bool, typer.Option("--central-square", help="Score real videos as SlotContrast's authors do.")
    ] = False,
    capacity: Capacity = None,
    clip_frames: Annotated[int | None, typer.Option(help="For STEVE: start afresh so often.", show_default="6")] = None,
    slots: Slots = None,
    horizon: Annotated[int | None, typer.Option(help="For dynamics: steps to predict.", show_default="42")] = None,
    lpips: Annotated[bool, typer.Option("--lpips", help="For dynamics: add LPIPS, which downloads VGG-16.")] = False,
    plot: Annotated[Path | None, typer.Option(help="For dynamics: a new picture of the scores by step.")] = None,
    submission: Annotated[Path | None, typer.Option(help="For Aloe: a new JSON file of its answers.")] = None,
    protocol: Protocol = None,
    detector: Detector = None,
    cache: Annotated[Path | None, typer.Option(help="For STKET: keep detector features here.")] = None,
    overrides: Overrides = None,
    option: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="Any option of the family's evaluation.", show_default=False),
    ] = None,
    batch_size: Annotated[int | None, typer.Option(help="Videos at once.", show_default=False)] = None,
    precision: Precision = "float32",
    device: Device = None,
    workers: Workers = None,
    as_json: Json = False,
) -> None:
    """Score checkpoints on every video of a split."""
    changes = parse_overrides(overrides, capacity, protocol=protocol)
    options = without_none(split=split, frames=frames, skip_first=skip_first or None, detector=detector, cache=cache)
    options |= without_none(
        clip_frames=clip_frames, slots=slots, horizon=horizon, lpips=lpips or None, submission=submission
    )
    options |= without_none(central_square=central_square or None)
    options = parse_overrides(option, **options)

    from statm_models.commands.evaluate import evaluate, expect_family_options

    expect_family_options(options)
    result = evaluate(
        checkpoints,
        data,
        overrides=changes,
        device=device,
        precision=precision,
        batch_size=batch_size,
        workers=workers,
        plot=plot,
        **options,
    )
    if as_json:
        print_json(result)
    elif "variants" in result:
        _print_variants(result["variants"])
    else:
        _print_scores(result)


def _print_variants(variants: dict[str, dict[str, Any]]) -> None:
    """One Markdown table, and the protocol."""
    from statm_kernels.diagnostics.bench.formats import as_markdown

    lines = []
    for label, result in variants.items():
        errors = result.get("standard_error", {})
        line = {"variant": label, "seeds": len(result.get("each", [result]))}
        for name, value in result.items():
            if isinstance(value, float):
                line[name] = f"{value:.4g}" + (f" +- {errors[name]:.2g}" if name in errors else "")
        lines.append(line)
    print(as_markdown(lines), "", "Means and standard errors over seeds.", "Protocol", sep="\n")
    protocols = {label: result["protocol"] for label, result in variants.items()}
    for name in dict.fromkeys(name for protocol in protocols.values() for name in protocol):
        values = {label: str(protocol[name]) for label, protocol in protocols.items() if name in protocol}
        if len(values) == len(variants) and len(shared := set(values.values())) == 1:
            print(f"  {name}: {shared.pop()}")
        else:
            print(*(f"  {name} ({label}): {value}" for label, value in values.items()), sep="\n")


def _print_scores(result: dict[str, Any]) -> None:
    errors = result.get("standard_error", {})
    for name, value in result.items():
        if isinstance(value, float):
            print(f"{name}: {value:.4g}" + (f" +- {errors[name]:.2g}" if errors else ""))
        elif not isinstance(value, dict | list):
            print(f"{name}: {'undefined' if value is None else value}")
    if "by_predicate" in result:
        print("Recall by predicate at 50: with, semi and no constraint")
        for name, count in result["triplets"].items():
            recalls = (result["by_predicate"][f"{constraint}/R@50"][name] for constraint in ("with", "semi", "no"))
            print(f"  {name:20}", *(f"{recall:.4f}" for recall in recalls), f"of {count:,}")
    if errors:
        print(f"Means and standard errors over {len(result['each'])} checkpoints.")
    print("Protocol", *(f"  {name}: {value}" for name, value in result["protocol"].items()), sep="\n")
