"""PyTorch's collectives, all on the default process group."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import distributed

from mindformers_ckpt.layout.dtypes import Array


class PyTorchGroup:
    def __init__(self) -> None:
        self.rank: int = distributed.get_rank()
        self.size: int = distributed.get_world_size()

    @property
    def is_connected(self) -> bool:
        return bool(distributed.is_initialized())

    def all_reduce(self, values: Array) -> Array:
        tensor = torch.tensor(values, device=_device())
        distributed.all_reduce(tensor)
        summed: Array = tensor.cpu().numpy()
        return summed

    def broadcast(self, values: Array, source: int, ranks: Sequence[int]) -> None:
        """Ranks pass the values on in pairs, doubling their number each round. That needs no group of their own."""
        order = [source, *(rank for rank in ranks if rank != source)]
        place, on_host = order.index(self.rank), torch.from_numpy(values)
        tensor = on_host.to(_device())
        for informed in (1 << turn for turn in range((len(order) - 1).bit_length())):
            if place < informed and place + informed < len(order):
                _exchange(distributed.isend, tensor, order[place + informed])
            elif informed <= place < 2 * informed:
                _exchange(distributed.irecv, tensor, order[place - informed])
        on_host.copy_(tensor)


def _exchange(operation: Any, tensor: Any, peer: int) -> None:
    # Outside a batch, NCCL would make a communicator for each pair of ranks.
    for request in distributed.batch_isend_irecv([distributed.P2POp(operation, tensor, peer)]):
        request.wait()


def _device() -> Any:
    """The CPU if the group has a backend for it, as with gloo, since a collective there waits for no kernel."""
    kinds = [entry.partition(":")[0] for entry in distributed.get_backend_config().split(",")]
    return torch.device("cpu" if "cpu" in kinds else kinds[0])
