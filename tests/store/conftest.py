import pytest

from mindformers_ckpt.store.location import locate


@pytest.fixture(params=["posix"])
def top(tmp_path):
    """An empty folder in each kind of store."""
    return locate(tmp_path)
