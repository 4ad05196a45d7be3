"""MindFormers' real DeepSeek-V4 and V3.2, started from the folders in `models/`, with and without `install()`."""

import json
from pathlib import Path

import numpy as np

from mindformers_ckpt import export_hf
from mindformers_ckpt.callbacks import install
from tests.compat.inside.jobs import error_of, without_stock_loss_callback
from tests.compat.inside.models import DEEPSEEK, SHARED, build, parameters, values_of

MODELS = Path("models").absolute()
FLOAT32 = {"params_dtype": "float32", "compute_dtype": "float32"}


def sizes_of(name):
    config = json.loads((MODELS / name / "config.json").read_text())
    sizes = {key: value for key, value in config.items() if type(value) is int or key == "compress_ratios"}
    return {key: value for key, value in sizes.items() if key != "qk_head_dim"}  # which transformers derives


def deepseek_v4():
    of_v3 = ("position_embedding_type", "rotary_scaling_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim")
    own = {
        "model_type": "deepseek_v4",
        "architectures": "DeepseekV4ForCausalLM",
        "v_head_dim": 16,
        "qk_layernorm": True,
    }
    own |= {"moe_shared_expert_intermediate_size": 64, "moe_grouped_gemm": True, "mtp_loss_scaling_factor": 0.1}
    own |= {"apply_dsa_kernel_fusion": False}  # the kernels take only the published sizes
    return SHARED | {key: DEEPSEEK[key] for key in of_v3} | sizes_of("deepseek_v4_fp4") | own | FLOAT32


def started(folder, model, name):
    """Saves the model's weights as they are after the load, for the test to compare."""
    section = {"enable_save": False, "load_path": MODELS / name, "no_load_optim": True}
    trainer = without_stock_loss_callback(build(model, 0, section))
    trainer.train()
    weights = {weight.name: values_of(weight) for cell in trainer.model for weight in cell.get_parameters()}
    np.savez(folder / "weights.npz", **weights)


def v4_in_stock(folder):
    started(folder, deepseek_v4(), "deepseek_v4_fp4")


def v4_installed(folder):
    install()
    started(folder, deepseek_v4(), "deepseek_v4_fp4")


def v4_trained_and_exported(folder):
    section = {"save_path": folder / "run", "load_path": MODELS / "deepseek_v4_fp4", "no_load_optim": True}
    (trainer := build(deepseek_v4(), 2, section)).train()
    export_hf(folder / "run", folder / "export", config_from=MODELS / "deepseek_v4_fp4")
    return values_of(parameters(trainer)["decoder.layers.1.ffn_hc.alpha_post"]).item()


def v4_in_bf16(folder):
    """Returns the refusal, having followed its advice."""
    model = deepseek_v4() | {"params_dtype": "bfloat16", "compute_dtype": "bfloat16"}
    refusal = error_of(lambda: started(folder, model, "deepseek_v4_fp4"))
    install(load_cast=True)
    started(folder, model, "deepseek_v4_fp4")
    install()
    return refusal


def v32_installed(folder):
    sizes = sizes_of("deepseek_v32")
    indexer = {f"dsa_indexer_{key}": sizes.pop(f"index_{key}") for key in ("n_heads", "head_dim", "topk")}
    own = {"experimental_attention_variant": "dsa", "moe_shared_expert_intermediate_size": 24}
    started(folder, DEEPSEEK | sizes | indexer | own | FLOAT32 | {"num_nextn_predict_layers": 0}, "deepseek_v32")


SCENARIOS = [v4_in_stock, v4_installed, v4_trained_and_exported, v4_in_bf16, v32_installed]
