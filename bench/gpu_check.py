"""The GPU tests, then a short form of each benchmark."""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import torch

from statm_kernels.diagnostics import environment

ROOT = Path(__file__).parent.parent
TOTAL_SECONDS = 530
TEST_SECONDS = 190
TABLE3_SECONDS = 40
CASES_SHARE = 0.92  # of the benchmarks' time; the rest is for starting, the last case and the reports


def run_stage(name: str, arguments: list[str], seconds: float, out: Path) -> bool:
    """Run `python -m *arguments` for at most `seconds`, with a log in `out`, and say whether it passed.

    Each stage is a process of its own, so that a crash or a hang costs only that stage.
    """
    log = out / f"{name}.log"
    print(f"== {name}", flush=True)
    with log.open("w") as file:
        # `timeout` signals the whole process group, workers included. After an interrupt, pytest still reports.
        limit = ["timeout", "--signal=INT", "--kill-after=8", f"{max(seconds, 1):.0f}"]
        command = [*limit, sys.executable, "-m", *arguments]
        status = subprocess.run(command, stdout=file, stderr=subprocess.STDOUT, cwd=ROOT).returncode
    print(*log.read_text().splitlines()[-12:], sep="\n", flush=True)
    return status == 0


def main() -> int:
    """Run every stage within `TOTAL_SECONDS`. Returns 1 if any failed."""
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_check", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results"), help="results go to a new folder in this one")
    parser.add_argument(
        "--rehearse", action="store_true", help="no tests, and the benchmarks at toy size on any device"
    )
    options = parser.parse_args()
    if not options.rehearse and not torch.cuda.is_available():
        parser.exit(1, f"nothing was checked: torch {torch.__version__} finds no CUDA GPU\n")
    deadline = time.time() + TOTAL_SECONDS
    out = options.out.resolve() / time.strftime("check-%Y%m%d-%H%M%S")
    out.mkdir(parents=True)

    passed = {}
    if not options.rehearse:
        workers = ["-n", "auto", "--maxprocesses", "16", "--dist", "worksteal"]
        passed["tests"] = run_stage("tests", ["pytest", "-q", "-m", "gpu", "--tb=short", *workers], TEST_SECONDS, out)
    table3 = ["bench.table3", *(["--videos", "1", "--frames", "1"] if options.rehearse else [])]
    passed["table3"] = run_stage("table3", table3, TABLE3_SECONDS, out)
    size = ["--size", "toy", "--no-compile"] if options.rehearse else ["--size", "short"]
    seconds = deadline - time.time()
    benchmarks = ["bench", *size, "--out", str(out), "--seconds", str(CASES_SHARE * seconds)]
    passed["benchmarks"] = run_stage("benchmarks", benchmarks, seconds, out)

    (out / "summary.json").write_text(json.dumps({"machine": environment(), "passed": passed}, indent=2) + "\n")
    print(*(f"{name}: {'ok' if ok else 'FAILED'}" for name, ok in passed.items()), f"results: {out}", sep="\n")
    return int(not all(passed.values()))


if __name__ == "__main__":
    sys.exit(main())
