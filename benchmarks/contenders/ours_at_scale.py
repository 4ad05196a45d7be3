"""Rank 0's work in a simulated job. The other ranks are replayed, so no time on a network is counted."""

import sys
import time
from collections import Counter
from types import SimpleNamespace

import msgspec
import numpy as np
import xxhash

from benchmarks import simulated_job
from benchmarks.contenders.measuring import memory, report, timed
from mindformers_ckpt.engine.attempt import Attempt
from mindformers_ckpt.engine.collectives import USUAL_BLOBS
from mindformers_ckpt.engine.load.matching import match
from mindformers_ckpt.engine.load.options import LoadOptions
from mindformers_ckpt.engine.save.plan import Description, RankPlan, merge_ranks
from mindformers_ckpt.engine.save.protocol import Leader, Outcome
from mindformers_ckpt.engine.save.rank_files import Receipt
from mindformers_ckpt.engine.state import LocalState
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.native.index_writer import IndexWriter
from mindformers_ckpt.formats.native.manifest import Lineage, Progress
from mindformers_ckpt.formats.native.reader import NativeCheckpoint
from mindformers_ckpt.layout.balancing import assign_writers
from mindformers_ckpt.layout.reads import Request
from mindformers_ckpt.root.publish_rename import RenamePublisher
from mindformers_ckpt.root.publisher import Draft, Placing
from mindformers_ckpt.root.work_folder import leftovers
from mindformers_ckpt.store.location import locate
from tests.support.disks import WatchedDisk


class ReplayedGroup:
    """Answers the two collectives of `merge_ranks` with what all ranks together would have sent."""

    rank = 0

    def __init__(self, size):
        self.size, self.exchanged, self.counts = size, 0, 0
        stages = simulated_job.stage_descriptions(size)
        keys = [
            [n for b in blobs for n in (*divmod(xxhash.xxh3_128_intdigest(b), 1 << 64), len(b))] for blobs in stages
        ]
        rows = np.array([[0, 2, *own, *[0] * 3 * (USUAL_BLOBS - 2)] for own in keys], np.uint64)
        self.answers = [
            np.repeat(rows, size // len(stages), axis=0).tobytes(),
            b"".join(blob + bytes(-len(blob) % 4) for blobs in stages for blob in blobs),
        ]

    def all_reduce(self, values):
        answer = np.frombuffer(self.answers[self.counts % 2], np.int32)
        assert answer.shape == values.shape and (answer[values != 0] == values[values != 0]).all()
        self.counts, self.exchanged = self.counts + 1, self.exchanged + values.nbytes
        return answer


class CountingDisk(WatchedDisk):
    def __init__(self):
        self.counts = Counter()

    def around(self, call, path, carry_out, *arguments):
        self.counts[call] += 1
        return carry_out()


def commit_once(root, plan, step, when_ready=lambda: None):
    """With every other rank's receipt already in. Returns the seconds it took."""
    attempt, ranks = Attempt(root, f"attempt{step}", 60), plan.assignment.job.world_size
    for folder in (attempt.data, attempt.folder / "receipts"):
        folder.make_folder(durable=True)
    for rank in range(ranks):
        files = simulated_job.simulated_files(rank, ranks)
        for file in files:
            (attempt.data / file.name).put(b"", durable=False)
        (attempt.folder / "receipts" / f"main-{rank}").put(msgspec.msgpack.encode(Receipt(files)), durable=False)
    receipt = Receipt(simulated_job.simulated_files(0, ranks))
    own = SimpleNamespace(attempt=attempt, rank=0, plan=plan, prefix=None, write=lambda: receipt)
    index, leader = IndexWriter(plan.assignment, None, metadata=False), Leader(own, 60)
    publisher = RenamePublisher(root, lambda: None)
    when_ready()

    start = time.perf_counter()
    index.write(attempt.data, root, Progress(step), Lineage("run", step), attempt.id, leader.gather().files)
    leader.decide_to_commit()
    publisher.publish(Draft(attempt.staged, attempt.data), Placing(root / paths.step_folder(step), step, None))
    outcome = leader.announce(Outcome())
    assert not outcome.failure, outcome
    seconds = time.perf_counter() - start
    publisher.discard(leftovers(root))
    return seconds


def main():
    ranks, root, results = int(sys.argv[1]), locate(sys.argv[2]), {}
    group = ReplayedGroup(ranks)
    files = [file for rank in range(ranks) for file in simulated_job.simulated_files(rank, ranks)]
    (step := root / "planned").make_folder(durable=True)

    start = time.perf_counter()
    shards = simulated_job.shards_of(0, ranks)
    plan = RankPlan(assign_writers(merge_ranks(group, Description(shards).blobs)), 0, shards)
    IndexWriter(plan.assignment, None, metadata=False).write(step, step, Progress(1), Lineage("run", 1), "a", files)
    results["plan"] = time.perf_counter() - start
    results["exchanged"] = group.exchanged
    results["index_bytes"] = (step / paths.MANIFEST).stat().nbytes

    start = time.perf_counter()
    source = NativeCheckpoint(step)
    match(
        merge_ranks(group, Description(shards).blobs),
        source,
        LoadOptions(),
        LocalState(shards, [], None),
        whole_model=True,
    )
    reads = source.plan(Request(s.name, s.box, np.broadcast_to(np.float32(0), s.box.shape)) for s in shards)
    results["open"] = time.perf_counter() - start
    assert sum(map(len, reads.values())) == len(shards)

    (rendered := root / "rendered").make_folder()
    index = IndexWriter(plan.assignment, None)
    results["render"] = timed(lambda: index.write(rendered, rendered, Progress(1), Lineage("run", 1), "a", files))
    results["render_bytes"] = (rendered / paths.METADATA).stat().nbytes
    results["commit"] = commit_once(root, plan, 1)
    results["peak_memory"] = memory("VmHWM")
    commit_once(locate(str(root), store=(disk := CountingDisk())), plan, 2, disk.counts.clear)
    report({name: [value] for name, value in {**results, **{f"calls/{c}": n for c, n in disk.counts.items()}}.items()})


if __name__ == "__main__":
    main()
