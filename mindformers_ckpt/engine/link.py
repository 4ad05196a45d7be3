"""The ranks' own connections to rank 0, over which their background threads talk.

Storage cannot keep ranks in step. One that loses the storage after its receipt cannot tell a commit, after which the
others meet in a collective, from a third rank's silence, after which they do not.
"""

import logging
import os
import resource
from typing import TYPE_CHECKING

import xxhash
from msgspec import Struct

from mindformers_ckpt.engine.collectives import from_first_rank, gather
from mindformers_ckpt.engine.group import Group
from mindformers_ckpt.engine.mailbox import BoardMailbox, FolderMailbox, Mailbox, grace
from mindformers_ckpt.errors import CommunicationError, StorageError, some_of
from mindformers_ckpt.store.addresses import ADDRESS_VARIABLE, own_address
from mindformers_ckpt.store.host_files import this_network
from mindformers_ckpt.store.location import Location
from mindformers_ckpt.store.lock import this_kernel
from mindformers_ckpt.store.waiting import polls

if TYPE_CHECKING:  # a job of one rank is spared the import of ZeroMQ
    from mindformers_ckpt.store.board import BoardAddress, BoardClient, BoardServer

logger = logging.getLogger("mindformers_ckpt")

CONNECT_SECONDS = 10.0  # and one more for every hundred ranks
ROOT, LOCAL = "root", "local"  # the channels, each of which has one save at a time
_ROLL = "roll"


class _Roll(Struct):
    absent: list[int] = []


class Link:
    """Gives each save its mailbox. Call `open`, then `mailbox` from any thread, and `close` when no save is left.

    If some rank cannot connect, all of them use files in the root instead.
    """

    def __init__(self, group: Group) -> None:
        self._group, self._process = group, os.getpid()
        self._server: BoardServer | None = None
        self._client: BoardClient | None = None
        self.refusal = ""  # why the ranks are not connected, if they are not
        self._latest: dict[str, Mailbox] = {}  # by channel
        self._rolls: dict[str, list[int]] = {}  # the last roll call's absent ranks, by its attempt

    def open(self) -> None:
        """Connect every rank to rank 0. This is collective."""
        if self._group.size == 1:
            return
        from mindformers_ckpt.store.board import BoardAddress, BoardClient

        group = self._group
        networks = gather(group, lambda: [xxhash.xxh3_64_intdigest(b"%b %d" % (this_kernel(), this_network()))], 1)
        is_one_machine = bool((networks == networks[0]).all())
        address, refusal = from_first_rank(group, lambda: self._listen(is_one_machine), tuple[BoardAddress | None, str])

        def connect() -> list[int]:
            assert address
            self._client = BoardClient(address, group.size, self._server)
            mail = BoardMailbox(self._client, "open", 0)
            return [bool(_call_roll(mail, group, CONNECT_SECONDS + group.size / 100))]

        if address and gather(group, connect, 1).any():
            refusal = f"not every rank can connect to it at {address.inbox}"
        if self._client:
            self._client.forget("open")
        if refusal:
            self.refusal = refusal
            self.close()
        if refusal and group.rank == 0:
            logger.warning(
                f"Rank 0 cannot carry the ranks' messages: {refusal}. They go through the root instead, so a rank that "
                f"loses the storage can hold the others up until `timeout`. {ADDRESS_VARIABLE} sets rank 0's address."
            )

    def mailbox(self, folder: Location, timeout: float, channel: str = ROOT) -> Mailbox:
        """The mailbox of the attempt that has this folder. It takes the place of the channel's last one."""
        topic = f"{channel} {folder.name}"
        mail = BoardMailbox(self._client, topic, timeout) if self._client else FolderMailbox(folder, timeout)
        earlier, self._latest[channel] = self._latest.get(channel), mail
        if isinstance(earlier, BoardMailbox) and earlier.topic != topic:
            earlier.discard()
        return mail

    def roll_call(self, attempt_id: str, timeout: float) -> None:
        """After a save in which a rank was silent: return once all ranks are back, so that a collective is safe again.

        Every rank calls this on its training thread. It makes no collective, and a second call ends as the first did.
        """
        if attempt_id not in self._rolls:
            self._rolls = {attempt_id: _call_roll(self._latest[ROOT], self._group, timeout)}
        if absent := self._rolls[attempt_id]:
            raise CommunicationError(
                f"a save has failed because a rank gave no word, and rank {some_of(absent)} has not come back within "
                f"{timeout:g} s more. Restart the job.",
                rank=absent[0],
            )

    def close(self) -> None:
        for end in (self._client, self._server):
            if end and os.getpid() == self._process:
                end.close()
        self._client = self._server = None

    def _listen(self, is_one_machine: bool) -> tuple["BoardAddress | None", str]:
        """Rank 0's address, or why it has none."""
        from mindformers_ckpt.store.board import BoardServer

        try:
            make_room_for_sockets(2 * self._group.size)
            self._server = BoardServer("127.0.0.1" if is_one_machine else own_address(), self._group.size)
        except StorageError as error:
            return None, str(error).removesuffix(".")
        return self._server.address, ""


def _call_roll(mail: Mailbox, group: Group, timeout: float) -> list[int]:
    """The ranks that have not come within `timeout`. All that have come get the same answer."""
    awaited = {f"present/{rank}": rank for rank in range(1, group.size)}
    pause = max(0.05, group.size / mail.polls_per_second)
    if group.rank:
        mail.post(f"present/{group.rank}", _Roll())
        for _ in polls(timeout + grace(timeout), pause):  # outlasts rank 0, which knows who is absent
            if roll := mail.read(_ROLL, _Roll):
                return roll.absent
        return (mail.claim(_ROLL, _Roll([0]), leads=False) or _Roll([0])).absent
    for _ in polls(timeout, pause):
        for name in mail.read_many(awaited, _Roll):
            del awaited[name]
        if not awaited:
            break
    return (mail.claim(_ROLL, _Roll(sorted(awaited.values())), leads=True) or _Roll([0])).absent


def make_room_for_sockets(count: int) -> None:
    """The trainer must not run out of descriptors because of ours, and the usual limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 4 * count <= soft:
        return
    if hard < 1024 + count:
        raise StorageError(f"it needs {count} sockets, and may open only {hard} files (ulimit -n)")
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, soft + count), hard))
