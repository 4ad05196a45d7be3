"""An export has all that its model needs of its folder, and an import takes only what the folder's index names."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from mindformers_ckpt import DamagedCheckpointError, export_hf, open_checkpoint
from tests.convert.folders import imported, llama_weights, save, write_folder

NEEDED = [
    "1_Pooling/config.json",
    "modules/2_Dense/config.json",
    "modules/2_Dense/model.safetensors",
    "3_Dense/pytorch_model.bin",
    "qformer_tokenizer/vocab.txt",
    "additional_chat_templates/tools.jinja",
    "layers/__init__.py",
    "layers/attention.py",
    "language_model/attrs.json",
    "language_model/5gram.arpa",
    "source.spm",
]
LEFT = [
    "modules/2_Dense/pytorch_model.bin",
    "1_Pooling/.cache/note.json",
    "layers/__pycache__/attention.py",
    "checkpoint-500/config.json",
    "checkpoint-500/model.safetensors",
    "onnx/config.json",
    "original/params.json",
    "wandb/summary.json",
    ".cache/huggingface/download.json",
    "trainer_state.json",
]


def list_modules(folder, *paths):
    (folder / "modules.json").write_text(json.dumps([{"path": path} for path in paths]))


def test_the_sub_folders_that_the_model_needs_come_along(hf, root, out):
    save(root, imported(hf))
    for name in NEEDED + LEFT:
        (hf / name).parent.mkdir(parents=True, exist_ok=True)
        (hf / name).write_text(name)
    list_modules(hf, "", "1_Pooling", "modules/2_Dense", "./3_Dense", "4_Normalize")
    export_hf(root, out, config_from=hf)
    assert [name for name in NEEDED if (out / name).read_text() != name] == []
    assert [name for name in LEFT if (out / name).exists()] == []


@pytest.mark.parametrize("path", ["../other", "/etc", "1_Pooling/../.."])
def test_a_module_outside_the_folder_is_refused(hf, root, out, path):
    save(root, imported(hf))
    list_modules(hf, path)
    with pytest.raises(DamagedCheckpointError, match="outside its folder"):
        export_hf(root, out, config_from=hf)
    assert not out.exists()


def test_a_tensor_that_the_index_does_not_name_is_left_out(tmp_path, caplog):
    folder = write_folder(tmp_path / "hf", weights := llama_weights(), shards=2)
    for shard in folder.glob("*.safetensors"):
        save_file(load_file(shard) | {"model.layers.7.input_layernorm.weight": np.ones(8, "float32")}, shard)
    assert open_checkpoint(folder).names() == sorted(weights)
    assert "does not name 'model.layers.7.input_layernorm.weight'" in caplog.text
    assert imported(folder)
