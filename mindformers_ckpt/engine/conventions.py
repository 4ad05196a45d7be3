"""What the names of an optimizer's tensors mean. The runtimes supply the names, and the engine asks these questions."""

from collections.abc import Iterator
from dataclasses import dataclass

from mindformers_ckpt.formats import extra_tensors
from mindformers_ckpt.layout.names import OPTIONAL_SCRATCH, leaf

_CONFIGURED = "configured_"


@dataclass(frozen=True)
class Conventions:
    """A weight's state is named `<prefix>.<weight>`. Every tuple here lists such prefixes, or whole names."""

    step_counter: str = ""  # follows the step, and drives the schedule
    update_counters: tuple[str, ...] = ()  # count the updates that were really made, the most exact first
    rates: tuple[str, ...] = ()
    loss_scaling: frozenset[str] = frozenset()  # the scale and its counters, where a training cell holds them
    masters: tuple[str, ...] = ()  # wider copies of the weights
    moments: tuple[tuple[str, ...], ...] = ()  # for each moment, all that the frameworks call it
    spare_moments: tuple[str, ...] = ()  # some optimizers hold these even when they do not use them
    settings: tuple[str, ...] = ()  # the start of the prefix of a record that only one framework can read
    placeholders: tuple[str, ...] = ()  # found anywhere in the name of a tensor that stands for no state

    def mastered_weight(self, name: str) -> str | None:
        prefix, _, weight = name.partition(".")
        return weight if prefix in self.masters and weight else None

    def is_counter(self, name: str) -> bool:
        return name.partition(".")[0] in self.update_counters

    def is_spare(self, name: str) -> bool:
        return name.partition(".")[0] in self.spare_moments

    def is_learning_rate(self, name: str) -> bool:
        return name.partition(".")[0].partition("_group_")[0] in self.rates

    def rate_record(self, name: str) -> str:
        """The name under which a save records what a rate that has moved was configured as."""
        return _CONFIGURED + name

    def is_bookkeeping(self, name: str) -> bool:
        """Whether this is stored although a job need not ask for it."""
        is_record = name.startswith(_CONFIGURED) and self.is_learning_rate(name.removeprefix(_CONFIGURED))
        return is_record or name.startswith(extra_tensors.PREFIX) or any(mark in name for mark in self.placeholders)

    def is_setting(self, name: str) -> bool:
        """Whether this says how the optimizer is configured, not what it has learnt."""
        return self.is_learning_rate(name.removeprefix(_CONFIGURED)) or name.startswith(self.settings)

    def is_optional(self, name: str) -> bool:
        """Either side may lack these: the counter can be set from the step, and a rate may come from a schedule."""
        is_named = name == self.step_counter or name in self.loss_scaling  # MindSpore's files keep those as numbers
        return is_named or leaf(name) in OPTIONAL_SCRATCH or self.is_learning_rate(name)

    def synonyms(self, name: str) -> Iterator[str]:
        """What other optimizers call the same moment of the same weight."""
        prefix, _, weight = name.partition(".")
        return (f"{other}.{weight}" for moment in self.moments if prefix in moment for other in moment)
