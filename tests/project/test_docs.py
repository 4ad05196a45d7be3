import re
import subprocess
import sys

import pytest

from tests.project.run_page import BLOCK
from tests.support.processes import REPO, environment

RUN_WITH_PYTORCH = {"pytorch.md"}  # by tests/pytorch, in the environment that has it
PAGES = [REPO / "README.md", *sorted((REPO / "docs").glob("*.md"))]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if BLOCK.search(page.read_text()) and page.name not in RUN_WITH_PYTORCH],
    ids=lambda page: page.name,
)
def test_every_snippet_runs(page, tmp_path):
    command = [sys.executable, "-m", "tests.project.run_page", page]
    result = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.+)$", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
