import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.callbacks.toys import steps_in
from tests.support.processes import msrun

CONFIG = """
checkpoint: {{save_path: {root}, load_path: {root}, async_save: true, save_interleaved_steps: 100}}
callbacks:
  - {{type: CheckpointCallback, check_interval: 2}}
  - {{type: LossCallback, jsonl_path: log.jsonl}}
  - {{type: MaxLogitsMonitor, jsonl_path: log.jsonl}}
"""


def run(folder, root, ranks, virtual_stages, signalled_step=0):
    folder.mkdir()
    (folder / "job.yaml").write_text(CONFIG.format(root=json.dumps(str(root))))
    logs = msrun(ranks, Path(__file__).with_name("moe_job.py"), ["job.yaml", virtual_stages, signalled_step], folder)
    records = [json.loads(line) for file in folder.glob("log.*") for line in file.read_text().splitlines()]
    return SimpleNamespace(
        logs=logs,
        losses={record["step"]: record["loss"] for record in records if "loss" in record},
        logits={(r["step"], key): value for r in records for key, value in r.items() if isinstance(value, list)},
        biases={n: bias for file in folder.glob("biases*") for n, bias in json.loads(file.read_text()).items()},
    )


@pytest.mark.slow
def test_a_run_stopped_by_sigterm_on_one_rank_resumes_on_another_layout(tmp_path):
    unbroken = run(tmp_path / "unbroken", tmp_path / "other", ranks=2, virtual_stages=2)
    assert list(unbroken.losses) == list(range(1, 9))
    assert len(unbroken.biases) == 4 and all(any(bias) for bias in unbroken.biases.values())
    assert len(unbroken.logits) == 8 * 4
    for layer in range(4):
        assert unbroken.logs[layer % 2].count(f"max_attention_logit/layers.{layer}: [") == 8

    stopped = run(tmp_path / "stopped", tmp_path / "root", ranks=2, virtual_stages=2, signalled_step=3)
    assert steps_in(tmp_path / "root") == [4]
    assert all("Stopping on request: step 4 is saved" in log for log in stopped.logs)
    assert stopped.biases != unbroken.biases

    resumed = run(tmp_path / "resumed", tmp_path / "root", ranks=4, virtual_stages=1)
    assert list(resumed.losses) == [5, 6, 7, 8]
    assert stopped.losses | resumed.losses == unbroken.losses
    assert stopped.logits | resumed.logits == unbroken.logits
    assert resumed.biases == unbroken.biases
