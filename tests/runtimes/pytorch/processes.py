"""Calls in fresh processes, which have opened no card and no process group. Each costs only a fork."""

import multiprocessing
import os
import tempfile
import traceback
from multiprocessing.connection import wait

import torch
from torch import distributed

_PATIENCE_SECONDS = 600

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp", "pytest", "mindformers_ckpt.checkpointer"])


def in_fresh_process(function, *arguments):
    """Return what a module-level function returns."""
    return _run_all([(function, arguments)])[0]


def on_ranks(count, backend, function, *arguments, binds_card=False):
    """Return each rank's `function(rank, *arguments)`. With `binds_card`, the default group gets a `device_id`."""
    with tempfile.TemporaryDirectory() as folder:
        group = {"backend": backend, "init_method": f"file://{folder}/store", "world_size": count}
        return _run_all([(_as_rank, (rank, group, binds_card, function, arguments)) for rank in range(count)])


def _as_rank(rank, group, binds_card, function, arguments):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    distributed.init_process_group(**group, rank=rank, device_id=torch.device("cuda", rank) if binds_card else None)
    return function(rank, *arguments)


def _answer(pipe, function, arguments):
    torch.set_num_threads(1)
    try:
        pipe.send((function(*arguments), None))
    except BaseException:
        pipe.send((None, traceback.format_exc()))
    pipe.recv()  # the other ranks may still need this one


def _run_all(calls):
    """The first failure ends all the processes."""
    processes, answers = {}, {}
    try:
        for function, arguments in calls:
            ours, theirs = _context.Pipe()
            processes[ours] = _context.Process(target=_answer, args=(theirs, function, arguments))
            processes[ours].start()
            theirs.close()
        while waiting := [pipe for pipe in processes if pipe not in answers]:
            ready = wait(waiting, _PATIENCE_SECONDS)
            assert ready, "a process hangs"
            try:
                answers[ready[0]], failure = ready[0].recv()
            except EOFError:
                processes[ready[0]].join()
                failure = f"a process has died, with exit code {processes[ready[0]].exitcode}"
            assert not failure, failure
    finally:
        for process in processes.values():
            process.kill()
            process.join()
    return [answers[pipe] for pipe in processes]
