"""One of two ranks on two hosts, which move the same bytes with the tier and with plain TCP, in turns."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.tiers.measuring import arrays, fill_from, report, timed
from mindformers_ckpt import Checkpointer
from mindformers_ckpt.engine.collectives import share
from tests.engine.tiers.cluster import join_job

TURNS = 9
CONNECTIONS = 2  # as many as a copy has on two cores
SAVE, EXCHANGE = "local save with its copy, on both hosts", "plain TCP, both ways"
COPY, ONE_WAY, ONE_CONNECTION = "copy, one way", "plain TCP, one way", "plain TCP, one way on one connection"


def connect(group, host):
    """Return the connections to the other rank, and those from it."""
    with socket.create_server((host, 0)) as listener:
        blobs, by_rank = share(group, lambda: [b"%b %d" % (host.encode(), listener.getsockname()[1])])
        other, port = blobs[by_rank[1 - group.rank][0]].decode().split()
        outgoing = [socket.create_connection((other, int(port))) for _ in range(CONNECTIONS)]
        return outgoing, [listener.accept()[0] for _ in outgoing]


def main():
    settings, group = join_job()
    state = {f"stage{group.rank}.{name}": array for name, array in arrays(settings["gigabytes"] / 2, 1).items()}
    nbytes = sum(array.nbytes for array in state.values())
    source, target = np.ones(nbytes, np.uint8), np.ones(nbytes, np.uint8)
    with Checkpointer(settings["root"], local=settings["local"], group=group) as ckpt, ThreadPoolExecutor(4) as threads:
        ckpt.prepare(state)
        tier = ckpt._saver.local
        outgoing, incoming = connect(group, tier.hosts._server.endpoint.rpartition(":")[0])

        def plain(connections, sends, receives):
            parts = zip(outgoing, np.array_split(source, connections), strict=False)
            jobs = [threads.submit(connection.sendall, part) for connection, part in parts if sends]
            parts = zip(incoming, np.array_split(target, connections), strict=False)
            jobs += [threads.submit(fill_from, connection, part.data) for connection, part in parts if receives]
            for job in jobs:
                job.result()

        def save():
            handles.append(ckpt.save(len(handles) + 1, state, local_only=True))
            ckpt.wait()

        def copy():
            """Fetch the last step again, over its own copy."""
            if group.rank:
                earlier = {handle.attempt_id for handle in handles[:-1]}
                tier._copies.fetch(0, handles[-1].outcome.result().summary, earlier, threading.Event())

        handles = []
        save()
        save()  # from here on, all pages are used again
        for _ in range(TURNS):
            for name, action in {
                SAVE: save,
                EXCHANGE: lambda: plain(1, True, True),
                COPY: copy,
                ONE_WAY: lambda: plain(CONNECTIONS, not group.rank, group.rank),
                ONE_CONNECTION: lambda: plain(1, not group.rank, group.rank),
            }.items():
                group.all_reduce(np.zeros(1, np.int32))
                with timed(name):
                    action()
                    group.all_reduce(np.zeros(1, np.int32))
        assert len(tier.hosts.folder.part_names()) == 4
    report(f"samples{group.rank}.json")


if __name__ == "__main__":
    main()
