"""Real S3 servers on loopback. MinIO honours conditional puts, and rclone ignores them."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

KEY, SECRET, BUCKET = "dummy-key-id", "dummy-secret-0123456789", "ckpt"
NOWHERE = "http://127.0.0.1:1"
PROGRAMS = Path(sys.prefix) / "servers" / "bin"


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


class Server:
    """It has one bucket, and keeps its data in memory where the host allows."""

    def __init__(self, name):
        assert (PROGRAMS / name).exists(), f"{name} is not installed; run the tests with `make test`"
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        self.name, self.endpoint = name, f"http://{address}"
        self.folder = Path(tempfile.mkdtemp(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None))
        (data := self.folder / "data").mkdir()
        arguments = {
            "minio": ["server", "--quiet", "--address", address, data],
            "rclone": [
                "serve",
                "s3",
                ":memory:",
                "--config",
                os.devnull,
                "--addr",
                address,
                "--auth-key",
                f"{KEY},{SECRET}",
            ],
        }[name]
        settings = {
            "MINIO_ROOT_USER": KEY,
            "MINIO_ROOT_PASSWORD": SECRET,
            "MINIO_CI_CD": "on",
            "HOME": str(self.folder),
            **dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"), "off"),
        }
        with open(self.folder / "log", "w") as log:
            self._process = subprocess.Popen([PROGRAMS / name, *arguments], env=settings, stdout=log, stderr=log)

    def __enter__(self):
        import botocore.session
        from botocore.config import Config
        from botocore.exceptions import BotoCoreError, ClientError

        keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
        config = Config(retries={"total_max_attempts": 1}, request_checksum_calculation="when_required")
        self.client = botocore.session.Session().create_client(
            "s3", "us-east-1", endpoint_url=self.endpoint, config=config, **keys
        )
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline and self._process.poll() is None:
            with suppress(BotoCoreError, ClientError):
                self.client.create_bucket(Bucket=BUCKET)
                return self
            time.sleep(0.05)
        log = (self.folder / "log").read_text()
        self.__exit__()
        raise RuntimeError(f"{self.name} did not start: {log}")

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self.folder)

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
