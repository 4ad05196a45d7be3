"""A bucket in memory, for tests that go through thousands of cases, and ways to watch any bucket's requests."""

import copy
import threading
from contextlib import suppress

from mindformers_ckpt import Location, StorageError, open_checkpoint
from mindformers_ckpt.formats import paths
from mindformers_ckpt.store.bucket import Bucket, prefix_of
from mindformers_ckpt.store.interface import DeniedError, Info, NotFoundError, Upload


class MemoryBucket(Bucket):
    """It ignores conditional puts, and passes the tests of every store. Requests come one at a time."""

    limits = Bucket.limits._replace(part_bytes=1 << 20, requests=1)

    def __init__(self, objects=()):
        super().__init__("memory", "bucket", {})
        self.objects = dict(objects)

    def explain(self, error):
        return (NotFoundError, "nothing is there") if isinstance(error, KeyError) else None

    def fetch(self, key, buffers, offset):
        data, position = self.request("read", key, lambda: self.objects[key]), offset
        for buffer in buffers:
            piece = data[position : position + len(buffer)]
            memoryview(buffer)[: len(piece)], position = piece, position + len(piece)
        return position - offset, len(data)

    def get(self, key, limit):
        data = self.request("read", key, lambda: self.objects[key])
        return data[: self.within_limit(key, len(data), limit)]

    def send(self, key, data, *, only_if_absent=False):
        self.request("write to", key, lambda: self.objects.update({key: bytes(data)}))

    def head(self, key):
        return self.request("read", key, lambda: Info(False, len(self.objects[key])))

    def names_under(self, prefix, most=None):
        return {prefix + name.partition("/")[0] for name in self.files(prefix.removesuffix("/"))}

    def files(self, key):
        objects, prefix = self.request("list", key, self.objects.copy), prefix_of(key)
        return {name.removeprefix(prefix): len(data) for name, data in objects.items() if name.startswith(prefix)}

    def copy(self, key, target, nbytes):
        self.request("write to", target, lambda: self.objects.update({target: self.objects[key]}))

    def delete_files(self, keys):
        for key in keys:  # a batch is not atomic
            self.request("remove", key, lambda key=key: self.objects.pop(key, None))

    def create(self, key, body_bytes=None, header_bytes=0):
        return _Upload(self, key)


class _Upload(Upload):
    def __init__(self, bucket, key):
        self.bucket, self.key, self.pieces = bucket, key, {}

    def write(self, data, offset):
        self.pieces[offset] = bytes(data)

    def finish(self, header=b""):
        self.bucket.send(self.key, bytes(header) + b"".join(piece for _, piece in sorted(self.pieces.items())))

    def close(self):
        self.pieces.clear()


def in_memory(objects=()):
    return Location(store := MemoryBucket(objects), "run", store)


def watched(root, around):
    """The same place, with `around(verb, key, carry_out)` called for each request but the lease's renewals."""
    store = copy.copy(root.store)

    def request(verb, key, call):
        def carry_out():
            return root.store.request(verb, key, call)

        return carry_out() if threading.current_thread().name == "mfckpt-lease" else around(verb, key, carry_out)

    store.request = request
    return Location(store, root.key, root.plain_store and store, root.storage_options)


class Failing:
    """For `watched`. Once armed, it fails request number `at` for good, and every later one if `persistent`."""

    def __init__(self):
        self.at, self.failures, self._lock = None, [], threading.Lock()

    def arm(self, at, manner):
        """The manner is "once", "persistently", or "unheard": once, after the request has been carried out."""
        self.at, self.manner, self.count, self.failures = at, manner, 0, []

    def heal(self):
        self.at = None

    def __call__(self, verb, key, carry_out):
        with self._lock:
            fails = self.at is not None and (self.count == self.at or (self.failures and self.manner == "persistently"))
            if self.at is not None:
                self.count += 1
            if fails:
                self.failures.append((verb, key))
        if not fails:
            return carry_out()
        if self.manner == "unheard":
            with suppress(StorageError):
                carry_out()
        raise DeniedError(f"cannot {verb} {key}: injected")


def steps_in(root):
    return sorted(step for step in map(paths.step_of, root.list()) if step is not None)


def value_in(path):
    """Reads every tensor of a step of `tests.support.steps`, and checks that all came from one save."""
    reader = open_checkpoint(path)
    assert {float(value) for name in reader.names() for value in reader.read(name, rank=0)} == {reader.extra["value"]}
    return reader.extra["value"]


def strays_in(root):
    """The objects that belong to no step's manifest, and are not the root's own few."""
    names = set(root.files()) - {paths.TRACKER, paths.BRANCH, paths.SUMMARIES}
    for folder in {name.partition("/")[0] for name in names if name.endswith(paths.MANIFEST) and name[0] != "."}:
        step = open_checkpoint(root / folder)
        index = paths.MANIFEST, *paths.spares(step.manifest.summary.attempt), paths.METADATA, paths.COMMON
        own = [*index, *step.file_names()]
        names -= {f"{folder}/{name}" for name in own}
    return names
