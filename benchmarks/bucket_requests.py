"""How many requests one save of a large job makes of a bucket, how many a second, and when its last rank starts.

    python -m benchmarks.bucket_requests 4096

Every rank runs the real protocol against a bucket in memory, one after the other, each on a simulated clock on which a
request takes 20 ms. The ranks' messages go to rank 0's memory, or else through the bucket. A rank writes three files of
one request each, or its real share of a job of 2 TB in parts, which take no longer than other requests: the worst case
for the rate. The slowest rank's receipt comes after 90 s, and then all the receipts are there at once.
"""

import sys
from collections import Counter, defaultdict
from contextlib import ExitStack, closing
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import msgspec

from benchmarks import simulated_job
from mindformers_ckpt import Location
from mindformers_ckpt.engine.attempt import Attempt
from mindformers_ckpt.engine.mailbox import BoardMailbox
from mindformers_ckpt.engine.save import protocol
from mindformers_ckpt.engine.save.committer import Committer
from mindformers_ckpt.engine.save.rank_files import Receipt
from mindformers_ckpt.engine.save.settings import SaveSettings
from mindformers_ckpt.formats.native.manifest import Progress
from mindformers_ckpt.layout.dtypes import count_bytes
from mindformers_ckpt.store import pacing, waiting
from mindformers_ckpt.store.bucket import Bucket
from mindformers_ckpt.threads import BackgroundLog
from tests.support.buckets import MemoryBucket

OBS_LIMITS = {"PUT": 6000, "GET": 10_000, "LIST": 1000}  # a second, for an account
S3_LIMITS = {"PUT": 3500, "GET": 5500}  # a second, for a prefix
ROUND_TRIP, STARTED, SLOWEST, COMMITTED = 0.02, 0.15, 90, 120  # seconds
ATTEMPT = "0123456789abcdef"
WORK = f"run/.mindformers_ckpt/{ATTEMPT}"


class Counts(NamedTuple):
    total: Counter
    overall: dict  # the most in any one second
    waiting: dict  # the same, while the ranks wait for the slowest
    last_start: float  # when the last rank sends its first write


class ClockedBucket(MemoryBucket):
    limits = Bucket.limits

    def __init__(self):
        super().__init__()
        self.now, self.appears_at, self.by_second = 0.0, {}, defaultdict(Counter)

    def sleep(self, seconds):
        self.now += seconds

    def has(self, key):
        return key in self.objects and self.now >= self.appears_at.get(key, self.now)

    def request(self, verb, key, call):
        def counted():
            is_missing = verb == "read" and not self.has(key)
            if kind := {"read": "GET", "write to": "PUT"}.get(verb):
                self.count(kind)
            return {}[key] if is_missing else call()

        return super().request(verb, key, counted)

    def each(self, request, items):
        """A real bucket has sixteen requests in flight."""
        items, results = list(items), []
        for first in range(0, len(items), 16):
            started = ended = self.now
            for item in items[first : first + 16]:
                self.now = started
                results.append(request(item))
                ended = max(ended, self.now)
            self.now = ended
        return results

    def at_once(self, *requests):
        return self.each(lambda request: request(), requests)

    def files(self, key):
        found = {name: size for name, size in super().files(key).items() if self.has(f"{key}/{name}")}
        self.count("LIST", 1 + len(found) // 1000)
        return found

    def delete_files(self, keys):
        self.count("PUT", 1 + len(keys) // 1000)
        super().delete_files(keys)

    def count(self, kind, requests=1):
        for _ in range(requests):
            self.by_second[kind][int(self.now)] += 1
            self.now += ROUND_TRIP


class ClockedBoard:
    """Rank 0's memory. It keeps its messages among the bucket's objects, but makes no request for them."""

    def __init__(self, bucket):
        self.bucket = bucket

    def post(self, topic, name, data):
        self.bucket.objects.setdefault(f"{WORK}/{name}", data)

    def messages(self, topic):
        return self

    def __contains__(self, name):
        return self.bucket.has(f"{WORK}/{name}")

    def __getitem__(self, name):
        return self.bucket.objects[f"{WORK}/{name}"]


def simulate(ranks, *, through_bucket, in_parts=False):
    bucket, assignment, starts = ClockedBucket(), simulated_job.simulated_assignment(ranks), {}
    root, part_bytes = Location(bucket, "run"), bucket.limits.part_bytes
    share = sum(count_bytes(tensor.dtype, tensor.shape) for tensor in assignment.job.tensors) // ranks * in_parts
    sizes = {"model": share // 3, "optimizer": 2 * share // 3}
    layouts = {kind: SimpleNamespace(data_bytes=nbytes) for kind, nbytes in sizes.items()}
    plan = SimpleNamespace(assignment=assignment, layouts=layouts)

    def files_of(rank):
        attempt = Attempt(root, ATTEMPT, 1800)
        if not through_bucket:
            attempt.mail = BoardMailbox(ClockedBoard(bucket), ATTEMPT, 1800)

        def write():
            for file in (files := simulated_job.simulated_files(rank, ranks)):
                nbytes = sizes.get(file.kind, 0)
                for _ in range(3 + -(-nbytes // part_bytes) if nbytes > part_bytes else 1):
                    (attempt.data / file.name).put(b"")
                    starts.setdefault(rank, bucket.now - ROUND_TRIP)
            return Receipt(files)

        return SimpleNamespace(attempt=attempt, rank=rank, plan=plan, write=write, payload=None, cause=None)

    with ExitStack() as stack:
        for module in (waiting, protocol, pacing):
            clock = SimpleNamespace(sleep=bucket.sleep, monotonic=lambda: bucket.now)
            stack.enter_context(patch.object(module, "time", clock))
        stack.enter_context(patch.object(protocol, "stored_bytes", lambda _: share * ranks))
        written = _run_followers(bucket, map(files_of, range(1, ranks)))
        _run_leader(root, files_of(0), written, stack.enter_context(closing(BackgroundLog())))
    by_second = bucket.by_second
    return Counts(
        Counter({kind: seconds.total() for kind, seconds in by_second.items()}),
        {kind: max(by_second[kind].values()) for kind in OBS_LIMITS},
        {kind: max(by_second[kind][second] for second in range(SLOWEST - 20, SLOWEST)) for kind in OBS_LIMITS},
        max(starts.values()),
    )


def _run_followers(bucket, followers):
    """They run first, so what rank 0 is going to write is planted for them. Returns what they have written."""
    planted = {
        f"{WORK}/marker": (b"", 0),
        f"{WORK}/start": (msgspec.msgpack.encode({"folder": "iteration_00000001"}), STARTED),
        f"{WORK}/outcome": (msgspec.msgpack.encode(protocol.Outcome()), COMMITTED),
    }
    for key, (data, second) in planted.items():
        bucket.objects[key], bucket.appears_at[key] = data, second
    for own in followers:
        bucket.now = 0
        assert not protocol.Follower(own, 1800).run().failure
    written = {key: data for key, data in bucket.objects.items() if key not in planted}
    bucket.objects.clear()
    return written


def _run_leader(root, own, written, log):
    bucket, write, committer = root.store, own.write, Committer(root, log)
    bucket.now, bucket.appears_at = -10, {key: SLOWEST for key in written if "/receipts/" in key}
    committer.open()
    committer.run.claim(ATTEMPT, 1)  # so that the save finds the root as in a steady run
    bucket.now = 0

    def write_after_start():
        assert bucket.now <= STARTED, f"rank 0 posted the start only after {bucket.now} s"
        bucket.objects.update(written)
        return write()

    own.write = write_after_start
    outcome = committer.lead(own, Progress(1), {}, SaveSettings(mindformers_metadata=False))
    assert not outcome.failure and bucket.now < COMMITTED, (outcome, bucket.now)
    committer.release()


def main(ranks):
    print(
        "| Messages | Files | Last start, s | " + " | ".join(f"{kind}: all; most in 1 s" for kind in OBS_LIMITS) + " |"
    )
    print("|---" * 6 + "|")
    for way, through_bucket in (("Rank 0's memory", False), ("The bucket", True)):
        for files, in_parts in (("Small", False), ("2 TB in all", True)):
            counts = simulate(ranks, through_bucket=through_bucket, in_parts=in_parts)
            cells = " | ".join(f"{counts.total[kind]:,}; {counts.overall[kind]:,}" for kind in OBS_LIMITS)
            print(f"| {way} | {files} | {counts.last_start:.1f} | {cells} |", flush=True)
    for name, limits in (("OBS allows an account", OBS_LIMITS), ("Amazon allows a prefix", S3_LIMITS)):
        print(
            f"| {name} | | | " + " | ".join(f"{limits[kind]:,}" if kind in limits else "" for kind in OBS_LIMITS) + " |"
        )


if __name__ == "__main__":
    main(int(sys.argv[1]))
