"""PyTorch's DCP on a bucket: its blocking save, which takes no snapshot, with four writer threads."""

import os

import s3fs
import torch.distributed.checkpoint as dcp
from s3torchconnector import S3ClientConfig
from s3torchconnector.dcp import S3StorageReader, S3StorageWriter
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

from benchmarks import workloads
from benchmarks.contenders.bucket_measuring import measure
from benchmarks.contenders.pytorch_dcp import tensor

THREADS = 4


def build(variant, specs, url):
    state = {spec.name: tensor(workloads.values(spec, number)) for number, spec in enumerate(specs)}
    region, by_path = os.environ["AWS_REGION"], {"s3client_config": S3ClientConfig(force_path_style=True)}
    planner = dcp.DefaultSavePlanner(enable_plan_caching=True)

    def save(number):
        if variant == "connector":
            writer = S3StorageWriter(region, f"{url}/{number}", thread_count=THREADS, **by_path)
        else:
            writer = FsspecWriter(f"{url}/{number}", thread_count=THREADS, sync_files=False)
        dcp.save(state, storage_writer=writer, planner=planner)

    def load(number):
        path = f"{url}/{number}"
        dcp.load(
            state,
            storage_reader=S3StorageReader(region, path, **by_path) if variant == "connector" else FsspecReader(path),
        )

    return state[specs[-1].name].numpy(), save, load, lambda number: s3fs.S3FileSystem().rm(f"{url}/{number}", True)


if __name__ == "__main__":
    measure(build)
