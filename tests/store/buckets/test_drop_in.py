import pytest

from tests.compat.wheels import run_inside


@pytest.mark.slow
def test_the_stock_trainer_saves_to_a_url_and_resumes_from_it(url, tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_URL", url)
    result = run_inside("2.1.0", "buckets", tmp_path)("in_a_bucket")
    assert [list(run) for run in result["runs"]] == [["1", "2", "3"], ["4", "5"], ["6"]]
    assert {step: loss for run in result["runs"] for step, loss in run.items()} == result["unbroken"]
    assert result["kept"] == [5] and not list(tmp_path.rglob("s3:*"))
