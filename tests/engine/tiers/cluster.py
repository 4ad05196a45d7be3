"""Real processes on test hosts. Each host has a local folder, and a network namespace where those are allowed.

The namespaces are joined by a bridge in one more, and have no way out. They end with the process that made them.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from multiprocessing.connection import Client, Listener
from pathlib import Path

import numpy as np

from tests.support.paths import REPO

PATIENCE = 120


class SocketGroup:
    """Ranks that meet at rank 0, through a socket in the file system, which all namespaces can reach."""

    def __init__(self, rank, size, path):
        self.rank, self.size = rank, size
        if rank == 0:
            with Listener(path, backlog=size) as listener:
                self._links = [listener.accept() for _ in range(size - 1)]
        else:
            self._links = [wait_until(lambda: _connect(path))]

    def all_reduce(self, values):
        if self.rank:
            self._links[0].send_bytes(values.tobytes())
            return np.frombuffer(self._links[0].recv_bytes(), np.int32).copy()
        total = np.sum([values, *(np.frombuffer(link.recv_bytes(), np.int32) for link in self._links)], 0, np.int32)
        for link in self._links:
            link.send_bytes(total.tobytes())
        return total


def _connect(path):
    try:
        return Client(path)
    except (FileNotFoundError, ConnectionRefusedError):
        return None


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.005)
    return result


def has_namespaces():
    tools = all(map(shutil.which, ("unshare", "nsenter", "ip")))
    # Without `name` and `dev`, `ip` takes a name such as "br" for a keyword that it begins.
    trial = "ip link add name br type bridge && ip link add name h0 type veth peer name eth"
    return tools and subprocess.run(["unshare", "-n", "sh", "-c", trial], capture_output=True).returncode == 0


class Cluster(ExitStack):
    def __init__(self, hosts, folder):
        super().__init__()
        self.folder, self.processes = Path(folder), []
        self.locals = [self.folder / f"host{host}" for host in range(hosts)]
        self.is_isolated = has_namespaces()
        self._entries = self._wire(hosts) if self.is_isolated else [[]] * hosts
        self._jobs = 0
        self.callback(self.kill)

    def start(self, module, placement, **settings):
        """One process for each rank, on the host that `placement` gives it. It gets its settings as JSON."""
        self._jobs += 1
        meeting = f"meeting{self._jobs}"
        environment = {**os.environ, "PYTHONPATH": str(REPO), "OPENBLAS_NUM_THREADS": "1", "MFCKPT_ADDRESS": ""}
        environment["MASTER_ADDR"] = _address(placement[0]) if self.is_isolated else "127.0.0.1"
        self.processes = []
        for rank, host in enumerate(placement):
            own = {"rank": rank, "size": len(placement), "meeting": meeting, "local": str(self.locals[host])}
            command = [*self._entries[host], sys.executable, "-m", module, json.dumps(own | settings)]
            with open(self.folder / f"rank{rank}.log", "w") as output:
                self.processes.append(subprocess.Popen(command, cwd=self.folder, env=environment, stderr=output))

    def finish(self):
        wait_until(lambda: all(p.poll() is not None for p in self.processes) or self.has_failed())
        assert not self.has_failed(), self.errors()

    def has_failed(self):
        return any(process.poll() for process in self.processes)

    def errors(self):
        return "\n".join((self.folder / f"rank{rank}.log").read_text() for rank in range(len(self.processes)))

    def kill(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.wait()

    def replace(self, host):
        """The host comes back with empty memory."""
        shutil.rmtree(self.locals[host], ignore_errors=True)

    def _wire(self, hosts):
        _, switch = self._namespace()
        _ip(switch, "link add name br type bridge", "link set dev br up")
        entries = []
        for host in range(hosts):
            pid, entry = self._namespace()
            _ip(switch, f"link add name h{host} type veth peer name eth netns {pid}")
            _ip(switch, f"link set dev h{host} master br up")
            _ip(entry, "link set dev lo up", f"address add {_address(host)}/24 dev eth", "link set dev eth up")
            entries.append(entry)
        return entries

    def _namespace(self):
        command = ["unshare", "-n", "sh", "-c", "echo ready; exec cat"]
        holder = self.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert holder.stdout.readline() == b"ready\n"
        return holder.pid, ["nsenter", "-t", str(holder.pid), "-n"]


def _address(host):
    return f"10.77.0.{host + 1}"


def _ip(entry, *commands):
    subprocess.run([*entry, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def join_job():
    """In a process that `Cluster.start` has started: its settings, and its group."""
    settings = json.loads(sys.argv[1])
    return settings, SocketGroup(settings["rank"], settings["size"], settings["meeting"])
