"""Carrying on from what PyTorch and Transformers have written."""

from functools import partial

import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from benchmarks.interfaces.hooks import load_with_dcp, save_with_dcp
from benchmarks.interfaces.measuring import Row, mfckpt, seconds_to_load, seconds_to_write, start_callback, trained
from mindformers_ckpt import load_checkpoint


def load_file_with_torch(path, model, optimizer):
    state = torch.load(path, mmap=True)
    model.load_state_dict(state["model"])
    _own_moments(optimizer, state["optimizer"])


def load_as_trainer(folder, model, optimizer):
    model.load_state_dict(load_file(folder / "model.safetensors"))
    _own_moments(optimizer, torch.load(folder / "optimizer.pt", mmap=True))


def _own_moments(optimizer, state):
    """A load counts once the bytes are in the process's own memory, and not only mapped."""
    state["state"] = {key: {name: one.clone() for name, one in own.items()} for key, own in state["state"].items()}
    optimizer.load_state_dict(state)


def convert_with_dcp(folder, out):
    out.mkdir()
    dcp_to_torch_save(folder, out / "whole.pt")


def rows(size, scratch):
    optimizer = trained(model := size.model())
    folder, file, trainers = scratch / "dcp/step-1", scratch / "file/state.pt", scratch / "trainer/checkpoint-1"
    save_with_dcp(folder, model, optimizer)
    file.parent.mkdir()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 1}, file)
    model.save_pretrained(trainers)
    torch.save(optimizer.state_dict(), trainers / "optimizer.pt")
    (trainers / "trainer_state.json").write_text('{"global_step": 1}')
    for kind, path, peer, load in (
        ("DCP folder", folder, "DCP", load_with_dcp),
        ("`torch.save` file", file, "`torch.load`", load_file_with_torch),
        ("Trainer's folder", trainers, "safetensors, `torch.load`", load_as_trainer),
    ):
        timed = partial(seconds_to_load, folder=path.parent, model=model, optimizer=optimizer)
        theirs = timed(partial(load, path, model, optimizer))
        yield Row(f"{kind}, API", peer, timed(partial(load_checkpoint, path, model, optimizer)), theirs)
        start = partial(start_callback, model, optimizer, load_path=path, enable_save=False)
        yield Row(f"{kind}, callback", peer, timed(start), theirs)
    out = scratch / "out"
    ours = seconds_to_write(partial(mfckpt, "reshard", folder, out), out)
    theirs = seconds_to_write(partial(convert_with_dcp, folder, out), out)
    yield Row("DCP folder, `mfckpt reshard`", "`dcp_to_torch_save`", ours, theirs)
