"""Buckets as companies set them up: policies, rotating keys, private CAs, versioning, archives and old listings."""

import json
import re
import ssl
import subprocess
from itertools import count
from urllib.parse import unquote

import numpy as np
import pytest

from mindformers_ckpt import Checkpointer, StorageError, locate, offline
from mindformers_ckpt.store import s3
from mindformers_ckpt.store.bucket import Bucket
from tests.support import proxy as proxies
from tests.support.buckets import steps_in, strays_in
from tests.support.gcs import GcsShim
from tests.support.paths import REPO
from tests.support.proxy import Proxy
from tests.support.ranks import run_ranks
from tests.support.servers import BUCKET, client_of, fresh_url, policy_of
from tests.support.steps import resume, resumed, save, write_steps

MANUAL = REPO / "docs" / "buckets.md"
CLOUDS = ["minio", "azurite", "gcs"]
LARGE = {"w": np.arange(3_000_001, dtype=np.float32)}  # three parts


@pytest.fixture(autouse=True)
def _smallest_parts(monkeypatch):
    monkeypatch.setattr(Bucket, "limits", Bucket.limits._replace(part_bytes=5 << 20))
    monkeypatch.setattr(s3, "_COPY_BYTES", 5 << 20)


def temporary_keys(server, policy=None):
    limits = {"Policy": policy} if policy else {}
    sts = client_of("sts", server.endpoint)
    keys = sts.assume_role(RoleArn="arn:xxx:xxx:xxx:xxxx", RoleSessionName="test", **limits)["Credentials"]
    names = {"access_key_id": "AccessKeyId", "secret_access_key": "SecretAccessKey", "session_token": "SessionToken"}
    return {option: keys[field] for option, field in names.items()}


def the_manuals_policy(url):
    (text,) = re.findall(r"```json\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    return json.loads(text.replace("bucket", BUCKET).replace("run/*", f"{locate(url).key}/*"))["Statement"]


def root_with_policy(server, url, statements):
    return locate(url, storage_options=server.options(**temporary_keys(server, policy_of(*statements))))


def live_a_life(root):
    """Uploads in parts, prunes, keeps a step aside, resumes and verifies."""
    with Checkpointer(root, keep_last=2) as ckpt:
        assert ckpt.resume({"w": LARGE["w"].copy()}) is None
        for step, offset in ((1, 1), (2, 2), (2, 3)):
            ckpt.save(step, {"w": LARGE["w"] + offset}).wait()
    with Checkpointer(root) as ckpt:
        assert ckpt.resume(loaded := {"w": LARGE["w"].copy()}).step == 2
    assert np.array_equal(loaded["w"], LARGE["w"] + 3) and offline.verify(root, all_steps=True).ok
    assert steps_in(root) == [2] and not strays_in(root)


def test_a_job_can_do_without_the_right_to_list_uploads(minio):
    live_a_life(root_with_policy(minio, url := fresh_url(), the_manuals_policy(url)[:-1]))


@pytest.mark.parametrize("name", ["minio", "versioned"])
def test_the_manuals_policy_is_enough(servers, name):
    url = fresh_url()
    root = root_with_policy(servers(name), url, the_manuals_policy(url))
    live_a_life(root)
    with pytest.raises(StorageError, match="denied"):
        (root.parent / "neighbour").put(b"")
    run_ranks(2, lambda group: write_steps(root / "ranks", 1, group=group))
    assert steps_in(root / "ranks") == [1]


def test_no_right_in_the_manuals_policy_can_go(minio):
    def use(root):
        live_a_life(root)
        upload = (root / "failed").create(10 << 20)
        upload.write(bytes(5 << 20), 5 << 20)
        upload.close()
        assert not minio.open_uploads(root.key)
        minio.client.create_multipart_upload(Bucket=BUCKET, Key=(root / "another job's").key)
        root.store.abort_uploads(root.key)
        assert not minio.open_uploads(root.key)

    for action in [action for statement in the_manuals_policy(fresh_url()) for action in statement["Action"]]:
        url = fresh_url()
        fewer = [one | {"Action": [a for a in one["Action"] if a != action]} for one in the_manuals_policy(url)]
        with pytest.raises((StorageError, AssertionError)):
            use(root_with_policy(minio, url, [one for one in fewer if one["Action"]]))
    use(root_with_policy(minio, url := fresh_url(), the_manuals_policy(url)))


def test_a_store_that_denies_missing_keys_is_told_by_a_listing(minio, proxy, monkeypatch):
    def choose(request):
        is_read = request.method in ("GET", "HEAD") and "?" not in request.path
        folder, _, name = unquote(request.path).removeprefix(f"/{BUCKET}/").rpartition("/")
        return "denied" if is_read and not direct.present(folder, [name]) else None

    monkeypatch.setitem(proxies.REFUSALS, "denied", (403, "AccessDenied"))
    direct, proxy.fault = minio.fresh_root().store, choose
    live_a_life(minio.fresh_root(proxy.endpoint))
    assert len(proxy.injected) > 5


def test_a_denied_file_never_passes_for_a_missing_one(minio):
    write_steps(whole := minio.fresh_root(), 1)
    secret = {"Effect": "Deny", "Action": ["s3:GetObject"], "Resource": [f"arn:aws:s3:::{BUCKET}/*.txt"]}
    root = root_with_policy(minio, str(whole), [*the_manuals_policy(str(whole)), secret])
    with pytest.raises(StorageError, match="denied"):
        (root / "latest_checkpointed_iteration.txt").exists()


@pytest.mark.parametrize("source", ["file", "variables"])
def test_rotated_keys_are_taken_up_in_the_middle_of_a_job(minio, proxy, tmp_path, monkeypatch, source):
    def rotate():
        keys = temporary_keys(minio)
        (tmp_path / "keys").write_text("[default]\n" + "".join(f"aws_{name}={key}\n" for name, key in keys.items()))
        for name, key in keys.items():
            monkeypatch.setenv(f"AWS_{name.upper()}", key if source == "variables" else "")
        return keys["access_key_id"]

    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
    expired, current = [], rotate()
    proxy.fault = lambda request: "expired" if any(key in request.headers["Authorization"] for key in expired) else None
    with Checkpointer(fresh_url()) as ckpt:
        save(ckpt, 1).wait()
        expired.append(current)
        with pytest.raises(StorageError, match=r"expired|denied"):
            resume(ckpt)
        for step in (2, 3):
            expired.append(current)
            current = rotate()
            save(ckpt, step).wait()
        assert resume(ckpt).step == 3


def test_a_rotated_service_account_is_taken_up(servers, tmp_path):
    from google.auth import jwt

    def rotate(key_id):
        key = subprocess.run(["openssl", "genrsa", "2048"], check=True, capture_output=True, text=True).stdout
        account = {"gcs_base_url": shim.endpoint, "client_email": "job@example.com", "private_key": key}
        (tmp_path / "account.json").write_text(json.dumps(account | {"private_key_id": key_id}))
        shim.token_is_good = lambda token: jwt.decode_header(token.removeprefix("Bearer "))["kid"] == key_id

    server = servers("gcs")
    with GcsShim(server.client.meta.endpoint_url) as shim:
        rotate("first")
        root = server.fresh_root(service_account_key=None, service_account=str(tmp_path / "account.json"))
        with Checkpointer(root) as ckpt:
            ckpt.save(1, LARGE).wait()
            rotate("second")
            ckpt.save(2, LARGE).wait()
        assert shim.injected and offline.verify(root, all_steps=True).ok
        assert all("Content-MD5" in one.headers for one in shim.requests if "partNumber" in one.path)


@pytest.fixture(scope="module")
def private_ca(tmp_path_factory):
    """The CA's file, and a server's context with a certificate for loopback."""
    folder = tmp_path_factory.mktemp("ca")
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    for arguments in (
        "-keyout ca.key -out ca.crt -subj /CN=ca -addext keyUsage=keyCertSign",
        "-keyout key -out crt -subj /CN=store -CA ca.crt -CAkey ca.key -addext subjectAltName=IP:127.0.0.1 "
        "-addext basicConstraints=CA:FALSE",
    ):
        subprocess.run(f"{new} {arguments}".split(), cwd=folder, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "crt", folder / "key")
    return folder / "ca.crt", tls


@pytest.mark.parametrize("name", CLOUDS)
def test_a_private_ca_is_named_in_the_error_and_then_trusted(servers, private_ca, name, caplog):
    server, (ca, tls) = servers(name), private_ca
    trust = {"ca_bundle": str(ca)} if name == "minio" else {"client_options": {"root_certificate": ca.read_text()}}
    with Proxy(server.endpoint, tls=tls) as proxy:
        with pytest.raises(StorageError, match=r"certificate is not trusted.*(ca_bundle|root_certificate)"):
            Checkpointer(server.fresh_root(proxy.endpoint))
        live_a_life(server.fresh_root(proxy.endpoint, **trust))
    assert "held in memory" not in caplog.text


@pytest.mark.parametrize(
    ("name", "answer"),
    [("minio", (403, "InvalidObjectState")), ("azurite", (409, "BlobArchived"))],
)
def test_an_archived_step_is_named_and_is_no_damage(servers, monkeypatch, name, answer):
    monkeypatch.setitem(proxies.REFUSALS, "archived", answer)
    with Proxy(servers(name).endpoint) as proxy:
        write_steps(root := servers(name).fresh_root(proxy.endpoint), 1, 2)
        is_archived = re.compile(r"iteration_00000002.*safetensors").search
        proxy.fault = lambda request: "archived" if request.method == "GET" and is_archived(request.path) else None
        with pytest.raises(StorageError, match="archived, and has to be restored"):
            resumed(root)


class SmallPages(Proxy):
    """Gives three names a page. It drops the signature, so the bucket has to be open to all."""

    def __init__(self, endpoint, *, has_second_listing):
        super().__init__(endpoint)
        self.has_second_listing = has_second_listing

    def on_the_way_in(self, path, headers):
        if "prefix=" in path and "max-keys" not in path:
            path += "&max-keys=3"
        if not self.has_second_listing:
            path = re.sub(r"(list-type|start-after)=[^&]*&?", "", path)
        return path, {name: value for name, value in headers.items() if name != "Authorization"}


@pytest.mark.parametrize("second_listing", ["known", "ignored", "refused"])
def test_either_listing_is_paged_and_shows_no_deleted_folder(servers, second_listing):
    server = servers("versioned")
    whole = server.fresh_root()
    files = [f"{folder}/{number}" for folder in ("a", "a.b", "c", "d e", "f", "模") for number in range(4)]
    whole.store.each(lambda name: (whole / name).put(b""), [*files, "b", "e", "z"])
    for gone in ("a", "d e", "f"):
        (whole / gone).delete()
    everything = [f"arn:aws:s3:::{BUCKET}"]
    for_all = {"Effect": "Allow", "Principal": "*", "Action": "s3:ListBucket", "Resource": everything}
    server.client.put_bucket_policy(Bucket=BUCKET, Policy=policy_of(for_all))
    with SmallPages(server.endpoint, has_second_listing=second_listing == "known") as proxy:
        if second_listing == "refused":
            proxy.fault = lambda request: "not implemented" if "list-type" in request.path else None
        root = locate(str(whole), storage_options=server.options(proxy.endpoint))
        assert root.list() == ["a.b", "b", "c", "e", "z", "模"]
        assert len(root.files()) == 15 and not (root / "f").exists() and (root / "c").is_folder()
    server.client.delete_bucket_policy(Bucket=BUCKET)


@pytest.mark.parametrize("name", CLOUDS)
def test_a_success_that_proves_nothing_never_costs_a_step(servers, name):
    """The first try of every read of a file and every write is answered with an empty HTTP 200, and not carried out."""
    seen = set()

    def choose(request):
        is_listing = re.search("list-type|comp=list|versioning|uploads=?&", request.path)
        is_unprovable = request.method in ("HEAD", "DELETE") or "comp=batch" in request.path
        key = request.method, request.path
        if is_listing or is_unprovable or key in seen:
            return None
        seen.add(key)
        return "empty success"

    with Proxy(servers(name).endpoint) as proxy:
        root = servers(name).fresh_root(proxy.endpoint)
        (root.parent / "first").put(b"")
        proxy.fault = choose
        live_a_life(root)
    assert len(proxy.injected) > 30


def test_a_404_from_a_gateway_is_no_damage(proxy, minio, monkeypatch):
    monkeypatch.setitem(proxies.REFUSALS, "no route", (404, "404"))
    write_steps(root := minio.fresh_root(proxy.endpoint), 1, 2)
    tries = count()
    proxy.fault = lambda request: "no route" if "00000002/checkpoint" in request.path and next(tries) < 3 else None
    assert resumed(root).step == 2 and proxy.injected
