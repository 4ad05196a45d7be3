"""What networks and servers do to requests, through a proxy in front of a real server."""

import json
import logging
import time
import traceback
from collections import Counter
from contextlib import closing
from itertools import count

import msgspec
import numpy as np
import pytest

from mindformers_ckpt import (
    Checkpointer,
    InvalidArgumentError,
    SaveFailedError,
    StorageError,
    locate,
    offline,
    open_checkpoint,
)
from mindformers_ckpt.cli.main import run
from mindformers_ckpt.root.publish_marker import MarkerPublisher
from mindformers_ckpt.store import s3, waiting
from mindformers_ckpt.store.bucket import Bucket
from tests.support.buckets import steps_in, strays_in
from tests.support.proxy import Proxy
from tests.support.servers import KEY, NOWHERE, SECRET, fresh_url, storage_options
from tests.support.steps import resume, save, write_steps

REAL_PAUSES = waiting.PAUSES
LARGE = {"w": np.random.default_rng(0).random(3_000_001, np.float32)}  # three parts


@pytest.fixture(autouse=True)
def _smallest_parts(monkeypatch):
    monkeypatch.setattr(Bucket, "limits", Bucket.limits._replace(part_bytes=5 << 20))
    monkeypatch.setattr(s3, "_COPY_BYTES", 5 << 20)


def through(proxy, **changes):
    return locate(fresh_url(), storage_options=storage_options(proxy.endpoint, **changes))


def kind_of(request):
    query = request.path.partition("?")[2]
    words = {word.partition("=")[0] for word in query.split("&")} & {"uploads", "uploadId", "list-type", "delete"}
    return request.method, *sorted(words), *(name for name in ("x-amz-copy-source", "Range") if name in request.headers)


def every_other_try(fault):
    seen = Counter()

    def choose(request):
        seen[key := (request.method, request.path, request.headers["Range"])] += 1
        return fault if seen[key] % 2 else None

    return choose


@pytest.mark.parametrize("fault", ["throttle", "too many", "server error", "drop", "lose reply", "cut reply"])
def test_every_request_meets_a_fault_that_passes(proxy, minio, fault):
    root, loaded = through(proxy), {"w": np.zeros_like(LARGE["w"])}
    proxy.fault = every_other_try(fault)
    with Checkpointer(root, keep_last=1) as ckpt:
        for step, blocking in ((1, False), (2, False), (2, True)):
            ckpt.save(step, LARGE, blocking=blocking).wait()
        report = ckpt.resume(loaded)
    assert (report.step, report.skipped) == (2, {}) and np.array_equal(loaded["w"], LARGE["w"])
    assert len({kind_of(request) for _, request in proxy.injected}) >= 11
    assert steps_in(root) == [2] and not strays_in(root) and not minio.open_uploads(root.key)


def test_a_request_that_hangs_is_made_again(proxy):
    root, kinds = through(proxy, timeout=0.5), {("POST", "uploadId"), ("GET", "Range")}
    proxy.fault = lambda request: "hang" if kind_of(request) in kinds and not kinds.remove(kind_of(request)) else None
    with Checkpointer(root) as ckpt:
        ckpt.save(1, LARGE)
    assert np.array_equal(open_checkpoint(root).read("w"), LARGE["w"]) and not kinds


@pytest.mark.parametrize("fault", ["throttle", "drop", "cut reply"])
def test_a_fault_that_lasts_is_never_damage(proxy, fault):
    write_steps(root := through(proxy), 1, 2)
    with Checkpointer(root) as ckpt:
        for name in ("iteration_00000002/manifest", "iteration_00000002/checkpoint", "latest_checkpointed"):
            proxy.fault = lambda request, name=name: fault if name in request.path else None
            with pytest.raises(StorageError):
                resume(ckpt)
        proxy.fault = lambda request: None
        assert resume(ckpt).step == 2


@pytest.mark.parametrize("server", ["minio", "rclone"])
@pytest.mark.parametrize("fault", ["spoil body", "misreport"])
@pytest.mark.parametrize("tensors", [LARGE, {"w": LARGE["w"][:9]}], ids=["in parts", "whole"])
def test_other_bytes_than_were_sent_are_never_committed(servers, server, fault, tensors):
    with Proxy(servers(server).endpoint) as proxy, Checkpointer(root := through(proxy)) as ckpt:
        assert root.store.checks_crc == (server == "minio")  # so both ways of checking are tried
        tries = count()

        def choose(request):
            return fault if request.method == "PUT" and "safetensors" in request.path and next(tries) < most else None

        most, proxy.fault = 2, choose
        ckpt.save(1, tensors).wait()
        assert len(proxy.injected) == 2 and offline.verify(root).ok
        most = 1000
        with pytest.raises(SaveFailedError):
            ckpt.save(2, tensors).wait()
        assert steps_in(root) == [1]


@pytest.mark.parametrize("header", ["If-None-Match", "x-amz-checksum-crc32c"])
def test_a_store_that_refuses_a_header_is_used_without_it(proxy, header):
    proxy.fault = lambda request: "not implemented" if request.method == "PUT" and header in request.headers else None
    with Checkpointer(root := through(proxy)) as ckpt:
        ckpt.save(1, LARGE)
    assert len(proxy.injected) == 1 and offline.verify(root).ok


def test_listings_and_deletions_are_paged(root):
    names = [f"{number:04d}" for number in range(1005)]
    root.store.each(lambda name: (root / name).put(b""), names)
    assert root.list() == sorted(root.files()) == names
    root.delete()
    assert not root.exists()


def test_the_next_job_clears_a_dead_attempt_and_its_uploads(root, minio):
    write_steps(root, 1)
    staged = root / ".mindformers_ckpt/0123456789abcdef/data"
    publisher, folder = MarkerPublisher(root, lambda: None), root / "iteration_00000002"
    publisher.hide(publisher.begin(staged, folder, None))
    (folder / "rank-0000000.0123456789abcdef.state").put(b"whole")
    (folder / "0123456789abcdef-model-0000000-0000001.safetensors").create(10 << 20).write(bytes(5 << 20), 5 << 20)
    with closing((root / "logs.tar").create(10 << 20)) as somebody_else_s:
        somebody_else_s.write(bytes(5 << 20), 5 << 20)
        assert len(minio.open_uploads(root.key)) == 2
        assert [info.state for info in offline.list_steps(root).steps] == ["complete", "unfinished"]
        Checkpointer(root).close()
        assert minio.open_uploads(root.key) == [f"{root.key}/logs.tar"]
    assert steps_in(root) == [1] and not strays_in(root)


@pytest.mark.parametrize(
    ("changes", "bucket", "message"),
    [
        ({"secret_access_key": "wrong-" + SECRET}, "ckpt", "access is denied .SignatureDoesNotMatch"),
        ({"access_key_id": "wrong-" + KEY}, "ckpt", "access is denied .InvalidAccessKeyId"),
        ({}, "absent", "the bucket absent does not exist"),
        ({"endpoint_url": NOWHERE}, "ckpt", f"no answer from {NOWHERE}"),
        ({"endpoint_url": NOWHERE.replace("//", f"//me:{SECRET}@")}, "ckpt", f"no answer from {NOWHERE}"),
    ],
)
@pytest.mark.parametrize("opener", [Checkpointer, open_checkpoint])
def test_a_wrong_setting_gives_one_clear_error_at_once(minio, monkeypatch, opener, changes, bucket, message):
    monkeypatch.setattr(waiting, "PAUSES", REAL_PAUSES)
    options, started = storage_options(minio.endpoint) | changes, time.monotonic()
    with pytest.raises(StorageError, match=message) as raised:
        opener(f"s3://{bucket}/run", storage_options=options)
    assert time.monotonic() - started < 5
    shown = "".join(traceback.format_exception(raised.value))
    assert SECRET not in shown and KEY not in shown


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        (f"s3://me:{SECRET}@ckpt/run", {}, "of the form s3://bucket/folder"),
        (f"s3://ckpt/run?token={SECRET}", {}, "no query"),
        ("s3:/ckpt/run", {}, "not a Path"),
        ("s3://ckpt/../run", {}, "no '..'"),
        ("s3://ckpt/run", {"secret_key": SECRET}, "nearest valid one is 'secret_access_key'"),
        ("s3://ckpt/run", {"endpoint_url": "no url"}, "Invalid endpoint"),
        ("s3://ckpt/run", SECRET, "must be a mapping"),
        ("az://ckpt/run", {"acount_key": SECRET}, "acount_key"),
    ],
)
def test_a_mistaken_url_or_option_is_refused_and_not_quoted(given, options, message):
    with pytest.raises(InvalidArgumentError, match=message) as raised:
        locate(given, storage_options=options)
    assert SECRET not in str(raised.value)


def test_obs_has_variables_of_its_own_and_never_goes_to_amazon(minio, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    with pytest.raises(InvalidArgumentError, match="OBS_ENDPOINT"):
        locate(fresh_url("obs"))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "for another cloud")
    for name, value in (("ENDPOINT", minio.endpoint), ("ACCESS_KEY_ID", KEY), ("SECRET_ACCESS_KEY", SECRET)):
        monkeypatch.setenv(f"OBS_{name}", value)
    write_steps(url := fresh_url("obs"), 1)
    assert str(open_checkpoint(url).path) == f"{url}/iteration_00000001"


def test_no_secret_is_logged_printed_or_stored(proxy, monkeypatch, caplog, capsys):
    caplog.set_level(logging.DEBUG, "mindformers_ckpt")
    root = through(proxy)
    write_steps(root.parent / "base", 1)
    with Checkpointer(root, base=root.parent / "base") as ckpt:
        handle = save(ckpt, 1, trainable_only=True)
        handle.wait()
        stored = [(root.parent / name).get(1 << 20) for name in root.parent.files()]
        proxy.fault = lambda request: "server error" if "safetensors" in request.path else None
        with pytest.raises(SaveFailedError, match="InternalError") as raised:
            save(ckpt, 2).wait()
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
    assert [run([command, str(root), "--json"]) for command in ("list", "verify")] == [0, 3]
    stored.append(json.dumps(msgspec.to_builtins(offline.list_steps(root), enc_hook=str)))
    shown = [caplog.text, *capsys.readouterr(), repr(handle.path), *traceback.format_exception(raised.value)]
    assert not any(secret in str(text) for secret in (KEY, SECRET) for text in (*shown, *stored))


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_google_and_azure_say_soon_that_an_endpoint_does_not_answer(scheme, monkeypatch):
    monkeypatch.setattr(waiting, "PAUSES", REAL_PAUSES)
    account = {
        "gcs_base_url": NOWHERE,
        "disable_oauth": True,
        **dict.fromkeys(("client_email", "private_key", "private_key_id"), ""),
    }
    options = {
        "gs": {"service_account_key": json.dumps(account), "client_options": {"allow_http": True}},
        "az": {
            "account_name": "dummy",
            "sas_key": f"sig={SECRET}",
            "endpoint": NOWHERE,
            "client_options": {"allow_http": True},
        },
    }
    started = time.monotonic()
    with pytest.raises(StorageError, match="no answer from the endpoint") as raised:
        Checkpointer(f"{scheme}://ckpt/run", storage_options=options)
    assert time.monotonic() - started < 15 and SECRET not in "".join(traceback.format_exception(raised.value))
