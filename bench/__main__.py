"""Every suite, whole models included: `python -m bench [SUITE ...] --out FOLDER`. Run it again to resume."""

import sys

from bench.suites import SUITES
from statm_kernels.diagnostics.arguments import Parser
from statm_kernels.diagnostics.bench import command


def main() -> int:
    """Run the chosen suites and write their reports. Returns 1 if any case failed."""
    parser = Parser(prog="python -m bench", description=__doc__)
    command.add_arguments(parser, SUITES)
    try:
        return command.run(parser.parse_args(), SUITES)
    except (ValueError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
