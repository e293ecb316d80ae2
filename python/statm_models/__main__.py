from statm_models.cli import app

app(prog_name="statm")
