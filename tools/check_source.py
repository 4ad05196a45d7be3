"""Runs mypy and import-linter on the package as it is installed, with callbacks/ inside it."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

REPO = Path(__file__).resolve().parents[1]


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        package = Path(folder) / "mindformers_ckpt"
        shutil.copytree(REPO / "mindformers_ckpt", package)
        shutil.copytree(REPO / "callbacks", package / "callbacks")
        shutil.copy(REPO / "pyproject.toml", folder)
        commands = [["mypy", "--cache-dir", str(REPO / ".mypy_cache"), "mindformers_ckpt"], ["lint-imports"]]
        return max(subprocess.run(command, cwd=folder).returncode for command in commands)


if __name__ == "__main__":
    sys.exit(main())
