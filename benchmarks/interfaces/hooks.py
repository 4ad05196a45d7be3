"""A model whose layers have `state_dict` hooks and extra state, and a job with a hook for its commits."""

from functools import partial

import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

from benchmarks.interfaces.measuring import Row, seconds_of, seconds_to_load, start_callback, trained
from mindformers_ckpt import Checkpointer


class Counter(nn.Module):
    count = 0

    def get_extra_state(self):
        return self.count

    def set_extra_state(self, state):
        self.count = state


def _publish(_module, state, prefix, _metadata):
    state[f"{prefix}gain"] = state.pop(f"{prefix}weight")


def _take_back(_module, state, prefix, *_):
    state[f"{prefix}weight"] = state.pop(f"{prefix}gain")


def with_hooks(model):
    for layer in model.model.layers:
        layer.counter = Counter()
        layer.input_layernorm.register_state_dict_post_hook(_publish)
        layer.input_layernorm.register_load_state_dict_pre_hook(_take_back)
    return model


def _state_for_dcp(model, optimizer):
    """DCP's own `get_state_dict` fails on a hook that renames."""
    return {"model": model.state_dict(), "optimizer": get_optimizer_state_dict(model, optimizer)}


def save_with_dcp(folder, model, optimizer):
    dcp.save(_state_for_dcp(model, optimizer), storage_writer=dcp.FileSystemWriter(folder, thread_count=2))


def load_with_dcp(folder, model, optimizer):
    dcp.load(state := _state_for_dcp(model, optimizer), checkpoint_id=folder)
    model.load_state_dict(state["model"])
    set_optimizer_state_dict(model, optimizer, state["optimizer"])


def rows(size, scratch):
    model, root, folder, commits = with_hooks(size.model()), scratch / "ours", scratch / "dcp", []
    optimizer = trained(model)
    theirs = seconds_of(partial(save_with_dcp, folder, model, optimizer))
    with Checkpointer(root, keep_last=1, on_commit=commits.append) as ckpt:
        ours = seconds_of(lambda: ckpt.save(1, model, optimizer, blocking=True))
    yield Row("save, API", "DCP", ours, theirs)

    options = {"save_path": root, "auto_resume": True, "save_max": 1, "save_interleaved_steps": 1}
    callback, state = start_callback(model, optimizer, **options, on_commit=commits.append)

    def end_step():
        state.global_step += 1
        callback.on_step_end(None, state, model=model, optimizer=optimizer)

    yield Row("save, callback", "DCP", seconds_of(end_step), theirs)
    callback.close()
    assert commits[-1].step == state.global_step

    def resume():
        with Checkpointer(root) as ckpt:
            ckpt.resume(model, optimizer)

    theirs = seconds_to_load(partial(load_with_dcp, folder, model, optimizer), folder, model, optimizer)
    yield Row("resume, API", "DCP", seconds_to_load(resume, root, model, optimizer), theirs)
    ours = seconds_to_load(lambda: start_callback(model, optimizer, **options)[0].close(), root, model, optimizer)
    yield Row("resume, callback", "DCP", ours, theirs)
