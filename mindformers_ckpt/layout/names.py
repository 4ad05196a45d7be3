"""What tensor names mean in MindSpore and MindFormers."""

import re
from collections.abc import Container, Iterator

STEP_COUNTER = "global_step"
LEARNING_RATE = "learning_rate"
MASTER_PREFIXES = ("main_param", "fp32_params", "fp32_param", "master_weight", "master")

# Last components of names. The optional ones may be absent from the model or from the checkpoint.
OPTIONAL_SCRATCH = frozenset({"tokens_per_expert", "global_tokens_per_expert", "ga_steps", "max_logits_val"})
SCRATCH = OPTIONAL_SCRATCH | {"moving_mean", "moving_variance", "running_mean", "running_var", "num_batches_tracked"}
# Frozen, yet changed by training, so a trainable-only checkpoint needs them too.
UPDATED_WHILE_FROZEN = frozenset({"expert_bias"})
_CONFIGURED = "configured_"
# Parts that are added to a trained model, or taken off it: LoRA adapters, multi-token prediction, and the indexer of
# sparse attention. Only multi-token prediction can be taken off without changing what the model computes.
_ADD_ONS = re.compile(r"(?<![^._])(lora)_[abAB](?![^.])|(?<![^.])(mtp|indexer)\.")
DETACHABLE_ADD_ONS = frozenset({"mtp"})


def leaf(name: str) -> str:
    return name.rpartition(".")[2]


def suffixes(name: str) -> Iterator[str]:
    """What follows each dot, longest first."""
    while name := name.partition(".")[2]:
        yield name


def weight_of(state_name: str, weights: Container[str]) -> str | None:
    """The weight that optimizer state such as `adam_m.layers.0.weight` belongs to."""
    return next((suffix for suffix in suffixes(state_name) if suffix in weights), None)


def mastered_weight(name: str) -> str | None:
    prefix, _, weight = name.partition(".")
    return weight if prefix in MASTER_PREFIXES and weight else None


def is_learning_rate(name: str) -> bool:
    return name == LEARNING_RATE or name.startswith((f"{LEARNING_RATE}.", f"{LEARNING_RATE}_group_"))


def configured_rate(name: str) -> str:
    """The name under which a save records what a rate that has moved was configured as."""
    return _CONFIGURED + name


def is_rate_record(name: str) -> bool:
    return name.startswith(_CONFIGURED) and is_learning_rate(name.removeprefix(_CONFIGURED))


def add_on_of(name: str) -> str | None:
    """The optional part of a model that a weight or its optimizer state belongs to. An adapter comes first."""
    parts = [found[1] or found[2] for found in _ADD_ONS.finditer(name)]
    return parts[-1] if parts else None


def is_placeholder(name: str) -> bool:
    """Graph-mode Muon stores these in place of state that it does not have."""
    return ".placeholder." in name


def is_optional(name: str) -> bool:
    """May be absent on either side: the counter can be set from the step, and a rate may come from a schedule."""
    return leaf(name) in OPTIONAL_SCRATCH or name == STEP_COUNTER or is_learning_rate(name)
