"""MindSpore puts weights, optimizer state and the loop's records in one file. Only their names tell them apart."""

import re
from collections.abc import Container, Mapping

from msgspec.structs import replace

from mindformers_ckpt.formats.source import TensorInfo
from mindformers_ckpt.layout.names import LOSS_SCALING, SCRATCH, leaf
from mindformers_ckpt.layout.shard import MODEL, OPTIMIZER, Role

STEP_NAMES = ("step_num", "global_step")  # the first counts the steps whose update was skipped too
BATCH_SIZE = "global_batch_size"

# What the callbacks append to a file, and what MindFormers' adaptive loss scale adds. These are only in `extra`.
RECORDS = frozenset(
    {"epoch_num", "step_num", "loss_scale", BATCH_SIZE, "random_op"}
    | {"scale_window", "list_index", "scale_window_up_count", "scale_window_down_count"}
)
_TOKEN_COUNTS = {"expert_load", "fi_accu"}  # which a graph-mode router keeps of each step

# Of the optimizers of MindSpore and MindFormers: what comes before a weight's name, and what stands alone.
_STATE_OF_WEIGHT = re.compile(
    r"(accum(_update)?|adam_[mv]|ax_?|exp_avg(_sq)?|exp_inf|fp32_params?|lamb_[mv]|linear|main_param|max_exp_avg_sq"
    r"|mean_(grad|square)|moment[12s]?|momentum_buf|muon_m|pma_weight_\w+|prev|stat|step_size|vhat)\."
    r"|exp_avg_((sq|insta)_(row|col)|sq)_|eta_|mu_(product_)?"
)
# A layer may well have such a name, so these are state only beside another prefix of the same optimizer.
_ONLY_BESIDE = {
    "linear.": ("moments.",),
    "stat.": ("accum.",),
    "prev.": ("step_size.",),
    **dict.fromkeys(("eta_", "mu_"), ("ax.", "ax_.")),
}
_STATE = re.compile(
    r"global_step|learning_rate(_group_\d+)?|beta[12]_power|momentum|afactor_step|(state_)?step|step_t|fake_(lr|param)"
    r"|(adam_[mv]|muon_m)\..*"
)


def role_of(name: str, names: Container[str]) -> Role:
    """Whether one of a file's `names` is a weight or optimizer state."""
    if name in LOSS_SCALING or _STATE.fullmatch(name):
        return OPTIMIZER
    if (prefix := _STATE_OF_WEIGHT.match(name)) is None or (weight := name[prefix.end() :]) not in names:
        return MODEL
    is_state = prefix[0] not in _ONLY_BESIDE or any(other + weight in names for other in _ONLY_BESIDE[prefix[0]])
    return OPTIMIZER if is_state else MODEL


def with_roles(stored: Mapping[str, TensorInfo]) -> dict[str, TensorInfo]:
    """This leaves out the dummies that Muon in MindFormers 1.9 stores under the names of moments that it lacks."""
    has_muon = any(name.startswith("muon_m.") for name in stored)

    def is_dummy(name: str) -> bool:
        prefix, _, weight = name.partition(".")
        is_moment = has_muon and prefix in ("muon_m", "adam_m", "adam_v") and weight in stored
        return is_moment and stored[name].shape == (1,) != stored[weight].shape

    return {name: replace(info, role=role_of(name, stored)) for name, info in stored.items() if not is_dummy(name)}


def may_differ(name: str) -> bool:
    """Whether each rank may have its own values of a tensor that is not cut. The lowest rank's are taken."""
    return name in RECORDS or name in LOSS_SCALING or leaf(name) in SCRATCH | _TOKEN_COUNTS


def is_gradient_sum(name: str) -> bool:
    """These add up micro-batches within a step, so nothing is lost without them."""
    return name.startswith("accu_grads.")
