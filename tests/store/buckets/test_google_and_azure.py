"""What `gs://` and `az://` have to do by other means than `s3://`."""

import json
import os
import tracemalloc
from collections import Counter
from contextlib import closing

import numpy as np
import pytest

from mindformers_ckpt import Checkpointer, SaveFailedError, StorageError, offline, open_checkpoint
from mindformers_ckpt.store import waiting
from mindformers_ckpt.store.azure_writes import AzureWrites
from mindformers_ckpt.store.bucket import Bucket
from tests.support.buckets import steps_in, strays_in
from tests.support.gcs import GcsShim
from tests.support.proxy import Proxy
from tests.support.steps import resume, save

REAL_PAUSES = waiting.PAUSES
LARGE = {"w": np.random.default_rng(0).random(3_000_001, np.float32)}  # three parts


@pytest.fixture(autouse=True)
def _smallest_parts(monkeypatch):
    monkeypatch.setattr(Bucket, "limits", Bucket.limits._replace(part_bytes=5 << 20))


@pytest.fixture(params=["azurite", "gcs"])
def server(request, servers):
    return servers(request.param)


@pytest.fixture
def proxy(server):
    with Proxy(server.endpoint) as proxy:
        yield proxy


def test_a_blocking_save_streams(server, monkeypatch):
    monkeypatch.setattr(Bucket, "limits", Bucket.limits._replace(requests=2))
    weights = {"w": np.arange(40 << 20, dtype=np.uint32)}
    with Checkpointer(root := server.fresh_root(), threads=2) as ckpt:
        tracemalloc.start()
        ckpt.save(1, weights, blocking=True)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < weights["w"].nbytes / 2
    assert np.array_equal(open_checkpoint(root).read("w"), weights["w"])
    root.delete()


def test_a_step_that_is_kept_aside_is_copied_by_the_store(server, proxy):
    with Checkpointer(root := server.fresh_root(proxy.endpoint)) as ckpt:
        ckpt.save(1, LARGE).wait()
        ckpt.save(1, {"w": -LARGE["w"]}).wait()
    assert proxy.bytes_served < LARGE["w"].nbytes / 10
    (kept,) = (name for name in root.list() if name.startswith("kept_"))
    assert np.array_equal(open_checkpoint(root / kept).read("w"), LARGE["w"])


@pytest.mark.parametrize("fault", ["throttle", "lose reply", "cut reply"])
def test_every_request_meets_a_fault_that_passes(server, proxy, fault, caplog):
    seen, loaded = Counter(), {"w": np.zeros_like(LARGE["w"])}

    def first_try(request):
        seen[key := (request.method, request.path, request.headers["Range"])] += 1
        return fault if seen[key] == 1 and "once-" not in request.path else None

    proxy.fault = first_try
    with Checkpointer(root := server.fresh_root(proxy.endpoint), keep_last=1) as ckpt:
        for step in (1, 2):
            ckpt.save(step, LARGE, blocking=step == 2).wait()
        assert ckpt.resume(loaded).step == 2 and np.array_equal(loaded["w"], LARGE["w"])
    assert steps_in(root) == [2] and not strays_in(root) and "held in memory" not in caplog.text


@pytest.mark.parametrize("tensors", [LARGE, {"w": LARGE["w"][:9]}], ids=["in parts", "whole"])
def test_spoiled_bytes_are_never_committed_and_leave_no_draft(server, proxy, tensors):
    with Checkpointer(root := server.fresh_root(proxy.endpoint)) as ckpt:
        ckpt.save(1, tensors).wait()
        proxy.fault = lambda request: "spoil body" if request.method == "PUT" and "safet" in request.path else None
        with pytest.raises(SaveFailedError, match=r"BadDigest|Md5Mismatch|InvalidOperation"):
            ckpt.save(2, tensors).wait()
    assert steps_in(root) == [1] and not strays_in(root)
    assert not server.client or not server.open_uploads(root.key)


def test_google_s_dead_uploads_are_cleared(servers):
    root = servers("gcs").fresh_root()
    with closing((root / "step/file").create(10 << 20)) as dead, closing((root / "steps").create(10 << 20)) as other:
        for upload in (dead, other):
            upload.write(bytes(5 << 20), 5 << 20)
        root.store.abort_uploads((root / "step").key)
        assert servers("gcs").open_uploads(root.key) == [(root / "steps").key]


def test_google_s_one_write_a_second_is_waited_out(servers, monkeypatch):
    monkeypatch.setattr(waiting, "PAUSES", REAL_PAUSES)
    with GcsShim(servers("gcs").client.meta.endpoint_url) as shim:
        shim.seconds_between_writes = 1
        with Checkpointer(servers("gcs").fresh_root(shim.endpoint), keep_last=1) as ckpt:
            for value in (1, 2):
                save(ckpt, 1, value).wait()
            assert resume(ckpt).extra["value"] == 2


@pytest.mark.parametrize(("last", "succeeds"), [("success", True), ("failed", False)])
def test_a_copy_that_azure_has_only_begun_is_awaited(servers, last, succeeds):
    states = ["pending", "pending", last]

    def with_state(headers):
        is_about_copy = proxy.requests[-1].method == "HEAD" and states
        return [*headers, ("x-ms-copy-status", states.pop(0))] if is_about_copy else headers

    with Proxy(servers("azurite").endpoint) as proxy:
        (root := servers("azurite").fresh_root(proxy.endpoint)).put(b"x")
        proxy.on_the_way_out = lambda headers: with_state([one for one in headers if one[0] != "x-ms-copy-status"])
        if succeeds:
            root.copy(root.parent / "copy", 1)
        else:
            with pytest.raises(StorageError, match="copy is failed"):
                root.copy(root.parent / "copy", 1)
    assert not states


def test_azure_streams_with_a_shared_access_signature(servers, caplog):
    server = servers("azurite")
    root = server.fresh_root(account_key=None, sas_key=server.container_signature())
    with Checkpointer(root) as ckpt:
        ckpt.save(1, LARGE)
    assert offline.verify(root).ok and "held in memory" not in caplog.text


class EntraInFront(Proxy):
    """Takes one bearer token, and gives Azurite a signature for it."""

    def __init__(self, server, token):
        super().__init__(server.endpoint)
        self.signature = server.container_signature()
        self.fault = lambda request: None if request.headers["Authorization"] == f"Bearer {token}" else "unauthorized"

    def on_the_way_in(self, path, headers):
        headers = {name.lower(): value for name, value in headers.items() if name.lower() != "authorization"}
        if "x-ms-copy-source" in headers:
            headers["x-ms-copy-source"] += f"?{self.signature}"
        return f"{path}{'&' if '?' in path else '?'}{self.signature}", headers


@pytest.mark.parametrize("setting", [{"token": "abc"}, {"use_azure_cli": True}], ids=str)
def test_azure_streams_with_a_token(servers, tmp_path, monkeypatch, setting):
    answer = {"accessToken": "abc", "expiresOn": "2100-01-01 00:00:00.000000", "tokenType": "Bearer"}
    (tmp_path / "az").write_text(f"#!/bin/sh\necho '{json.dumps(answer)}'\n")
    (tmp_path / "az").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    with EntraInFront(servers("azurite"), "abc") as entra:
        root = servers("azurite").fresh_root(entra.endpoint, account_key=None, **setting)
        with closing(root.create(LARGE["w"].nbytes)) as upload:
            upload.write(LARGE["w"].view("u1"), 0)
            upload.finish()
        assert root.get(1 << 30) == LARGE["w"].tobytes() and not entra.injected
    assert sum("Content-MD5" in one.headers and "blockid" in one.path for one in entra.requests) == 3


def test_settings_that_only_obstore_can_apply_still_save(servers, monkeypatch, caplog):
    def refuse(*_):
        raise StorageError("only obstore applies this")

    monkeypatch.setattr(AzureWrites, "authorize", refuse)
    with Proxy(servers("azurite").endpoint) as proxy:
        with Checkpointer(root := servers("azurite").fresh_root(proxy.endpoint)) as ckpt:
            ckpt.save(1, LARGE)
        assert offline.verify(root).ok
    assert caplog.text.count("held in memory") == 1 and "applies this" in caplog.text
