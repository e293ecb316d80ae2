"""The `statm` command. Each subcommand imports torch only when it runs, so that `--help` is quick."""

from statm_models.cli.errors import one_line_errors

with one_line_errors():
    import typer

    from statm_models.cli.check import check
    from statm_models.cli.demo import demo

app = typer.Typer(
    help="Fused attention kernels for object-centric video, and the models built on them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (demo, check):
    app.command()(one_line_errors()(command))
