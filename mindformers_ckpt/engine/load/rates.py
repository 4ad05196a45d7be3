"""Choosing between the learning rate that a job is configured with and the one that a checkpoint holds.

A constant rate is a setting, so the job's own stands. A rate that training moves is state, so the stored one carries
on. A scheduler shows which kind it is. For a rate that the loop moves by hand, a save also stores the values that the
run was configured with, and the stored rate carries on for as long as the job is configured with one of those.
"""

from collections.abc import Container, Hashable, Mapping
from dataclasses import replace

import numpy as np

from mindformers_ckpt.engine.load.matching import Match, is_derived
from mindformers_ckpt.engine.load.report import LoadReport
from mindformers_ckpt.engine.state import LocalState, RateOrigin
from mindformers_ckpt.errors import MismatchError
from mindformers_ckpt.formats.source import Source
from mindformers_ckpt.layout.box import Box
from mindformers_ckpt.layout.dtypes import DTYPES, Array
from mindformers_ckpt.layout.reads import Request
from mindformers_ckpt.layout.shard import OPTIMIZER, Shard


class Rates:
    """Lets a load read stored rates into stand-ins, so that ranks can choose for themselves afterwards."""

    def __init__(self, state: LocalState) -> None:
        self._state, self._origins = state, state.rate_origins
        self._stand_ins = {name: state.read(state.indexes[name]).copy() for name in self._origins}
        self._bare = [
            index
            for index, shard in enumerate(state.shards)
            if shard.name.startswith(state.conventions.rates) and self._is_bare_rate(shard)
        ]
        self._bare_before = self._bare_rates()
        self._as_before: set[str] = set()  # the rates that have moved, and that the job configures as it did then

    def state_with_stand_ins(self) -> LocalState:
        if not self._stand_ins:
            return self._state
        pairs = zip(self._state.shards, self._state.tensors, strict=True)
        return replace(self._state, tensors=[self._stand_ins.get(shard.name, tensor) for shard, tensor in pairs])

    def carrying_on(self, source: Source, matches: Mapping[str, Match], rank: int) -> set[str]:
        """The names of the rates whose stored values are to be used."""

        def is_as_before(origin: RateOrigin, match: Match) -> bool:
            record = self._state.conventions.rate_record(match.stored)
            if record not in source.tensors:
                return False
            earlier = source.read(record, rank=match.whose.rank_for(rank))
            is_unknown = bool(np.isnan(earlier).any())  # then there is no telling that the user has changed it
            return is_unknown or any(np.array_equal(origin.configured[0], value) for value in earlier)

        origins = {name: origin for name, origin in self._origins.items() if name in matches}
        self._as_before = {name for name, origin in origins.items() if is_as_before(origin, matches[name])}
        return self._as_before | {name for name, origin in origins.items() if origin.is_scheduled}

    def apply(self, carrying_on: Container[str], report: LoadReport) -> None:
        """Copy the chosen stored rates into the optimizer, and report each that differs from the job's."""
        state, loaded = self._state, set(report.loaded)
        now = self._bare_rates()
        report.learning_rates = {name: (old, now[name]) for name, old in self._bare_before.items() if old != now[name]}
        report.overridden_rates = list(report.learning_rates)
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
                        "of their own, or leave one out with `exclude`.",
                        tensor=name,
                    )
            if name in loaded and not np.array_equal(own := state.values_of(tensor), stored):
                differences = report.learning_rates if name in carrying_on else report.kept_learning_rates
                differences[name] = own.squeeze().tolist(), stored.squeeze().tolist()
                report.overridden_rates += [name] if name in carrying_on and name not in self._as_before else []
        state.transfer.copy_in([tensor for tensor, _ in chosen], [stored for _, stored in chosen])

    def _is_bare_rate(self, shard: Shard) -> bool:
        """Whether it was passed as a bare tensor, with no optimizer around it. It is then loaded like any other."""
        is_rate = shard.role == OPTIMIZER and self._state.conventions.is_learning_rate(shard.name)
        return is_rate and shard.name not in self._origins

    def _bare_rates(self) -> dict[str, object]:
        return {self._state.shards[index].name: self._state.read(index).squeeze().tolist() for index in self._bare}


def align_counters(state: LocalState, source: Source, matches: Container[str], report: LoadReport) -> None:
    """Set the counters that were not stored, and keep the one that drives the schedule in line with the step."""
    conventions, missing, step = state.conventions, set(report.missing), report.step
    if step is None:
        return
    moved_by = 0 if report.saved_step is None else step - report.saved_step
    updates = _stored_updates(state, source, step - moved_by) if report.other_runtime else step - moved_by
    counts: dict[int, Array] = {}
    for index, shard in enumerate(state.shards) if moved_by or missing else ():
        shift = moved_by if shard.name == conventions.step_counter else 0
        if shard.role == OPTIMIZER and shift and shard.name in matches:
            counts[index] = state.read(index) + shift
        elif shard.role == OPTIMIZER and shard.name in missing and is_derived(shard.name, state, report):
            # Some optimizers start to count at -1, which a fresh one still shows.
            first = min(0, int(state.read(index).min())) if report.other_runtime else 0
            counts[index] = np.full(shard.box.shape, first + updates + shift)
    targets = [(index, state.tensors[index]) for index in counts]
    targets += [(one.index, one.tensor) for one in state.duplicates if one.index in counts]
    values = [np.array(counts[index], DTYPES[state.shards[index].dtype].numpy) for index, _ in targets]
    state.transfer.copy_in([tensor for _, tensor in targets], values)
    if report.other_runtime or counts:
        report.missing = [name for name in report.missing if not is_derived(name, state, report)]


def _stored_updates(state: LocalState, source: Source, saved_step: int) -> int:
    """How many updates another framework's optimizer had made. Where it counts for each weight, the most."""
    for prefix in state.conventions.update_counters:
        names = [n for n, info in source.tensors.items() if info.role == OPTIMIZER and n.partition(".")[0] == prefix]
        infos = {name: source.tensors[name] for name in names}
        counts = {name: np.empty(info.shape, DTYPES[info.dtype].numpy) for name, info in infos.items()}
        source.fill(Request(name, Box.whole(count.shape), count, None) for name, count in counts.items())
        if counts:
            most = max(int(count.max()) for count in counts.values())
            return saved_step if most == saved_step - 1 and len(counts) == 1 else most  # it may have started at -1
    return saved_step
