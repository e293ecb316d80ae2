"""The manual's code runs, its links resolve and its commands parse."""

import re
import shlex
from pathlib import Path
from unittest.mock import patch

import pytest

from statm_models.registry import FAMILIES, PRESETS

ROOT = Path(__file__).parent.parent
EVERY_PAGE = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [str(page.relative_to(ROOT)) for page in EVERY_PAGE if "```python" in page.read_text(encoding="utf-8")]


@pytest.mark.parametrize("page", PAGES)
def test_the_code_on_the_page_runs(page, pytestconfig):
    blocks = re.findall(r"```python\n(.*?)```", (pytestconfig.rootpath / page).read_text(encoding="utf-8"), re.DOTALL)
    assert blocks
    with patch.dict(FAMILIES), patch.dict(PRESETS):  # a page may register a family
        exec(compile("\n".join(blocks), page, "exec"), {"__name__": "docs"})


@pytest.mark.parametrize("page", EVERY_PAGE, ids=lambda page: page.name)
def test_links_lead_somewhere_and_commands_parse(page):
    import typer.main

    from statm_models.cli import app

    text = page.read_text(encoding="utf-8")
    commands = typer.main.get_command(app).commands
    for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
    for line in re.findall(r"^statm (.*)", text, re.MULTILINE):
        name, *arguments = shlex.split(line, comments=True)
        commands[name].make_context(name, arguments)
