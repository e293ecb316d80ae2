"""The command `tune`."""

import argparse
from pathlib import Path

import torch

from statm_kernels.diagnostics.arguments import positive_int
from statm_kernels.diagnostics.tune import PRECISIONS, tune
from statm_kernels.diagnostics.tune_workloads import WORKLOADS
from statm_kernels.runtime.tuning import tuned_table_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options."""
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="default: all")
    parser.add_argument("--precision", nargs="+", choices=PRECISIONS, default=list(PRECISIONS), help="default: all")
    parser.add_argument("--slots", nargs="+", type=positive_int, default=[11, 24], help="default: 11 24")
    parser.add_argument("--batch", nargs="+", type=positive_int, default=[8, 64], help="default: 8 64")
    parser.add_argument("--out", type=Path, help="the table to add to; default: this GPU's, in the user's cache")


def run(options: argparse.Namespace) -> int:
    """Print each verdict as it is written."""
    if not torch.cuda.is_available():
        raise ValueError(f"there is nothing to tune: torch {torch.__version__} finds no CUDA GPU")
    out = options.out or tuned_table_path()
    print("Compiling the alternatives, which takes minutes the first time", flush=True)
    for question, settings, speedup in tune(out, options.only, options.precision, options.slots, options.batch):
        print(f"{question.name} {dict(question.case)}: {dict(settings)}, {speedup:.2f}x the default", flush=True)
    print(f"Wrote {out}" if out == tuned_table_path() else f"Wrote {out}; set STATM_LAUNCH_TABLE to it to use it")
    return 0
