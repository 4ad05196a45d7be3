"""A rehearsal of the benchmark's card case, so that it works on the day that there is a card."""

import json
import subprocess
import sys

from benchmarks.card import case
from tests.support.paths import REPO


def test_the_card_case_measures_everything(tmp_path):
    options = ["--repeats=1", f"--folder={tmp_path}", f"--json={tmp_path}/samples.json"]
    command = [sys.executable, "-m", "benchmarks", "card:0.02:256", *options, "--contenders", "ours", "DCP-thread"]
    done = subprocess.run(command, cwd=REPO, capture_output=True, text=True)
    assert (done.returncode, "did not run" in done.stderr) == (0, False), done.stderr
    samples = json.loads((tmp_path / "samples.json").read_text())["card:0.02:256"]
    assert samples["ours"]["overlap_item_wait"][0] > 0 and samples["DCP-thread"]["item_wait"][0] > 0
    (row,) = (line for line in done.stdout.splitlines() if "loss.item()" in line)
    assert "5 ms (target at most 1x" in row


def test_any_contender_may_fail_without_the_rest(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(case.CONTENDERS, "ours", ["no_such_module"])
    results = {"ours": case.measure("ours", "1", tmp_path, 1), "DCP-thread": {"stall": [0.5]}}
    assert "ours did not run" in capsys.readouterr().err
    assert case.table("1", results)[1][:3] == ["Stall", None, 0.5]
