"""The frameworks' names for optimizer state. All runtimes share one table, since each reads the others' steps."""

from mindformers_ckpt.engine.conventions import Conventions
from mindformers_ckpt.layout.names import LOSS_SCALING

LEARNING_RATE = "learning_rate"
SETTINGS = "settings_"  # then the kind of a PyTorch optimizer, as in `settings_SGD.head.weight`
OTHER_STATE = "other_state"  # a record of what such an optimizer has for a weight besides tensors
MASTER = "main_param"

CONVENTIONS = Conventions(
    step_counter="global_step",
    update_counters=("step", "state_step", "global_step"),
    rates=(LEARNING_RATE,),
    loss_scaling=LOSS_SCALING,
    masters=(MASTER, "fp32_params", "fp32_param", "master_weight", "master"),
    moments=(("exp_avg", "adam_m", "moment1"), ("exp_avg_sq", "adam_v", "moment2"), ("max_exp_avg_sq", "vhat")),
    spare_moments=("max_exp_avg_sq",),
    settings=(SETTINGS, OTHER_STATE + "."),
    placeholders=(".placeholder.",),  # MindFormers' Muon stores these in graph mode
)
