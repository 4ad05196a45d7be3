"""A `transformers` model needs no rules, in either direction."""

import pytest
import torch
import transformers

from mindformers_ckpt import Checkpointer, MismatchError, export_hf, load_hf_checkpoint
from tests.runtimes.pytorch.hugging_face import CONFIGS, OTHER_KINDS, assert_same_folder, build, build_other
from tests.runtimes.pytorch.models import assert_same, save


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_model_loads_from_its_folder_and_exports_to_one(tmp_path, kind):
    (original := build(kind)).save_pretrained(tmp_path / "hf")
    load_hf_checkpoint(tmp_path / "hf", model := build(kind, seed=1))
    assert_same(model.state_dict(), original.state_dict())
    for name, saved in {"imported": model, "never imported": original}.items():
        save(tmp_path / name, 1, saved)
        out = export_hf(tmp_path / name, tmp_path / f"{name} out", config_from=tmp_path / "hf")
        assert_same_folder(out, tmp_path / "hf")
        assert_same(transformers.AutoModelForCausalLM.from_pretrained(out).state_dict(), original.state_dict())


@pytest.mark.parametrize("kind", ["tied llama", "stacked experts"])
def test_a_model_that_has_only_a_config_exports_too(tmp_path, kind):
    (model := build(kind)).config.save_pretrained(tmp_path / "config")
    save(tmp_path / "run", 1, model)
    out = export_hf(tmp_path / "run", tmp_path / "out", config_from=tmp_path / "config")
    assert_same(transformers.AutoModelForCausalLM.from_pretrained(out).state_dict(), model.state_dict())


def test_an_export_that_would_lose_or_lack_a_weight_is_refused(tmp_path):
    (model := build("tied llama")).save_pretrained(tmp_path / "hf")
    untied = {**dict(model.named_parameters()), "lm_head.weight": torch.zeros(61, 16)}
    partial = {name: weight for name, weight in model.named_parameters() if "layers.1" not in name}
    for name, weights in {"they differ": untied, "would lack": partial}.items():
        save(tmp_path / name, 1, weights)
        with pytest.raises(MismatchError, match=name):
            export_hf(tmp_path / name, tmp_path / "out", config_from=tmp_path / "hf")


def test_a_model_that_ties_what_the_folder_has_apart_is_refused(tmp_path):
    (original := build("tied llama", tie_word_embeddings=False)).save_pretrained(tmp_path / "hf")
    with pytest.raises(MismatchError, match=r"one tensor in the model.*tie_word_embeddings=False.*`exclude`"):
        load_hf_checkpoint(tmp_path / "hf", model := build("tied llama", seed=1))
    load_hf_checkpoint(tmp_path / "hf", model, exclude="lm_head.*")
    assert torch.equal(model.lm_head.weight, original.model.embed_tokens.weight)
    load_hf_checkpoint(tmp_path / "hf", model := build("tied llama", seed=1, tie_word_embeddings=False))
    assert_same(model.state_dict(), original.state_dict())


@pytest.mark.parametrize("kind", OTHER_KINDS)
def test_other_kinds_of_model_and_their_backbones(tmp_path, kind):
    """Their folders have other names than they have in memory, or store tied tensors once."""
    (original := build_other(kind, 0)).save_pretrained(tmp_path / "hf")
    load_hf_checkpoint(tmp_path / "hf", model := build_other(kind, 1))
    assert_same(model.state_dict(), original.state_dict())
    save(tmp_path / "run", 1, original)
    assert_same_folder(export_hf(tmp_path / "run", tmp_path / "out", config_from=tmp_path / "hf"), tmp_path / "hf")

    load_hf_checkpoint(tmp_path / "hf", backbone := build_other(kind, 2).base_model)
    assert_same(backbone.state_dict(), original.base_model.state_dict())
    save(tmp_path / "bare", 1, backbone)
    assert_same_folder(export_hf(tmp_path / "bare", tmp_path / "again", config_from=tmp_path / "hf"), tmp_path / "hf")


def test_a_folder_can_be_the_base_of_a_run_that_trains_one_weight(tmp_path):
    build("qwen2").save_pretrained(tmp_path / "hf")
    model, fresh = (build("qwen2", seed).requires_grad_(False) for seed in (1, 2))
    with Checkpointer(tmp_path / "run", base=tmp_path / "hf") as ckpt:
        ckpt.resume(model, path=tmp_path / "hf", weights_only=True)
        model.model.norm.weight.requires_grad_().data += 1
        folder = ckpt.save(1, model, trainable_only=True).wait()
        ckpt.resume(fresh)
    assert_same(fresh.state_dict(), model.state_dict())
    assert sum(file.stat().st_size for file in folder.glob("*.safetensors")) < 5000
