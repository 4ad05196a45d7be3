"""Mends what would keep an older PyTorch from training on CPU ranks, or from training twice alike."""

from types import SimpleNamespace

import torch
from torch import distributed
from torch.distributed.pipelining import PipelineStage, schedules

_original_all_reduce = distributed.all_reduce


def mend_pytorch():
    if torch.__version__ < "2.8":
        schedules._batch_p2p = _wait_for_every_request
        distributed.all_reduce = _all_reduce
        torch.cpu.Stream.record_event = lambda _: torch.cpu.Event()  # HSDP asserts that it gets one
    if infer_shapes := getattr(PipelineStage, "_shape_inference", None):
        # A process's first step runs the stage once more to find its shapes, and dropout then draws numbers.
        PipelineStage._shape_inference = torch.random.fork_rng(devices=[])(infer_shapes)


def _all_reduce(tensor, op=distributed.ReduceOp.SUM, group=None, async_op=False):
    """HSDP asks for an average, which gloo lacks under PyTorch 2.7."""
    if op != distributed.ReduceOp.AVG:
        return _original_all_reduce(tensor, op, group, async_op)
    return _original_all_reduce(tensor.div_(distributed.get_world_size(group)), group=group, async_op=async_op)


def _wait_for_every_request(operations, desc=None):
    """PyTorch 2.7 waits only for a batch's last request. NCCL gives just one, but gloo then hangs."""
    requests = distributed.batch_isend_irecv(operations) if operations else None
    return requests and SimpleNamespace(wait=lambda: [request.wait() for request in requests])
