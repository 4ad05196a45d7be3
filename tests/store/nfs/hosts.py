"""Processes on the two hosts that `boot.sh` sets up. Each sees its own mounts of the export under /mnt."""

import ctypes
import multiprocessing
import os
import socket
import traceback
import uuid
from pathlib import Path

PATIENCE = 120
_NEW_MOUNTS, _NEW_NAME, _BIND = 0x20000, 0x4000000, 0x1000 | 0x4000
_BOOT_IDS = {"a": uuid.uuid4(), "b": uuid.uuid4()}
_libc = ctypes.CDLL(None, use_errno=True)
_forking = multiprocessing.get_context("fork")  # an import takes many seconds in User-Mode Linux


def _checked(status):
    assert status == 0, os.strerror(ctypes.get_errno())


def _move_to(host):
    """Like Debian, the host gives its own name a loopback address."""
    with open(f"/run/netns/{host}") as network:
        _checked(_libc.setns(network.fileno(), 0))
    _checked(_libc.unshare(_NEW_MOUNTS | _NEW_NAME))
    socket.sethostname(host)
    own = Path(f"/run/process-{os.getpid()}")
    own.mkdir()
    (own / "boot_id").write_text(f"{_BOOT_IDS[host]}\n")
    (own / "hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 {host}\n")
    Path(f"/run/memory-{host}").mkdir(exist_ok=True)
    for source, target in {
        f"/run/hosts/{host}": "/mnt",
        f"/run/memory-{host}": "/dev/shm",
        own / "boot_id": "/proc/sys/kernel/random/boot_id",
        own / "hosts": "/etc/hosts",
    }.items():
        _checked(_libc.mount(os.fsencode(source), os.fsencode(target), None, _BIND, None))


class Process:
    """Runs a generator function on a host. `next` lets it run to its next `yield`, and gives what it yields."""

    def __init__(self, host, steps, *arguments):
        self._pipe, theirs = _forking.Pipe()
        self._process = _forking.Process(target=self._run, args=(theirs, host, steps(*arguments)), daemon=True)
        self._process.start()
        self.pid = self._process.pid

    def __next__(self):
        self.go()
        return self.result()

    def go(self):
        self._pipe.send(None)

    def result(self):
        assert self._pipe.poll(PATIENCE), "the process has not answered"
        value, error = self._pipe.recv()
        assert error is None, error
        return value

    def close(self):
        self._process.kill()
        self._process.join()

    @staticmethod
    def _run(pipe, host, steps):
        _move_to(host)
        while pipe.recv() is None:
            try:
                pipe.send((next(steps, None), None))
            except BaseException:
                pipe.send((None, traceback.format_exc()))


class TwoRanks:
    """The `Group` of two processes."""

    size = 2

    def __init__(self, rank, pipe):
        self.rank, self._pipe = rank, pipe

    @classmethod
    def pair(cls):
        return [cls(rank, pipe) for rank, pipe in enumerate(_forking.Pipe())]

    def all_reduce(self, values):
        self._pipe.send(values)
        return values + self._pipe.recv()

    def broadcast(self, values, source, ranks):
        raise NotImplementedError
