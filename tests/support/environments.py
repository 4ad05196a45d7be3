"""Packages that `make test` installs beside the project, because they cannot share its environment."""

import sys
from pathlib import Path

# PyTorch, transformers and Orbax, which need NumPy 2.
PEERS_PYTHON = Path(sys.prefix) / "peers" / "bin" / "python"


def mindformers_path(version):
    """For the PYTHONPATH of a subprocess."""
    path = Path(sys.prefix) / "mindformers" / version
    assert path.is_dir(), f"MindFormers {version} is not installed; run the tests with `make test`"
    return path
