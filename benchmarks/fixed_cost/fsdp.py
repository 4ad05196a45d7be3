"""A deep, narrow Llama with AdamW under FSDP2, on two ranks over gloo.

The contenders take turns at one model. A time is that of the slower rank. A resume is into an optimizer that has no
state yet, with the files in the page cache, and is checked against what was saved.
"""

import gc
import json
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.checkouts import Checkout
from benchmarks.contenders.measuring import report

RANKS = 2
ROUNDS = 7
SAVES_IN_A_TURN = 3
DCP_ROUNDS = 2  # it takes seconds


def llama(layers):
    widths = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    torch.manual_seed(0)
    model, mesh = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, **widths)), init_device_mesh("cpu", (RANKS,))
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    model(torch.arange(8)[None], labels=torch.arange(8)[None]).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def local_tensors(model, optimizer):
    state = [one for weight in model.parameters() for _, one in sorted(optimizer.state[weight].items())]
    return [getattr(one, "_local_tensor", one).detach() for one in (*model.parameters(), *state)]


def timed(action):
    dist.barrier()
    start = time.perf_counter()
    action()
    seconds = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


class Ours:
    rounds = ROUNDS

    def __init__(self, checkout, folder, model, optimizer):
        self.turn, self._state, self._step = Checkout(checkout).in_use, (model, optimizer), 0
        with self.turn() as library:
            self._folder, self._library = folder, library
            self._saving = library.Checkpointer(folder, overlap=True, keep_last=1)

    def start_save(self):
        self._step += 1
        self._saving.save(self._step, *self._state)
        self._saving.fence()

    def wait(self):
        self._saving.wait()

    def time_resume(self):
        """With a new Checkpointer, as after a restart."""
        with self._library.Checkpointer(f"{self._folder}-resumed", overlap=True) as restarted:
            return timed(lambda: restarted.resume(*self._state, path=self._folder))

    def close(self):
        self._saving.close()


class Dcp:
    """With a reused stager and a cached plan, and on a group of its own, as its documentation advises."""

    rounds, turn = DCP_ROUNDS, nullcontext

    def __init__(self, folder, model, optimizer):
        self._folder, self._state, self._step = folder, (model, optimizer), 0
        staging = dcp.staging.StagingOptions(False, False, use_async_staging=False, use_non_blocking_copy=False)
        self._options = {
            "async_stager": dcp.staging.DefaultStager(staging),
            "planner": dcp.DefaultSavePlanner(enable_plan_caching=True),
            "process_group": dist.new_group(),
        }

    def start_save(self):
        self._step += 1
        self._pending = dcp.async_save(
            self._state_dict(), checkpoint_id=self._folder / str(self._step), **self._options
        )

    def wait(self):
        self._pending.result()

    def time_resume(self):
        return timed(self._resume)

    def close(self):
        self._options["async_stager"].close()

    def _resume(self):
        dcp.load(state := self._state_dict(), checkpoint_id=self._folder / str(self._step))
        set_state_dict(*self._state, model_state_dict=state["model"], optim_state_dict=state["optimizer"])

    def _state_dict(self):
        return dict(zip(("model", "optimizer"), get_state_dict(*self._state), strict=True))


def take_turn(contender, model, optimizer, results):
    for _ in range(SAVES_IN_A_TURN if isinstance(contender, Ours) else 1):
        results["stall"].append(timed(contender.start_save))
        contender.wait()
    expected = [one.clone() for one in local_tensors(model, optimizer)]
    torch._foreach_zero_(local_tensors(model, optimizer))
    optimizer.state.clear()
    gc.collect()
    results["resume"].append(contender.time_resume())
    resumed = local_tensors(model, optimizer)
    assert len(resumed) == len(expected) and all(map(torch.equal, resumed, expected))


def run(rank, folder, layers, checkouts, with_dcp):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=RANKS)
    model, optimizer = llama(layers)
    contenders = {name: Ours(path, folder / name, model, optimizer) for name, path in checkouts.items()}
    if with_dcp:
        contenders["DCP"] = Dcp(folder / "dcp", model, optimizer)
    results = {name: defaultdict(list) for name in contenders}
    for number in range(ROUNDS):
        for name, contender in contenders.items():
            with contender.turn():
                if number == 0:
                    results[name]["first_stall"].append(timed(contender.start_save))
                    contender.wait()
                if number < contender.rounds:
                    take_turn(contender, model, optimizer, results[name])
    for contender in contenders.values():
        with contender.turn():
            contender.close()
    if rank == 0:
        report(results)
    dist.destroy_process_group()


if __name__ == "__main__":
    arguments = json.loads(sys.argv[1])
    with tempfile.TemporaryDirectory(prefix="bench-", dir=arguments["folder"]) as scratch:
        given = Path(scratch), arguments["layers"], arguments["checkouts"], arguments["with_dcp"]
        torch.multiprocessing.start_processes(run, given, nprocs=RANKS, start_method="fork")
