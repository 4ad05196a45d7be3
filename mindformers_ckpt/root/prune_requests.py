"""How `prune` has the running job remove steps, so that only the holder of a root's lock ever changes its steps.

    prune      leaves an empty file for each step in the work folder, which a full disk still takes
    the job    looks for those at each heartbeat of its lock; between two saves it removes the steps, then the files

While it waits, `prune` watches the lock, and so learns if the job has died.
"""

from collections.abc import Iterable
from contextlib import suppress

from mindformers_ckpt import interrupts
from mindformers_ckpt.formats import paths
from mindformers_ckpt.root.catalog import Entry
from mindformers_ckpt.root.holds import delete_notes, step_key
from mindformers_ckpt.root.work_folder import work_names
from mindformers_ckpt.store.interface import ConflictError, NotFoundError
from mindformers_ckpt.store.location import Location
from mindformers_ckpt.store.lock import HolderWatch
from mindformers_ckpt.store.waiting import polls

REQUEST = "drop"  # the first part of each request's name


def request_for(entry: Entry) -> Location:
    return entry.folder.parent / paths.WORK / f"{REQUEST}~{step_key(entry.step, entry.summary)}"


def pending_requests(root: Location) -> list[Location]:
    return [root / paths.WORK / name for name in work_names(root) if name.startswith(f"{REQUEST}~")]


def ask_job(root: Location, entries: Iterable[Entry]) -> bool:
    """Wait until the job has dealt with the steps, or has ended. Returns False if no living job holds the lock."""
    requests, holder = {request_for(entry) for entry in entries}, HolderWatch(root / paths.WORK)
    try:
        with suppress(NotFoundError):  # a job that ends takes its work folder along
            root.store.each(_touch, sorted(requests, key=str))
            for _ in polls(float("inf"), longest_pause=1.0, shortest_pause=0.02):
                interrupts.allow()
                if requests.isdisjoint(pending_requests(root)):
                    break
                if not holder.may_be_living_job():
                    return False
        return True
    finally:
        delete_notes([request for request in pending_requests(root) if request in requests])


def _touch(file: Location) -> None:
    with suppress(ConflictError):
        file.put(b"", only_if_absent=True)
