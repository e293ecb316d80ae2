"""`python -m statm_kernels`: the commands that need only torch. `statm` passes the same ones on to here."""

import sys
from collections.abc import Sequence
from functools import partial

from statm_kernels.diagnostics import check_command, tune_command
from statm_kernels.diagnostics.arguments import Parser
from statm_kernels.diagnostics.bench import command as bench_command
from statm_kernels.diagnostics.bench.suites import SUITES
from statm_kernels.diagnostics.machine import version


def main(arguments: Sequence[str] | None = None, program: str = "python -m statm_kernels") -> int:
    """Run the command that `arguments` name, by default the command line's. Returns the exit code."""
    parser = Parser(prog=program)
    parser.add_argument("--version", action="version", version=f"statm-kernels {version('statm-kernels')}")
    commands = parser.add_subparsers(required=True)

    def add(name: str, summary: str) -> Parser:
        return commands.add_parser(name, help=summary, description=summary)

    check = add("check", "Print the attention op's parity and speed, or with --all every op's and layer's parity.")
    check_command.add_arguments(check)
    check.set_defaults(run=check_command.run)

    bench = add("bench", "Time the ops and layers against PyTorch, and write tables. Run it again to resume.")
    bench_command.add_arguments(bench, SUITES)
    bench.set_defaults(run=partial(bench_command.run, suites=SUITES))

    tune = add("tune", "Time other launch settings on this GPU, and write a table of the fastest for later runs.")
    tune_command.add_arguments(tune)
    tune.set_defaults(run=tune_command.run)

    options = parser.parse_args(arguments)
    try:
        return options.run(options)
    except (ValueError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
