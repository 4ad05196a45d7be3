import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.project.run_page import BLOCK, marked_blocks
from tests.support.environments import PEERS_PYTHON, mindformers_path
from tests.support.paths import REPO
from tests.support.processes import environment
from tests.support.servers import variables

PAGES = [REPO / "README.md", *sorted((REPO / "docs").rglob("*.md"))]
OTHER_PAGES = [REPO / name for name in ("CHANGELOG.md", "CONTRIBUTING.md", "tests/README.md")]
TRAINER_BLOCKS = sorted({block for page in PAGES for block in marked_blocks(page, "run beside")})
STUB_HYPER_PARALLEL = "import sys, tests.compat.inside.main as stubs; sys.meta_path.insert(0, stubs.StubFinder())\n"


def name_of(page):
    return str(page.relative_to(REPO))


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=name_of)
def test_every_snippet_runs(page, tmp_path, servers):
    text = page.read_text()
    python = PEERS_PYTHON if re.search("^import torch", text, re.MULTILINE) else Path(sys.executable)
    settings = {"PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}", "GLOO_SOCKET_IFNAME": "lo"}
    if page.name == "bucket.md":
        settings |= variables(servers("minio").endpoint)
    command = [python, "-m", "tests.project.run_page", page]
    result = subprocess.run(
        command, cwd=tmp_path, env=environment(**settings), capture_output=True, text=True, timeout=400
    )
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]


@pytest.mark.slow
@pytest.mark.parametrize(("trainer", "code"), TRAINER_BLOCKS, ids=[trainer for trainer, _ in TRAINER_BLOCKS])
def test_the_line_for_each_trainer_runs(trainer, code, tmp_path):
    python, paths, preamble = {
        "MindFormers": (sys.executable, [mindformers_path("2.1.0")], STUB_HYPER_PARALLEL),
        "torchtitan": (PEERS_PYTHON, [Path(sys.prefix) / "torchtitan"], ""),
        "Transformers": (PEERS_PYTHON, [], ""),
    }[trainer]
    env = environment(PYTHONPATH=os.pathsep.join(map(str, [REPO, *paths])), HOME=str(tmp_path))
    command = [python, "-c", preamble + code]
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stderr[-4000:]


@pytest.mark.parametrize("page", [*PAGES, *OTHER_PAGES], ids=name_of)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor and target.parent.name != "reference":  # the site's build checks those
            headings = re.findall(r"^#+ (.+)$", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
