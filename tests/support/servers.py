"""Real object stores on loopback, by name.

minio       S3, which honours conditional puts
versioned   MinIO with versioning turned on
rclone      S3, which ignores conditional puts
azurite     Microsoft's emulator of Azure
gcs         MinIO behind a shim for Google's API
"""

import hmac
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from base64 import b64encode
from contextlib import ExitStack, suppress
from email.utils import formatdate
from pathlib import Path
from urllib.parse import urlencode

from mindformers_ckpt import locate
from tests.support.gcs import GcsShim

KEY, SECRET, BUCKET = "dummy-key-id", "dummy-secret-0123456789", "ckpt"
ACCOUNT = "dummyaccount"
NOWHERE = "http://127.0.0.1:1"
_OWN = Path(sys.prefix) / "servers"  # PyTorch's environment lies within the one that has the servers
PROGRAMS = (_OWN if _OWN.exists() else Path(sys.prefix).parent / "servers") / "bin"


def variables(endpoint):
    """With these, no client looks for a cloud, a metadata service or the user's own keys."""
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_REGION": "us-east-1",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AZURE_MSI_ENDPOINT": NOWHERE,
        **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_IP"), NOWHERE.removeprefix("http://")),
        **dict.fromkeys(("NO_PROXY", "no_proxy"), ",".join(filter(None, ("127.0.0.1", os.environ.get("no_proxy"))))),
    }


def keep_clients_on_loopback():
    for name in [name for name in os.environ if name.startswith(("AWS_", "OBS_", "GOOGLE_", "AZURE_"))]:
        del os.environ[name]
    os.environ.update(variables(NOWHERE))


def storage_options(endpoint, **changes):
    return {"endpoint_url": endpoint, "access_key_id": KEY, "secret_access_key": SECRET, **changes}


def fresh_url(scheme="s3"):
    return f"{scheme}://{BUCKET}/{secrets.token_hex(4)}/run"


def client_of(service, endpoint):
    import botocore.session
    from botocore.config import Config

    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
    config = Config(retries={"total_max_attempts": 1}, request_checksum_calculation="when_required")
    return botocore.session.Session().create_client(service, "us-east-1", endpoint_url=endpoint, config=config, **keys)


def policy_of(*statements):
    return json.dumps({"Version": "2012-10-17", "Statement": list(statements)})


def _signature(lines):
    return b64encode(hmac.digest(SECRET.encode(), "\n".join(lines).encode(), "sha256")).decode()


class Server:
    """It has one bucket, and keeps its data in memory where the host allows. `client` is botocore's, or None."""

    def __init__(self, name):
        self.name, self.scheme = name, {"azurite": "az", "gcs": "gs"}.get(name, "s3")
        self.client, self._stack = None, ExitStack()

    def __enter__(self):
        with ExitStack() as stack:
            in_memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=in_memory)))
            process = self._start()
            stack.callback(process.wait)
            stack.callback(process.kill)
            self._make_bucket(process)
            if self.name == "versioned":
                self.client.put_bucket_versioning(Bucket=BUCKET, VersioningConfiguration={"Status": "Enabled"})
            if self.name == "gcs":
                everything = [f"arn:aws:s3:::{BUCKET}", f"arn:aws:s3:::{BUCKET}/*"]
                for_all = {"Effect": "Allow", "Principal": "*", "Action": "s3:*", "Resource": everything}
                self.client.put_bucket_policy(Bucket=BUCKET, Policy=policy_of(for_all))
                self.endpoint = stack.enter_context(GcsShim(self.endpoint)).endpoint
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def options(self, endpoint=None, **changes):
        """The `storage_options` that lead here, or to a proxy in front."""
        endpoint = endpoint or self.endpoint
        if self.scheme == "s3":
            return storage_options(endpoint, **changes)
        if self.scheme == "az":
            key = b64encode(SECRET.encode()).decode()
            options = {"account_name": ACCOUNT, "account_key": key, "endpoint": f"{endpoint}/{ACCOUNT}"}
        else:
            no_keys = dict.fromkeys(("client_email", "private_key", "private_key_id"), "")
            options = {"service_account_key": json.dumps({"gcs_base_url": endpoint, "disable_oauth": True, **no_keys})}
        options |= {"client_options": {"allow_http": True}, **changes}
        return {name: value for name, value in options.items() if value is not None}

    def fresh_root(self, endpoint=None, **changes):
        return locate(fresh_url(self.scheme), storage_options=self.options(endpoint, **changes))

    def container_signature(self):
        """A shared access signature with every right in Azurite's container."""
        fields = {"sp": "racwdl", "se": "2100-01-01T00:00:00Z", "sv": "2023-11-03", "sr": "c"}
        resource = f"/blob/{ACCOUNT}/{BUCKET}"
        signed = [fields["sp"], "", fields["se"], resource, "", "", "", fields["sv"], fields["sr"], *[""] * 7]
        return urlencode(fields | {"sig": _signature(signed)})

    def _start(self):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        address = f"127.0.0.1:{port}"
        self.endpoint = f"http://{address}"
        program, *arguments = {
            "rclone": f"rclone serve s3 :memory: --config {os.devnull} --addr {address} --auth-key {KEY},{SECRET}",
            "azurite": f"azurite-blob --blobHost 127.0.0.1 --blobPort {port} --disableTelemetry --inMemoryPersistence "
            "--silent --skipApiVersionCheck",
        }.get(self.name, f"minio server --quiet --address {address} data").split()
        assert (PROGRAMS / program).exists(), f"{program} is not installed; run the tests with `make test`"
        settings = {
            "MINIO_ROOT_USER": KEY,
            "MINIO_ROOT_PASSWORD": SECRET,
            "MINIO_CI_CD": "on",
            **dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"), "off"),
            "AZURITE_ACCOUNTS": f"{ACCOUNT}:{b64encode(SECRET.encode()).decode()}",
            "HOME": str(self.folder),
            "PATH": f"{PROGRAMS}{os.pathsep}{os.defpath}",
        }
        with open(self.folder / "log", "w") as log:
            return subprocess.Popen(
                [PROGRAMS / program, *arguments], cwd=self.folder, env=settings, stdout=log, stderr=log
            )

    def _make_bucket(self, process):
        from botocore.exceptions import BotoCoreError, ClientError

        self.client = None if self.name == "azurite" else client_of("s3", self.endpoint)
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline and process.poll() is None:
            with suppress(BotoCoreError, ClientError, OSError):
                return self.client.create_bucket(Bucket=BUCKET) if self.client else self._make_container()
            time.sleep(0.05)
        raise RuntimeError(f"{self.name} did not start: {(self.folder / 'log').read_text()}")

    def _make_container(self):
        headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
        standard_headers, resource = [""] * 11, [f"/{ACCOUNT}/{ACCOUNT}/{BUCKET}", "restype:container"]
        signature = _signature(["PUT", *standard_headers, *map(":".join, headers.items()), *resource])
        headers["Authorization"] = f"SharedKey {ACCOUNT}:{signature}"
        url = f"{self.endpoint}/{ACCOUNT}/{BUCKET}?restype=container"
        urllib.request.urlopen(urllib.request.Request(url, headers=headers, method="PUT")).close()

    def open_uploads(self, key):
        uploads = self.client.list_multipart_uploads(Bucket=BUCKET).get("Uploads", ())
        return [upload["Key"] for upload in uploads if upload["Key"].startswith(key)]

    def download(self, key, folder):
        """As any tool would: each object becomes a file."""
        for page in self.client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=f"{key}/"):
            for entry in page.get("Contents", ()):
                (path := folder / entry["Key"].removeprefix(f"{key}/")).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(self.client.get_object(Bucket=BUCKET, Key=entry["Key"])["Body"].read())
        return folder

    def upload(self, folder, key):
        for path in filter(Path.is_file, folder.rglob("*")):
            self.client.put_object(Bucket=BUCKET, Key=f"{key}/{path.relative_to(folder)}", Body=path.read_bytes())
