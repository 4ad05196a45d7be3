"""Adapters go to and from PEFT, which judges them by its logits."""

import json
import warnings
from copy import deepcopy

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

from mindformers_ckpt import (
    Checkpointer,
    Conversion,
    InvalidArgumentError,
    MismatchError,
    UnsupportedFormatError,
    export_adapter,
    export_hf,
    load_checkpoint,
    load_hf_checkpoint,
    offline,
    open_checkpoint,
)
from tests.runtimes.pytorch.hugging_face import build, build_other, logits
from tests.runtimes.pytorch.models import save
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CASES = {
    "attention": ("tied llama", {"target_modules": ["q_proj", "v_proj"]}),
    "patterns": (
        "qwen2",
        {
            "target_modules": "all-linear",
            "use_rslora": True,
            "rank_pattern": {"k_proj": 3},
            "alpha_pattern": {r"layers\.1\.mlp\.up_proj": 20},
        },
    ),
    "embedding and head": ("qwen2", {"target_modules": ["embed_tokens", "lm_head"]}),
    "whole modules": ("qwen2", {"target_modules": ["o_proj"], "modules_to_save": ["lm_head", "norm"]}),
    "biases": ("qwen2", {"target_modules": ["q_proj"], "bias": "all"}),
    "transposed layers": ("a family with no table", {"target_modules": ["c_attn", "c_proj"]}),
    "beside experts": ("stacked experts", {"target_modules": ["k_proj"]}),
    "a tied head trained apart": ("tied llama", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}),
    "a tied embedding": ("tied llama", {"target_modules": ["embed_tokens"]}),
}


def wrapped(kind, options, seed=0):
    return get_peft_model(build(kind, seed), LoraConfig(r=2, lora_alpha=6, **deepcopy(options)))


def trained(folder, kind="qwen2", **options):
    """Writes the base to `hf` and the adapter to `adapter`."""
    build(kind).save_pretrained(folder / "hf")
    model = wrapped(kind, options or {"target_modules": ["q_proj", "v_proj"]})
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += torch.randn_like(weight) / 4
    model.save_pretrained(folder / "adapter")
    return model


def from_folder(folder):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    return model


def assert_alike(model, expected):
    torch.testing.assert_close(logits(model), logits(expected), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("case", CASES)
def test_an_adapter_goes_in_and_out_alone_and_merged(tmp_path, case):
    (kind, options), hf = CASES[case], tmp_path / "hf"
    expected = trained(tmp_path, kind, **options)
    assert not torch.allclose(logits(expected), logits(build(kind)), atol=1e-4)

    model = wrapped(kind, options, seed=1)
    report = load_hf_checkpoint(tmp_path / "adapter", model, base=hf)
    assert not report.missing and not report.unexpected and report.extra["lora_config"]["lora_alpha"] == 6
    assert torch.equal(logits(model), logits(expected))
    with Checkpointer(tmp_path / "small", base=hf) as ckpt:
        ckpt.save(1, model, trainable_only=True)
        ckpt.resume(resumed := wrapped(kind, options, seed=2))
    assert torch.equal(logits(resumed), logits(expected))
    assert not any(
        "layers.0.mlp" in name and "lora" not in name for name in open_checkpoint(tmp_path / "small").names()
    )
    save(tmp_path / "full", 1, resumed)

    for run in ("small", "full", "adapter"):
        if run != "adapter":
            alone = export_adapter(tmp_path / run, tmp_path / f"{run} alone", config_from=hf)
            assert torch.equal(logits(PeftModel.from_pretrained(from_folder(hf), alone)), logits(expected))
        merged = export_hf(tmp_path / run, tmp_path / f"{run} merged", config_from=hf, merge_lora=True)
        assert_alike(from_folder(merged), expected)

    load_hf_checkpoint(
        tmp_path / "adapter",
        plain := build(kind, seed=3, **({"tie_word_embeddings": False} if "tied" in case else {})),
        base=hf,
    )
    assert_alike(plain, expected)


def test_a_model_that_we_never_loaded_records_pefts_own_config(tmp_path):
    model = trained(tmp_path, "a family with no table", target_modules=["c_proj"], use_rslora=True)
    with Checkpointer(tmp_path / "run", base=tmp_path / "hf") as ckpt:
        ckpt.save(1, model, trainable_only=True)
    assert all("lora" in name for name in open_checkpoint(tmp_path / "run").names())
    alone = export_adapter(tmp_path / "run", tmp_path / "alone", config_from=tmp_path / "hf")
    assert_alike(PeftModel.from_pretrained(from_folder(tmp_path / "hf"), alone), model)
    offline.reshard(tmp_path / "run", tmp_path / "whole", with_base=True)
    load_checkpoint(
        tmp_path / "whole",
        again := wrapped("a family with no table", {"target_modules": ["c_proj"], "use_rslora": True}, 1),
    )
    assert_alike(again, model)


def test_a_base_that_was_saved_without_its_head(tmp_path):
    """As the first GPT-2 was, so its names lack the `transformer.` that the adapter's have."""
    expected = trained(
        tmp_path, "a family with no table", target_modules=["c_proj"], alpha_pattern={"transformer.h.0.attn.c_proj": 1}
    )
    build("a family with no table").transformer.save_pretrained(tmp_path / "bare")
    load_hf_checkpoint(tmp_path / "adapter", plain := build("a family with no table", 1), base=tmp_path / "bare")
    assert_alike(plain, expected)
    merged = export_hf(tmp_path / "adapter", tmp_path / "out", config_from=tmp_path / "bare", merge_lora=True)
    assert_alike(from_folder(merged), expected)


def test_an_adapter_alone_needs_its_base_or_a_model_that_has_it(tmp_path):
    expected, model = trained(tmp_path), wrapped("qwen2", {"target_modules": ["q_proj", "v_proj"]})
    with pytest.raises(MismatchError, match="as `base`, or strict=False"):
        load_hf_checkpoint(tmp_path / "adapter", model)
    load_hf_checkpoint(tmp_path / "adapter", model, strict=False)
    assert_alike(model, expected)
    with pytest.raises(MismatchError, match=r"only a PEFT adapter.* as `base`$"):
        offline.import_hf(tmp_path / "adapter", tmp_path / "run")
    offline.import_hf(tmp_path / "adapter", tmp_path / "run", base=tmp_path / "hf")
    assert_alike(from_folder(export_hf(tmp_path / "run", tmp_path / "out", config_from=tmp_path / "hf")), expected)


@pytest.mark.parametrize("base", ["hf", None])
def test_no_part_of_an_adapter_is_dropped(tmp_path, base):
    trained(tmp_path)
    options = {"base": tmp_path / base} if base else {"strict": False}
    with pytest.raises(MismatchError, match=r"v_proj\.lora_a.*adapters on the same layers"):
        load_hf_checkpoint(tmp_path / "adapter", wrapped("qwen2", {"target_modules": ["q_proj"]}), **options)


def test_a_model_with_another_scale_is_refused(tmp_path):
    trained(tmp_path, target_modules=["q_proj"], use_rslora=True)
    with pytest.raises(MismatchError, match="trained with use_rslora=True"):
        load_hf_checkpoint(tmp_path / "adapter", wrapped("qwen2", {"target_modules": ["q_proj"]}), base=tmp_path / "hf")


def test_a_step_is_not_resumed_at_another_scale_unless_that_is_asked_for(tmp_path):
    save(tmp_path, 1, wrapped("qwen2", {"target_modules": ["q_proj"]}))
    model = wrapped("qwen2", {"target_modules": ["q_proj"], "use_rslora": True})
    with Checkpointer(tmp_path) as ckpt:
        with pytest.raises(MismatchError, match=r"use_rslora=False.*'extra\.lora_config' in `exclude`"):
            ckpt.resume(model)
        assert ckpt.resume(model, exclude="extra.lora_config").step == 1


def test_a_model_whose_adapters_are_in_its_weights_already_is_not_saved(tmp_path):
    (model := wrapped("qwen2", {"target_modules": ["q_proj"]})).merge_adapter()
    with pytest.raises(InvalidArgumentError, match="unmerge_adapter"):
        save(tmp_path, 1, model)
    model.unmerge_adapter()
    save(tmp_path, 1, model)


@pytest.mark.parametrize("last_alpha", [6, 7])
def test_stages_that_adapt_different_layers_reshard_and_export_at_one_scale(tmp_path, last_alpha):
    def stage(layer, alpha):
        config = LoraConfig(r=1, lora_alpha=alpha, target_modules=[layer])
        return get_peft_model(torch.nn.ModuleDict({layer: torch.nn.Linear(2, 2, bias=False)}), config)

    def job(group):
        with Checkpointer(tmp_path / "run", group=group) as ckpt:
            ckpt.save(1, stages[group.rank])
            ckpt.resume(stages[group.rank])

    stages, hf = [stage("first", 6), stage("last", last_alpha)], tmp_path / "hf"
    run_ranks(2, job)
    hf.mkdir()
    (hf / "config.json").write_text("{}")
    save_file({f"{layer}.weight": torch.zeros(2, 2) for layer in ("first", "last")}, hf / "model.safetensors")
    if last_alpha == 6:
        export_hf(tmp_path / "run", tmp_path / "out", config_from=hf, merge_lora=True)
        with Checkpointer(tmp_path / "run") as ckpt:
            assert ckpt.resume(stages).extra["lora_config"]["lora_alpha"] == 6
    else:
        with pytest.raises(InvalidArgumentError, match="different values of lora_config"):
            export_hf(tmp_path / "run", tmp_path / "out", config_from=hf, merge_lora=True)


def test_one_of_several_adapters_is_chosen(tmp_path):
    expected, model = trained(tmp_path), wrapped("qwen2", {"target_modules": ["q_proj", "v_proj"]}, 1)
    model.add_adapter("other", LoraConfig(r=2, target_modules=["q_proj"]))
    with pytest.raises(MismatchError, match="with `exclude`"):
        load_hf_checkpoint(tmp_path / "adapter", model, base=tmp_path / "hf")
    load_hf_checkpoint(tmp_path / "adapter", model, base=tmp_path / "hf", exclude="*.other.*")
    save(tmp_path / "run", 1, model)
    for number, choice in enumerate([{}, {"adapter": "default"}, {"rules": Conversion(skip="*.other.*")}]):
        arguments = {"checkpoint": tmp_path / "run", "config_from": tmp_path / "hf", **choice}
        alone = export_adapter(out=tmp_path / f"alone {number}", **arguments)
        assert_alike(PeftModel.from_pretrained(from_folder(tmp_path / "hf"), alone), expected)
        assert_alike(from_folder(export_hf(out=tmp_path / f"out {number}", merge_lora=True, **arguments)), expected)


@pytest.mark.parametrize("options", [{"lora_bias": True}, {"init_lora_weights": "pissa"}])
def test_what_is_not_plain_lora_is_refused_and_merging_it_in_peft_works(tmp_path, options):
    model, hf = trained(tmp_path, target_modules=["q_proj"], **options), tmp_path / "hf"
    with pytest.raises(UnsupportedFormatError, match=f"{next(iter(options))}.*Merge"):
        load_hf_checkpoint(tmp_path / "adapter", build("qwen2"), base=hf)
    save(tmp_path / "run", 1, model)
    alone = export_adapter(tmp_path / "run", tmp_path / "alone", config_from=hf)
    assert_alike(PeftModel.from_pretrained(from_folder(hf), alone), model)
    if "init_lora_weights" in options:  # the checkpoint has the weights that it changed
        assert_alike(from_folder(export_hf(tmp_path / "run", tmp_path / "out", config_from=hf, merge_lora=True)), model)
    else:
        with pytest.raises(UnsupportedFormatError, match=r"lora_bias.*Merge them in the model"):
            export_hf(tmp_path / "run", tmp_path / "out", config_from=hf, merge_lora=True)
    deepcopy(model).merge_and_unload().save_pretrained(tmp_path / "merged")
    load_hf_checkpoint(tmp_path / "merged", plain := build("qwen2", 1))
    assert_alike(plain, model)


def test_a_classifier_takes_its_new_head_along(tmp_path):
    build("qwen2").save_pretrained(tmp_path / "hf")

    def classifier():
        return transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "hf", pad_token_id=0)

    config = LoraConfig(task_type="SEQ_CLS", target_modules=["q_proj"], init_lora_weights=False)
    save(tmp_path / "run", 1, model := get_peft_model(classifier(), config))
    alone = export_adapter(tmp_path / "run", tmp_path / "alone", config_from=tmp_path / "hf", lora_alpha=8)
    assert "score" in json.loads((alone / "adapter_config.json").read_text())["modules_to_save"]
    assert_alike(PeftModel.from_pretrained(classifier(), alone), model)
    load_hf_checkpoint(alone, again := get_peft_model(classifier(), config), base=tmp_path / "hf")
    assert_alike(again, model)


def test_adapters_under_mindformers_names_are_split_for_peft_and_fused_again(tmp_path):
    hf, layer = tmp_path / "hf", "decoder.layers.1."
    build("qwen2").save_pretrained(hf)
    offline.import_hf(hf, tmp_path / "imported")
    stored = open_checkpoint(tmp_path / "imported")
    weights = {name: torch.from_numpy(stored.read(name)) for name in stored.names()}
    for name in ("self_attention.linear_qkv", "mlp.linear_fc1", "mlp.linear_fc2"):
        rows, columns = weights[f"{layer}{name}.weight"].shape
        weights |= {f"{layer}{name}.lora_a": torch.randn(2, columns), f"{layer}{name}.lora_b": torch.randn(rows, 2) / 9}
    save(tmp_path / "run", 1, weights, extra={"lora_config": {"lora_rank": 2, "lora_alpha": 3}})
    alone = export_adapter(tmp_path / "run", tmp_path / "alone", config_from=hf)
    merged = export_hf(tmp_path / "run", tmp_path / "merged", config_from=hf, merge_lora=True)
    assert_alike(PeftModel.from_pretrained(from_folder(hf), alone), from_folder(merged))
    load_hf_checkpoint(alone, again := {name: value * 0 for name, value in weights.items()}, base=hf)
    assert all(torch.equal(again[name], value) for name, value in weights.items())

    for number, targets in enumerate((["q_proj", "v_proj"], ["q_proj", "k_proj", "v_proj"])):
        expected = trained(folder := tmp_path / str(number), target_modules=targets, layers_to_transform=[1])
        with pytest.raises(MismatchError, match="a model with no adapters"):
            load_hf_checkpoint(folder / "adapter", again, base=hf)
        plain = {name: value * 0 for name, value in weights.items() if "lora" not in name}
        load_hf_checkpoint(folder / "adapter", plain, base=hf)
        save(folder / "run", 1, plain)
        assert_alike(from_folder(export_hf(folder / "run", folder / "out", config_from=hf)), expected)


def ported(folder, layer):
    """The folder's tensors under its own names, with adapters, as a model of another framework would have them."""
    weights = load_file(folder / "model.safetensors")
    for name in [name for name in weights if name.endswith(f"{layer}.weight")]:
        rows, columns = weights[name].shape
        weights[name.replace("weight", "lora_A")] = torch.randn(2, columns) / 4
        weights[name.replace("weight", "lora_B")] = torch.randn(rows, 2) / 4
    return weights


@pytest.mark.parametrize(
    ("kind", "layer"),
    [("GPT2LMHeadModel", "attn.c_proj"), ("LlavaForConditionalGeneration", "v_proj"), ("MixtralForCausalLM", "w2")],
)
def test_a_model_that_was_ported_with_the_names_in_its_folder(tmp_path, kind, layer):
    model = build("a family with no table") if "GPT2" in kind else build_other(kind, 0)
    model.save_pretrained(hf := tmp_path / "hf")
    if "GPT2" in kind:  # as the published one
        bare = {name.removeprefix("transformer."): w.clone() for name, w in load_file(hf / "model.safetensors").items()}
        save_file(bare, hf / "model.safetensors", {"format": "pt"})
    save(tmp_path / "run", 1, ported(hf, layer), extra={"lora_config": {"lora_alpha": 4}})
    merged = type(model).from_pretrained(export_hf(tmp_path / "run", tmp_path / "out", config_from=hf, merge_lora=True))
    assert not torch.allclose(logits(merged), logits(model), atol=1e-4)
    if "Mixtral" in kind:
        with pytest.raises(UnsupportedFormatError, match="export_hf and merge_lora"):
            export_adapter(tmp_path / "run", tmp_path / "alone", config_from=hf)
        return
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found (missing|unexpected)")
        alone = export_adapter(tmp_path / "run", tmp_path / "alone", config_from=hf)
        assert_alike(PeftModel.from_pretrained(model, alone), merged)
    load_hf_checkpoint(alone, again := ported(hf, layer), base=hf)
    stored = open_checkpoint(tmp_path / "run")
    assert all(torch.equal(again[name], torch.from_numpy(stored.read(name))) for name in stored.names())


@pytest.mark.parametrize(("kind", "layer"), [("ViTForImageClassification", "dense"), ("GPTNeoXForCausalLM", "_out")])
def test_peft_finds_the_layers_that_transformers_renames(tmp_path, kind, layer):
    (model := build_other(kind, 0)).save_pretrained(hf := tmp_path / "hf")
    save(tmp_path / "run", 1, weights := ported(hf, layer), extra={"lora_config": {"lora_alpha": 4}})
    alone = export_adapter(tmp_path / "run", tmp_path / "alone", config_from=hf)
    load_hf_checkpoint(alone, again := ported(hf, layer), base=hf)
    torch.testing.assert_close(again, weights)
    load_hf_checkpoint(alone, merged := build_other(kind, 1), base=hf)
    torch.testing.assert_close(
        PeftModel.from_pretrained(model, alone).merge_and_unload().state_dict(), merged.state_dict()
    )


_VISION = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}
_SWIN = {"image_size": 16, "patch_size": 4, "embed_dim": 8, "depths": [1], "num_heads": [2], "window_size": 2}
_DECODER = {"decoder_hidden_size": 16, "decoder_num_hidden_layers": 1, "decoder_num_attention_heads": 2}


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("SwinForImageClassification", _SWIN),
        ("Dinov2ForImageClassification", _VISION),
        ("Dinov2WithRegistersModel", _VISION | {"use_swiglu_ffn": True}),
        ("ViTMAEForPreTraining", _VISION | _DECODER),
    ],
)
def test_peft_finds_every_adapter_of_a_ported_vision_model(tmp_path, kind, sizes):
    (model := build_other(kind, 0, sizes)).save_pretrained(hf := tmp_path / "hf")
    weights = load_file(hf / "model.safetensors")
    for name, weight in list(weights.items()):
        if weight.ndim == 2 and name.endswith(".weight"):
            weights[name.removesuffix("weight") + "lora_a"] = torch.randn(2, weight.shape[1])
            weights[name.removesuffix("weight") + "lora_b"] = torch.randn(weight.shape[0], 2)
    save(root := tmp_path / "run", 1, weights, extra={"lora_config": {"lora_alpha": 4}})
    rules = None
    if "use_swiglu_ffn" in sizes:
        with pytest.raises(UnsupportedFormatError, match=r"weights_in.*merge_lora"):
            export_adapter(root, tmp_path / "alone", config_from=hf)
        export_hf(root, tmp_path / "whole", config_from=hf, merge_lora=True)
        rules = Conversion(skip="*weights_in.lora_*")
    alone = export_adapter(root, tmp_path / "alone", config_from=hf, rules=rules)
    merged = export_hf(root, tmp_path / "merged", config_from=hf, merge_lora=True, rules=rules)
    torch.testing.assert_close(
        PeftModel.from_pretrained(model, alone).merge_and_unload().state_dict(),
        type(model).from_pretrained(merged).state_dict(),
    )


def test_a_routers_bias_that_moved_in_training_goes_with_the_adapter(tmp_path):
    sizes = {"vocab_size": 61, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8}
    sizes |= {"num_key_value_heads": 2, "first_k_dense_replace": 0, "moe_intermediate_size": 8}
    base = build_other("Glm4MoeForCausalLM", 0, sizes | {"n_routed_experts": 4, "num_experts_per_tok": 2})
    base.save_pretrained(hf := tmp_path / "hf")
    offline.import_hf(hf, tmp_path / "imported")
    stored, layer = open_checkpoint(tmp_path / "imported"), "decoder.layers.0."
    weights = {name: torch.from_numpy(stored.read(name)) for name in stored.names()}
    weights[f"{layer}mlp.expert_bias"] = torch.tensor([9.0, 0, 0, 9])
    weights[f"{layer}self_attention.linear_proj.lora_a"] = torch.randn(2, 16)
    weights[f"{layer}self_attention.linear_proj.lora_b"] = torch.randn(16, 2)
    save(tmp_path / "run", 1, weights, extra={"lora_config": {"lora_alpha": 1}})
    model = PeftModel.from_pretrained(base, export_adapter(tmp_path / "run", tmp_path / "alone", config_from=hf))
    assert model.peft_config["default"].modules_to_save == ["model.layers.0.mlp.gate"]
    assert_alike(model, from_folder(export_hf(tmp_path / "run", tmp_path / "out", config_from=hf, merge_lora=True)))
