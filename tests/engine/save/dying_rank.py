"""Under msrun: rank 1 is killed between two of its files."""

import os
import signal
import sys
from pathlib import Path

from mindspore import communication

from mindformers_ckpt import Checkpointer, SaveFailedError
from tests.support.disks import WatchedDisk
from tests.support.steps import save


class FatalDisk(WatchedDisk):
    is_armed = False

    def around(self, call, path, carry_out, *arguments):
        if self.is_armed and call == "create" and "-opt-" in path.name:
            os.kill(os.getpid(), signal.SIGKILL)
        return carry_out()


if __name__ == "__main__":
    communication.init("mccl")
    root, rank, disk = Path(sys.argv[1]), communication.get_rank(), FatalDisk()
    with Checkpointer(root, keep_last=1, timeout=5, store=disk) as ckpt:
        save(ckpt, 10).wait()
        disk.is_armed = rank == 1
        try:
            save(ckpt, 20).wait()
        except SaveFailedError as error:
            (root.parent / f"draft-{rank}").write_text(str(error))
            (root.parent / f"draft-{rank}").rename(root.parent / f"told-{rank}")
