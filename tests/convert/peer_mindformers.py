"""Runs with MindFormers on the path: `OUT FOLDER...` fuses each folder's weights with its own convert ops."""

import json
import sys
from pathlib import Path

import numpy as np
from mindformers.checkpoint.converter.convert_op import (
    ConcatConvertOp,
    ExpertsConvertOp,
    QKVConvertOp,
    RenameConvertOp,
)
from mindformers.models.qwen3.utils import Qwen3PreTrainedModel
from mindformers.models.qwen3_moe.utils import Qwen3MoePreTrainedModel
from safetensors.numpy import load_file

# Its two tables cover Llama's names too. For DeepSeek-V3 it has none, but the ops apply to the MLPs.
OPS = [*Qwen3PreTrainedModel.weight_converters, *Qwen3MoePreTrainedModel.weight_converters]
assert {type(op) for op in OPS} == {RenameConvertOp, ConcatConvertOp, QKVConvertOp, ExpertsConvertOp}


def convert(folder):
    config = json.loads((folder / "config.json").read_text())
    weights = {name: value for file in folder.glob("*.safetensors") for name, value in load_file(file).items()}
    experts = next(
        (config[key] for key in ("num_experts", "num_local_experts", "n_routed_experts") if key in config), 0
    )
    sizes = {
        "num_attention_heads": config["num_attention_heads"],
        "num_query_groups": config["num_key_value_heads"],
        "kv_channels": config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"],
        "hidden_size": config["hidden_size"],
        "num_moe_experts": experts,
        "moe_ffn_hidden_size": config.get("moe_intermediate_size"),
        **dict.fromkeys(["tensor_model_parallel_size", "expert_parallel_size", "optimizer_parallel_size"], 1),
    }
    for op in OPS:
        vars(op).update(sizes)
        for layer in range(config["num_hidden_layers"]):
            if not all(name.format(layer, 0) in weights for name in op.hf_names):
                continue
            if isinstance(op, ExpertsConvertOp):
                parts = [np.stack([weights[name.format(layer, e)] for e in range(experts)]) for name in op.hf_names]
            else:
                parts = [weights[name.format(layer)] for name in op.hf_names]
            yield f"{folder.name}/{op.mf_names[0].format(layer)}", op._hf_to_mf(parts)[0]


if __name__ == "__main__":
    np.savez(sys.argv[1], **dict(pair for folder in sys.argv[2:] for pair in convert(Path(folder))))
