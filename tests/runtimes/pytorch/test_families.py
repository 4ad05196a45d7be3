"""A `transformers` model with experts loads from each form of its folder, and exports in that form, with no rules."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from mindformers_ckpt import Conversion, export_adapter, export_hf, load_hf_checkpoint, offline, open_checkpoint
from mindformers_ckpt.convert.tables.table import Table
from tests.convert import peer_families
from tests.runtimes.pytorch.hugging_face import assert_same_folder
from tests.runtimes.pytorch.models import assert_same, save

pytestmark = pytest.mark.slow

FORMS = [f"{name}{form}" for name in ("mixtral", "glm4_moe", "deepseek_v4") for form in ("", "_stacked")]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    peer_families.write(root := tmp_path_factory.mktemp("models"))
    return root


def loaded(folder, reference):
    expected = AutoModelForCausalLM.from_pretrained(reference)
    load_hf_checkpoint(folder, model := AutoModelForCausalLM.from_config(expected.config))
    assert_same(model.state_dict(), expected.state_dict())
    return model


@pytest.mark.parametrize("name", [*FORMS, "deepseek_v32"])
def test_a_model_loads_from_its_folder_and_exports_to_the_same(models, tmp_path, name):
    save(tmp_path / "run", 1, loaded(models / name, models / name))
    assert_same_folder(export_hf(tmp_path / "run", tmp_path / "out", config_from=models / name), models / name)


@pytest.mark.parametrize(("name", "floats"), [("v3_fp8", "v3_dequantised"), ("v4_fp4", "v4_dequantised")])
def test_a_quantised_folder_fills_a_model_of_floats(models, tmp_path, name, floats):
    folder = models / f"deepseek_{name}"
    save(tmp_path / "run", 1, model := loaded(folder, models / f"deepseek_{floats}"))
    out = export_hf(tmp_path / "run", tmp_path / "out", config_from=folder)
    assert_same(AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32).state_dict(), model.state_dict())


@pytest.mark.parametrize("name", ["deepseek_v4_dequantised", "mistral3", "mixtral"])
def test_peft_computes_with_an_exported_adapter_what_its_merge_does(models, tmp_path, name):
    folder, layer = models / name, "decoder.layers.1.self_attention.linear_proj"
    source = open_checkpoint(offline.import_hf(folder, tmp_path / "imported").out)
    rows, columns = source.tensors[f"{layer}.weight"].shape
    adapter = {f"{layer}.lora_a": torch.randn(2, columns), f"{layer}.lora_b": torch.randn(rows, 2)}
    weights = {key: torch.from_numpy(source.read(key)) for key in source.names()}
    save(run := tmp_path / "run", 1, weights | adapter, extra={"lora_config": {"lora_alpha": 4}})
    kind = AutoModelForImageTextToText if name == "mistral3" else AutoModelForCausalLM
    merged = kind.from_pretrained(export_hf(run, tmp_path / "merged", config_from=folder, merge_lora=True))
    exported = export_adapter(run, tmp_path / "adapter", config_from=folder)
    adapted, tokens = PeftModel.from_pretrained(kind.from_pretrained(folder), exported), torch.arange(8)[None]
    torch.testing.assert_close(adapted(tokens).logits, merged(tokens).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("model_type", ["llama", "mistral", "mixtral", "qwen2", "qwen3"])
def test_the_sizes_that_a_text_config_leaves_out_are_those_of_transformers(tmp_path, model_type):
    whole = AutoConfig.for_model(model_type).to_dict()
    tables = [
        Table(Conversion(), tmp_path / "config.json", {"text_config": text})
        for text in ({"model_type": model_type}, whole)
    ]
    assert tables[0].links == tables[1].links != []
