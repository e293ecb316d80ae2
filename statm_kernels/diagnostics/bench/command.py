"""The command line of a sweep, for `python -m statm_kernels bench` and for the repository's own studies."""

import argparse
import math
from collections.abc import Mapping
from itertools import product
from pathlib import Path

from statm_kernels.diagnostics.arguments import positive_int
from statm_kernels.diagnostics.bench import harness, report
from statm_kernels.diagnostics.bench.measure import Job
from statm_kernels.diagnostics.bench.suite import Case, Size, Suite
from statm_kernels.diagnostics.machine import available_device, dtypes_of

_MAX_CASES = 10_000


def add_arguments(parser: argparse.ArgumentParser, suites: Mapping[str, Suite]) -> None:
    """Add the options of a sweep over `suites`."""
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(suites)}; default: all")
    parser.add_argument("--out", type=Path, help="default: results, or results/eager without torch.compile")
    parser.add_argument("--device", help="such as cpu or cuda:1; default: a GPU, if any")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--quick", action="store_true", help="one shape for each suite, and no torch.compile")
    length.add_argument("--size", choices=("toy", "short", "full"), default="full", help="default: full")
    parser.add_argument("--no-compile", action="store_true", help="leave out the torch.compile rivals")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no case after this long")
    parser.add_argument("--dtype", nargs="+", help="of float32, float16, bfloat16 and, on a GPU, tf32")
    shapes = parser.add_argument_group("your own shapes", "Every combination runs. The other sizes are --quick's.")
    for size in _size_names(suites):
        users = ", ".join(name for name, suite in suites.items() if size in suite.sizes)
        shapes.add_argument(_flag(size), nargs="+", type=positive_int, metavar="N", help=f"for {users}")


def run(options: argparse.Namespace, suites: Mapping[str, Suite]) -> int:
    """Run the chosen suites, and write their reports. Returns 1 if any case failed."""
    if unknown := [name for name in options.suites if name not in suites]:
        raise ValueError(f"no suite is named {unknown[0]!r}; the suites are {', '.join(suites)}")
    chosen = {name: suites[name] for name in options.suites or suites}
    device = available_device(options.device)
    if unknown := [dtype for dtype in options.dtype or () if dtype not in dtypes_of(device)]:
        raise ValueError(f"--dtype on {device.type} takes {', '.join(dtypes_of(device))}, not {unknown[0]!r}")
    sizes = {name: values for name in _size_names(suites) if (values := getattr(options, name))}
    if unused := [name for name in sizes if name not in _size_names(chosen)]:
        raise ValueError(f"{_flag(unused[0])} is not a size of {' or '.join(chosen)}")
    if math.prod(map(len, sizes.values())) > _MAX_CASES:
        raise ValueError(f"these sizes make over {_MAX_CASES:,} combinations")

    size: Size = "quick" if options.quick else options.size
    compiled = not (options.quick or options.no_compile)
    out = options.out or Path("results" if compiled else "results/eager")
    jobs = []
    for name, suite in chosen.items():
        own = {suite.sizes[option]: values for option, values in sizes.items() if option in suite.sizes}
        cases = suite.cases(device, "quick" if own else size)
        cases = _varied(cases, own | ({"dtype": options.dtype} if options.dtype else {}))
        jobs += [Job(suite.contest, case, out / f"{name}.jsonl") for case in cases]
    failed = False
    for path, rows in harness.run(harness.Sweep(jobs, device, compiled, options.seconds, size)):
        print(report.write(rows, chosen[path.stem].groups, path), end="\n\n", flush=True)
        failed |= any("error" in row for row in rows)
    print(f"Each case's time and peak memory are in {out}, as Markdown, CSV and LaTeX.")
    return int(failed)


def _varied(cases: list[Case], values: Mapping[str, list]) -> list[Case]:
    """Each case with each combination of `values`, and none twice."""
    changes = [dict(zip(values, combination, strict=True)) for combination in product(*values.values())]
    varied = (case | change for change in changes for case in cases)
    return list({tuple(case.items()): case for case in varied}.values())


def _size_names(suites: Mapping[str, Suite]) -> list[str]:
    return list(dict.fromkeys(name for suite in suites.values() for name in suite.sizes))


def _flag(size: str) -> str:
    return "--" + size.replace("_", "-")
