"""No result depends on the order of a set: conversions pass, and write the same bytes, under each hash seed."""

import subprocess
import sys

import pytest

from tests.support.processes import environment

SCRIPT = """
import sys, warnings
from pathlib import Path
from mindformers_ckpt.convert.naming.live import ModelRecorder
from mindformers_ckpt.convert.adapters.live import peft_note
from tests.runtimes.pytorch.export_matrix import KINDS, TUNINGS, Cell, publish, round_trip

warnings.simplefilter("ignore")
folder = Path(sys.argv[1])
bases = {kind: publish(KINDS[kind], folder / kind) for kind in ("tied llama", "tied bert")}
cells = [Cell("tied llama", tuning, True) for tuning in TUNINGS]
cells += [Cell("tied bert", tuning, True) for tuning in ("biases", "saved embedding", "added tokens, saved")]
for cell in cells:
    round_trip(cell, bases[cell.kind], folder / "with a record" / str(cell))
ModelRecorder.notes = lambda self, stages, shards: peft_note(stages)
for tuning in ("saved embedding", "saved head", "saved embedding and head", "lora on the embedding"):
    round_trip(Cell("tied llama", tuning, True), bases["tied llama"], folder / "without" / tuning)
"""


@pytest.mark.slow
def test_tied_models_under_peft_export_the_same_bytes(tmp_path):
    written = []
    for seed in ("0", "1", "2"):
        subprocess.run(
            [sys.executable, "-c", SCRIPT, tmp_path / "run"], env=environment(PYTHONHASHSEED=seed), check=True
        )
        folder = (tmp_path / "run").rename(tmp_path / seed)
        files = (file for export in ("whole", "adapter") for file in folder.glob(f"*/*/{export}/*"))
        written.append({str(file.relative_to(folder)): file.read_bytes() for file in files})
    assert len(written[0]) > 100
    assert [name for name, data in written[0].items() if any(other.get(name) != data for other in written[1:])] == []
