"""Running the `statm` command, in this process or in another."""

import json
import os
import subprocess
import sys

ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}


def statm(*arguments):
    """Run the command in this process, and return its result."""
    from typer.testing import CliRunner

    from statm_models.cli import app

    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def statm_json(*arguments):
    """Run the command with --json, check that it succeeds, and return what it printed."""
    result = statm(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def as_options(settings):
    """Turn a dict of overrides into --set options."""
    return [part for name, value in settings.items() for part in ("--set", f"{name}={json.dumps(value)}")]


def python(code):
    """Run `code` in a new interpreter."""
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=ENVIRONMENT)


def assert_refused(result, cause, notices=0):
    """Check for exit code 2 and one line on stderr that names `cause`, after `notices` other lines."""
    assert result.exit_code == 2, result.output
    assert (result.stdout, len(result.stderr.splitlines())) == ("", 1 + notices), result.output
    assert cause in result.stderr.splitlines()[-1]
