import pytest
import torch

from mindformers_ckpt import open_checkpoint
from tests.runtimes.pytorch.four_ranks import SCENARIOS
from tests.runtimes.pytorch.launching import torchrun

pytestmark = pytest.mark.slow


def test_the_scenarios_on_four_ranks(tmp_path):
    output = torchrun(4, "-m", "tests.runtimes.pytorch.four_ranks", tmp_path)
    assert [name for name in SCENARIOS if f"passed: {name}" not in output] == []


@pytest.mark.skipif(torch.__version__ < "2.12", reason="its own pipelines hang or fail on one gloo rank")
def test_the_example_carries_on_in_one_process(root):
    assert "step 2: loss" in torchrun(2, "examples/train_pytorch.py", "--root", root, "--pp", 2, "--steps", 2)
    output = torchrun(1, "examples/train_pytorch.py", "--root", root, "--steps", 4)
    assert "step 3: loss" in output and "step 2: loss" not in output
    assert open_checkpoint(root).read("step.head.weight") == 4


def test_the_selftest(tmp_path):
    output = torchrun(2, "-m", "mindformers_ckpt.selftest", tmp_path, "--megabytes", 2)
    assert "PyTorch" in output and "2 rank(s)" in output and output.count("Everything works") == 1
