import pytest

from tests.convert.folders import llama_weights, write_folder


@pytest.fixture
def hf(tmp_path):
    return write_folder(tmp_path / "hf", llama_weights())


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
