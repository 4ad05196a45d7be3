import sys

import pytest

from mindformers_ckpt import locate, selftest
from mindformers_ckpt.engine.load import loader
from tests.support.processes import msrun
from tests.support.servers import SECRET, fresh_url


def run(monkeypatch, capsys, folder):
    monkeypatch.setattr(sys, "argv", ["selftest", str(folder), "--megabytes", "2"])
    return selftest.main(), capsys.readouterr().out


def test_it_passes_and_leaves_only_what_was_there(tmp_path, monkeypatch, capsys):
    (tmp_path / "mine").touch()
    code, output = run(monkeypatch, capsys, tmp_path)
    assert (code, output.count("\nok "), output.count("MB/s")) == (0, 8, 5), output
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


def test_a_url_is_tried_in_its_bucket_and_not_as_a_local_folder(servers, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AWS_ENDPOINT_URL", servers("minio").endpoint)
    code, output = run(monkeypatch, capsys, url := fresh_url())
    assert (code, output.count("\nok ")) == (0, 8), output
    assert not locate(url).exists() and not list(tmp_path.iterdir())
    for wrong, words in (("s3://no-such-bucket/x", "does not exist"), (f"s3://key:{SECRET}@ckpt/x", "must be text")):
        code, output = run(monkeypatch, capsys, wrong)
        assert code == 1 and words in output and SECRET not in output


def test_it_fails_when_a_load_brings_nothing_back(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(loader, "fill", lambda *_, **__: None)
    code, output = run(monkeypatch, capsys, tmp_path)
    assert code == 1 and "FAILED  Blocking save: layers.0.weight came back with other values" in output


def test_it_fails_on_a_folder_that_cannot_be_made(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    code, output = run(monkeypatch, capsys, tmp_path / "file" / "folder")
    assert code == 1 and "Cannot write to" in output


@pytest.mark.slow
def test_it_runs_under_msrun(tmp_path):
    arguments = ["-m", "mindformers_ckpt.selftest", tmp_path / "storage", "--megabytes", 2]
    first, second = msrun(2, "--", ["python", *arguments], tmp_path / "logs")
    assert "2 rank(s)" in first and "Everything works" in first and "Everything works" not in second
    assert not list((tmp_path / "storage").iterdir())
