import pytest

from mindformers_ckpt.offline import streaming
from tests.offline.jobs import save_on_four_ranks


@pytest.fixture
def saved(root):
    return save_on_four_ranks(root)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(params=["one batch", "tiny batches"])
def any_batch_size(request, monkeypatch):
    if request.param == "tiny batches":
        monkeypatch.setattr(streaming, "BATCH_BYTES", 256)
