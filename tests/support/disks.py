"""POSIX stores that fail, lag, or lose power. All of them really write."""

import errno
import os
import random
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from mindformers_ckpt import PosixStore
from mindformers_ckpt.store.system_calls import SystemCalls

FILESYSTEM_CALLS = ("open", "create", "list_folder", "make_folder", "sync_folder", "rename", "remove")
FILE_CALLS = ("read_into", "write", "resize", "sync", "lock")


class WatchedDisk(PosixStore):
    """Passes every system call, with its path, through `around`."""

    @property
    def calls(self):
        return _WatchedCalls(self.around)

    def around(self, call, path, carry_out, *arguments):
        return carry_out()

    def use_everywhere(self, monkeypatch):
        """Also for the functions that take no `store`."""
        monkeypatch.setattr(PosixStore, "calls", self.calls)


class _WatchedCalls(SystemCalls):
    def __init__(self, around):
        self.around = around

    def watch_file(self, file, path):
        for call in FILE_CALLS:
            real = getattr(file, call)
            setattr(file, call, lambda *a, call=call, real=real: self.around(call, path, lambda: real(*a), file))
        return file


def _watched(call):
    def method(self, path, *arguments, **options):
        real = getattr(SystemCalls, call)
        result = self.around(call, path, lambda: real(self, path, *arguments, **options), *arguments)
        return self.watch_file(result, path) if call in ("open", "create") else result

    return method


for _call in FILESYSTEM_CALLS:
    setattr(_WatchedCalls, _call, _watched(_call))


class FullFor(WatchedDisk):
    """Has no room for the files whose names `refuses` is true of."""

    def __init__(self, refuses):
        self.refuses = refuses

    def around(self, call, path, carry_out, *arguments):
        if call == "create" and self.refuses(path.name):
            raise OSError(errno.ENOSPC, "No space left on device")
        return carry_out()


class FailingDisk(WatchedDisk):
    """Once armed, fails call number `at`, and every later one if `persistent`."""

    def __init__(self, only=lambda call, path: True, code=errno.EIO):
        self.only, self.code = only, code
        self.at, self.persistent, self.count, self.failures = None, False, 0, []

    def arm(self, at=0, persistent=True):
        self.at, self.persistent, self.count = at, persistent, 0

    def heal(self):
        self.at = None

    def around(self, call, path, carry_out, *arguments):
        if self.at is not None and self.only(call, path):
            self.count += 1
            if self.count == self.at + 1 or (self.persistent and self.count > self.at):
                self.failures.append((call, path))
                raise OSError(self.code, os.strerror(self.code), str(path))
        return carry_out()


class HeldDisk(WatchedDisk):
    """Holds the chosen calls back while `gate` is clear."""

    def __init__(self, only=lambda call, path: call == "create" and path.suffix == ".safetensors"):
        self.only, self.gate, self.reached = only, threading.Event(), threading.Event()

    def around(self, call, path, carry_out, *arguments):
        if self.only(call, path):
            self.reached.set()
            assert self.gate.wait(60)
        return carry_out()


def _identity(path):
    return path.name, path.stat().st_ino


class LaggingDisk(WatchedDisk):
    """Like an NFS client: what another host made stays unseen for a while, though mkdir says it exists."""

    def __init__(self, under, delay):
        self.under, self.delay, self.first_seen = under, delay, {}

    def hides(self, path):
        now, ages = time.monotonic(), []
        for part in (path, *path.parents):
            with suppress(FileNotFoundError):
                ages += [now - self.first_seen.setdefault(_identity(part), now)] * (self.under in part.parents)
        return any(age < self.delay for age in ages)

    def around(self, call, path, carry_out, *arguments):
        if call not in FILE_CALLS and self.hides(path.parent if call in ("create", "make_folder") else path):
            raise FileNotFoundError(errno.ENOENT, "No such file or directory", str(path))
        result = carry_out()
        if call in ("create", "make_folder", "rename"):
            self.first_seen[_identity(arguments[0] if call == "rename" else path)] = -float("inf")
        return [name for name in result if not self.hides(path / name)] if call == "list_folder" else result


@dataclass(eq=False)
class Node:
    is_folder: bool
    content: bytes = b""  # as of the last fsync


@dataclass(eq=False)
class Change:
    node: Node
    leaves: tuple | None  # (folder, name)
    enters: tuple | None
    durable: bool = field(default=False)


class PowerLossDisk(FailingDisk):
    """Knows what has reached the platter. After every call it notes what a power loss could leave.

    File data lasts only once the file is synced. A creation, rename or removal lasts only once a
    folder that it touches is synced; until then any subset of them may survive.
    """

    def __init__(self, top, skipped_sync=None, **options):
        super().__init__(**options)
        self.top, self.skipped_sync = top, skipped_sync
        self.root_node = Node(True)
        self.nodes, self.changes = {top: self.root_node}, []
        self.sync_sites, self.states = set(), {}
        self.label = None  # noted with each state
        self._lock, self._random = threading.RLock(), random.Random(0)

    def around(self, call, path, carry_out, *arguments):
        with self._lock:
            existed = os.path.lexists(path)
            result = super().around(call, path, carry_out, *arguments)
            if call in ("create", "make_folder") and not existed:
                self.nodes[path] = Node(call == "make_folder")
                self.changes.append(Change(self.nodes[path], None, self._entry(path)))
            elif call == "rename":
                self.changes.append(Change(self.nodes[path], self._entry(path), self._entry(arguments[0])))
                for old in [old for old in self.nodes if old == path or path in old.parents]:
                    self.nodes[arguments[0] / old.relative_to(path)] = self.nodes.pop(old)
            elif call == "remove":
                self.changes.append(Change(self.nodes.pop(path), self._entry(path), None))
            elif call in ("sync", "sync_folder"):
                self._synced(path)
            else:
                return result
            self.note_states()
            return result

    def note_states(self):
        pending = [change for change in self.changes if not change.durable]
        visible = [c for c in pending if c.leaves]  # renames and removals: where the danger lies
        subsets = [set(), set(pending), *({c} for c in visible), *(set(pending) - {c} for c in visible)]
        subsets += [{c for c in pending if self._random.random() < 0.5} for _ in range(3)]
        for survivors in subsets:
            self.states.setdefault(self._tree(survivors), set()).add(self.label)

    def _entry(self, path):
        return self.nodes[path.parent], path.name

    def _synced(self, path):
        self.sync_sites.add(site := _call_site())
        if site == self.skipped_sync:
            return
        node = self.nodes[path]
        if not node.is_folder:
            node.content = path.read_bytes()
        for change in self.changes:
            change.durable |= any(entry and entry[0] is node for entry in (change.leaves, change.enters))

    def _tree(self, survivors):
        folders = {}
        for change in self.changes:
            if not change.durable and change not in survivors:
                continue
            if change.enters:
                occupant = folders.get(change.enters[0], {}).get(change.enters[1])
                if occupant and occupant.is_folder and occupant is not change.node:
                    continue  # a rename cannot land on a folder that never left
            if change.leaves:
                for entries in folders.values():
                    for name in [name for name, node in entries.items() if node is change.node]:
                        del entries[name]
            if change.enters:
                folders.setdefault(change.enters[0], {})[change.enters[1]] = change.node

        def walk(folder, prefix):
            for name, node in sorted(folders.get(folder, {}).items()):
                if name != ".mindformers_ckpt":  # never read again; the kill test covers real leftovers
                    yield prefix / name, None if node.is_folder else node.content
                    yield from walk(node, prefix / name)

        return tuple(walk(self.root_node, Path()))


def _call_site():
    """The lines of the store that asked for a sync, and the line of the library that asked the store."""
    frame, site = sys._getframe(), []
    while not site or site[-1][0].startswith("store."):
        if (module := frame.f_globals["__name__"]).startswith("mindformers_ckpt."):
            site.append((module.removeprefix("mindformers_ckpt."), frame.f_lineno))
        frame = frame.f_back
    return tuple(sorted(set(site)))


def restore(tree, top):
    top.mkdir()
    for path, content in tree:
        (top / path).mkdir() if content is None else (top / path).write_bytes(content)
