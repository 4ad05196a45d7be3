"""A Snapshot on its own, and interrupts at each line of the code that fills it."""

import sys
from contextlib import closing, contextmanager
from itertools import count

from mindformers_ckpt import SingleProcess
from mindformers_ckpt.engine.save.plan import Description, RankPlan, merge_ranks
from mindformers_ckpt.engine.save.snapshot import Snapshot
from mindformers_ckpt.layout.balancing import assign_writers
from mindformers_ckpt.runtimes.state_builder import StateBuilder
from mindformers_ckpt.threads import Pool

_COPYING_FILES = tuple(
    f"/{name}.py"
    for name in (
        *("save/snapshot", "mindspore/transfer", "mindspore/device_copies", "mindspore/device_overlap"),
        *("mindspore/device_formats", "host/cann_overlap"),
        *("host/memory", "host/transfer", "host/overlap", "host/write_watch", "mindformers_ckpt/threads"),
    )
)


@contextmanager
def snapshot_of(weights):
    state = StateBuilder(0).state(weights)
    job = merge_ranks(SingleProcess(), Description(state.shards).blobs)
    with closing(Pool("write")) as helper:
        yield Snapshot(RankPlan(assign_writers(job), 0, state.shards), state.transfer, helper, 64 << 10), state


def interrupted_at_each_line(call):
    """Runs `call` again and again, and pauses each time that it has been interrupted, one line later than before."""
    for line in count():
        passed = count()

        def trace(frame, event, _, line=line, passed=passed):
            if not frame.f_code.co_filename.endswith(_COPYING_FILES):
                return None
            if event == "line" and next(passed) == line:
                raise KeyboardInterrupt
            return trace

        sys.settrace(trace)
        try:
            call()
        except KeyboardInterrupt:
            pass
        else:
            assert line > 10
            return
        finally:
            sys.settrace(None)
        yield line
