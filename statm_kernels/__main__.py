"""`python -m statm_kernels`: commands that need only torch."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch

from statm_kernels.diagnostics.tune import PRECISIONS, tune
from statm_kernels.diagnostics.tune_workloads import WORKLOADS
from statm_kernels.runtime.tuning import tuned_table_path


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command that `arguments` name; by default, the command line's."""
    parser = argparse.ArgumentParser(prog="python -m statm_kernels")
    commands = parser.add_subparsers(required=True)
    summary = "Time other launch settings on this GPU, and write a table of the fastest, which later runs use."
    command = commands.add_parser("tune", help=summary, description=summary)
    command.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="default: all")
    command.add_argument("--precision", nargs="+", choices=PRECISIONS, default=list(PRECISIONS), help="default: all")
    command.add_argument("--slots", nargs="+", type=_positive, default=[11, 24], help="default: 11 24")
    command.add_argument("--batch", nargs="+", type=_positive, default=[8, 64], help="default: 8 64")
    command.add_argument("--out", type=Path, help="the table to add to; default: this GPU's, in the user's cache")
    options = parser.parse_args(arguments)
    if not torch.cuda.is_available():
        parser.exit(2, f"there is nothing to tune: torch {torch.__version__} finds no CUDA GPU\n")

    out = options.out or tuned_table_path()
    for question, settings, speedup in tune(out, options.only, options.precision, options.slots, options.batch):
        print(f"{question.name} {dict(question.case)}: {dict(settings)}, {speedup:.2f}x the default", flush=True)
    print(f"Wrote {out}" if out == tuned_table_path() else f"Wrote {out}; set STATM_LAUNCH_TABLE to it to use it")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


if __name__ == "__main__":
    main()
