"""The ceilings: a client moves one packed buffer in parts of 16 MiB on 16 threads, with no index and no checksum."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks import workloads
from benchmarks.contenders.bucket_measuring import measure

PART, THREADS = 16 << 20, 16


def with_obstore(bucket, data):
    import obstore

    store = obstore.store.S3Store(bucket, unsigned_payload=True, client_options={"allow_http": True})

    def save(key):
        parts = (data[low : low + PART].data for low in range(0, len(data), PART))
        obstore.put(store, key, parts, chunk_size=PART, max_concurrency=THREADS)

    def read(key, low):
        data[low : low + PART] = obstore.get_range(store, key, start=low, end=min(low + PART, len(data)))

    return save, read, lambda key: obstore.delete(store, key)


def with_botocore(bucket, data):
    import botocore.session
    from botocore.config import Config

    checks = dict.fromkeys(("request_checksum_calculation", "response_checksum_validation"), "when_required")
    config = Config(
        max_pool_connections=THREADS, parameter_validation=False, s3={"payload_signing_enabled": False}, **checks
    )
    client = botocore.session.Session().create_client("s3", config=config)

    def save(key):
        upload = {"Bucket": bucket, "Key": key}
        upload["UploadId"] = client.create_multipart_upload(**upload)["UploadId"]

        def send(low):
            reply = client.upload_part(**upload, PartNumber=low // PART + 1, Body=data[low : low + PART].data)
            return {"PartNumber": low // PART + 1, "ETag": reply["ETag"]}

        with ThreadPoolExecutor(THREADS) as threads:
            parts = list(threads.map(send, range(0, len(data), PART)))
        client.complete_multipart_upload(**upload, MultipartUpload={"Parts": parts})

    def read(key, low):
        body = client.get_object(Bucket=bucket, Key=key, Range=f"bytes={low}-{low + PART - 1}")["Body"]
        view = data[low : low + PART].data
        while view:
            view = view[body.readinto(view[: 256 << 10]) :]

    return save, read, lambda key: client.delete_object(Bucket=bucket, Key=key)


def build(variant, specs, url):
    data = np.concatenate([workloads.values(spec, number).ravel().view(np.uint8) for number, spec in enumerate(specs)])
    save, read, delete = {"obstore": with_obstore, "botocore": with_botocore}[variant](url.split("/")[2], data)

    def load(number):
        with ThreadPoolExecutor(THREADS) as threads:
            list(threads.map(lambda low: read(str(number), low), range(0, len(data), PART)))

    return data[-specs[-1].nbytes :], lambda number: save(str(number)), load, lambda number: delete(str(number))


if __name__ == "__main__":
    measure(build)
