"""A NumPy forward pass that reads the fused weights as MindFormers' PyNative layers do. Shares no library code."""

import numpy as np


def logits(weights, config, tokens):
    config = config.get("text_config", config)
    x = weights["embedding.word_embeddings.weight"][tokens].astype(np.float64)
    attend = latent_attention if "kv_lora_rank" in config else grouped_attention
    for number in range(config["num_hidden_layers"]):
        layer = below(weights, f"decoder.layers.{number}.")
        attention, mlp = below(layer, "self_attention."), below(layer, "mlp.")
        x = x + linear(attend(norm(x, layer, "input_layernorm", config), attention, config), attention, "linear_proj")
        normed = norm(x, layer, "pre_mlp_layernorm", config)
        x = x + (routed(normed, mlp, config) if "router.weight" in mlp else gated(normed, mlp))
    return linear(norm(x, weights, "decoder.final_layernorm", config), weights, "output_layer")


def below(weights, prefix):
    return {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}


def linear(x, weights, name):
    return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)


def norm(x, weights, name, config):
    if f"{name}.weight" not in weights:
        return x
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weights[f"{name}.weight"]


def softmax(x):
    exponents = np.exp(x - x.max(-1, keepdims=True))
    return exponents / exponents.sum(-1, keepdims=True)


def silu(x):
    return x / (1 + np.exp(-x))


def rotate(x, config, *, in_pairs=False, width=None):
    """`x` is [token, head, channel], and its first `width` channels turn."""
    rope = config.get("rope_parameters") or config
    half = int(width or x.shape[-1] * rope.get("partial_rotary_factor", 1)) // 2
    angles = np.arange(len(x))[:, None, None] * float(rope["rope_theta"]) ** (-np.arange(half) / half)
    a, b = (x[..., 0::2], x[..., 1::2]) if in_pairs else (x[..., :half], x[..., half : 2 * half])
    turned = [a * np.cos(angles) - b * np.sin(angles), b * np.cos(angles) + a * np.sin(angles)]
    return np.concatenate([*turned, x[..., 2 * half :]], -1)


def causal(q, k, v, visible=1):
    scores = np.einsum("shd,thd->hst", q, k) / np.sqrt(q.shape[-1])
    shares = softmax(np.where(np.tri(len(q)) * visible, scores, -np.inf))
    return np.einsum("hst,thd->shd", shares, v).reshape(len(q), -1)


def indexed(x, latent_queries, weights, config):
    """For each token, whether the indexer lets it see each other one."""
    q = linear(latent_queries, weights, "linear_wq_b").reshape(len(x), config["index_n_heads"], -1)
    k = linear(x, weights, "linear_wk")[:, None]
    k = (k - k.mean(-1, keepdims=True)) / np.sqrt(k.var(-1, keepdims=True) + 1e-6)
    k = k * weights["k_norm.gamma"] + weights["k_norm.beta"]
    q, k = (rotate(one, config, width=config["qk_rope_head_dim"]) for one in (q, k))
    by_head = np.maximum(np.einsum("shd,td->sht", q, k[:, 0]), 0)
    scores = np.einsum("sh,sht->st", linear(x, weights, "linear_weights_proj"), by_head)
    return np.where(np.tri(len(x)), -scores, np.inf).argsort().argsort() < config["index_topk"]


def grouped_attention(x, weights, config):
    groups = config["num_key_value_heads"]
    queries = config["num_attention_heads"] // groups
    fused = linear(x, weights, "linear_qkv").reshape(len(x), groups, queries + 2, -1)
    q = norm(fused[:, :, :queries].reshape(len(x), groups * queries, -1), weights, "q_layernorm", config)
    k, v = norm(fused[:, :, queries], weights, "k_layernorm", config), fused[:, :, queries + 1]
    return causal(rotate(q, config), rotate(k, config).repeat(queries, 1), v.repeat(queries, 1))


def latent_attention(x, weights, config):
    heads, plain, rotary = config["num_attention_heads"], config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    q, latent, k_rotary = np.split(linear(x, weights, "linear_qkv"), [-config["kv_lora_rank"] - rotary, -rotary], -1)
    q, indexer = norm(q, weights, "q_layernorm", config), below(weights, "core_attention.indexer.")
    visible = indexed(x, q, indexer, config) if indexer else 1
    if config["q_lora_rank"]:
        q = linear(q, weights, "linear_qb")
    q = q.reshape(len(x), heads, -1)
    kv = linear(norm(latent, weights, "k_layernorm", config), weights, "linear_kvb").reshape(len(x), heads, -1)
    q = np.concatenate([q[..., :plain], rotate(q[..., plain:], config, in_pairs=True)], -1)
    k = np.concatenate([kv[..., :plain], rotate(k_rotary[:, None], config, in_pairs=True).repeat(heads, 1)], -1)
    return causal(q, k, kv[..., plain:], visible)


def gated(x, weights):
    pairs = linear(x, weights, "linear_fc1").reshape(len(x), -1, 2)
    return linear(silu(pairs[..., 0]) * pairs[..., 1], weights, "linear_fc2")


def routed(x, weights, config):
    scores = linear(x, weights, "router")
    scores = 1 / (1 + np.exp(-scores)) if "expert_bias" in weights else softmax(scores)
    chosen = np.argsort(-(scores + weights.get("expert_bias", 0)))[:, : config["num_experts_per_tok"]]
    shares = np.take_along_axis(scores, chosen, -1)
    shares *= config.get("routed_scaling_factor", 1) / shares.sum(-1, keepdims=True)
    gate, up = np.split(np.einsum("sh,skhf->skf", x, weights["experts.weight1"][chosen]), 2, -1)
    result = np.einsum("sk,skf,skfh->sh", shares, silu(gate) * up, weights["experts.weight2"][chosen])
    shared = below(weights, "shared_experts.")
    return result + gated(x, shared) if shared else result
