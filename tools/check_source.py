"""Runs mypy and import-linter on the package as it is installed, with callbacks/ inside it.

mypy checks against PyTorch's own types. PyTorch has an environment of its own, so the package is linked in from there.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

REPO = Path(__file__).resolve().parents[1]
TORCH = Path(sysconfig.get_path("purelib", vars={"base": Path(sys.prefix) / "peers"})) / "torch"


def main() -> int:
    links = Path(sys.prefix) / "types"
    links.mkdir(exist_ok=True)
    (links / "torch").unlink(missing_ok=True)
    (links / "torch").symlink_to(TORCH.resolve(strict=True))
    with tempfile.TemporaryDirectory() as folder:
        package = Path(folder) / "mindformers_ckpt"
        shutil.copytree(REPO / "mindformers_ckpt", package)
        shutil.copytree(REPO / "callbacks", package / "callbacks")
        shutil.copy(REPO / "pyproject.toml", folder)
        commands = [["mypy", "--cache-dir", str(REPO / ".mypy_cache"), "mindformers_ckpt"], ["lint-imports"]]
        variables = os.environ | {"MYPYPATH": str(links)}
        return max(subprocess.run(command, cwd=folder, env=variables).returncode for command in commands)


if __name__ == "__main__":
    sys.exit(main())
