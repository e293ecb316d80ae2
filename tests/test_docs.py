import re

import pytest


@pytest.mark.parametrize("page", ["README.md", "docs/api.md", "docs/drop-in.md", "docs/models.md"])
def test_the_code_on_the_page_runs(page, pytestconfig):
    blocks = re.findall(r"```python\n(.*?)```", (pytestconfig.rootpath / page).read_text(encoding="utf-8"), re.DOTALL)
    assert blocks
    exec(compile("\n".join(blocks), page, "exec"), {"__name__": "docs"})
