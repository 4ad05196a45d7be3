"""`pytorch_model.bin` folders, and the checkpoints of a stock Trainer."""

import json

import peft
import pytest
import torch
import transformers

from mindformers_ckpt import load_checkpoint, offline, open_checkpoint
from tests.runtimes.pytorch.models import assert_same, resume

SIZES = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 4, "num_key_value_heads": 2}


def llama(**more):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **more))


def with_lora():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        base = llama()
    return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))


@pytest.mark.parametrize("shards", [1, 2])
def test_a_bin_folder(shards, tmp_path):
    saved, fresh = llama(tie_word_embeddings=True), llama(tie_word_embeddings=True)
    saved.config.save_pretrained(tmp_path)
    weights = saved.state_dict()
    files = {name: f"pytorch_model-{n % 2 + 1:05}-of-00002.bin" for n, name in enumerate(weights)}
    if shards == 1:
        files = dict.fromkeys(weights, "pytorch_model.bin")
    else:
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    for file in set(files.values()):
        torch.save({name: tensor for name, tensor in weights.items() if files[name] == file}, tmp_path / file)
    load_checkpoint(tmp_path, fresh)
    assert_same(fresh.state_dict(), weights)
    assert offline.verify(tmp_path).ok


def test_a_bin_adapter(tmp_path):
    saved, fresh = with_lora(), with_lora()
    saved.save_pretrained(tmp_path, safe_serialization=False)
    load_checkpoint(tmp_path, fresh, strict=False)
    assert_same(fresh.state_dict(), saved.state_dict())


@pytest.mark.parametrize(
    "build",
    [
        llama,
        lambda: llama(tie_word_embeddings=True),
        lambda: transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**SIZES, **EXPERTS)),
        with_lora,
    ],
    ids=["plain", "tied", "experts", "LoRA"],
)
def test_a_trainers_checkpoint(build, root, tmp_path):
    def trainer():
        arguments = transformers.TrainingArguments(
            tmp_path / "theirs", max_steps=2, save_steps=1, learning_rate=0.1, use_cpu=True, report_to=[]
        )
        rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (16, 4))]
        return transformers.Trainer(build(), arguments, train_dataset=rows)

    saved, fresh = trainer(), trainer()
    torch.nn.init.normal_(next(weight for weight in fresh.model.parameters() if weight.requires_grad))
    saved.train()
    fresh.create_optimizer_and_scheduler(2)
    extra, strict = {"scheduler": fresh.lr_scheduler}, build is not with_lora
    report = resume(root, fresh.model, fresh.optimizer, extra=extra, path=tmp_path / "theirs", strict=strict)
    assert (report.step, report.extra["trainer"]["global_step"], fresh.lr_scheduler.last_epoch) == (2, 2, 2)
    assert_same(fresh.model.state_dict(), saved.model.state_dict())
    assert_same(fresh.optimizer.state_dict()["state"], saved.optimizer.state_dict()["state"])

    reader, listed = open_checkpoint(tmp_path / "theirs/checkpoint-1"), offline.list_steps(tmp_path / "theirs")
    assert (reader.step, reader.has_optimizer) == (1, True)
    assert [(step.step, step.has_optimizer) for step in listed.steps] == [(1, True), (2, True)]
    assert offline.inspect(reader.path).step == 1
    assert offline.verify(reader.path).ok
    (reader.path / "optimizer.pt").write_bytes(b"PK\3\4")
    assert not offline.verify(reader.path).ok
