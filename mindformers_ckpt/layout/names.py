"""What the names of a model's tensors say: which are scratch, which belong to an add-on, and whose state they are."""

import re
from collections.abc import Container, Iterator

# Last components of names. The optional ones may be absent from the model or from the checkpoint.
OPTIONAL_SCRATCH = frozenset({"tokens_per_expert", "global_tokens_per_expert", "ga_steps", "max_logits_val"})
SCRATCH = OPTIONAL_SCRATCH | {"moving_mean", "moving_variance", "running_mean", "running_var", "num_batches_tracked"}
# Whole names: the state of the cell that scales the loss. A job may ask for it as tensors, or find it in `extra`.
LOSS_SCALING = frozenset({"scale_sense", "current_iterator_step", "last_overflow_iterator_step"})
# Frozen, yet changed by training, so a trainable-only checkpoint needs them too.
UPDATED_WHILE_FROZEN = frozenset({"expert_bias"})
# Parts that are added to a trained model, or taken off it: LoRA adapters, multi-token prediction, and the indexer of
# sparse attention. Only multi-token prediction can be taken off without changing what the model computes.
_ADD_ONS = re.compile(r"(?<![^._])(lora)_(?:embedding_)?[abAB](?![^.])|(?<![^.])(mtp|indexer)\.")
DETACHABLE_ADD_ONS = frozenset({"mtp"})


def leaf(name: str) -> str:
    return name.rpartition(".")[2]


def suffixes(name: str) -> Iterator[str]:
    """What follows each dot, longest first."""
    while name := name.partition(".")[2]:
        yield name


def weight_of(state_name: str, weights: Container[str]) -> str | None:
    """The weight that optimizer state such as `adam_m.layers.0.weight` belongs to."""
    while state_name := state_name.partition(".")[2]:
        if state_name in weights:
            return state_name
    return None


def add_on_of(name: str) -> str | None:
    """The optional part of a model that a weight or its optimizer state belongs to. An adapter comes first."""
    parts = [found[1] or found[2] for found in _ADD_ONS.finditer(name)]
    return parts[-1] if parts else None
