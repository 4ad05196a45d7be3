"""The export matrix, for checkpoints that hold only what Transformers' Trainer saves of a PEFT model.

A seeded sample runs by default, and `EXPORT_CELLS=all` runs every cell.
"""

import os
import random
import zlib
from functools import cache

import peft
import pytest
import torch

from mindformers_ckpt import Checkpointer, MismatchError, export_adapter, export_hf
from mindformers_ckpt.integrations.adapters import Adapters
from tests.runtimes.pytorch import export_matrix as matrix

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# Each of these has something that PEFT's own file lacks.
ALWAYS = {
    ("resnet", "lora"),
    ("t5 classifier", "lora"),
    ("tied bart", "added tokens, frozen"),
    ("tied bert", "added tokens, saved"),
    ("untied llama", "added tokens, adapted"),
}


def sample():
    pairs = dict.fromkeys((cell.kind, cell.tuning) for cell in matrix.all_cells())
    cells = [(kind, tuning) for kind, tuning in pairs if not tuning.startswith(("all weights", "last layers"))]
    if os.environ.get("EXPORT_CELLS") == "all":
        return cells
    return sorted(ALWAYS.union(random.Random(0).sample(cells, 40)))


@pytest.fixture(scope="module")
def base_of(tmp_path_factory):
    return cache(lambda kind: matrix.publish(matrix.KINDS[kind], tmp_path_factory.mktemp("base")))


@pytest.mark.parametrize(("kind_name", "tuning_name"), sample())
def test_a_round_trip_keeps_the_logits(base_of, tmp_path, kind_name, tuning_name):
    kind, tuning, base = matrix.KINDS[kind_name], matrix.TUNINGS[tuning_name], base_of(kind_name)

    def from_base():
        torch.manual_seed(zlib.crc32(f"{kind_name}; {tuning_name}".encode()))  # a Trainer's script sets a seed too
        return matrix.from_base(kind, tuning, base)

    model, resumed = (tuning.wrap(from_base(), kind) for _ in range(2))
    _, check = matrix.trained(model, kind, tuning)
    with Checkpointer(tmp_path / "run") as ckpt:
        ckpt.save(1, Adapters(model))
        ckpt.resume(Adapters(resumed))
    check("resumed", resumed)

    adapter = export_adapter(tmp_path / "run", tmp_path / "adapter", config_from=base)
    with matrix.peft_finds_every_key():
        check("exported alone", peft.PeftModel.from_pretrained(from_base(), adapter))

    if kind_name == "t5 classifier":  # whose new head has a layer that stays frozen, and so is stored nowhere
        with pytest.raises(MismatchError, match=r"would lack 'classification_head\.dense\.weight'"):
            export_hf(tmp_path / "run", tmp_path / "whole", config_from=base, merge_lora=True)
    else:
        whole = export_hf(tmp_path / "run", tmp_path / "whole", config_from=base, merge_lora=True)
        check("exported whole", matrix.opened(whole))
