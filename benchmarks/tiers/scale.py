"""What one local step costs rank 0 in a large job: `python -m benchmarks.tiers.scale RANKS`.

Rank 0 is real: it hashes its own part of the simulated job, gathers the receipts, writes the manifest and commits. One
other process holds the encrypted connections of all the other ranks. They post receipts for files that do not exist,
and each checks the outcome. Bytes are counted by the kernel, on all of rank 0's TCP sockets.
"""

import argparse
import multiprocessing
import os
import resource
import socket
import struct
import tempfile
import time
from contextlib import closing, suppress
from types import SimpleNamespace

import msgspec
import numpy as np
import zmq

from benchmarks import simulated_job
from mindformers_ckpt.engine.link import LOCAL, Link
from mindformers_ckpt.engine.save.plan import RankPlan
from mindformers_ckpt.engine.save.planner import AgreedSave
from mindformers_ckpt.engine.save.protocol import Outcome
from mindformers_ckpt.engine.save.rank_files import Receipt
from mindformers_ckpt.engine.save.settings import SaveRequest, SaveSettings
from mindformers_ckpt.engine.tiers.committing import LocalCommitter
from mindformers_ckpt.engine.tiers.slot import Slot
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.native.manifest import Lineage, Progress, read_manifest
from mindformers_ckpt.root.local_folder import LocalFolder
from mindformers_ckpt.runtimes.host.transfer import HostTransfer
from mindformers_ckpt.store.board import BoardClient, BoardServer
from mindformers_ckpt.store.curve import connect
from mindformers_ckpt.store.location import locate
from mindformers_ckpt.threads import Pool

SAVES = 6  # the first is not counted, as the ranks connect during it
BYTES_ACKED = 120  # the offset in `struct tcp_info`


def other_ranks(address, ranks, spread, orders):
    receipts = [Receipt(simulated_job.simulated_files(rank, ranks), metrics={"loss": 1.0}) for rank in range(1, ranks)]
    with zmq.Context() as context:
        context.max_sockets = 2 * ranks
        posting = [connect(context, zmq.PUSH, address.inbox, address.key) for _ in receipts]
        listening = [connect(context, zmq.SUB, address.outbox, address.key) for _ in receipts]
        for connection in listening:
            connection.rcvtimeo = 90_000
            connection.subscribe(b"")
        while attempt := orders.recv():
            topic, start = f"{LOCAL} {attempt}", time.perf_counter()
            for rank, (connection, receipt) in enumerate(zip(posting, receipts, strict=True), 1):
                time.sleep(max(0, start + spread * rank / ranks - time.perf_counter()))
                connection.send(
                    msgspec.msgpack.encode([topic, f"receipts/main-{rank}", msgspec.msgpack.encode(receipt)])
                )
            for connection in listening:
                while (message := msgspec.msgpack.decode(connection.recv()))[:2] != [topic, "outcome"]:
                    pass
                assert msgspec.msgpack.decode(message[2], type=Outcome).summary.attempt == attempt
            orders.send("all have the outcome")
        context.destroy()


def bytes_sent():
    total = 0
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # it is no TCP socket
            connection = socket.socket(fileno=descriptor)
            try:
                info = connection.getsockopt(socket.SOL_TCP, socket.TCP_INFO, 256)
            finally:
                connection.detach()
            total += struct.unpack_from("Q", info, BYTES_ACKED)[0]
    return total


def measure(ranks, spread, folder):
    plan = RankPlan(simulated_job.simulated_assignment(ranks), 0, simulated_job.shards_of(0, ranks))
    link, server = Link(SimpleNamespace(rank=0, size=ranks)), BoardServer("127.0.0.1", ranks)
    link._server, link._client = server, BoardClient(server.address, ranks, server)
    committer, slot, turns = LocalCommitter(folder.path, 0, link), None, []
    orders, their_end = multiprocessing.Pipe()
    arguments = server.address, ranks, spread, their_end
    others = multiprocessing.get_context("spawn").Process(target=other_ranks, args=arguments, daemon=True)
    others.start()
    their_end.close()
    with closing(link), closing(Pool("write")) as helpers:
        for step in range(1, SAVES + 1):
            save = AgreedSave(SaveRequest(step), SaveSettings(), plan, f"{step:016x}", {}, bytes(5000), "pytorch")
            draft = folder.new_draft("job", slot and slot.folder)
            slot = slot or Slot(draft, save, 0, HostTransfer(), helpers)
            slot.start_over(draft)
            sent, wall, cpu = bytes_sent(), time.perf_counter(), time.process_time()
            orders.send(save.attempt_id)
            outcome, _ = committer.commit(save, slot, slot.snapshot, Progress(step), lambda: Lineage("job", step))
            assert not outcome.failure, outcome.failure
            orders.recv()
            wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
            time.sleep(0.3)  # for the last acknowledgements
            turns.append((wall, cpu, bytes_sent() - sent))
        orders.send(None)
        others.join()
    assert {file.rank for file in read_manifest(slot.folder).records().values()} == set(range(ranks))
    return *np.median(turns[1:], axis=0), slot.folder.files()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", type=int, help="a multiple of 64")
    parser.add_argument("--spread", type=float, default=0.1, help="seconds between the first receipt and the last")
    arguments = parser.parse_args()
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with tempfile.TemporaryDirectory(dir="/dev/shm") as local:
        wall, cpu, sent, files = measure(arguments.ranks, arguments.spread, LocalFolder(locate(local) / "root"))
    manifest = files.pop(paths.MANIFEST)
    print(
        f"{arguments.ranks} ranks, one local step: all have the outcome after {wall:.3f} s. Rank 0 spends {cpu:.3f} s "
        f"of CPU, with the hashing of its own {sum(files.values()) / 1e6:.0f} MB. It sends {sent / 1e6:.1f} MB of "
        f"messages, and the copy of its part takes a manifest of {manifest / 1e6:.1f} MB along."
    )


if __name__ == "__main__":
    main()
