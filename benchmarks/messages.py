"""What the messages of one save cost rank 0: `python -m benchmarks.messages RANKS`.

Rank 0 runs the real board. One other process holds the connections of all the other ranks, and posts their receipts.
"""

import multiprocessing
import resource
import sys
import time

import msgspec
import zmq

from mindformers_ckpt.engine.mailbox import BoardMailbox
from mindformers_ckpt.engine.save.protocol import Outcome
from mindformers_ckpt.engine.save.rank_files import Receipt
from mindformers_ckpt.store.board import BoardClient, BoardServer
from mindformers_ckpt.store.curve import connect
from mindformers_ckpt.store.waiting import polls

SAVES = 5


def other_ranks(address, ranks):
    receipt = msgspec.msgpack.encode(Receipt(summands=bytes(400)))  # as large as one for three files
    with zmq.Context() as context:
        context.max_sockets = 2 * ranks
        posting = [connect(context, zmq.PUSH, address.inbox, address.key) for _ in range(1, ranks)]
        listening = [connect(context, zmq.SUB, address.outbox, address.key) for _ in range(1, ranks)]
        for socket in listening:
            socket.subscribe(b"")

        def await_all(topic, name):
            for socket in listening:
                while msgspec.msgpack.decode(socket.recv())[:2] != [topic, name]:
                    pass

        for save in map(str, range(SAVES + 1)):
            await_all(save, "start")
            for rank, socket in enumerate(posting, 1):
                socket.send(msgspec.msgpack.encode([save, f"receipts/{rank}", receipt]))
            await_all(save, "outcome")
        context.destroy()


def one_save(mail, ranks):
    mail.post("start", Outcome())
    awaited = {f"receipts/{rank}" for rank in range(1, ranks)}
    for _ in polls(600, 0.1):
        awaited -= mail.read_many(awaited, Receipt).keys()
        if not awaited:
            break
    assert not awaited
    for name in ("verdict", "outcome"):
        assert mail.claim(name, Outcome(), leads=True)


def main(ranks):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    server = BoardServer("127.0.0.1", ranks)
    client = BoardClient(server.address, ranks, server)
    others = multiprocessing.get_context("spawn").Process(target=other_ranks, args=(server.address, ranks))
    others.start()
    one_save(BoardMailbox(client, "0", 600), ranks)  # in which the ranks connect
    wall, cpu = time.perf_counter(), time.process_time()
    for save in range(1, SAVES + 1):
        one_save(BoardMailbox(client, str(save), 600), ranks)
    wall, cpu = (time.perf_counter() - wall) / SAVES, (time.process_time() - cpu) / SAVES
    others.join()
    client.close()
    server.close()
    print(f"{ranks} ranks, one save: {wall:.3f} s, of which rank 0 spends {cpu:.3f} s of CPU")


if __name__ == "__main__":
    main(int(sys.argv[1]))
