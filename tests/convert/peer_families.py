"""Runs under the peers' Python, and writes small random models of each family, with their logits, into a folder."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

TOKENS = [3, 17, 42, 99, 5, 64, 8, 23]
COMMON = {
    "vocab_size": 101,
    "hidden_size": 32,
    "intermediate_size": 44,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
EXPERTS = {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "n_shared_experts": 2,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "moe_intermediate_size": 12,
}
DEEPSEEK = EXPERTS | {
    "num_key_value_heads": 4,
    "q_lora_rank": 20,
    "kv_lora_rank": 14,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 4,
    "v_head_dim": 5,
}
HALVES = {"rope_interleave": False, "qk_rope_head_dim": 6}
INDEXER = {"index_n_heads": 12, "index_head_dim": 8, "index_topk": 3}  # with so many heads, no two scores are level
# MindFormers builds DeepSeek-V3.2 with no others.
KERNEL_SIZES = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_n_heads": 64, "index_head_dim": 128}
DEEPSEEK_V4 = INDEXER | {
    "num_hidden_layers": 4,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "qk_rope_head_dim": 4,
    "q_lora_rank": 24,
    "o_groups": 2,
    "o_lora_rank": 8,
    "intermediate_size": 64,
    "moe_intermediate_size": 64,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "compress_ratios": [0, 4, 128, 0],
    "num_hash_layers": 1,
    "hc_mult": 2,
    "sliding_window": 4,
}
# The experts are square, so a missed transpose would keep its shape.
QWEN3_MOE = {"num_hidden_layers": 3, "mlp_only_layers": [1], "num_experts": 4, "moe_intermediate_size": 32}
MODELS = {
    "llama": ("llama", {}),
    "llama_tied_with_biases": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"head_dim": 6}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "intermediate_size": 32}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 6}),
    "qwen3_moe": ("qwen3_moe", QWEN3_MOE | {"num_experts_per_tok": 2, "norm_topk_prob": True}),
    "glm4_moe": ("glm4_moe", EXPERTS | {"head_dim": 12, "attention_bias": True, "use_qk_norm": True}),
    "glm4_moe_air": ("glm4_moe", EXPERTS),
    "deepseek_v3": ("deepseek_v3", DEEPSEEK),
    "deepseek_v3_full_queries": ("deepseek_v3", {**DEEPSEEK, "q_lora_rank": None}),
    "deepseek_v3_halves": ("deepseek_v3", {**DEEPSEEK, **HALVES, "attention_bias": True}),
    "deepseek_v3_halves_full_queries": (
        "deepseek_v3",
        {**DEEPSEEK, **HALVES, "q_lora_rank": None, "rope_interleave": None},
    ),
    "deepseek_v32": ("deepseek_v32", DEEPSEEK | INDEXER | KERNEL_SIZES),
    "deepseek_v4": ("deepseek_v4", DEEPSEEK_V4),
}
STACKED = ["qwen3_moe", "mixtral", "deepseek_v3", "glm4_moe", "deepseek_v4"]
FP8_BLOCK = (8, 12)


def logits(folder):
    is_nested = "text_config" in json.loads((Path(folder) / "config.json").read_text())
    kind = AutoModelForImageTextToText if is_nested else AutoModelForCausalLM
    model, info = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(info.values()), (folder, info)
    with torch.no_grad():
        return model(torch.tensor([TOKENS])).logits[0].numpy()


def randomised(model):
    """Norms and biases start as constants, which would hide mix-ups."""
    for key, value in model.state_dict().items():
        if value.is_floating_point():
            value.normal_(1 if "norm" in key else 0, 0.2)
        else:
            value.copy_(torch.rand(len(value), 4).argsort()[:, :2])  # the experts of each token
    return model


def write(root):
    torch.manual_seed(0)
    for name, (model_type, sizes) in MODELS.items():
        model = randomised(AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **COMMON | sizes)))
        model.save_pretrained(root / name, max_shard_size="30KB" if name.startswith("qwen") else "1GB")
        if name in STACKED:
            model.save_pretrained(root / f"{name}_stacked", save_original_format=False)
    write_nested(root)
    write_fp8(root)
    write_published_v4(root)
    names = [folder.name for folder in root.iterdir() if not folder.name.endswith(("_fp8", "_fp4"))]
    np.savez(root / "logits.npz", tokens=TOKENS, **{name: logits(root / name) for name in names})
    shutil.copytree(root / "deepseek_v3", root / "kimi_k2")  # whose own code is DeepSeek-V3's
    write_like(root / "kimi_k2", root / "deepseek_v3", None, model_type="kimi_k2")


def write_nested(root):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 4}
    text = COMMON | {"model_type": "mistral", "head_dim": 6}
    for name, is_original in (("mistral3", True), ("mistral3_tied", False)):
        config = AutoConfig.for_model(
            "mistral3", text_config=text, vision_config=vision | {"patch_size": 2}, tie_word_embeddings=not is_original
        )
        model = randomised(AutoModelForImageTextToText.from_config(config))
        model.save_pretrained(root / name, save_original_format=is_original)


def write_like(folder, model, tensors, **changes):
    """With the config of `model`, less the keys that are changed to an ellipsis."""
    folder.mkdir(exist_ok=True)
    config = json.loads((model / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not ...}))
    if tensors:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def write_fp8(root):
    """As DeepSeek publishes V3's weights, and what they stand for."""
    weights = load_file(root / "deepseek_v3/model.safetensors")
    quantised, restored = dict(weights), dict(weights)
    for name, weight in weights.items():
        if "_proj" in name:
            blocks = [-(-length // size) for length, size in zip(weight.shape, FP8_BLOCK, strict=True)]
            scales = (torch.rand(blocks) + 0.5) / 100
            each = torch.kron(scales, torch.ones(FP8_BLOCK))[: weight.shape[0], : weight.shape[1]]
            quantised[name], quantised[name + "_scale_inv"] = (weight / each).to(torch.float8_e4m3fn), scales
            restored[name] = quantised[name].float() * each
    scheme = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": FP8_BLOCK}
    write_like(root / "deepseek_v3_fp8", root / "deepseek_v3", quantised, quantization_config=scheme)
    write_like(root / "deepseek_v3_dequantised", root / "deepseek_v3", restored)


def write_published_v4(root):
    """As DeepSeek publishes it, in FP8 with FP4 experts and an MTP layer, and as transformers dequantises that."""
    weights = {}
    for name, weight in load_file(root / "deepseek_v4/model.safetensors").items():
        name = name.removeprefix("model.").replace("embed_tokens", "embed").replace("hc_head.hc_", "hc_head_")
        weights[name.replace("attn.norm.", "attn.kv_norm.").replace("layers.3.", "mtp.0.")] = weight
    own = {f"{name}.weight": (32,) for name in ("enorm", "hnorm", "norm")}
    own |= {"e_proj.weight": (32, 32), "h_proj.weight": (32, 32)}
    own |= {name: weight.shape for name, weight in weights.items() if name.startswith("hc_head")}
    weights |= {f"mtp.0.{name}": torch.randn(shape) for name, shape in own.items()}
    quantised, restored = dict(weights), dict(weights)
    for name, weight in weights.items():
        if ".experts." in name:
            codes = torch.randint(-128, 128, (len(weight), weight.shape[1] // 2), dtype=torch.int8)
            blocks = len(weight), weight.shape[1] // 32
        elif name.split(".")[-2:][0] in ("wq_a", "wq_b", "wkv", "wo_a", "wo_b", "w1", "w2", "w3", "e_proj", "h_proj"):
            codes, blocks = (weight * 16).to(torch.float8_e4m3fn), [length // 8 for length in weight.shape]
        else:
            continue
        scales = torch.randint(121, 125, blocks, dtype=torch.uint8).view(torch.float8_e8m0fnu)
        quantised[name], quantised[name.removesuffix("weight") + "scale"] = codes, scales
        restored[name] = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    keys = {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128, 0], "num_hash_layers": 1}
    keys |= dict.fromkeys(["layer_types", "mlp_layer_types", "compress_rates"], ...)
    scheme = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [8, 8]}
    fp4 = {"quantization_config": scheme, "expert_dtype": "fp4"}
    write_like(root / "deepseek_v4_fp4", root / "deepseek_v4", quantised, **keys, **fp4)
    write_like(root / "deepseek_v4_dequantised", root / "deepseek_v4", restored, **keys)


if __name__ == "__main__":
    command, target, *folders = sys.argv[1:]
    if command == "write":
        write(Path(target))
    else:
        np.savez(target, *map(logits, folders))
