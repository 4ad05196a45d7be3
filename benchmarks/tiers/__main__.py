"""`python -m benchmarks tiers:GB` runs this."""

import argparse
import json
import os
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.tiers.wire import COPY, EXCHANGE, ONE_CONNECTION, ONE_WAY, SAVE
from tests.engine.tiers.cluster import Cluster, has_namespaces
from tests.support.environments import PEERS_PYTHON
from tests.support.paths import REPO

ROUNDS = 3
# The rivals listen on every interface and leave shared memory behind, so they get namespaces of their own.
ISOLATED = ["unshare", "--net", "--uts", "--mount", "--pid", "--kill-child", "--mount-proc", "sh", "-ec"]
SET_UP = (
    "ip link set lo up; hostname localhost; mount -t tmpfs none /dev/shm; "
    "mkdir -p /tmp/ckpt_sock; mount -t tmpfs none /tmp/ckpt_sock; "  # DLRover fails on its last run's sockets
    'cd /dev/shm; "$@"; cp samples0.json "$0"'
)


def collect(samples, files):
    """A job takes as long as its slowest rank, and the processor time of all."""
    ranks = [json.loads(Path(file).read_text()) for file in files]
    for name in ranks[0]:
        turns = np.array([rank[name] for rank in ranks])
        samples[name] += zip(turns[..., 0].max(axis=0), turns[..., 1].sum(axis=0), strict=True)


def measure(gigabytes, parts):
    samples = defaultdict(list)

    def run(cluster, task, module="ours", **settings):
        hosts, root = range(len(cluster.locals)), str(cluster.folder / "root")
        cluster.start(f"benchmarks.tiers.{module}", hosts, task=task, root=root, gigabytes=gigabytes, **settings)
        cluster.finish()
        collect(samples, [cluster.folder / f"samples{rank}.json" for rank in hosts])

    def stall(cluster):
        run(cluster, "stalls")

    def load(cluster):
        run(cluster, "save")
        for _ in range(2 * ROUNDS - 1):
            run(cluster, "restart", tier="local", name="load after a restart")
            run(cluster, "copy")

    def rivals(_):
        for rival in ("dlrover", "orbax"):
            with tempfile.NamedTemporaryFile() as result:
                command = [*ISOLATED, SET_UP, result.name, PEERS_PYTHON, "-m", "benchmarks.tiers.rivals", rival]
                environment = {**os.environ, "PYTHONPATH": str(REPO)}
                done = subprocess.run([*command, str(gigabytes)], env=environment, capture_output=True, timeout=600)
                assert done.returncode == 0, done.stderr.decode()[-3000:]
                collect(samples, [result.name])

    def restart(cluster):
        run(cluster, "save")
        for _ in range(ROUNDS):
            run(cluster, "restart", tier="root", name="4 hosts, from the root at 200 MB/s")
            run(cluster, "restart", tier="local", name="4 hosts, from their own memory")
            cluster.locals[2].rename(aside := cluster.folder / "aside")
            run(cluster, "restart", tier="peer", name="4 hosts, one of them replaced")
            cluster.replace(2)
            aside.rename(cluster.locals[2])

    def training(cluster):
        run(cluster, "training")

    def wire(cluster):
        run(cluster, "wire", module="wire")

    for part, hosts in ((stall, 1), (load, 1), (rivals, 1), (restart, 4), (training, 2), (wire, 2)):
        if not parts or part.__name__ in parts:
            with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, Cluster(hosts, folder) as cluster:
                part(cluster)
    return samples


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1, help="of the whole job")
    parser.add_argument("parts", nargs="*", help="stall, load, rivals, restart, training, wire. Default: all")
    arguments = parser.parse_args()
    print("| Median of | Seconds | Fastest | CPU seconds |\n|---|---|---|---|")
    samples = measure(arguments.gigabytes, arguments.parts)
    for name, turns in samples.items():
        (wall, cpu), fastest = np.median(turns, axis=0), min(turns)[0]
        print(f"| {name} | {wall:.3f} | {fastest:.3f} | {cpu:.3f} |")
    if SAVE in samples:
        wall, cpu = ({name: np.median(turns, axis=0)[clock] for name, turns in samples.items()} for clock in (0, 1))
        print("\nThe hosts are network namespaces on a bridge." if has_namespaces() else "\nThe hosts share loopback.")
        print(f"A local save with its copy takes {cpu[SAVE] / cpu[EXCHANGE]:.2f}x the CPU time of plain TCP.")
        print(
            f"A copy has {wall[ONE_WAY] / wall[COPY]:.0%} of the rate of plain TCP on as many connections, and "
            f"{wall[ONE_CONNECTION] / wall[COPY]:.0%} of that on one."
        )


if __name__ == "__main__":
    main()
