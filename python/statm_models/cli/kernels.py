"""`statm check`, `statm bench` and `statm tune`, which are the commands of `python -m statm_kernels`."""

import typer

SUMMARIES = {
    "check": "Print the kernels' parity and speed on this machine.",
    "bench": "Time the ops and layers against PyTorch, and write tables.",
    "tune": "Fit the kernels' launch settings to this GPU.",
}
# Every argument is passed on, --help included.
CONTEXT_SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}


def pass_on(context: typer.Context) -> None:
    """Run the kernels' command of the same name."""
    from statm_kernels.__main__ import main

    raise typer.Exit(main([str(context.info_name), *context.args], program="statm"))
