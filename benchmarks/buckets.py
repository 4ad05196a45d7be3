"""Saving to a bucket and loading from it, beside bare clients and PyTorch's DCP.

    python -m benchmarks.buckets [large:1 small:10000] [--repeats 3]

MinIO and a proxy that adds 20 ms to each request run on loopback, in processes of their own. Each figure is a median,
after one save and load that warm the contender up and give its memory. CPU time is the contender's alone.
"""

import argparse
import statistics
import subprocess
import sys

from benchmarks import launching, workloads
from tests.support.processes import environment
from tests.support.servers import BUCKET, Server, keep_clients_on_loopback, variables

DELAY = 0.02
CONTENDERS = {
    "Bare botocore": ("bucket_clients", "botocore"),
    "Bare obstore": ("bucket_clients", "obstore"),
    "Ours, from a snapshot": ("bucket_ours", "background"),
    "Ours, blocking": ("bucket_ours", "blocking"),
    "DCP, s3torchconnector": ("bucket_dcp", "connector"),
    "DCP, fsspec": ("bucket_dcp", "fsspec"),
}


def row(name, workload, repeats):
    """Each contender gets a new server, so that the last one's data is not in memory."""
    with Server("minio") as server:
        command = [sys.executable, "-m", "tests.support.proxy", server.endpoint, str(DELAY)]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment(), text=True
        ) as proxy:
            module, variant = CONTENDERS[name]
            settings = variables(proxy.stdout.readline().strip())
            results = launching.run(module, variant, workload, f"s3://{BUCKET}/run", repeats, **settings)
    times = (f"{statistics.median(results[key]):.2f}" for key in ("save", "save_cpu", "load", "load_cpu"))
    return f"| {name} | {' | '.join(times)} | {results['memory'] / 1e6:,.0f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=["large:1", "small:10000"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default="", help="only the contenders with this in their name")
    arguments = parser.parse_args()
    keep_clients_on_loopback()
    for workload in arguments.workloads:
        megabytes = sum(spec.nbytes for spec in workloads.parse(workload)) / 1e6
        print(
            f"\n| {workload}, {megabytes:,.0f} MB | Save, s | CPU, s | Load, s | CPU, s | Extra MB |\n"
            + "|---" * 6
            + "|"
        )
        for name in (name for name in CONTENDERS if arguments.only in name):
            print(row(name, workload, arguments.repeats), flush=True)


if __name__ == "__main__":
    main()
