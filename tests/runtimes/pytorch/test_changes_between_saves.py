"""However a job changes between two saves, the second stores what a new Checkpointer would."""

import gc
import random
import weakref

import numpy as np
import pytest
import torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard

from mindformers_ckpt import Checkpointer, CheckpointError, open_checkpoint
from mindformers_ckpt.runtimes.pytorch import guards, modules
from mindformers_ckpt.runtimes.pytorch.modules import is_renamed
from mindformers_ckpt.runtimes.state_builder import StateBuilder
from tests.runtimes.pytorch import changes
from tests.runtimes.pytorch.changes import CHANGES, ON_A_MESH, Job
from tests.runtimes.pytorch.processes import on_ranks


def outcome(ckpt, step, job):
    """The error of a save, or its shards and all that it has stored."""
    try:
        source = open_checkpoint(ckpt.save(step, job.model, job.optimizer).wait())
    except CheckpointError as error:
        return repr(error)
    values = {name: source.read(name, rank=ckpt.group.rank).tobytes() for name in source.tensors}
    return ckpt._builder.state(job.model, job.optimizer).shards, source.job, values, source.extra_blobs()


def compare_with_state_dict(layout, values, job):
    def stored(tensor):
        whole = tensor.detach().full_tensor() if hasattr(tensor, "_spec") else tensor.detach()
        return whole.numpy().tobytes()

    expected = {name: one for name, one in job.model.state_dict().items() if torch.is_tensor(one)}
    for name, weight in job.model.named_parameters(remove_duplicate=False) if job.optimizer else ():
        if any(weight is one for group in job.optimizer.param_groups for one in group["params"]):
            state = job.optimizer.state.get(weight, {})
            expected |= {f"{key}.{name}": one for key, one in state.items() if torch.is_tensor(one)}
    for marked in (tensor for tensor in layout.tensors if tensor.packing):  # which is read without its padding
        expected.pop(marked.name, None)
    assert {name: values[name] for name in expected} == {name: stored(one) for name, one in expected.items()}


def check(folder, sequence, seed, mesh=None):
    """Return how many of the changes were made. A sequence ends at a job that cannot be saved or changed so."""
    job, chance = Job(mesh), random.Random(seed)
    with Checkpointer(folder / "kept") as kept:
        kept.prepare(job.model, job.optimizer)
        for step, change in enumerate(sequence):
            try:
                change(job, chance)
            except (AttributeError, KeyError, IndexError, RuntimeError, TypeError, ValueError, CheckpointError):
                return step
            found = outcome(kept, step, job)
            with Checkpointer(folder / f"new {step}") as new:
                assert found == outcome(new, step, job), (seed, change.__name__)
            if isinstance(found, str):
                return step + 1
            if not is_renamed(job.model) and change is not changes.reverse_the_ranks:
                compare_with_state_dict(*found[1:3], job)
    return len(sequence)


@pytest.mark.parametrize("has_compilers_check", [True, False])
def test_each_change_is_seen(tmp_path, monkeypatch, has_compilers_check):
    assert guards._HAS_COMPILERS_CHECK
    monkeypatch.setattr(guards, "_HAS_COMPILERS_CHECK", has_compilers_check)
    for seed, change in enumerate(CHANGES):
        assert check(tmp_path / change.__name__, [change], seed) == 1, change.__name__
    assert check(tmp_path / "tie and untie", [changes.tie, changes.untie], 0) == 2


def test_sequences_of_changes_are_seen(tmp_path):
    made = [check(tmp_path / str(seed), random.Random(seed).choices(CHANGES, k=6), seed) for seed in range(25)]
    assert sum(made) > 60


def change_dtensors(_, folder):
    mesh = distributed.init_device_mesh("cpu", (2,))
    for seed, change in enumerate([*ON_A_MESH, changes.transpose_a_storage, changes.cast_all, changes.tie]):
        assert check(folder / change.__name__, [change], seed, mesh) == 1, change.__name__
    usable = [one for one in ON_A_MESH if one is not changes.reverse_the_ranks] + [changes.train, changes.add_a_group]
    for seed in range(6):
        check(folder / str(seed), random.Random(seed).choices(usable, k=4), seed, mesh)

    model = fully_shard(nn.Sequential(nn.Linear(4, 4)), mesh=mesh)
    with Checkpointer(folder / "fsdp") as ckpt:
        ckpt.save(1, model).wait()
        model.unshard()
        saved = open_checkpoint(ckpt.save(2, model).wait())
    assert saved.fragments("0.weight") == (2, 1)
    assert np.array_equal(saved.read("0.weight"), model[0].weight.detach().full_tensor().numpy())


def test_changes_to_dtensors_are_seen(tmp_path):
    on_ranks(2, "gloo", change_dtensors, tmp_path)


def test_an_unchanged_job_is_walked_once(monkeypatch):
    job, builder, walks, walk = Job(), StateBuilder(0), [], modules.walk
    monkeypatch.setattr(modules, "walk", lambda *given, **options: walks.append(1) or walk(*given, **options))
    for change in (changes.train, changes.change_a_rate, changes.load_the_optimizer, changes.assign_data):
        builder.state(job.model, job.optimizer)
        change(job, random.Random(0))
    builder.state(job.model, job.optimizer)
    assert len(walks) == 1


def test_a_stage_may_begin_with_no_tensors():
    stage, builder = nn.Sequential(nn.ReLU()), StateBuilder(0)
    assert not builder.state(stage).shards and not builder.state(stage).shards
    stage.register_buffer("count", torch.zeros(()))
    assert [shard.name for shard in builder.state(stage).shards] == ["count"]


def test_a_checkpointer_keeps_nothing_of_a_job_alive(tmp_path):
    job = Job()
    changes.parametrize(job, None)  # which gives a Module a class that refers to it
    with Checkpointer(tmp_path) as ckpt:
        for step in (1, 2):
            ckpt.save(step, job.model, job.optimizer).wait()
        state = [one for own in job.optimizer.state.values() for one in own.values()]
        objects = [job.optimizer, *job.model.modules(), *job.model.parameters(), *job.model.buffers(), *state]
        references = list(map(weakref.ref, objects))
        del job, state, objects
        gc.collect()
        assert not [one() for one in references if one() is not None]
