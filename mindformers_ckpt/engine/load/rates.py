"""Choosing between the learning rate that a job is configured with and the one that a checkpoint holds.

A constant rate is a setting, so the job's own stands. A rate that training moves is state, so the stored one carries
on. A scheduler shows which kind it is. For a rate that the loop moves by hand, a save also stores the values that the
run was configured with, and the stored rate carries on for as long as the job is configured with one of those.
"""

from collections.abc import Container, Hashable, Mapping
from dataclasses import replace

import numpy as np

from mindformers_ckpt.engine.load.matching import Match
from mindformers_ckpt.engine.load.report import LoadReport
from mindformers_ckpt.engine.state import LocalState, RateOrigin
from mindformers_ckpt.errors import MismatchError
from mindformers_ckpt.formats.source import Source
from mindformers_ckpt.layout.dtypes import DTYPES
from mindformers_ckpt.layout.names import STEP_COUNTER, configured_rate, is_learning_rate
from mindformers_ckpt.layout.shard import OPTIMIZER


class Rates:
    """Lets a load read stored rates into stand-ins, so that ranks can choose for themselves afterwards."""

    def __init__(self, state: LocalState) -> None:
        self._state, self._origins = state, state.rate_origins
        self._stand_ins = {name: state.read(state.indexes[name]).copy() for name in self._origins}
        self._bare_before = self._bare_rates()

    def state_with_stand_ins(self) -> LocalState:
        pairs = zip(self._state.shards, self._state.tensors, strict=True)
        return replace(self._state, tensors=[self._stand_ins.get(shard.name, tensor) for shard, tensor in pairs])

    def carrying_on(self, source: Source, matches: Mapping[str, Match], rank: int) -> set[str]:
        """The names of the rates whose stored values are to be used."""

        def carries_on(origin: RateOrigin, match: Match) -> bool:
            record = configured_rate(match.stored)
            if origin.is_scheduled or record not in source.tensors:
                return origin.is_scheduled
            earlier = source.read(record, rank=rank if match.own_copy else None)
            is_unknown = bool(np.isnan(earlier).any())  # then there is no telling that the user has changed it
            return is_unknown or any(np.array_equal(origin.configured[0], value) for value in earlier)

        return {name for name, origin in self._origins.items() if name in matches and carries_on(origin, matches[name])}

    def apply(self, carrying_on: Container[str], report: LoadReport) -> None:
        """Copy the chosen stored rates into the optimizer, and report each that differs from the job's."""
        state, loaded = self._state, set(report.loaded)
        now = self._bare_rates()
        report.learning_rates = {name: (old, now[name]) for name, old in self._bare_before.items() if old != now[name]}
        first_names: dict[Hashable, str] = {}
        chosen = []
        for name, stored in self._stand_ins.items():
            tensor = state.tensors[state.indexes[name]]
            if name in carrying_on:
                first = first_names.setdefault(state.transfer.storage_id(tensor), name)
                if first == name:
                    chosen.append((tensor, stored))
                elif not np.array_equal(stored, self._stand_ins[first]):
                    raise MismatchError(
                        f"{first!r} and {name!r} are one tensor here, but differ in {report.path}. Give them groups "
                        "of their own, or leave one out with `exclude`."
                    )
            if name in loaded and not np.array_equal(own := state.values_of(tensor), stored):
                differences = report.learning_rates if name in carrying_on else report.kept_learning_rates
                differences[name] = own.squeeze().tolist(), stored.squeeze().tolist()
        state.transfer.copy_in([tensor for tensor, _ in chosen], [stored for _, stored in chosen])

    def _bare_rates(self) -> dict[str, object]:
        """Those passed as bare tensors, with no optimizer around them. They are loaded like any other tensor."""
        return {
            shard.name: self._state.read(index).squeeze().tolist()
            for index, shard in enumerate(self._state.shards)
            if shard.role == OPTIMIZER and is_learning_rate(shard.name) and shard.name not in self._origins
        }


def align_counter(state: LocalState, matches: Container[str], report: LoadReport) -> None:
    """Keep the optimizer's counter, which drives the schedule, as far from the step as it was when saved."""
    index = state.indexes.get(STEP_COUNTER)
    if index is None or report.step is None or state.shards[index].role != OPTIMIZER:
        return
    if STEP_COUNTER in matches and report.saved_step not in (None, report.step):
        counter = state.read(index) + (report.step - (report.saved_step or 0))
    elif STEP_COUNTER not in matches and STEP_COUNTER in report.missing:
        counter = np.full(state.shards[index].box.shape, report.step)
        report.missing.remove(STEP_COUNTER)
    else:
        return
    tensors = [state.tensors[index], *(twin.tensor for twin in state.twins if twin.index == index)]
    state.transfer.copy_in(tensors, [np.array(counter, DTYPES[state.shards[index].dtype].numpy)] * len(tensors))
