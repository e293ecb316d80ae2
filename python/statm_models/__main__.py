"""`python -m statm_models`, which is how torchrun starts the `statm` command."""

from statm_models.cli import app

app(prog_name="statm")
