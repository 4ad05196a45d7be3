import pytest

from tests.callbacks.model_jobs import shuffled
from tests.callbacks.test_model_train import _seeded, assert_resumes_exactly  # noqa: F401


@pytest.mark.parametrize("async_save", [False, True])
def test_model_train_takes_no_step_twice_with_local_saves_between_the_full_ones(root, tmp_path, async_save):
    saving = {"save_interleaved_steps": 4, "local_interval_steps": 1, "local_path": tmp_path / "local"}
    assert_resumes_exactly(root, [3, 5, 8], shuffled, saving=saving | {"async_save": async_save})
    assert not list((tmp_path / "local").iterdir())
