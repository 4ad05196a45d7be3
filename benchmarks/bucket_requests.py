"""How many requests one save of a large job makes of a bucket, and how many a second while its ranks wait.

    python -m benchmarks.bucket_requests 4096

This is the worst case, in which the ranks cannot connect to rank 0 and their messages go through the bucket too.
Every rank runs the real protocol against a bucket in memory, one after the other, each on a simulated clock. A rank
writes three files of one request each, since the parts of larger files depend on the bytes and not on the protocol.
The slowest rank takes a minute longer than the others, and then all the receipts are there at once.
"""

import sys
from collections import Counter, defaultdict
from contextlib import closing
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import msgspec

from benchmarks import simulated_job
from mindformers_ckpt import Location
from mindformers_ckpt.engine.attempt import Attempt
from mindformers_ckpt.engine.save import protocol
from mindformers_ckpt.engine.save.committer import Committer
from mindformers_ckpt.engine.save.rank_files import Receipt
from mindformers_ckpt.engine.save.settings import SaveSettings
from mindformers_ckpt.formats.native.manifest import Progress
from mindformers_ckpt.store import waiting
from mindformers_ckpt.threads import BackgroundLog
from tests.support.buckets import MemoryBucket

OBS_LIMITS = {"PUT": 6000, "GET": 10_000, "LIST": 1000}  # a second, for an account
ROUND_TRIP, WRITING, SLOWEST, COMMITTED = 0.02, 30, 90, 120  # seconds


class Counts(NamedTuple):
    total: Counter
    waiting: dict  # the most in any one second, of the requests that are not a rank's own files and receipt
    overall: dict  # the same, of all requests


class ClockedBucket(MemoryBucket):
    def __init__(self):
        super().__init__()
        self.now, self.is_writing, self.appears_at = 0.0, False, {}
        self.by_second, self.polls_by_second = defaultdict(Counter), defaultdict(Counter)

    def sleep(self, seconds):
        self.now += seconds

    def request(self, verb, key, call):
        if verb == "read" and self.now < self.appears_at.get(key, 0):
            call = {}.popitem  # which raises the KeyError of a missing object
        if verb == "read":
            self.count("GET")
        elif verb == "write to":
            self.count("PUT", is_poll=not self.is_writing and "/receipts/" not in key)
        return super().request(verb, key, call)

    def each(self, request, items):
        """A real bucket has sixteen requests in flight."""
        started, results = self.now, []
        for number, item in enumerate(items):
            self.now = started + number // 16 * ROUND_TRIP
            results.append(request(item))
        return results

    def files(self, key):
        found = {n: size for n, size in super().files(key).items() if self.now >= self.appears_at.get(f"{key}/{n}", 0)}
        self.count("LIST", 1 + len(found) // 1000)
        return found

    def delete_files(self, keys):
        self.count("PUT", 1 + len(keys) // 1000)
        super().delete_files(keys)

    def count(self, kind, requests=1, is_poll=True):
        for _ in range(requests):
            self.by_second[kind][int(self.now)] += 1
            self.polls_by_second[kind][int(self.now)] += is_poll
            self.now += ROUND_TRIP


def simulate(ranks):
    bucket, attempt_id = ClockedBucket(), "0123456789abcdef"
    root, plan = Location(bucket, "run"), SimpleNamespace(assignment=simulated_job.simulated_assignment(ranks))
    work, clock = (
        f"run/.mindformers_ckpt/{attempt_id}",
        SimpleNamespace(sleep=bucket.sleep, monotonic=lambda: bucket.now),
    )

    def files_of(rank):
        attempt = Attempt(root, attempt_id, 1800)

        def write():
            bucket.is_writing = True
            for file in (files := simulated_job.simulated_files(rank, ranks)):
                (attempt.data / file.name).put(b"")
            bucket.is_writing, bucket.now = False, bucket.now + WRITING
            return Receipt(files)

        return SimpleNamespace(attempt=attempt, rank=rank, plan=plan, write=write, payload=None, cause=None)

    with patch.object(waiting, "time", clock), patch.object(protocol, "time", clock), closing(BackgroundLog()) as log:
        # The others run first, so rank 0's messages are planted for them, and taken away before it runs.
        bucket.objects[f"{work}/start"] = msgspec.msgpack.encode({"folder": "iteration_00000001"})
        bucket.objects[f"{work}/outcome"] = msgspec.msgpack.encode(protocol.Outcome())
        bucket.objects[f"{work}/open"] = b""
        bucket.appears_at = {f"{work}/open": 1, f"{work}/start": 1, f"{work}/outcome": COMMITTED}
        for rank in range(1, ranks):
            bucket.now = 0
            assert not protocol.Follower(files_of(rank), 1800).run().failure
        written = {key: data for key, data in bucket.objects.items() if key not in bucket.appears_at}
        bucket.objects.clear()
        bucket.now, bucket.appears_at, own = 0, {key: SLOWEST for key in written if "/receipts/" in key}, files_of(0)
        write = own.write
        own.write = lambda: bucket.objects.update(written) or write()
        committer, settings = Committer(root, log), SaveSettings(mindformers_metadata=False)
        outcome = committer.lead(own, Progress(1), {}, settings)
        assert not outcome.failure and bucket.now < COMMITTED, (outcome, bucket.now)
        committer.release()
    return Counts(
        Counter({kind: seconds.total() for kind, seconds in bucket.by_second.items()}),
        *(
            {kind: max(seconds[kind].values()) for kind in OBS_LIMITS}
            for seconds in (bucket.polls_by_second, bucket.by_second)
        ),
    )


if __name__ == "__main__":
    counts = simulate(int(sys.argv[1]))
    print("| Kind | In one save | Most in a second, waiting | Most in a second, all | OBS's limit |")
    print("|---" * 5 + "|")
    for kind, limit in OBS_LIMITS.items():
        print(f"| {kind} | {counts.total[kind]:,} | {counts.waiting[kind]:,} | {counts.overall[kind]:,} | {limit:,} |")
