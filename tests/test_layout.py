"""Shared helpers live in tests/support or a conftest, so a test module can move or change without breaking others."""

import ast
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
TEST_MODULES = {path.stem for path in TESTS.rglob("test_*.py")}


def imported_test_modules(source):
    """The names of the test modules that this source code imports, at any depth."""
    dotted_names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            dotted_names += [alias.name for alias in node.names]
        if isinstance(node, ast.ImportFrom) and node.module:
            dotted_names.append(node.module)
    return {part for name in dotted_names for part in name.split(".")} & TEST_MODULES


@pytest.mark.parametrize(
    "source",
    [
        "import tests.test_docs",
        "from tests import test_docs as docs",
        "from tests.test_docs import ROOT",
        "def helper():\n    from .test_docs import ROOT",
    ],
)
def test_every_form_of_import_is_seen(source):
    assert imported_test_modules(source) == {"test_docs"}


def test_nothing_imports_a_test_module():
    imports = {path: imported_test_modules(path.read_text(encoding="utf-8")) for path in TESTS.rglob("*.py")}
    assert {path: modules for path, modules in imports.items() if modules} == {}
