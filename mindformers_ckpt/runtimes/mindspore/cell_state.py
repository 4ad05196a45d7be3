"""What a Cell's `state_dict` has besides its Parameters and buffers, and the generators that no call can save."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import mindspore as ms
from mindspore import nn

from mindformers_ckpt.errors import MismatchError
from mindformers_ckpt.runtimes.mindspore import cells

_SAVING = ("state_dict", "_save_to_state_dict", "get_extra_state")
_LOADING = ("load_state_dict", "_load_from_state_dict")
_SAVING_HOOKS = ("_lazy_state_dict_hooks", "_lazy_state_dict_pre_hooks")
_LOADING_HOOKS = ("_lazy_load_state_dict_pre_hooks", "_lazy_load_state_dict_post_hooks")
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
_CERTAIN = (nn.Dense, nn.Embedding, nn.LayerNorm)  # the commonest of those that draw nothing


class AskedCell:
    """A Cell whose own code has a say in its state. Its Parameters and buffers are stored as any others are."""

    def __init__(self, cell: Any, prefix: str) -> None:
        self._cell, self._prefix = cell, prefix
        tree = cells.all_cells(cell)
        held = {id(one) for one in (*cells.parameters(tree), *(buffer for _, buffer in cells.persistent_buffers(tree)))}
        entries = cell.state_dict(keep_vars=True)
        self.values = {prefix + key: value for key, value in entries.items() if id(value) not in held}

    def hand_over(self, values: Mapping[str, Any]) -> None:
        entries = self._cell.state_dict(keep_vars=True)
        entries.update({name.removeprefix(self._prefix): values[name] for name in self.values if name in values})
        try:
            self._cell.load_state_dict(entries)
        except Exception as error:
            kind = type(self._cell).__name__
            raise MismatchError(f"the {kind} refused its stored state, so it is partly loaded: {error!r}") from error


def asked_cells(tree: Sequence[Any], *, for_load: bool) -> list[AskedCell]:
    """Ask the outermost Cells that have hooks, overrides or extra state. `tree` is a result of `all_cells`."""
    methods, hooks = (_SAVING + _LOADING, _SAVING_HOOKS + _LOADING_HOOKS) if for_load else (_SAVING, _SAVING_HOOKS)
    kinds = {kind for kind in set(map(type, tree)) if _overrides(kind, methods)}
    own = {id(cell) for cell in tree if type(cell) in kinds}
    for table in hooks:
        own.update(id(cell) for cell in tree if cell.__dict__.get(table))
    asked = []
    inside: set[int] = set()
    for cell, prefix in cells.prefixes(tree) if own else ():
        if id(cell) in own and id(cell) not in inside:
            inside.update(map(id, cells.all_cells(cell)))
            asked.append(AskedCell(cell, prefix))
    return asked


def has_hidden_generators(tree: Sequence[Any]) -> bool:
    """Whether a Cell draws from a generator within its kernel, as `nn.Dropout` does and `mint.nn.Dropout` does not."""
    kinds = {kind for kind in set(map(type, tree)) if not issubclass(kind, _CERTAIN)}
    return any(_draws_by_itself(cell) for cell in tree if type(cell) in kinds)


def _draws_by_itself(cell: Any) -> bool:
    if isinstance(cell, _DROPOUTS):
        return bool(cell.p != 0 and getattr(cell, "keep_prob", 0) != 1)
    if isinstance(cell, nn.RReLU) or (isinstance(cell, nn.MultiheadAttention) and cell.dropout):
        return True
    primitives = (one.attrs for one in cell._primitives.values() if isinstance(one, ms.ops.Primitive))
    return any(attrs.get("side_effect_hidden") and attrs.get("keep_prob") != 1 for attrs in primitives)


@lru_cache(maxsize=1024)
def _overrides(kind: Any, methods: tuple[str, ...]) -> bool:
    """hyper-parallel's overrides only see to its DTensors."""
    bases = (base for base in kind.__mro__ if not base.__module__.startswith(("mindspore.", "hyper_parallel.")))
    return any(method in vars(base) for base in bases for method in methods)
