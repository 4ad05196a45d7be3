"""MindFormers' real models are saved in graph mode, and its PyNative Trainer carries on from those files."""

import mindformers
import mindspore as ms
import numpy as np
from mindformers.core.context.build_context import Context
from mindformers.core.optim import AdamW
from mindformers.models import build_network
from mindformers.tools.register import MindFormerConfig

from mindformers_ckpt.callbacks import install
from tests.compat.inside.models import DEEPSEEK, QWEN3, build, parameters, values_of

ms.runtime.set_cpu_affinity = lambda *_, **__: None  # each context calls it, and a second call is refused

MODELS = {"qwen3": QWEN3, "deepseek": DEEPSEEK, "deepseek_unjoined": DEEPSEEK | {"mla_qkv_concat": False}}
# What graph mode may call a tensor of PyNative's. Several are joined by rows.
GRAPH_NAMES = {
    "mlp.expert_bias": ["mlp.router.expert_bias"],
    "linear_qkv": ["linear_q_down_proj", "linear_kv_down_proj"],
    "linear_qb": ["linear_q_up_proj"],
    "linear_kvb": ["linear_kv_up_proj"],
    "k_layernorm": ["kv_layernorm"],
}


def save_in_graph_mode(config, path):
    model = build_network(MindFormerConfig(model_config=dict(config)))
    optimizer = AdamW(model.trainable_params())
    trainer, random = ms.nn.TrainOneStepCell(model, optimizer), np.random.default_rng(0)
    for weight in trainer.get_parameters():
        weight.set_data(ms.Tensor(random.random(weight.shape, "f4"), weight.dtype))
    optimizer.global_step.set_data(ms.Tensor([2], ms.int32))
    ms.save_checkpoint(trainer, str(path), append_dict={"step_num": 2, "global_batch_size": 2, "loss_scale": 1.0})
    return {weight.name: values_of(weight) for weight in trainer.get_parameters()}


def expected(name, saved):
    name = name.removeprefix("main_param.")
    if name in saved:
        return saved[name]
    part = next(part for part in GRAPH_NAMES if part in name)
    return np.concatenate([saved[name.replace(part, graph_name)] for graph_name in GRAPH_NAMES[part]])


def carry_on(folder):
    """For each model: the step, how many tensors there are, and those with wrong values."""
    mindformers.build_context({"context": {"mode": ms.GRAPH_MODE, "device_target": "CPU"}, "use_legacy": False})
    saved = {kind: save_in_graph_mode(config, folder / f"{kind}.ckpt") for kind, config in MODELS.items()}
    Context.reset_instance()
    ms.set_context(mode=ms.PYNATIVE_MODE)
    install()
    results = {}
    for kind, config in MODELS.items():
        section = {"load_path": folder / f"{kind}.ckpt", "enable_save": False}
        trainer = build(config | {"mla_qkv_concat": True} if "deepseek" in kind else config, 2, section)
        trainer.train()
        held = {n: values_of(w) for n, w in parameters(trainer).items() if not n.endswith("tokens_per_expert")}
        wrong = [n for n, own in held.items() if not np.array_equal(own.ravel(), expected(n, saved[kind]).ravel())]
        results[kind] = trainer.state.global_step, len(held), wrong
    return results


SCENARIOS = [carry_on]
