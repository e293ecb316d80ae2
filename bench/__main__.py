"""The full sweep: `python -m bench [SUITE ...] --out FOLDER`. Run it again to resume."""

import argparse
import sys
from pathlib import Path

import torch

from bench import harness, report
from bench.suites import SUITES
from statm_kernels.diagnostics.machine import default_device


def main() -> int:
    """Run the chosen suites and write their reports. Returns 1 if any case failed."""
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}; all by default")
    parser.add_argument("--out", type=Path, default=Path("results"), help="the folder for results, tables and plots")
    parser.add_argument("--device", type=torch.device, default=default_device())
    parser.add_argument("--size", choices=("toy", "short", "full"), default="full")
    parser.add_argument("--no-compile", action="store_true", help="leave out the torch.compile rivals")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no case of a suite after this long")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite is named {', '.join(sorted(unknown))}")
    failed = False
    for name in arguments.suites or SUITES:
        path = arguments.out / f"{name}.jsonl"
        try:
            rows = harness.run(
                name,
                arguments.device,
                arguments.size,
                path,
                compiled=not arguments.no_compile,
                seconds=arguments.seconds,
            )
        except (ValueError, OSError) as error:
            parser.error(str(error))
        print(report.write(rows, SUITES[name].groups, path))
        failed |= any("error" in row for row in rows)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
