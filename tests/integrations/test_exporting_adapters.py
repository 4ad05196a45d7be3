"""A PEFT run in Transformers' Trainer saves its adapters and records no base. Logits judge its exports."""

import peft
import pytest
import torch
import transformers

from mindformers_ckpt import (
    Checkpointer,
    InvalidArgumentError,
    MismatchError,
    UnsupportedFormatError,
    export_adapter,
    export_hf,
)
from mindformers_ckpt.integrations.adapters import Adapters
from tests.integrations.trainer_job import SIZES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TOKENS = torch.tensor([[3, 17, 42, 9]])
CASES = {
    "plain": {},
    "DoRA": {"use_dora": True},
    "a tied embedding trained apart": {"modules_to_save": ["embed_tokens"]},
    "a tied head trained apart": {"modules_to_save": ["lm_head"]},
    "both kept tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "an adapter on the embedding": {"target_modules": ["embed_tokens"]},
    "all biases": {"bias": "all"},
}


@pytest.fixture(autouse=True)
def base(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES, tie_word_embeddings=True, attention_bias=True)
    transformers.LlamaForCausalLM(config).save_pretrained("base")


def load(folder, vocabulary=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.resize_token_embeddings(vocabulary, mean_resizing=False)
    return model


def train_and_save(vocabulary=None, **options):
    config = peft.LoraConfig(**{"r": 2, "lora_alpha": 6, "target_modules": ["q_proj"]} | options)
    return perturb_and_save(peft.get_peft_model(load("base", vocabulary), config))


def perturb_and_save(model):
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += torch.randn_like(weight) / 10
    with Checkpointer("run") as ckpt:
        ckpt.save(1, Adapters(model))
    return model(TOKENS).logits


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("named_base", [None, "base"])
def test_both_exports_give_the_trained_logits(case, named_base):
    logits = train_and_save(**CASES[case])
    export_adapter("run", "adapter", config_from="base", base=named_base)
    export_hf("run", "merged", config_from="base", base=named_base, merge_lora=True)
    torch.testing.assert_close(peft.PeftModel.from_pretrained(load("base"), "adapter")(TOKENS).logits, logits)
    torch.testing.assert_close(load("merged")(TOKENS).logits, logits)


def test_added_tokens_are_merged():
    logits = train_and_save(vocabulary=SIZES["vocab_size"] + 4)
    export_hf("run", "merged", config_from="base", merge_lora=True)
    torch.testing.assert_close(load("merged")(TOKENS).logits, logits)


def test_each_adapter_is_exported_with_its_own_scale():
    options = {"r": 2, "target_modules": ["q_proj"], "init_lora_weights": False}
    model = peft.get_peft_model(load("base"), peft.LoraConfig(lora_alpha=2, **options))
    model.add_adapter("other", peft.LoraConfig(lora_alpha=64, **options))
    with Checkpointer("run") as ckpt:
        ckpt.save(1, Adapters(model))
    export_adapter("run", "adapter", config_from="base", adapter="other")
    export_hf("run", "merged", config_from="base", adapter="other", merge_lora=True)
    model.set_adapter("other")
    for exported in (peft.PeftModel.from_pretrained(load("base"), "adapter"), load("merged")):
        torch.testing.assert_close(exported(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize(
    "config",
    [
        peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
        peft.LoHaConfig(r=2, target_modules=["q_proj"]),
        peft.LoraConfig(r=2, target_modules=["q_proj"], lora_bias=True),
        peft.LNTuningConfig(target_modules=["input_layernorm"]),
    ],
    ids=["IA3", "LoHa", "lora_bias", "LN tuning"],
)
def test_other_methods_export_as_adapters(config):
    logits = perturb_and_save(peft.get_peft_model(load("base"), config))
    export_adapter("run", "adapter", config_from="base")
    torch.testing.assert_close(peft.PeftModel.from_pretrained(load("base"), "adapter")(TOKENS).logits, logits)


def test_a_folder_without_weights_needs_the_base_beside_it():
    logits = train_and_save()
    transformers.AutoConfig.from_pretrained("base").save_pretrained("config")
    with pytest.raises(MismatchError, match="trained on as `base`"):
        export_hf("run", "merged", config_from="config", merge_lora=True)
    export_hf("run", "merged", config_from="config", base="base", merge_lora=True)
    torch.testing.assert_close(load("merged")(TOKENS).logits, logits)


def test_adapters_that_peft_has_merged_are_not_saved():
    model = peft.get_peft_model(load("base"), peft.LoraConfig(target_modules=["q_proj"]))
    model.merge_adapter()
    with Checkpointer("run") as ckpt, pytest.raises(InvalidArgumentError, match="unmerge_adapter"):
        ckpt.save(1, Adapters(model))


def test_a_plain_mapping_of_adapters_is_merged_too():
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(load("base"), config)
    with Checkpointer("run") as ckpt:
        ckpt.save(1, dict(Adapters(model)), extra={"lora_config": {"lora_alpha": 6}})
    export_hf("run", "merged", config_from="base", merge_lora=True)
    torch.testing.assert_close(load("merged")(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize("initialisation", ["pissa", "olora"])
def test_adapters_on_a_changed_base_are_refused(initialisation):
    train_and_save(init_lora_weights=initialisation)
    with pytest.raises(UnsupportedFormatError, match="changed the weights under them"):
        export_adapter("run", "adapter", config_from="base")
    with pytest.raises(UnsupportedFormatError, match="changed the weights under them"):
        export_hf("run", "merged", config_from="base", merge_lora=True)
