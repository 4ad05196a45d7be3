"""Runs under the peers' Python. `write FOLDER` makes small random models; `logits OUT FOLDER...` runs folders."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

TOKENS = [3, 17, 42, 99, 5, 64, 8, 23]
COMMON = {
    "vocab_size": 101,
    "hidden_size": 32,
    "intermediate_size": 44,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
DEEPSEEK = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "n_shared_experts": 2,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "moe_intermediate_size": 12,
    "q_lora_rank": 20,
    "kv_lora_rank": 14,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 4,
    "v_head_dim": 5,
}
HALVES = {"rope_interleave": False, "qk_rope_head_dim": 6}
MODELS = {
    "llama": ("llama", {}),
    "llama_tied_with_biases": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 6}),
    # The experts are square, so a missed transpose would keep its shape.
    "qwen3_moe": (
        "qwen3_moe",
        {
            "num_hidden_layers": 3,
            "mlp_only_layers": [1],
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
            "norm_topk_prob": True,
        },
    ),
    "deepseek_v3": ("deepseek_v3", DEEPSEEK),
    "deepseek_v3_full_queries": ("deepseek_v3", {**DEEPSEEK, "q_lora_rank": None}),
    "deepseek_v3_halves": ("deepseek_v3", {**DEEPSEEK, **HALVES, "attention_bias": True}),
    "deepseek_v3_halves_full_queries": (
        "deepseek_v3",
        {**DEEPSEEK, **HALVES, "q_lora_rank": None, "rope_interleave": None},
    ),
}
FP8_BLOCK = (8, 12)


def logits(folder):
    model, info = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(info.values()), (folder, info)
    with torch.no_grad():
        return model(torch.tensor([TOKENS])).logits[0].numpy()


def write(root):
    torch.manual_seed(0)
    for name, (model_type, sizes) in MODELS.items():
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **{**COMMON, **sizes}))
        for key, value in model.state_dict().items():  # norms and biases start as constants, which hide mix-ups
            value.normal_(1 if "norm" in key else 0, 0.2)
        model.save_pretrained(root / name, max_shard_size="30KB" if name.startswith("qwen") else "1GB")
    write_fp8(root)
    names = [*MODELS, "deepseek_v3_dequantised"]
    np.savez(root / "logits.npz", tokens=TOKENS, **{name: logits(root / name) for name in names})


def write_fp8(root):
    """As DeepSeek publishes its weights, and what they stand for."""
    weights, config = load_file(root / "deepseek_v3/model.safetensors"), (root / "deepseek_v3/config.json").read_text()
    quantised, restored = dict(weights), dict(weights)
    for name, weight in weights.items():
        if "_proj" in name:
            blocks = [-(-length // size) for length, size in zip(weight.shape, FP8_BLOCK, strict=True)]
            scales = (torch.rand(blocks) + 0.5) / 100
            each = torch.kron(scales, torch.ones(FP8_BLOCK))[: weight.shape[0], : weight.shape[1]]
            quantised[name], quantised[name + "_scale_inv"] = (weight / each).to(torch.float8_e4m3fn), scales
            restored[name] = quantised[name].float() * each
    scheme = {"quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": FP8_BLOCK}}
    for name, tensors, more in [("fp8", quantised, scheme), ("dequantised", restored, {})]:
        (folder := root / f"deepseek_v3_{name}").mkdir()
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps({**json.loads(config), **more}))


if __name__ == "__main__":
    command, target, *folders = sys.argv[1:]
    if command == "write":
        write(Path(target))
    else:
        np.savez(target, *map(logits, folders))
