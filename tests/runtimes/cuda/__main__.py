"""Runs the tests of PyTorch on CUDA: on this machine's cards if it has any, and otherwise on stand-in cards.

python -m tests.runtimes.cuda [PYTEST'S ARGUMENTS]
python -m tests.runtimes.cuda --python [PYTHON'S ARGUMENTS]     runs any program on them
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from tests.runtimes.cuda.stand_in.building import build

ON_CARDS = [
    "-k",
    "cuda",
    "tests/runtimes/cuda",
    *(f"tests/runtimes/pytorch/test_{name}.py" for name in ("devices", "modules", "optimizers", "subgroups", "tiers")),
]


def main(arguments):
    # PyTorch is installed without bytecode, so that only the few modules in use are ever compiled.
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    with tempfile.TemporaryDirectory() as mail:
        if not torch.cuda.is_available():
            if not (torch.version.cuda and shutil.which("g++")):
                print("The CUDA tests are skipped: with no card, they need g++ and PyTorch's CUDA build.")
                return int(bool(os.environ.get("CI")))
            variables |= build(Path(sys.prefix) / "stand-in") | {"STAND_IN_CUDA_MAIL": mail}
        command = (
            arguments[1:]
            if arguments[:1] == ["--python"]
            else [
                "-m",
                "pytest",
                "-q",
                "-p",
                "tests.runtimes.cuda.plugin",
                "-W",
                "ignore:Can't initialize NVML",
                *(arguments or ON_CARDS),
            ]
        )
        return subprocess.run([sys.executable, *command], env=variables).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
