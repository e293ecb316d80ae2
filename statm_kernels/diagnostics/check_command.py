"""The command `check`."""

import argparse
import dataclasses
import json

from statm_kernels import diagnostics
from statm_kernels.diagnostics.bench.formats import TableLine, as_markdown
from statm_kernels.diagnostics.machine import available_device, dtypes_of, environment
from statm_kernels.diagnostics.parity import Errors, Parity, check_all
from statm_kernels.runtime.backend import select_backend
from statm_kernels.runtime.checks import expect_choice

# Of the one shape. Their defaults are those of `diagnostics.check`.
_SIZES = {
    "batch": "clips at once; default: 32",
    "slots": "in a frame; default: 11",
    "memory": "frames remembered; default: 6",
    "heads": "default: 4",
    "width": "the head_dim; default: 32",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options."""
    parser.add_argument("--all", action="store_true", help="print the parity of every op and layer, and time nothing")
    for name, meaning in _SIZES.items():
        parser.add_argument(f"--{name}", type=int, metavar="N", help=meaning)
    parser.add_argument("--dtype", help="float32, float16 or bfloat16; default: float32, or with --all each")
    parser.add_argument("--device", help="such as cpu or cuda:1; default: a GPU, if any")
    parser.add_argument("--compile", action="store_true", help="also race torch.compile, which takes longer")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(options: argparse.Namespace) -> int:
    """Print the report. Returns 1 if parity fails."""
    sizes = {name: value for name in _SIZES if (value := getattr(options, name)) is not None}
    if options.all:
        if sizes or options.compile:
            unused = next(iter(sizes), "compile")
            raise ValueError(f"--all has its own sizes and times nothing, so --{unused} is unused")
        return _run_all(options)
    found = diagnostics.check(
        **sizes, dtype=options.dtype or "float32", device=options.device, compiled=options.compile
    )
    if options.json:
        print(json.dumps(dataclasses.asdict(found)))
    else:
        print(*(f"{name}: {value}" for name, value in found.environment.items()), *found.lines(), sep="\n")
    return int(not found.passed)


def _run_all(options: argparse.Namespace) -> int:
    device = available_device(options.device)
    dtypes = dtypes_of(device)
    if options.dtype is not None:
        expect_choice("dtype", options.dtype, dtypes)
        dtypes = (options.dtype,)
    machine = environment(device) | {"backend": select_backend(device)}
    if not options.json:
        print(*(f"{name}: {value}" for name, value in machine.items()), sep="\n", flush=True)
    results = list(check_all(device, dtypes))
    failures = sum(not result.passed for result in results)
    if options.json:
        print(json.dumps({"environment": machine, "passed": not failures, "parity": list(map(_record, results))}))
    else:
        print("\nRelative L2 errors from float64: ours, and plain PyTorch's in the same dtype.\n")
        print(as_markdown([_line(result) for result in results]))
        print(f"\n{failures} of {len(results)} FAILED" if failures else f"\nAll {len(results)} passed")
    return int(failures > 0)


def _record(result: Parity) -> dict[str, object]:
    return {name: value._asdict() if isinstance(value, Errors) else value for name, value in vars(result).items()}


def _line(result: Parity) -> TableLine:
    line = {"Op or layer": result.name, "dtype": result.dtype}
    for kind, errors in (("Outputs", result.outputs), ("Gradients", result.gradients)):
        line[kind] = "-" if errors is None else f"{errors.ours:.1e}"
        line[f"{kind}, PyTorch"] = "-" if errors is None else f"{errors.pytorch:.1e}"
    return line | {"Parity": "ok" if result.passed else "FAILED"}
