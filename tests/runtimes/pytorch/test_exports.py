"""What an export makes of a step's record, beyond the matrix: configs, methods, wrappers, pipelines and averages."""

import json
import sys
from copy import deepcopy
from itertools import product

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.optim.swa_utils import AveragedModel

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
from mindformers_ckpt.convert.adapters.live import peft_note
from mindformers_ckpt.convert.naming import live
from tests.runtimes.pytorch import export_matrix as matrix
from tests.runtimes.pytorch.export_matrix import KINDS, TUNINGS, opened, peft_finds_every_key, publish
from tests.runtimes.pytorch.hugging_face import build, build_other, logits
from tests.runtimes.pytorch.launching import torchrun
from tests.runtimes.pytorch.models import assert_same, save
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

causal_lm = transformers.AutoModelForCausalLM.from_pretrained


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    torch.manual_seed(0)
    trained(build("tied llama")).save_pretrained(folder := tmp_path_factory.mktemp("base"))
    return folder


@pytest.fixture
def without_record(monkeypatch):
    """Saves as release 0.3.0 did."""
    monkeypatch.setattr(live.ModelRecorder, "notes", lambda self, stages, shards: peft_note(stages))


@torch.no_grad()
def trained(model):
    for weight in model.parameters():
        if weight.requires_grad:
            weight += torch.randn_like(weight) / 8
    return model


def assert_alike(model, expected):
    torch.testing.assert_close(logits(model), logits(expected), atol=1e-4, rtol=1e-4)


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def test_a_config_that_is_right_is_copied_and_one_that_is_not_is_corrected(base, tmp_path, caplog):
    (model := causal_lm(base)).config.use_cache = False
    save(tmp_path / "same", 1, model)
    out = export_hf(tmp_path / "same", tmp_path / "copied", config_from=base)
    assert (out / "config.json").read_bytes() == (base / "config.json").read_bytes() and not caplog.records

    save(tmp_path / "other", 1, model := causal_lm(base, rms_norm_eps=0.1, num_hidden_layers=1))
    assert_alike(opened(export_hf(tmp_path / "other", tmp_path / "corrected", config_from=base)), model)
    assert "'num_hidden_layers', 'rms_norm_eps'" in caplog.text


def test_the_keys_of_an_older_config_follow_the_model(base, tmp_path):
    older = {key: value for key, value in config_of(base).items() if key != "rope_parameters"}
    (folder := tmp_path / "older").mkdir()
    scaling = {"rope_type": "linear", "factor": 2.0}
    (folder / "config.json").write_text(json.dumps(older | {"rope_theta": 100.0, "rope_scaling": scaling}))
    rope = {"rope_type": "linear", "factor": 9.0, "rope_theta": 3.0}
    save(tmp_path / "run", 1, model := trained(causal_lm(base, rope_parameters=rope)))
    out = export_hf(tmp_path / "run", tmp_path / "out", config_from=folder)
    assert_alike(opened(out), model)
    assert (config_of(out)["rope_theta"], config_of(out)["rope_scaling"]["factor"]) == (3, 9)


def test_the_folder_of_another_kind_of_model_is_refused(base, tmp_path):
    save(tmp_path / "run", 1, model := build("qwen2"))
    with pytest.raises(MismatchError, match=r"is a 'qwen2', but .* describes a 'llama'.*its own config\.json"):
        export_hf(tmp_path / "run", tmp_path / "out", config_from=base)
    model.config.save_pretrained(tmp_path / "own")
    assert_alike(opened(export_hf(tmp_path / "run", tmp_path / "out", config_from=tmp_path / "own")), model)


def test_layers_that_were_changed_by_hand_are_refused_until_the_config_says_so(base, tmp_path):
    del (model := causal_lm(base)).model.layers[1]
    save(tmp_path / "fewer", 1, model)
    with pytest.raises(MismatchError, match=r"would lack 'model\.layers\.1\..*the `config` of `rules`"):
        export_hf(tmp_path / "fewer", tmp_path / "out", config_from=base)
    rules = Conversion(config={"num_hidden_layers": 1})
    assert_alike(opened(export_hf(tmp_path / "fewer", tmp_path / "out", config_from=base, rules=rules)), model)

    vit = publish(KINDS["vit"], tmp_path / "vit")
    (model := opened(vit)).classifier = torch.nn.Linear(16, 2)
    save(tmp_path / "head", 1, model)
    with pytest.raises(MismatchError, match=r"'classifier\.weight' has shape \(2, 16\), not \(5, 16\)"):
        export_hf(tmp_path / "head", tmp_path / "two", config_from=vit)
    out = export_hf(tmp_path / "head", tmp_path / "two", config_from=vit, rules=Conversion(config={"num_labels": 2}))
    assert_same(opened(out).state_dict(), model.state_dict())


def test_a_step_that_has_lost_a_weight_is_refused(base, tmp_path):
    save(tmp_path / "run", 1, causal_lm(base))
    offline.reshard(tmp_path / "run", tmp_path / "part", exclude="model.norm.*")
    with pytest.raises(MismatchError, match=r"would lack 'model\.norm\.weight'"):
        export_hf(tmp_path / "part", tmp_path / "out", config_from=base)


_VISION = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("SwinForImageClassification", KINDS["swin classifier"].sizes),
        ("Dinov2ForImageClassification", _VISION | {"use_swiglu_ffn": True}),
        ("LlavaForConditionalGeneration", None),
        ("MixtralForCausalLM", None),
    ],
)
def test_what_transformers_converts_has_the_names_that_it_would_save(tmp_path, kind, sizes):
    (original := build_other(kind, 0, sizes)).save_pretrained(hf := tmp_path / "hf")
    load_hf_checkpoint(hf, model := build_other(kind, 1, sizes))
    assert_same(model.state_dict(), original.state_dict())
    with Checkpointer(tmp_path / "run", base=hf) as ckpt:
        first, *frozen = model.parameters()
        for weight in frozen:
            weight.requires_grad_(False)
        ckpt.save(1, model, trainable_only=True)
    stored = open_checkpoint(tmp_path / "run")
    assert sum(info.nbytes for info in stored.tensors.values()) == first.nbytes
    model.config.save_pretrained(tmp_path / "config")
    for folder in (hf, tmp_path / "config"):
        out = export_hf(tmp_path / "run", tmp_path / f"from {folder.name}", config_from=folder)
        assert_same(load_file(out / "model.safetensors"), load_file(hf / "model.safetensors"))


class Task(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network
        self.temperature = torch.nn.Parameter(torch.ones(1))


@pytest.mark.parametrize("has_adapter", [False, True])
def test_a_model_within_a_module_of_ones_own(base, tmp_path, has_adapter):
    model = causal_lm(base)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])) if has_adapter else model
    save(tmp_path / "run", 1, torch.compile(trained(Task(model))))
    arguments = {"checkpoint": tmp_path / "run", "config_from": base}
    with pytest.raises(MismatchError, match=r"'temperature' beside its LlamaForCausalLM.*`skip`"):
        export_hf(out=tmp_path / "out", merge_lora=has_adapter, **arguments)
    arguments["rules"] = Conversion(skip="temperature")
    assert_alike(opened(export_hf(out=tmp_path / "out", merge_lora=has_adapter, **arguments)), model)
    if has_adapter:
        assert_alike(
            peft.PeftModel.from_pretrained(causal_lm(base), export_adapter(out=tmp_path / "a", **arguments)), model
        )


def stage_of(model, rank):
    """One half of a model, with the names that it has in the whole."""
    inner = model.get_base_model() if isinstance(model, peft.PeftModel) else model
    inner.model.layers[1 - rank] = torch.nn.Identity()
    if rank:
        inner.model.embed_tokens = None
    else:
        inner.model.norm = inner.lm_head = None
    return model


@pytest.mark.parametrize("has_adapter", [False, True])
def test_the_stages_of_a_pipeline_record_one_model(base, tmp_path, has_adapter):
    def fresh():
        model = causal_lm(base)
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])) if has_adapter else model

    def job(group):
        with Checkpointer(tmp_path / "run", group=group, base=base) as ckpt:
            ckpt.save(1, stages[group.rank], trainable_only=has_adapter)

    whole = trained(fresh())
    stages = [stage_of(deepcopy(whole), rank) for rank in range(2)]
    run_ranks(2, job)
    with Checkpointer(tmp_path / "run") as ckpt:
        report = ckpt.resume(resumed := fresh())
    assert "hf_model" not in report.extra
    assert_alike(resumed, whole)
    offline.reshard(tmp_path / "run", tmp_path / "joined", weights_only=True, with_base=True)
    for run in ("run", "joined"):
        out = export_hf(tmp_path / run, tmp_path / f"{run} out", config_from=base, merge_lora=has_adapter)
        assert_alike(opened(out), whole)
        assert config_of(out) == config_of(base)
        assert len(json.loads(open_checkpoint(tmp_path / "joined").extra["hf_model"])["weights"]) == len(
            whole.state_dict()
        )


def test_a_model_that_cannot_be_described_is_still_saved(base, tmp_path, monkeypatch, caplog):
    monkeypatch.delattr(sys.modules["transformers.conversion_mapping"], "get_model_conversion_mapping")
    save(tmp_path / "run", 1, model := trained(build("tied llama")))
    monkeypatch.undo()
    assert "cannot be described" in caplog.text
    assert_alike(opened(export_hf(tmp_path / "run", tmp_path / "out", config_from=base)), model)


_LAYERS = {"target_modules": ["q_proj", "down_proj"]}
METHODS = {
    "IA3": lambda: peft.IA3Config(feedforward_modules=["down_proj"], **_LAYERS),
    "LOHA": lambda: peft.LoHaConfig(r=2, alpha=3, modules_to_save=["lm_head"], **_LAYERS),
    "LOKR": lambda: peft.LoKrConfig(r=2, alpha=3, **_LAYERS),
    "OFT": lambda: peft.OFTConfig(oft_block_size=4, **_LAYERS),
    "BOFT": lambda: peft.BOFTConfig(boft_block_size=4, **_LAYERS),
    "HRA": lambda: peft.HRAConfig(r=2, **_LAYERS),
    "FOURIERFT": lambda: peft.FourierFTConfig(n_frequency=8, scaling=9.0, **_LAYERS),
    "LN_TUNING": lambda: peft.LNTuningConfig(target_modules=["norm", "input_layernorm"]),
    "TRAINABLE_TOKENS": lambda: peft.TrainableTokensConfig(token_indices=[3, 9]),
    "lora_bias": lambda: peft.LoraConfig(lora_bias=True, **_LAYERS),
}


@pytest.mark.parametrize("method", METHODS)
def test_other_methods_pass_under_their_own_names_and_are_not_merged(base, tmp_path, method):
    def fresh():
        return peft.get_peft_model(causal_lm(base), METHODS[method]())

    model = trained(fresh())
    assert not torch.allclose(logits(model), logits(causal_lm(base)), atol=1e-3)
    with Checkpointer(tmp_path / "run", base=base) as ckpt:
        ckpt.save(1, model, trainable_only=True)
        ckpt.resume(resumed := fresh())
    assert_alike(resumed, model)
    alone = export_adapter(tmp_path / "run", tmp_path / "alone", config_from=base)
    with peft_finds_every_key():
        assert_alike(peft.PeftModel.from_pretrained(causal_lm(base), alone), model)
    model.save_pretrained(tmp_path / "by peft")
    for folder in (alone, tmp_path / "by peft"):
        load_hf_checkpoint(folder, again := fresh(), base=base)
        assert_alike(again, model)
    with pytest.raises(UnsupportedFormatError, match=method):
        load_hf_checkpoint(alone, causal_lm(base), base=base)
    for merge_lora in (False, True):
        with pytest.raises(UnsupportedFormatError, match=method):
            export_hf(tmp_path / "run", tmp_path / "out", config_from=base, merge_lora=merge_lora)


@pytest.mark.parametrize(
    ("kind", "sizes", "parameters"),
    [
        ("MixtralForCausalLM", None, ["experts.gate_up_proj", "experts.down_proj", "gate.weight"]),
        ("GptOssForCausalLM", KINDS["tied mixtral"].sizes, ["experts.gate_up_proj", "experts.down_proj"]),
    ],
)
def test_the_adapters_of_stacked_experts(tmp_path, kind, sizes, parameters):
    """The first stores each expert as (out, in), and the second as (in, out)."""
    trained(build_other(kind, 0, sizes)).save_pretrained(hf := tmp_path / "hf")
    options = {"r": 2, "target_modules": ["q_proj"], "target_parameters": parameters, "alpha_pattern": {"down_proj": 3}}
    model, again = (peft.get_peft_model(causal_lm(hf), peft.LoraConfig(**deepcopy(options))) for _ in range(2))
    with Checkpointer(run := tmp_path / "run", base=hf) as ckpt:
        ckpt.save(1, trained(model), trainable_only=True)
    assert_exports(run, hf, model)
    model.save_pretrained(tmp_path / "by peft")
    load_hf_checkpoint(tmp_path / "by peft", again, base=hf)
    assert_alike(again, model)


def test_an_adapter_is_not_imported_with_other_options(base, tmp_path):
    peft.get_peft_model(causal_lm(base), peft.LoKrConfig(r=2, alpha=3, **_LAYERS)).save_pretrained(tmp_path)
    with pytest.raises(MismatchError, match="trained with alpha=3"):
        load_hf_checkpoint(tmp_path, peft.get_peft_model(causal_lm(base), peft.LoKrConfig(r=2, **_LAYERS)), base=base)


@pytest.mark.parametrize(
    ("method", "config"),
    [
        ("PROMPT_TUNING", lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)),
        ("ADALORA", lambda: peft.AdaLoraConfig(total_step=9, **_LAYERS)),
        ("VERA", lambda: peft.VeraConfig(r=2, **_LAYERS)),
    ],
)
def test_the_remaining_methods_are_refused_by_name_and_resume(base, tmp_path, method, config):
    save(tmp_path / "run", 1, model := trained(peft.get_peft_model(causal_lm(base), config())))
    for export in (export_hf, export_adapter):
        with pytest.raises(UnsupportedFormatError, match=method):
            export(tmp_path / "run", tmp_path / "out", config_from=base)
    load_checkpoint(tmp_path / "run", again := peft.get_peft_model(causal_lm(base), config()))
    again.save_pretrained(tmp_path / "out")
    assert_alike(peft.PeftModel.from_pretrained(causal_lm(base), tmp_path / "out"), model)


def two_adapters(base, **second):
    model = peft.get_peft_model(causal_lm(base), peft.LoraConfig(r=2, lora_alpha=6, target_modules=["q_proj"]))
    trained(model).add_adapter("other", peft.LoraConfig(r=3, lora_alpha=6, **_LAYERS, **second))
    model.set_adapter("other")
    return trained(model)


def assert_exports(run, base, model, **options):
    merged = export_hf(run, run / f"../merged {options}", config_from=base, merge_lora=True, **options)
    assert_alike(opened(merged), model)
    alone = export_adapter(run, run / f"../alone {options}", config_from=base, **options)
    assert_alike(peft.PeftModel.from_pretrained(causal_lm(base), alone), model)


def test_adapter_names_one_that_is_not_active(base, tmp_path):
    save(run := tmp_path / "run", 1, model := two_adapters(base, use_dora=True, modules_to_save=["lm_head"]))
    model.set_adapter("default")
    assert_exports(run, base, model, adapter="default")
    with pytest.raises(InvalidArgumentError, match="no adapter 'third'; it has 'default', 'other'"):
        export_adapter(run, tmp_path / "out", config_from=base, adapter="third")


def test_each_of_several_adapters_is_loaded_only_at_its_own_scale(base, tmp_path):
    save(tmp_path / "run", 1, model := two_adapters(base, use_rslora=True))
    model.save_pretrained(tmp_path / "peft")
    again = two_adapters(base, use_rslora=True)
    again.peft_config["other"].lora_alpha = 7
    with pytest.raises(MismatchError, match="trained with lora_alpha=6"):
        load_checkpoint(tmp_path / "run", again)
    with pytest.raises(MismatchError, match="trained with lora_alpha=6"):
        load_hf_checkpoint(tmp_path / "peft/other", again, base=base, exclude="*.default.*")
    load_checkpoint(tmp_path / "run", again, exclude="*.other.*")
    load_hf_checkpoint(tmp_path / "peft", again, base=base, exclude="*.other.*")


def test_each_step_records_the_adapter_that_was_active_then(base, tmp_path):
    model = two_adapters(base)
    with Checkpointer(tmp_path / "run") as ckpt:
        first = ckpt.save(1, model).wait()
        model.set_adapter("default")
        ckpt.save(2, model)
    assert_exports(tmp_path / "run", base, model)
    model.set_adapter("other")
    assert_alike(opened(export_hf(first, tmp_path / "first", config_from=base, merge_lora=True)), model)


def test_active_adapters_that_do_not_add_up_are_refused_until_one_is_named(base, tmp_path):
    (model := two_adapters(base, use_dora=True)).base_model.set_adapter(["default", "other"])
    save(run := tmp_path / "run", 1, model)
    with pytest.raises(UnsupportedFormatError, match=r"'other' is not plain LoRA\. Name one as `adapter`"):
        export_hf(run, tmp_path / "out", config_from=base, merge_lora=True)
    model.set_adapter("other")
    assert_exports(run, base, model, adapter="other")


@pytest.mark.parametrize("how", ["lora", "saved head", "unfrozen by hand", "two active adapters"])
def test_an_adapter_names_its_base_for_the_loaders_that_take_one_folder(base, tmp_path, how):
    save(tmp_path / "run", 1, model := trained(TUNINGS[how].wrap(causal_lm(base), KINDS["tied llama"])))
    alone = export_adapter(tmp_path / "run", tmp_path / "alone", config_from=base)
    assert_alike(peft.AutoPeftModel.from_pretrained(alone), model)
    assert_alike(causal_lm(alone), model)


def test_an_adapter_that_transformers_put_in(base, tmp_path):
    (model := causal_lm(base)).add_adapter(peft.LoraConfig(r=2, use_dora=True, **_LAYERS), "task")
    save(tmp_path / "run", 1, trained(model))
    assert_exports(tmp_path / "run", base, model)


def test_a_step_with_no_record_asks_which_adapter_is_meant(base, tmp_path, without_record):
    save(run := tmp_path / "run", 1, model := two_adapters(base))
    with pytest.raises(MismatchError, match="'default', 'other', and records none as active; name one as `adapter`"):
        export_hf(run, tmp_path / "out", config_from=base, merge_lora=True)
    assert_exports(run, base, model, adapter="other")


@pytest.mark.parametrize("trainable_only", [False, True])
@pytest.mark.parametrize(
    "tuning", ["all weights", "dora", "biases", "saved embedding", "saved head", "lora on the embedding"]
)
@pytest.mark.parametrize("kind", ["tied llama", "gpt2 from a backbone"])
def test_a_step_with_no_record_still_exports(tmp_path, without_record, kind, tuning, trainable_only):
    base = publish(KINDS[kind], tmp_path / "base")
    if "gpt2" in kind:  # the published folder has a backbone's names, and a language model's config
        (base / "config.json").write_text(json.dumps(config_of(base) | {"architectures": ["GPT2LMHeadModel"]}))
    matrix.round_trip(matrix.Cell(kind, tuning, trainable_only), base, tmp_path)


@pytest.mark.parametrize("tuning", ["last layers", "lora", "saved head"])
def test_a_trainable_only_step_of_renamed_layers_with_no_record(tmp_path, without_record, tuning):
    matrix.round_trip(matrix.Cell("vit", tuning, True), publish(KINDS["vit"], tmp_path / "base"), tmp_path)


@pytest.mark.slow
def test_a_model_that_fsdp_has_sharded_on_two_ranks(base, tmp_path):
    torchrun(2, "-m", "tests.runtimes.pytorch.sharded_peft_job", base, tmp_path)
    expected = peft.PeftModel.from_pretrained(causal_lm(base), tmp_path / "expected")
    assert_exports(tmp_path / "run", base, expected)


_BY_PEFT = ["dora", "biases", "saved head", "saved embedding", "added tokens, saved", "added tokens, trained alone"]


@pytest.mark.parametrize(
    ("name", "how"),
    [*product(["tied llama", "tied bert", "tied bart"], _BY_PEFT), *product(["vit", "swin classifier"], _BY_PEFT[:3])],
)
def test_a_folder_that_peft_wrote_is_imported(tmp_path, name, how):
    kind, tuning = KINDS[name], TUNINGS[how]
    base = publish(kind, tmp_path / "base")
    model, again = (tuning.wrap(matrix.from_base(kind, tuning, base), kind) for _ in range(2))
    # With trainable tokens, PEFT stores the resized embedding only if it is asked to.
    trained(model).save_pretrained(tmp_path / "adapter", save_embedding_layers="auto" if "alone" not in how else True)
    load_hf_checkpoint(tmp_path / "adapter", again, base=base)
    expected = matrix.outputs(model.eval(), kind, tuning)
    torch.testing.assert_close(matrix.outputs(again.eval(), kind, tuning), expected)
    if not kind.new_head:
        merged = export_hf(tmp_path / "adapter", tmp_path / "merged", config_from=base, merge_lora=True)
        merged = getattr(transformers, f"AutoModelFor{kind.task}").from_pretrained(merged)
        torch.testing.assert_close(matrix.outputs(merged, kind, tuning), expected, atol=1e-4, rtol=1e-4)


AVERAGES = {
    "an AveragedModel": lambda model: AveragedModel(model),
    "its parameters": lambda model: dict(deepcopy(model).named_parameters()),
    "a state_dict": lambda model: deepcopy(model).state_dict(),
    "within other state": lambda model: {"decay": 0.9, "shadow": deepcopy(model).state_dict()},
}


@pytest.mark.parametrize("form", AVERAGES)
def test_a_moving_average_loads_and_exports(base, tmp_path, form):
    average = trained(causal_lm(base))
    ema, model = AVERAGES[form](average), trained(deepcopy(average))
    save(tmp_path / "run", 1, model, torch.optim.AdamW(model.parameters()), extra={"ema": ema})
    load_checkpoint(tmp_path / "run", loaded := causal_lm(base), weights="ema")
    assert_same(loaded.state_dict(), average.state_dict())
    out = export_hf(tmp_path / "run", tmp_path / "out", config_from=base, weights="ema")
    assert_same(opened(out).state_dict(), average.state_dict())
    assert config_of(out) == config_of(base)


@pytest.mark.parametrize("has_record", [True, False])
def test_an_average_reaches_every_name_of_a_tied_weight(tmp_path, request, has_record):
    if not has_record:
        request.getfixturevalue("without_record")
    average = trained(build_other("BertForMaskedLM", 0))
    save(tmp_path, 1, model := trained(deepcopy(average)), extra={"ema": dict(average.named_parameters())})
    load_checkpoint(tmp_path, model, weights="ema")
    assert_same(model.state_dict(), average.state_dict())


def test_the_average_of_an_adapter_comes_on_top_of_the_base(base, tmp_path):
    average = trained(peft.get_peft_model(causal_lm(base), peft.LoraConfig(r=2, **_LAYERS)))
    ema = {name: weight for name, weight in average.named_parameters() if weight.requires_grad}
    with Checkpointer(run := tmp_path / "run", base=base) as ckpt:
        ckpt.save(1, model := trained(deepcopy(average)), extra={"ema": ema}, trainable_only=True)
    assert_exports(run, base, average, weights="ema")
    load_checkpoint(run, model, weights="ema")
    assert_alike(model, average)
