"""Reading the tables of a job's Modules and optimizers in bulk, to tell whether they are as they were."""

from collections.abc import Sequence
from itertools import chain, compress, repeat
from operator import itemgetter, methodcaller
from types import NoneType
from typing import Any
from weakref import ref

from mindformers_ckpt.runtimes.columns import column
from mindformers_ckpt.runtimes.pytorch import marked_modules, modules
from mindformers_ckpt.runtimes.pytorch.module_kinds import is_users, kind_of
from mindformers_ckpt.runtimes.pytorch.wrappers import Trainer

_MOST_MODULES = 1 << 20  # a tree with more has a cycle


class Outline:
    """All that decides which tensors a save finds, and under which names.

    Attributes:
        members: Every object in the tables, in an order that follows from `key`.
        key: The tables' keys and lengths and the Modules' classes. It refers to no Module and no tensor.
        is_usual: False if some Module has been given code of its own for its state, or has tables that are no dicts.
    """

    def __init__(self) -> None:
        self.members: list[Any] = []
        self.key: list[object] = []
        self.is_usual = True

    def add_stage(self, stage: Any) -> None:
        attributes = self._add_tree(stage)
        for table in ("_parameters", "_buffers"):
            self.members += self._add_tables(list(map(itemgetter(table), attributes)))
        self._add_keys(list(map(itemgetter("_non_persistent_buffers_set"), attributes)))
        for note in (modules.RENAMINGS, marked_modules.KEPT):  # both are replaced, never changed in place
            self.key.append(list(map(dict.get, attributes, repeat(note))))

        hooks = [
            *map(itemgetter("_state_dict_pre_hooks"), attributes),
            *map(itemgetter("_state_dict_hooks"), attributes),
        ]
        distinct = {id(hook): hook for table in filter(None, hooks) for hook in dict.values(table)}
        if any(map(is_users, distinct.values())) or any(map(dict.__contains__, attributes, repeat("state_dict"))):
            self.is_usual = False

    def add_optimizer(self, trainer: Trainer) -> None:
        groups, state = trainer.optimizer.param_groups, trainer.optimizer.state
        self.key += type(trainer.optimizer), [len(group["params"]) for group in groups], len(state)
        for group in groups:
            self.members += group["params"]
        self.members += state
        self.members += self._add_tables(list(state.values()))

    def _add_tree(self, stage: Any) -> list[dict[str, Any]]:
        """Reshard the Modules as a walk does, and return the attributes of each."""
        attributes: list[dict[str, Any]] = []
        level = [stage]
        while level and len(attributes) < _MOST_MODULES:
            classes = list(map(type, level))
            self.key.append(list(map(ref, classes)))  # the class of a parametrized Module refers to that Module
            distinct = set(classes)
            sharded = {kind for kind in distinct - {NoneType} if kind_of(kind).can_reshard}
            for module in compress(level, map(sharded.__contains__, classes)) if sharded else ():
                module.reshard()
            own = column([one for one in level if one is not None] if NoneType in distinct else level, "__dict__")
            attributes += own
            level = self._add_tables(list(map(itemgetter("_modules"), own)))
        return attributes

    def _add_tables(self, tables: Sequence[Any]) -> list[Any]:
        """Return their values."""
        kinds = set(map(type, tables))
        if not all(issubclass(kind, dict) for kind in kinds):  # TorchScript has tables of its own
            self.is_usual = False
            return []
        filled = self._add_keys(tables)
        # A subclass, such as OrderedDict, may have an order of its own.
        return list(chain.from_iterable(map(dict.values if kinds == {dict} else methodcaller("values"), filled)))

    def _add_keys(self, tables: Sequence[Any]) -> list[Any]:
        """Return those that are not empty."""
        lengths = list(map(len, tables))
        filled = list(compress(tables, lengths))
        self.key += lengths, list(chain.from_iterable(filled))
        return filled
