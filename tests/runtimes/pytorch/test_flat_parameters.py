"""FSDP1 and DeepSpeed's ZeRO load a Hugging Face folder, save, and resume on another number of ranks."""

import os
from importlib import import_module

import pytest
import torch
from torch import distributed, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from mindformers_ckpt import Checkpointer, load_hf_checkpoint, open_checkpoint
from tests.runtimes.pytorch.hugging_face import build
from tests.runtimes.pytorch.processes import on_ranks

pytestmark = pytest.mark.slow

KINDS = {"FSDP1": ["flat", "original"], "deepspeed": ["zero 3", "zero 3 bf16", "zero 3 offloaded", "zero 2", "zero 1"]}


def adam(weights):
    return torch.optim.AdamW(weights, lr=0.01, eps=1e-3)


def loss_of(model, step):
    tokens = torch.randint(32, (2, 6), generator=torch.Generator().manual_seed(step))
    return model(input_ids=tokens, labels=tokens).loss


def job(kind):
    """A model with other weights than the folder's, and its optimizer."""
    model = build("tied llama")
    for weight in model.parameters():
        nn.init.normal_(weight)
    if kind in KINDS["FSDP1"]:
        policy = ModuleWrapPolicy({type(model.model.layers[0])})
        options = {"auto_wrap_policy": policy, "use_orig_params": kind == "original"}
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)
        return model, adam(model.parameters())
    import deepspeed

    config = {"train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0, "bf16": {"enabled": "bf16" in kind}}
    config["zero_optimization"] = {"stage": int(kind.split()[1]), "sub_group_size": 3000, "reduce_bucket_size": 10000}
    config["zero_optimization"] |= {"stage3_param_persistence_threshold": 100, "allgather_bucket_size": 10000}
    if "offloaded" in kind:
        config["zero_optimization"]["offload_optimizer"] = {"device": "cpu", "pin_memory": False}
        config["zero_force_ds_cpu_optimizer"] = False
    engine, optimizer, *_ = deepspeed.initialize(model=model, optimizer=adam(model.parameters()), config=config)
    if kind == "zero 2":  # as under fp16, which this CPU may lack
        scaler = deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler(4.0, 1000, 1.0, 1, False)
        optimizer.loss_scaler, optimizer.dynamic_loss_scale = scaler, True
    return engine, optimizer


def train(model, optimizer, steps):
    """All ranks have the same batch, so the losses are those of one process."""
    losses = []
    for step in steps:
        loss = loss_of(model, step)
        losses.append(loss.item())
        if hasattr(model, "backward"):
            model.backward(loss)
            model.step()
        else:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return losses


def loss_scaling_of(optimizer):
    return dict(vars(optimizer.loss_scaler)) if hasattr(optimizer, "loss_scaler") else None


def run(rank, folder, kinds, steps):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(distributed.get_world_size()))
    os.environ.update(DS_ACCELERATOR="cpu", TORCHDYNAMO_DISABLE="1")
    if kinds[0] in KINDS["deepspeed"]:
        import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # which takes minutes to compile
    losses = {}
    for kind in kinds:
        model, optimizer = job(kind)
        with Checkpointer(folder / kind) as ckpt:
            if ckpt.resume(model, optimizer) is None:
                load_hf_checkpoint(folder / "hf", model, cast=True)
            losses[kind] = train(model, optimizer, steps)
            ckpt.save(steps[-1] + 1, model, optimizer).wait()
            scaling = loss_scaling_of(optimizer)
            ahead = train(model, optimizer, [7, 8])
            with torch.no_grad():
                loss_of(model, 9)  # which leaves some weights gathered
            assert ckpt.resume(model, optimizer).rng_restored
            assert loss_scaling_of(optimizer) == scaling
            again = train(model, optimizer, [7, 8])
            assert again == ahead, (kind, again, ahead)
    return losses


@pytest.mark.parametrize("library", KINDS)
def test_a_folder_is_tuned_and_resumed_on_another_size(tmp_path, library):
    if library == "deepspeed":
        pytest.importorskip("deepspeed")
    (plain := build("tied llama")).save_pretrained(tmp_path / "hf")
    right = train(plain, adam(plain.parameters()), range(6))
    first = on_ranks(2, "gloo", run, tmp_path, KINDS[library], [0, 1])[0]
    second = on_ranks(3, "gloo", run, tmp_path, KINDS[library], [2, 3])[0]
    for kind in KINDS[library]:
        whole = build("tied llama")
        with Checkpointer(tmp_path / kind) as ckpt:
            ckpt.resume(whole, optimizer := adam(whole.parameters()))
        losses = first[kind] + second[kind] + train(whole, optimizer, [4, 5])
        assert losses == pytest.approx(right, rel=1e-2 if "bf16" in kind else 1e-4), kind
        assert not open_checkpoint(tmp_path / kind).differing


def run_engine(_rank, folder):
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", DS_ACCELERATOR="cpu", TORCHDYNAMO_DISABLE="1")
    import_module("deepspeed.comm.torch").build_shm_op = lambda: None

    def engine_of(stage, accumulation=2):
        config = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": accumulation}
        config["zero_optimization"] = {"stage": stage, "reduce_bucket_size": 10000, "allgather_bucket_size": 10000}
        config["scheduler"] = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 10}}
        model = build("tied llama")
        return import_module("deepspeed").initialize(model=model, optimizer=adam(model.parameters()), config=config)[0]

    def counters(engine):
        return engine.global_steps, engine.global_samples, engine.skipped_steps, engine.micro_steps

    for stage in (0, 2):
        train(saved := engine_of(stage), None, range(6))
        saved.skipped_steps = 1
        with Checkpointer(folder / str(stage)) as ckpt:
            ckpt.save(3, saved, saved.optimizer).wait()
            ckpt.resume(fresh := engine_of(stage), fresh.optimizer, weights_only=True)
            assert counters(fresh) == (0, 0, 0, 0)
            ckpt.resume(longer := engine_of(stage, accumulation=4), longer)
            assert counters(longer) == (3, 12, 1, 12)
            ckpt.resume(fresh, fresh.optimizer)
        assert counters(fresh) == counters(saved) == (3, 12, 1, 6)
        assert train(fresh, None, range(6, 12)) == train(saved, None, range(6, 12))


def test_the_engines_counters_and_its_own_schedule_carry_on(tmp_path):
    pytest.importorskip("deepspeed")
    on_ranks(1, "gloo", run_engine, tmp_path)
