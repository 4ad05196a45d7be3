"""The same jobs of MindFormers' real models, first in the stock Trainer and then after `install()`."""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from mindformers_ckpt import open_checkpoint
from mindformers_ckpt.callbacks import install
from tests.compat.inside.jobs import IS_NEWEST, IS_OLDEST, without_stock_loss_callback
from tests.compat.inside.models import DEEPSEEK, QWEN3, build, final_state, parameters, values_of

NO_SAVES = {"enable_save": False}
LORA = {"lora_config": {"target_modules": ".*linear_qkv", "lora_rank": 2, "lora_alpha": 4}}
FLOAT32 = {"params_dtype": "float32", "compute_dtype": "float32"}
NO_MTP = {"num_nextn_predict_layers": 0}

RUNS = {"qwen3": (QWEN3, {}), "deepseek": (DEEPSEEK, {})}
if not IS_OLDEST:
    RUNS |= {"muon": (DEEPSEEK, {"optimizer": {"type": "Muon"}}), "lora": (QWEN3, LORA)}


def jobs_that_load(saved):
    """By name: the model, the `checkpoint:` section and the other sections. Each starts from a stock checkpoint."""
    qwen3, deepseek = {"load_path": saved / "qwen3"}, {"load_path": saved / "deepseek"}
    weights = {"no_load_optim": True}
    jobs = {
        "one step's folder": (QWEN3, {"load_path": saved / "qwen3" / "iteration_00000002"}, {}),
        "other file options": (QWEN3, qwen3 | {"prefix": "x", "remove_redundancy": True, "save_max": 1}, {}),
        "an empty prefix": (QWEN3, qwen3 | {"prefix": ""}, {}),
        "saving is off": (QWEN3, qwen3 | NO_SAVES | {"save_max": 0, "save_interleaved_steps": 0}, {}),
        "weights alone are saved": (QWEN3, qwen3 | {"no_save_optim": True, "async_save": True}, {}),
    }
    if IS_OLDEST:  # it loads the optimizer's state even with no_load_optim
        return jobs
    jobs |= {
        "weights alone": (QWEN3, qwen3 | weights, {}),
        "a wider dtype": (QWEN3 | FLOAT32, qwen3 | weights, {}),
        "new adapters": (QWEN3, qwen3 | weights, LORA),
        "new adapters in mid-run": (QWEN3, qwen3, LORA),
        "MTP left off": (DEEPSEEK | NO_MTP, deepseek | weights, {}),
        "MTP left off in mid-run": (DEEPSEEK | NO_MTP, deepseek, {}),
        "Muon on AdamW's weights": (DEEPSEEK, deepseek | weights, {"optimizer": {"type": "Muon"}}),
        "no layout cache": (QWEN3, qwen3 | {"save_global_layout_cache": False, "load_worker_number": 2}, {}),
    }
    if IS_NEWEST:
        base = {"base_load_path": saved / "qwen3"}
        adapter = base | {"load_path": saved / "adapter"}
        jobs |= {
            "a balanced load": (QWEN3, qwen3 | weights | {"load_balanced": True}, {}),
            "a base": (QWEN3, base | {"reshard_worker_num": 2}, {}),
            "adapters on a base": (QWEN3, base | {"save_trainable_only": True}, LORA),
            "adapters on a wider base": (QWEN3 | FLOAT32, base | {"save_trainable_only": True}, LORA),
            "an adapter resumed": (QWEN3, adapter | {"save_trainable_only": True}, LORA),
            "an adapter's weights alone": (QWEN3, adapter | weights, LORA),
            "the base as load_path too": (QWEN3, base | qwen3 | weights | {"save_trainable_only": True}, LORA),
        }
    return jobs


def stock(*arguments, **options):
    return without_stock_loss_callback(build(*arguments, **options))


def run_jobs_that_load(folder, saved):
    results = {}
    for number, (name, (model, section, sections)) in enumerate(jobs_that_load(saved).items()):
        trainer = stock(model, 3, {"save_path": folder / str(number), **section}, seed=2, **sections)
        try:
            results[name] = final_state(trainer)
        except Exception as error:
            results[name] = {"error": f"{type(error).__name__}: {error}"}
    return results


def stock_saves(folder):
    for name in ("qwen3", "deepseek"):
        stock(RUNS[name][0], 2, {"save_path": folder / name}).train()
    if IS_NEWEST:
        section = {"save_path": folder / "adapter", "base_load_path": folder / "qwen3", "save_trainable_only": True}
        stock(QWEN3, 2, section, **LORA).train()


def in_stock(folder):
    return run_jobs_that_load(folder, folder.parent / "stock_saves")


def installed(folder):
    install()
    return run_jobs_that_load(folder, folder.parent / "stock_saves")


def resumes(folder):
    results = {}
    for name, (model, sections) in RUNS.items():
        base = {}
        if IS_NEWEST and name == "lora":
            base = {"base_load_path": folder.parent / "stock_saves" / "qwen3", "save_trainable_only": True}
        section = {"save_path": folder / name, "load_path": folder / name, "async_save": True, **base}
        results[name] = {
            "unbroken": final_state(build(model, 4, NO_SAVES | base, **sections)),
            "stopped": final_state(build(model, 2, section, **sections)),
            "resumed": final_state(build(model, 4, section, seed=2, **sections)),
        }
    return results


def from_hugging_face(folder):
    """Hugging Face keeps every weight in bf16, and MindFormers' bf16 model keeps some in fp32."""
    shapes = {"model.embed_tokens": (64, 16), "model.norm": (16,)}
    attention = {"q_proj": (32, 16), "k_proj": (16, 16), "v_proj": (16, 16), "o_proj": (16, 32)}
    layer = {f"self_attn.{name}": shape for name, shape in (attention | {"q_norm": (8,), "k_norm": (8,)}).items()}
    layer |= {"mlp.gate_proj": (24, 16), "mlp.up_proj": (24, 16), "mlp.down_proj": (16, 24)}
    layer |= {"input_layernorm": (16,), "post_attention_layernorm": (16,)}
    shapes |= {f"model.layers.{number}.{name}": shape for number in range(2) for name, shape in layer.items()}
    random = np.random.default_rng(0)
    weights = {f"{name}.weight": random.normal(size=shape).astype(ml_dtypes.bfloat16) for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(
        json.dumps(QWEN3 | {"architectures": ["Qwen3ForCausalLM"], "hidden_act": "silu"})
    )
    trainer = build(QWEN3 | {"params_dtype": "bfloat16"}, 0, {**NO_SAVES, "load_path": folder, "no_load_optim": True})
    trainer.train()
    norm = parameters(trainer)["decoder.final_layernorm.weight"]
    return [str(norm.dtype), values_of(norm).tolist(), weights["model.norm.weight"].astype("f4").tolist()]


def widened_in_mid_run(folder):
    build(QWEN3, 2, {"save_path": folder}).train()
    trainer, name = (
        build(QWEN3 | FLOAT32, 2, {**NO_SAVES, "load_path": folder}),
        "decoder.layers.0.mlp.linear_fc2.weight",
    )
    trainer.train()
    return values_of(parameters(trainer)[name]).tolist(), open_checkpoint(folder).read(f"main_param.{name}").tolist()


SCENARIOS = [stock_saves, in_stock, installed, resumes, from_hugging_face, *([] if IS_OLDEST else [widened_in_mid_run])]
