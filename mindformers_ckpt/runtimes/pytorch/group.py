"""PyTorch's collectives, on the default process group or on some of its ranks."""

from collections import deque
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import distributed

from mindformers_ckpt.engine.group import FrameworkGroup
from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.runtimes.pytorch.device_copies import working_on
from mindformers_ckpt.runtimes.pytorch.device_lookup import default_card

_MESSAGE_WORDS = 8 << 20  # a broadcast takes 32 MB of card memory at most

# Under PyTorch 2.7, `destroy_process_group` holds the GIL while it waits for gloo's threads. It hangs if one of them
# has the last reference to a tensor, since it needs the GIL to free that.
_latest_sums: deque[Any] = deque(maxlen=2)


class PyTorchGroup:
    """Numbers its ranks in the job's order, whichever order a mesh gives them."""

    def __init__(self, given: FrameworkGroup | None = None) -> None:
        # None stands for the default group, which a job may destroy and make again.
        self._axes = [(group, _ranks_of(group)) for group in (given.axes if given else [None])]
        self._members = sorted((given and given.mesh_ranks) or self._axes[0][1])
        self.rank = self._members.index(distributed.get_rank())
        self.size = len(self._members)
        self.job_ranks = tuple(self._members) if self.size < distributed.get_world_size() else None

    @property
    def is_connected(self) -> bool:
        return bool(distributed.is_initialized())

    def all_reduce(self, values: Array) -> Array:
        with working_on(self._device):
            tensor = torch.tensor(values, device=self._device)
            if tensor.is_cpu:
                _latest_sums.append(tensor)
            for group, _ in self._axes:
                distributed.all_reduce(tensor, group=group)
            summed: Array = tensor.cpu().numpy()
        return summed

    def broadcast(self, values: Array, source: int, ranks: Sequence[int]) -> None:
        """Ranks pass the values on in pairs, doubling their number each round. That needs no group of their own."""
        order = [self._members[rank] for rank in (source, *(rank for rank in ranks if rank != source))]
        with working_on(self._device):
            for on_host in torch.from_numpy(values).split(_MESSAGE_WORDS):
                self._pass_on(on_host, order)

    @cached_property
    def _device(self) -> Any:
        """The CPU if the group has a backend for it, as with gloo, since a collective there waits for no kernel."""
        configs = [distributed.get_backend_config(group) for group, _ in self._axes]
        if not (card_only := [config for config in configs if "cpu:" not in config]):
            return torch.device("cpu")
        kind = card_only[0].partition(":")[0]
        return default_card(self._axes[0][0]) or torch.device(kind, torch.get_device_module(kind).current_device())

    def _pass_on(self, on_host: Any, order: Sequence[int]) -> None:
        place = order.index(self._members[self.rank])
        needs_room = place > 0 and self._device.type != "cpu"
        tensor = torch.empty_like(on_host, device=self._device) if needs_room else on_host.to(self._device)
        for informed in (1 << turn for turn in range((len(order) - 1).bit_length())):
            if place < informed and place + informed < len(order):
                self._exchange(distributed.isend, tensor, order[place + informed])
            elif informed <= place < 2 * informed:
                self._exchange(distributed.irecv, tensor, order[place - informed])
        if needs_room:
            on_host.copy_(tensor)

    def _exchange(self, operation: Any, tensor: torch.Tensor, peer: int) -> None:
        """Outside a batch, NCCL makes a communicator for the pair. Only peers on no common axis need that."""
        if common := [group for group, ranks in self._axes if peer in ranks]:
            requests = distributed.batch_isend_irecv([distributed.P2POp(operation, tensor, peer, common[0])])
        else:
            requests = [operation(tensor, peer)]
        for request in requests:
            request.wait()


def _ranks_of(group: Any) -> Sequence[int]:
    return range(distributed.get_world_size()) if group is None else distributed.get_process_group_ranks(group)
